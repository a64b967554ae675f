"""The token-wise layer with every share fixed at 0 or 1, by head or by layer."""

import collections
import dataclasses
import math
import operator
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Self, cast

import torch
from torch import Tensor

from ...model import HybridGDNConfig, HybridGDNForCausalLM
from ...model.cache.layer_types import borrowing_layers
from ...model.checkpoint.files import Report
from ...model.layers.hooks import Keywords
from ...model.layers.mixer import Mixer
from ...model.ops.token_wise.settings import FIXED_LOGIT
from ...model.options import check_choice, parse_share
from ...teachers.wrapping import full_attention_layers
from ...utils.templates import Tokenizer
from ..align.relaxation import Relaxation, RelaxedMixer, SoftChoice
from ..findings import head_shares
from ..job import Job
from ..select.selection import Selection, evenly_spaced
from ..text.calibration import Calibration
from .pure import PureLayers
from .token_wise import TokenWise, head_map

# Below this share of the heads, too few are left to find and copy what stood far back.
_TOO_FEW_HEADS = 1 / 20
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


@dataclass(frozen=True)
class HeadSelection(Selection):
    """The heads to keep, as [layer, key-value head]. Until they are scored, `kept_heads` says only how many.

    Attributes:
        head_scores: For each layer and head, what keeping it is worth in nats per token. None for a sliding layer.
    """

    kept_heads: list[list[int]] = field(default_factory=list)
    head_scores: list[list[float] | None] | None = None

    @classmethod
    def of(cls, policy: str, kept_heads: list[list[int]], config: HybridGDNConfig) -> Self:
        counts = collections.Counter(layer for layer, _ in kept_heads)
        whole = [layer for layer, count in counts.items() if count == config.num_key_value_heads]
        # A layer that lends its keys and one that borrows them must both be converted, or neither.
        return cls(policy, [] if borrowing_layers(config.teacher_config) else whole, kept_heads=kept_heads)

    @property
    def needs_scores(self) -> bool:
        return self.policy == "kl" and bool(self.kept_heads)


class FixedShares(TokenWise):
    """Every head is aligned as one that keeps nothing, so a workspace serves any choice of those that keep all."""

    advice = "Convert without `keep_heads` and `keep`, which stays closer to the teacher in fewer bytes."
    # The later limit has been measured only with learned shares, whose states stand in for fewer tokens.
    far_limit = 2048

    def __init__(self, cache_bits: int | None, window: int | None, policy: str) -> None:
        super().__init__(None, 16 if cache_bits is None else cache_bits, window, "kl")
        self.policy = policy
        self.learns_shares = False

    def kept_heads(self, selection: Selection) -> list[list[int]]:
        """Those that keep every token, in the layers that are converted."""
        return []

    def config_fields(
        self, teacher: HybridGDNConfig, selection: Selection | None, mixers: Mapping[int, Mixer]
    ) -> Keywords:
        layers = full_attention_layers(teacher) if selection is None else selection.converted(teacher)
        kept, heads = [] if selection is None else self.kept_heads(selection), range(teacher.num_key_value_heads)
        logits = {layer: [FIXED_LOGIT if [layer, head] in kept else -FIXED_LOGIT for head in heads] for layer in layers}
        kept_count = sum(layer in logits for layer, _ in kept)
        return self._fields(teacher, logits, kept_count / max(len(layers) * len(heads), 1))

    def starting_logits(self, job: Job) -> dict[int, Tensor]:
        return dict.fromkeys(job.teacher.convertible, torch.full((job.config.num_key_value_heads,), -FIXED_LOGIT))

    def relaxation(self, job: Job, mixers: Sequence[Mixer], generator: torch.Generator, is_polish: bool) -> Relaxation:
        return SoftChoice(cast(Sequence[RelaxedMixer], mixers), torch.empty(0), None, False, generator)

    def selected_mixer(self, mixer: Mixer, selection: Selection) -> Mixer:
        kept = [head for layer, head in self.kept_heads(selection) if layer == mixer.layer_idx]
        cast(RelaxedMixer, mixer).share.bias[kept] = FIXED_LOGIT
        return mixer

    def findings(self, student: HybridGDNForCausalLM, tokenizer: Tokenizer | None) -> Report:
        return {"shares": head_shares(student.config)}


