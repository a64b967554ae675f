"""A frozen teacher in which only some key-value heads keep their whole cache."""

import dataclasses
import math
import operator
import warnings
from collections.abc import Mapping, Sequence
from typing import Any, cast

import torch
from transformers import PreTrainedModel

from ...model import HybridGDNConfig
from ...model.checkpoint.files import Report
from ...model.choices import check_choice
from ...model.layers.headwise import HeadwiseMemory
from ...model.layers.hooks import Keywords
from ...model.layers.mixer import Mixer
from ...teachers.capture import Capture
from ...teachers.loading import refusal
from ...teachers.wrapping import full_attention_layers, placed
from ...training.workspace import Result
from ...utils.markdown import code
from ...utils.quantities import parse_share
from ...utils.templates import Tokenizer
from ..align.polish import polish_plan
from ..end_to_end import EndToEnd
from ..job import PROBES, Job
from ..recipe import Recipe
from ..select.heads import GatedStudent, HeadSelection, choose_heads
from ..select.selection import Selection, evenly_spaced
from ..start.memory import start_memory, without_heads
from ..text.calibration import Calibration
from ..text.long_rows import add_lookups, write_head_text
from .base import Method

_USUAL_WINDOW, _SHORTEST_ROW = 256, 16
# Below this share of the heads, too few are left to find and copy what stood far back.
_TOO_FEW_HEADS = 1 / 20
# How many tokens of a row must lie beyond the window for the memory to learn anything.
_BEYOND_THE_WINDOW = 4
# A memory has few weights, so it reads this many tokens again. Their activations then stay on the device even at 8B.
_MEMORY_TOKENS = 28 * 4096
_KEEP_HEADS = (
    "`keep_heads` is a share from 0 to 1, such as 0.125, 12.5% or 1/8, or a list of (layer, head) pairs, such as "
    "[(7, 2), (8, 0)]"
)


def check_keep_heads(keep_heads: Any) -> float | list[list[int]]:
    """A share, or sorted [layer, head] pairs."""
    if (share := parse_share(keep_heads)) is not None:
        if not 0 <= share <= 1:
            raise ValueError(f"{_KEEP_HEADS}, not {keep_heads}.")
        return share
    try:
        pairs = [(operator.index(layer), operator.index(head)) for layer, head in keep_heads]
    except (TypeError, ValueError):
        raise ValueError(f"{_KEEP_HEADS}, not {keep_heads!r}.") from None
    if len(set(pairs)) < len(pairs):
        raise ValueError(f"`keep_heads` lists each head once, not {pairs}.")
    return [list(pair) for pair in sorted(pairs)]


def _head_count(config: HybridGDNConfig) -> int:
    return len(full_attention_layers(config)) * config.num_key_value_heads


