"""Pure Gated DeltaNet layers in place of whole attention layers."""

import math
import operator
from collections.abc import Mapping, Sequence
from typing import cast

import torch
import torch.nn.functional as F
from transformers import PreTrainedModel

from ...model import HybridGDNConfig
from ...model.cache.memory import LayerMemory
from ...model.checkpoint.files import Report
from ...model.layers.adoption import output_projection
from ...model.layers.gated_delta_net import GatedDeltaNet
from ...model.layers.mixer import Mixer
from ...model.ops.layout import TokenLayout
from ...teachers.capture import Capture
from ...teachers.loading import refusal
from ...teachers.wrapping import full_attention_layers
from ...training.rates import rms
from ...training.workspace import Result
from ...utils.markdown import code
from ...utils.quantities import parse_share
from ...utils.templates import Tokenizer
from ..job import PROBES, Job
from ..recipe import Recipe
from ..select.layers import highest, score_layers
from ..select.selection import Selection, evenly_spaced
from ..start import taylor
from ..start.projections import copied_projections, folded_projections
from ..start.replacement import gate_unit, head_report, load_copy, open_output_gate, per_query_head, start_gates
from ..start.statistics import head_statistics
from ..text.calibration import Calibration, write_calibration
from .base import Method

_USUAL_KEEP = 0.25
_LINEAR_RANGE = 0.1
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

    def __init__(self, keep: float | str | Sequence[int] | None, policy: str) -> None:
        self.keep = _USUAL_KEEP if keep is None else check_keep(keep)
        self.policy = policy

    def plan_selection(self, teacher: HybridGDNConfig) -> Selection:
        candidates = full_attention_layers(teacher)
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

    def start_mixer(self, job: Job, layer: Capture, generator: torch.Generator) -> tuple[Mixer, Report]:
        x = layer.sample()
        unit = gate_unit(x, job.recipe.paper)
        mixer = cast(GatedDeltaNet, job.empty_mixer(layer.index))
        projections = (copied_projections if job.recipe.paper else folded_projections)(layer.block, x)
        copied = {
            f"{name}_proj.weight": per_query_head(each, mixer) for name, each in zip("qkv", projections, strict=True)
        }
        copied["o_proj.weight"] = output_projection(layer.block.module.self_attn).weight
        load_copy(mixer, copied, unit, generator)

        heads = head_statistics(layer.block.tap(x.to(layer.inputs.dtype)))
        value_scale = torch.ones_like(heads.entropy)
        if job.init in taylor.INITS:
            start_gates(mixer, heads, unit)
            read = mixer.read(x, TokenLayout(), LayerMemory(None, 0)) * math.sqrt(mixer.head_dim)
            value_scale = taylor.value_scale(heads.context, read)
            values = mixer.v_proj.weight.mul_(value_scale.repeat_interleave(mixer.head_dim)[:, None])
            mixer.g_proj.weight.copy_(taylor.output_gate_scale(heads.context, x @ values.T) * values)
        mixer.g_proj.weight.mul_(taylor.GATE_FACTOR.get(job.init, 1.0))
        return mixer, head_report(heads, value_scale)

    def condition(self, mixer: Mixer, layer: Capture) -> None:
        """Open the output gate, make SiLU nearly linear, and fit the output's size."""
        mixer, x = cast(GatedDeltaNet, mixer), layer.sample()
        open_output_gate(mixer, x)
        # Each of the three is normalised further on, so its size only decides how much SiLU bends it.
        for projection in (mixer.q_proj, mixer.k_proj, mixer.v_proj):
            projection.weight.mul_(_LINEAR_RANGE / rms(projection(x)).clamp_min(1e-12))
        output = mixer(x)
        target = layer.outputs[layer.held_out :][: len(x)].to(x.device).float()
        likeness = F.cosine_similarity(output.flatten(), target.flatten(), dim=0).clamp_min(0.1)
        mixer.norm.weight.mul_(likeness * rms(target) / rms(output).clamp_min(1e-12))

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
            "A head-wise student stays closer to its teacher with a smaller cache: --keep-heads 1/8."
        )

    def options_to_repeat(self, config: HybridGDNConfig, report: Report) -> dict[str, object]:
        kept, candidates = report["selection"]["kept"], max(len(full_attention_layers(config)), 1)
        if report["selection"]["policy"] == "list":
            return {"keep": kept}
        # The roundest share that gives as many layers.
        shares = (math.floor(len(kept) / candidates * scale + 1e-9) / scale for scale in (4, 20, 100, 10_000))
        return {"keep": next(share for share in shares if kept_count(share, candidates) == len(kept))}