class FixedLayers(FixedShares):
    """`keep` with `window`: some layers stay softmax, and the others see only the window and their state."""

    def __init__(self, keep: float | str | Sequence[int], window: int, policy: str) -> None:
        super().__init__(None, window, policy)
        self.layers = PureLayers(keep, policy)

    def plan_selection(self, teacher: HybridGDNConfig) -> Selection:
        selection = self.layers.plan_selection(teacher)
        if selection.converted(teacher):
            super().plan_selection(teacher)
        return selection

    def select(self, job: Job, text: Calibration, mixers: Mapping[int, Mixer], planned: Selection) -> Selection:
        return self.layers.select(job, text, mixers, planned)

    def summary(self, config: HybridGDNConfig) -> str:
        return f"{self.layers.summary(config)} Those also attend exactly to the last {self.window} tokens."

    def layer_map(self, config: HybridGDNConfig) -> str:
        return self.layers.layer_map(config)

    def closing_remark(self, config: HybridGDNConfig) -> str:
        return self.layers.closing_remark(config)

    def options_to_repeat(self, config: HybridGDNConfig, report: Report) -> dict[str, object]:
        return self.layers.options_to_repeat(config, report)


def _all_heads(config: HybridGDNConfig) -> list[list[int]]:
    return [[layer, head] for layer in full_attention_layers(config) for head in range(config.num_key_value_heads)]


class FixedHeads(FixedShares):
    """`keep_heads`: the heads whose far tokens matter most keep them all, and the others none."""

    def __init__(
        self, keep_heads: float | str | Sequence[Sequence[int]], cache_bits: int | None, window: int | None, policy: str
    ) -> None:
        check_choice("selection for `keep_heads`", policy, ("kl", "uniform"))
        super().__init__(cache_bits, window, policy)
        self.keep_heads = check_keep_heads(keep_heads)

    def kept_heads(self, selection: Selection) -> list[list[int]]:
        return cast(HeadSelection, selection).kept_heads

    def plan_selection(self, teacher: HybridGDNConfig) -> Selection:
        super().plan_selection(teacher)
        layers, candidates = full_attention_layers(teacher), _all_heads(teacher)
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
        if len(kept) < _TOO_FEW_HEADS * (total := len(candidates)):
            warnings.warn(
                f"This keeps {len(kept)} of the teacher's {total} heads ({len(kept) / total:.1%}), which is too few to "
                f"recall what has left the window of {self.window}. keep_heads=0.125 keeps {total // 8}.",
                stacklevel=5,
            )
        return HeadSelection.of(policy, kept, teacher)

    def config_fields(
        self, teacher: HybridGDNConfig, selection: Selection | None, mixers: Mapping[int, Mixer]
    ) -> Keywords:
        kept_heads = [] if selection is None else self.kept_heads(selection)
        return super().config_fields(teacher, selection, mixers) | {"kept_heads": kept_heads}

    def select(self, job: Job, text: Calibration, mixers: Mapping[int, Mixer], planned: Selection) -> Selection:
        costs = dict(zip(job.teacher.convertible, job.survey.facts["costs"], strict=True))
        ranked = sorted(_all_heads(job.config), key=lambda pair: -costs[pair[0]][pair[1]])
        selection = HeadSelection.of("kl", sorted(ranked[: len(self.kept_heads(planned))]), job.config)
        return dataclasses.replace(selection, head_scores=list(map(costs.get, range(job.config.num_hidden_layers))))

    def summary(self, config: HybridGDNConfig) -> str:
        return (
            f"Of this language model's {len(_all_heads(config))} full-attention key-value heads, "
            f"{len(config.kept_heads or [])} still see every token. The others attend to the last {self.window} "
            "tokens, and hold the rest in a Gated DeltaNet (GDN) memory that does not grow with the context."
        )

    def layer_map(self, config: HybridGDNConfig) -> str:
        heads = range(config.num_key_value_heads)
        letters = [
            []
            if layer not in config.converted_layers
            else ["A" if head in config.kept_heads_in(layer) else "." for head in heads]
            for layer in range(config.num_hidden_layers)
        ]
        return head_map(config, letters, "A is full attention, and a dot is a window with a memory")

    def closing_remark(self, config: HybridGDNConfig) -> str:
        heads = ", ".join(f"{layer}:{head}" for layer, head in config.kept_heads or [])
        return f"Kept heads, as layer:head: {heads or 'none'}."

    def options_to_repeat(self, config: HybridGDNConfig, report: Report) -> dict[str, object]:
        bits = {} if self.cache_bits == 16 else {"cache_bits": self.cache_bits}
        if report["selection"]["policy"] == "list":
            return {"keep_heads": config.kept_heads, **bits}
        return {"keep_heads": f"{len(config.kept_heads or [])}/{len(_all_heads(config))}", **bits}
