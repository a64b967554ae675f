"""A frozen teacher in which every head keeps a learned share of its tokens."""

import dataclasses
import itertools
import warnings
from collections.abc import Mapping, Sequence
from typing import cast

import torch
from torch import Tensor
from transformers import PreTrainedModel

from ...model import HybridGDNConfig, HybridGDNForCausalLM
from ...model.cache.layer_types import FULL, SLIDING
from ...model.checkpoint.files import Report
from ...model.layers.hooks import Keywords
from ...model.layers.mixer import Mixer
from ...model.ops.token_wise.settings import Settings
from ...model.options import check_cache_bits, check_keep_tokens, check_window
from ...teachers.capture import Capture
from ...teachers.loading import refusal
from ...teachers.wrapping import full_attention_layers
from ...training.workspace import Result
from ...utils.markdown import code
from ...utils.templates import Tokenizer
from ..align.relaxation import Relaxation, RelaxedMixer, SoftChoice
from ..findings import head_shares, marked_passage
from ..job import Job
from ..recipe import Recipe
from ..select.selection import Selection
from ..start import taylor
from ..start.far import Row
from ..start.state import start_state
from ..start.survey import survey_heads
from ..text.calibration import Calibration
from ..text.long_rows import add_recall, write_long_rows
from .base import Method

USUAL_KEEP_TOKENS, _USUAL_BITS, _USUAL_WINDOW = 0.25, 4, 256
# How many tokens of a row must have a closed block behind them for the mixers to learn anything.
_BEYOND_THE_WINDOW = 8
# The mixers have few weights, so they read this many tokens again. Their activations then fit on the device at 8B.
_ALIGNED_TOKENS = 28 * 4096
_START_TOKENS = 8192
# As for a pure student, whose only practice at recall they are.
_REPEATS_WITHOUT_WORDS = 0.75
# A factor on the learned share logits. On real long documents, flatter shares than training finds lose less.
SHARE_SPREAD = 0.7


