"""GDN layers that also attend exactly to a window."""

import dataclasses
import warnings
from collections.abc import Sequence
from typing import cast

import torch
from torch import Tensor

from ...model import HybridGDNConfig
from ...model.cache.memory import LayerMemory
from ...model.checkpoint.files import Report
from ...model.layers.mixer import Mixer
from ...model.layers.window import WindowedGatedDeltaNet
from ...model.ops.layout import TokenLayout
from ...teachers.capture import Capture
from ...training.rates import rms
from ...utils.templates import Tokenizer
from ..job import Job
from ..recipe import Recipe
from ..start import taylor
from ..start.projections import copied_projections, least_squares
from ..start.replacement import (
    OPEN_GATE,
    gate_unit,
    head_report,
    load_copy,
    open_output_gate,
    per_query_head,
    start_gates,
)
from ..start.statistics import head_statistics
from ..text.calibration import Calibration
from .pure import PureLayers

_FAR_HANDICAP = 2.0


def _score_the_far_past_low(mixer: WindowedGatedDeltaNet, layer: Capture, x: Tensor) -> None:
    """Start the state's score a little below the window's, so that the layer begins close to the window alone."""
    heads = layer.block.tap(x.to(layer.inputs.dtype))
    rope = layer.positions["position_embeddings"]
    with torch.autocast(x.device.type, layer.inputs.dtype, enabled=layer.inputs.dtype != x.dtype):
        branches = mixer.branches(mixer.a_proj(x), mixer.b_proj(x), heads, rope, TokenLayout(), LayerMemory(None, 0))
    beyond = slice(mixer.window + mixer.sinks, None)
    x, log_mass = x[:, beyond], branches.log_mass[:, beyond]
    if log_mass.numel():
        mixer.far_proj.weight.copy_(least_squares(x - x.mean((0, 1)), log_mass, 1e-2))
        mixer.far_proj.bias.copy_((log_mass - mixer.far_proj(x)).mean((0, 1)) - _FAR_HANDICAP)


class WindowLayers(PureLayers):
    """As `PureLayers`, but a layer keeps its attention for the last `window` tokens, and its state takes the rest."""

    window: int
    export_obstacle = "its GDN layers have a window. vLLM and `hybrid-gdn serve` run it as it is"
    limits = ("Its window cannot be exported. vLLM serves it once hf-hybrid-gdn is installed.",)

    def __init__(self, keep: float | str | Sequence[int] | None, policy: str, window: int) -> None:
        super().__init__(keep, policy)
        self.window = window

    def fitted_recipe(self, recipe: Recipe) -> Recipe:
        return dataclasses.replace(recipe, sequence_length=max(recipe.sequence_length, 2 * self.window))

    def prepare_text(
        self, text: Calibration, tokenizer: Tokenizer | None, recipe: Recipe, generator: torch.Generator
    ) -> Calibration:
        if recipe.steps and text.length <= self.window + HybridGDNConfig.window_sinks:
            warnings.warn(
                f"The calibration rows have {text.length} tokens, and none leaves the window of {self.window}, "
                "so the GDN state cannot be trained. Give longer rows, or a shorter `window`.",
                stacklevel=5,
            )
        return text

    def start_mixer(self, job: Job, layer: Capture, generator: torch.Generator) -> tuple[Mixer, Report]:
        x = layer.sample()
        unit = gate_unit(x, job.recipe.paper)
        mixer = cast(WindowedGatedDeltaNet, job.empty_mixer(layer.index))
        load_copy(mixer, layer.block.module.self_attn.state_dict(), unit, generator)
        heads = head_statistics(layer.block.tap(x.to(layer.inputs.dtype)))
        if job.init in taylor.INITS:
            start_gates(mixer, heads, unit)
            # The window shares W_v, which must stay the teacher's, so the values are not scaled.
            values = per_query_head(copied_projections(layer.block, x)[2], mixer)
            mixer.g_proj.weight.copy_(taylor.output_gate_scale(heads.context, x @ values.T) * values)
        mixer.g_proj.weight.mul_(taylor.GATE_FACTOR.get(job.init, 1.0))
        _score_the_far_past_low(mixer, layer, x)
        return mixer, head_report(heads, torch.ones_like(heads.entropy))

    def condition(self, mixer: Mixer, layer: Capture) -> None:
        """Open the output gate, and size the read, which stands for an average of values."""
        mixer, x = cast(WindowedGatedDeltaNet, mixer), layer.sample()
        open_output_gate(mixer, x)
        mixer.norm.weight.mul_(0.5 * rms(layer.block.tap(x.to(layer.inputs.dtype)).value) / OPEN_GATE)

    def summary(self, config: HybridGDNConfig) -> str:
        return f"{super().summary(config)} Those also attend exactly to the last {self.window} tokens."
