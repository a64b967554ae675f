"""Pure Gated DeltaNet layers in place of whole attention layers."""

import math
import operator
from collections.abc import Mapping, Sequence
from typing import cast

import torch
from torch import Tensor
from transformers import PreTrainedModel

from ...model import HybridGDNConfig
from ...model.checkpoint.files import Report
from ...model.layers.gated_delta_net import GatedDeltaNet
from ...model.layers.mixer import Mixer
from ...model.options import parse_share
from ...teachers.capture import Capture
from ...teachers.loading import refusal
from ...teachers.wrapping import full_attention_layers
from ...training.workspace import Result
from ...utils.markdown import code
from ...utils.templates import Tokenizer
from ..job import PROBES, Job
from ..recipe import Recipe
from ..select.layers import highest, score_layers
from ..select.selection import Selection, evenly_spaced
from ..start.pure import condition_layer, start_layer
from ..text.calibration import Calibration, write_calibration
from .base import Method

_KEEP = "`keep` is a share from 0 to 1, such as 0.25, 25% or 1/4, or a list of layer indices, such as [0, 16]"


def check_keep(keep: float | str | Sequence[int]) -> float | list[int]:
    """A share, or sorted layer indices."""
    if (share := parse_share(keep)) is not None:
        if not 0 <= share <= 1:
            raise ValueError(f"{_KEEP}, not {keep}.")
        return share
    if isinstance(keep, str):
        raise ValueError(f"{_KEEP}, not {keep!r}.")
    try:
        layers = [operator.index(index) for index in keep]  # type: ignore[union-attr]
    except TypeError:
        raise ValueError(f"{_KEEP}, not {keep!r}.") from None
    if len(set(layers)) < len(layers) or min(layers, default=0) < 0:
        raise ValueError(f"`keep` lists each layer once, counting from 0, not {layers}.")
    return sorted(layers)


def kept_count(share: float, layers: int) -> int:
    """How many of `layers` stay softmax. A share is rounded up."""
    return math.ceil(round(share * layers, 9))


class PureLayers(Method):
    """Taylor-Calibrate as published (Zhou et al., arXiv 2606.16429).

    A share of the layers stay softmax. Each of the others becomes a GDN layer, started from its own projections.
    """

    def __init__(self, keep: float | str | Sequence[int], policy: str) -> None:
        self.keep = check_keep(keep)
        self.policy = policy

    def plan_selection(self, teacher: HybridGDNConfig) -> Selection:
        candidates = full_attention_layers(teacher)
        if teacher.recurrent_layers and self.keep != 1:
            raise ValueError("This teacher is a hybrid already, and needs all its attention layers. Leave `keep` out.")
        if teacher.kv_sharing_modes is not None and self.keep != 1:
            raise ValueError("This teacher's layers can share their keys and values. Leave `keep` out.")
        if not candidates and self.keep != 1:
            reason = f"all its layers slide over {teacher.sliding_window:,} tokens, so its cache is bounded already"
            raise refusal(teacher.teacher_model_type, reason)
        if not isinstance(self.keep, list):
            places = evenly_spaced(len(candidates), kept_count(self.keep, len(candidates)))
            return Selection(self.policy, [candidates[place] for place in places])
        if self.keep and self.keep[-1] >= teacher.num_hidden_layers:
            last = teacher.num_hidden_layers - 1
            raise ValueError(f"`keep` names layer {self.keep[-1]}, but the teacher's layers are 0 to {last}.")
        return Selection("list", self.keep)

    def write_text(
        self,
        model: PreTrainedModel,
        tokenizer: Tokenizer | None,
        recipe: Recipe,
        generator: torch.Generator,
        progress: bool,
    ) -> Calibration:
        return write_calibration(model, tokenizer, recipe, generator, progress)

    def empty_mixer(self, job: Job, index: int) -> Mixer:
        with torch.device("meta"):
            return GatedDeltaNet(job.config, index).eval().requires_grad_(False)

    def start_mixer(self, job: Job, layer: Capture, generator: torch.Generator) -> tuple[Mixer, Report]:
        mixer = cast(GatedDeltaNet, self.empty_mixer(job, layer.index))
        return mixer, start_layer(mixer, layer, job.init, job.recipe.paper, generator)

    def condition(self, mixer: Mixer, layer: Capture) -> None:
        condition_layer(cast(GatedDeltaNet, mixer), layer)

    def log_decay(self, mixer: Mixer, layer: Capture) -> Tensor:
        return mixer.decay_bias(cast(GatedDeltaNet, mixer).a_proj(layer.sample())).mean((0, 1))

    def select(self, job: Job, text: Calibration, mixers: Mapping[int, Mixer], planned: Selection) -> Selection:
        context = job.config.max_position_embeddings

        def compute() -> Result:
            ids = text.recall_text(context, job.random(PROBES)) if self.policy == "kl" else text.probe_text(context)
            with job.progress("Ranking layers", job.config.num_hidden_layers) as progress:
                return Result({}, score_layers(self.policy, job.teacher, mixers, ids, progress))

        scores = job.workspace.once(f"scores-{self.policy}", compute, job.ranks).facts
        return Selection(self.policy, highest(scores, len(planned.kept)), scores)

    def summary(self, config: HybridGDNConfig) -> str:
        count = config.num_hidden_layers
        return (
            f"Of this language model's {count} layers, {count - len(config.kept_layers)} are Gated DeltaNet (GDN), "
            "whose memory does not grow with the context."
        )

    def layer_map(self, config: HybridGDNConfig) -> str:
        letters = "".join("A" if i in config.kept_layers else "G" for i in range(config.num_hidden_layers))
        return f"Layers from first to last, with A for attention and G for GDN:\n\n{code('text', letters)}"

    def closing_remark(self, config: HybridGDNConfig) -> str:
        return (
            f"Softmax layers: {config.kept_layers}.\n"
            "Without --keep, a student stays far closer to its teacher, with a smaller cache."
        )

    def options_to_repeat(self, config: HybridGDNConfig, report: Report) -> dict[str, object]:
        kept, candidates = report["selection"]["kept"], max(len(full_attention_layers(config)), 1)
        if report["selection"]["policy"] == "list":
            return {"keep": kept}
        # The roundest share that gives as many layers.
        shares = (math.floor(len(kept) / candidates * scale + 1e-9) / scale for scale in (4, 20, 100, 10_000))
        return {"keep": next(share for share in shares if kept_count(share, candidates) == len(kept))}