class TokenWise(Method):
    """Each head scores its tokens as they leave the window. It keeps the best in few bits, and writes the others to a
    GDN state, which joins the softmax as one more entry.

    The heads' shares are learned together, so the heads that recall get most of the cache.
    """

    window: int
    recipes = {"quick": "quick_heads", "standard": "standard_heads"}
    needs_whole_teacher = True
    leaves_teacher_intact = True
    # Training trusts the state ever more with the length. That holds on the teacher's samples, not on real documents.
    far_limit = 4096
    advice = "Load it with a larger `keep_tokens`, `cache_bits` or `window`, which needs no new conversion."
    export_obstacle = (
        "it keeps a window and single tokens, which no stock architecture does. Serve it with `hybrid-gdn serve` or "
        "vLLM, or convert with keep=0.25 (--keep 0.25) for pure GDN layers, which can be exported"
    )
    limits = ("It cannot be exported to a stock architecture.",)

    def __init__(
        self, keep_tokens: float | str | None, cache_bits: int | None, window: int | None, policy: str
    ) -> None:
        if policy not in ("kl", "uniform"):
            raise ValueError(
                f"selection={policy!r} ranks whole layers, and needs `keep`, as in keep=0.25. Without it, choose one "
                "of: kl, uniform."
            )
        self.keep_tokens = USUAL_KEEP_TOKENS if keep_tokens is None else check_keep_tokens(keep_tokens)
        self.cache_bits = _USUAL_BITS if cache_bits is None else check_cache_bits(cache_bits)
        self.window = _USUAL_WINDOW if window is None else check_window(window)
        self.policy = policy
        self.learns_shares = policy == "kl"

    @property
    def shortest_row(self) -> int:
        sinks = HybridGDNConfig.window_sinks
        return Settings(0, self.window, sinks, self.cache_bits, ()).span + sinks + _BEYOND_THE_WINDOW

    def fitted_recipe(self, recipe: Recipe) -> Recipe:
        length = max(recipe.sequence_length, 2 * self.window, self.shortest_row)
        trained_length = max(length, recipe.polish_length if recipe.polish_steps else 0)
        far_limit = recipe.far_limit or min(trained_length, self.far_limit)
        return dataclasses.replace(recipe, sequence_length=length, far_limit=far_limit)

    def without_tokenizer(self, recipe: Recipe) -> Recipe:
        if not (recipe.lookups or recipe.chat_share or recipe.copy_share):
            return recipe
        warnings.warn(
            "The teacher has no tokenizer, so the text has no chats, look-ups or copies. Repeated spans "
            "stand in for them. Pass tokenizer=... (--tokenizer) for the usual text.",
            stacklevel=4,
        )
        repeats = max(recipe.repeats, _REPEATS_WITHOUT_WORDS)
        return dataclasses.replace(recipe, lookups=0, chat_share=0, copy_share=0, repeats=repeats)

    def aligned_rows(self, recipe: Recipe, length: int) -> int:
        return min(super().aligned_rows(recipe, length), max(min(_ALIGNED_TOKENS, recipe.tokens) // length, 4))

    def plan_selection(self, teacher: HybridGDNConfig) -> Selection:
        if not full_attention_layers(teacher):
            reason = f"All slide over {teacher.sliding_window:,} tokens, so its cache is bounded"
            raise refusal(teacher.teacher_model_type, f"it has no full-attention layer. {reason}")
        if self.shortest_row > teacher.max_position_embeddings:
            raise ValueError(
                f"A window of {self.window:,} tokens leaves the memory nothing to hold: the teacher's context is "
                f"{teacher.max_position_embeddings:,}. Give a shorter `window`."
            )
        return Selection(self.policy, [])

    def _fields(self, teacher: HybridGDNConfig, logits: Mapping[int, list[float]], keep_tokens: float) -> Keywords:
        return {
            "share_logits": [logits.get(index, []) for index in range(teacher.num_hidden_layers)],
            "keep_tokens": keep_tokens,
            "cache_bits": self.cache_bits,
            "window": self.window,
        }

    def config_fields(
        self, teacher: HybridGDNConfig, selection: Selection | None, mixers: Mapping[int, Mixer]
    ) -> Keywords:
        logits = {index: [0.0] * teacher.num_key_value_heads for index in full_attention_layers(teacher)}
        for index, mixer in mixers.items():
            learned = cast(RelaxedMixer, mixer).share.bias.tolist()
            logits[index] = [round(SHARE_SPREAD * logit, 4) for logit in learned]
        return self._fields(teacher, logits, self.keep_tokens)

    def write_text(
        self,
        model: PreTrainedModel,
        tokenizer: Tokenizer | None,
        recipe: Recipe,
        generator: torch.Generator,
        progress: bool,
    ) -> Calibration:
        return write_long_rows(model, tokenizer, recipe, generator, progress)

    def prepare_text(
        self, text: Calibration, tokenizer: Tokenizer | None, recipe: Recipe, generator: torch.Generator
    ) -> Calibration:
        return add_recall(text, tokenizer, recipe, generator)

    def survey(self, job: Job, text: Calibration) -> Result:
        return job.workspace.once("survey", lambda: survey_heads(job, text, USUAL_KEEP_TOKENS), job.ranks)

    def empty_mixer(self, job: Job, index: int) -> Mixer:
        with torch.device("meta"):
            return (
                RelaxedMixer.for_attention(job.config, index, job.teacher.attention(index)).eval().requires_grad_(False)
            )

    def starting_logits(self, job: Job) -> dict[int, Tensor]:
        """Each layer's share logits while it is aligned."""
        logits = torch.tensor(job.survey.facts["share_logits"])
        is_fitted = self.learns_shares and job.init in taylor.INITS
        return dict(zip(job.teacher.convertible, logits if is_fitted else torch.zeros_like(logits), strict=True))

    def start_mixer(self, job: Job, layer: Capture, generator: torch.Generator) -> tuple[Mixer, Report]:
        mixer, prefix = cast(RelaxedMixer, self.empty_mixer(job, layer.index)), f"{layer.index}."
        weights = {name: job.survey.tensors[prefix + name] for name in mixer.state_dict()}
        weights["share.bias"] = self.starting_logits(job)[layer.index]
        mixer.load_state_dict({name: each.to(layer.device, copy=True) for name, each in weights.items()}, assign=True)
        self.relaxation(job, [mixer], generator, is_polish=False).settle()
        rows = Row.each_of(mixer, layer, max(_START_TOKENS // layer.inputs.shape[1], 1))
        return mixer, start_state(mixer, list(rows), job.init)

    def log_decay(self, mixer: Mixer, layer: Capture) -> Tensor:
        mixer = cast(RelaxedMixer, mixer)
        row = next(Row.each_of(mixer, layer, 1))
        return mixer.writes(row.tokens, row.settings).log_decay.mean((0, 1))

    def relaxation(self, job: Job, mixers: Sequence[Mixer], generator: torch.Generator, is_polish: bool) -> Relaxation:
        # Layers are aligned one by one, and at the usual budget, so that a workspace serves any other.
        trained = {mixer.layer_idx for mixer in mixers}
        others = [logits for index, logits in self.starting_logits(job).items() if index not in trained]
        keep_tokens = self.keep_tokens if is_polish else USUAL_KEEP_TOKENS
        relaxed = cast(Sequence[RelaxedMixer], mixers)
        return SoftChoice(
            relaxed, torch.cat([torch.empty(0), *others]), keep_tokens, is_polish and self.learns_shares, generator
        )

    def select(self, job: Job, text: Calibration, mixers: Mapping[int, Mixer], planned: Selection) -> Selection:
        return planned

    def findings(self, student: HybridGDNForCausalLM, tokenizer: Tokenizer | None) -> Report:
        found: Report = {"shares": head_shares(student.config)}
        return found if tokenizer is None else found | {"passage": marked_passage(student, tokenizer)}

    def summary(self, config: HybridGDNConfig) -> str:
        precision = "unrounded" if self.cache_bits == 16 else f"in {self.cache_bits} bits"
        return (
            f"This language model attends exactly to at least its last {self.window} tokens. Of the older ones, its "
            f"heads keep {config.keep_tokens:.1%} in all, {precision}, and write the rest to a Gated DeltaNet (GDN) "
            "memory that does not grow with the context. `from_pretrained` takes another `keep_tokens`, `cache_bits` "
            "or `window`."
        )

    def layer_map(self, config: HybridGDNConfig) -> str:
        def letter(share: float) -> str:
            return "A" if share == 1 else "." if share == 0 else str(int(10 * share))

        legend = "A digit is the tenths of its old tokens that the head keeps, A is all and a dot none"
        return head_map(config, [list(map(letter, layer)) for layer in head_shares(config)], legend)

    def closing_remark(self, config: HybridGDNConfig) -> str:
        shares = list(itertools.chain.from_iterable(head_shares(config)))
        spread = f"from {min(shares):.0%} to {max(shares):.0%}"
        return f"Its heads keep {spread} of their old tokens, and {config.keep_tokens:.0%} in all."

    def options_to_repeat(self, config: HybridGDNConfig, report: Report) -> dict[str, object]:
        return {"keep_tokens": config.keep_tokens, "cache_bits": config.cache_bits}


def head_map(config: HybridGDNConfig, letters: Sequence[Sequence[str]], legend: str) -> str:
    """In Markdown, from a letter for each head of each layer. A layer that was not converted has none."""
    stock = {FULL: "A", SLIDING: "S"}
    columns = [
        own or [stock.get(layer_type, "R")] * config.num_key_value_heads
        for own, layer_type in zip(letters, config.layer_types, strict=True)
    ]
    grid = code("text", "\n".join(map("".join, zip(*columns, strict=True))))
    legend += ". S is the teacher's own sliding attention" * (SLIDING in config.layer_types)
    legend += ". R is a recurrent layer of the teacher's own" * bool(config.recurrent_layers)
    return f"A row for each key-value head and a column for each layer. {legend}:\n\n{grid}"