class HeadWise(Method):
    """The heads that recall see every token. The others attend to a window, and to a GDN state for the rest."""

    window: int
    recipes = {"quick": "quick_heads", "standard": "standard_heads"}
    needs_whole_teacher = True
    tunes_kernels = False
    advice = "Convert with a larger `keep_heads` or `window`, or distil this student's memory."
    export_obstacle = "it is head-wise, which no stock architecture is. vLLM and `hybrid-gdn serve` run it as it is"
    limits = ("Its window cannot be exported. vLLM serves it once hf-hybrid-gdn is installed.",)

    def __init__(self, keep_heads: float | str | Sequence[Sequence[int]], policy: str, window: int | None) -> None:
        self.keep_heads = check_keep_heads(keep_heads)
        check_choice("selection for `keep_heads`", policy, ("kl", "uniform"))
        self.policy = policy
        self.window = window or _USUAL_WINDOW

    def fitted_recipe(self, recipe: Recipe) -> Recipe:
        return dataclasses.replace(recipe, sequence_length=max(recipe.sequence_length, 2 * self.window, _SHORTEST_ROW))

    def exact_tokens(self, config: HybridGDNConfig) -> int:
        return self.window + config.window_sinks

    def shortest_row(self, config: HybridGDNConfig) -> int:
        return self.exact_tokens(config) + _BEYOND_THE_WINDOW

    def aligned_rows(self, recipe: Recipe, length: int) -> int:
        return min(super().aligned_rows(recipe, length), max(min(_MEMORY_TOKENS, recipe.tokens // 2) // length, 4))

    def plan_selection(self, teacher: HybridGDNConfig) -> Selection:
        layers = full_attention_layers(teacher)
        if not layers:
            reason = f"All slide over {teacher.sliding_window:,} tokens, so its cache is bounded"
            raise refusal(teacher.teacher_model_type, f"it has no full-attention layer. {reason}")
        candidates = [[layer, head] for layer in layers for head in range(teacher.num_key_value_heads)]
        if isinstance(self.keep_heads, list):
            policy, kept = "list", self.keep_heads
        else:
            count = math.floor(round(self.keep_heads * len(candidates), 9))
            policy, kept = self.policy, [candidates[place] for place in evenly_spaced(len(candidates), count)]
        for layer, head in kept:
            if [layer, head] not in candidates:
                raise ValueError(
                    f"`keep_heads` names head {head} of layer {layer}, but the teacher's key-value heads are 0 to "
                    f"{teacher.num_key_value_heads - 1} and its full-attention layers are {layers}."
                )
        total = len(candidates)
        if len(kept) < total and self.shortest_row(teacher) > teacher.max_position_embeddings:
            raise ValueError(
                f"A window of {self.window:,} tokens leaves the memory nothing to hold: the teacher's context is "
                f"{teacher.max_position_embeddings:,}. Give a shorter `window`."
            )
        if len(kept) < _TOO_FEW_HEADS * total:
            warnings.warn(
                f"This keeps {len(kept)} of the teacher's {total} heads ({len(kept) / total:.1%}), which is too few to "
                f"recall what has left the window of {self.window}. keep_heads=0.125 keeps {total // 8}.",
                stacklevel=5,
            )
        return HeadSelection.of(policy, kept, teacher)

    def config_fields(self, selection: Selection | None) -> Keywords:
        # While they are aligned, memories serve every head.
        kept_heads = [] if selection is None else cast(HeadSelection, selection).kept_heads
        return {"window": self.window, "kept_heads": kept_heads}

    def write_text(
        self,
        model: PreTrainedModel,
        tokenizer: Tokenizer | None,
        recipe: Recipe,
        generator: torch.Generator,
        progress: bool,
    ) -> Calibration:
        return write_head_text(model, tokenizer, recipe, generator, progress)

    def prepare_text(
        self, text: Calibration, tokenizer: Tokenizer | None, recipe: Recipe, generator: torch.Generator
    ) -> Calibration:
        return add_lookups(text, tokenizer, recipe, generator)

    def start_mixer(self, job: Job, layer: Capture, generator: torch.Generator) -> tuple[Mixer, Report]:
        # The regression for the far score needs several times as many tokens as the input has channels.
        return start_memory(job.config, layer, job.init, layer.sample(4 * job.config.hidden_size))

    def select(self, job: Job, text: Calibration, mixers: Mapping[int, Mixer], planned: Selection) -> Selection:
        recipe, teacher, count = job.recipe, job.teacher, len(cast(HeadSelection, planned).kept_heads)

        def compute() -> Result:
            memories = {index: placed(mixer, teacher.device, torch.float32) for index, mixer in mixers.items()}
            one_row = dataclasses.replace(recipe, polish_batch_size=1, polish_length=text.length)
            recompute = polish_plan(teacher, memories, text, one_row) != "keep"
            student = GatedStudent(EndToEnd(teacher, recompute), memories)
            generator = job.random(PROBES)
            rows = text.long_rows(recipe.ranking_steps + recipe.gate_steps, 1, generator)
            held_out = text.planted(text.ids[: text.held_out], generator)
            with job.progress("Choosing heads", len(rows)) as progress:
                selection = choose_heads(student, rows, held_out, count, recipe.ranking_steps, generator, progress)
            return Result({}, dataclasses.asdict(selection))

        return HeadSelection(**job.workspace.once(f"heads-{count}", compute, job.ranks).facts)

    def selected_mixer(self, mixer: Mixer, selection: Selection) -> Mixer:
        kept = [head for layer, head in cast(HeadSelection, selection).kept_heads if layer == mixer.layer_idx]
        return without_heads(cast(HeadwiseMemory, mixer), kept)

    def summary(self, config: HybridGDNConfig) -> str:
        return (
            f"Of this language model's {_head_count(config)} full-attention key-value heads, "
            f"{len(config.kept_heads or [])} still see every token. The others attend to the last {self.window} "
            "tokens, and hold the rest in a Gated DeltaNet (GDN) memory that does not grow with the context."
        )

    def layer_map(self, config: HybridGDNConfig) -> str:
        candidates = full_attention_layers(config)

        def letter(layer: int, head: int) -> str:
            return "A" if head in config.kept_heads_in(layer) else "." if layer in candidates else "S"

        layers = range(config.num_hidden_layers)
        rows = ["".join(letter(layer, head) for layer in layers) for head in range(config.num_key_value_heads)]
        legend = "A is full attention, a dot is a window with a memory, and S is the teacher's own sliding attention"
        grid = code("text", "\n".join(rows))
        return f"A row for each key-value head and a column for each layer. {legend}:\n\n{grid}"

    def closing_remark(self, config: HybridGDNConfig) -> str:
        heads = ", ".join(f"{layer}:{head}" for layer, head in config.kept_heads or [])
        return f"Kept heads, as layer:head: {heads or 'none'}."

    def options_to_repeat(self, config: HybridGDNConfig, report: Report) -> dict[str, object]:
        if report["selection"]["policy"] == "list":
            return {"keep_heads": config.kept_heads}
        return {"keep_heads": f"{len(config.kept_heads or [])}/{_head_count(config)}"}
