"""Alignment: each GDN layer learns to give its attention layer's output, on the teacher's own input."""

import math
from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from ...model.checkpoint.files import Report
from ...model.layers.mixer import Mixer
from ...teachers.capture import Capture, rows_per_pass
from ...training.rates import by_parameter, paper_rates, relative_rates, rms
from ...training.stepping import Stepper, batch_order, check_steps, sharing_cores, warm_up_then_decay
from ..end_to_end import stand_in
from ..recipe import Recipe
from .relaxation import Relaxation

_CHECKS = 4
# A layer has diverged if it ends with so many times its first error, and with this share of its output besides.
_DIVERGED, _NEGLIGIBLE = 1.5, 0.02


def held_out_error(mixer: Mixer, layer: Capture) -> float:
    """The squared error on the held-out rows, as a share of the teacher's squared output. Infinite if not finite."""
    x, y = (rows[: layer.held_out].to(layer.device) for rows in (layer.inputs, layer.outputs))
    y = y.float()
    attention = stand_in(layer.block, mixer)
    parts = [attention(rows, **layer.positions) for rows in x.split(rows_per_pass(x.device, x.shape[1]))]
    error = float(F.mse_loss(torch.cat(parts).float(), y) / y.square().mean().clamp_min(1e-30))
    return error if math.isfinite(error) else math.inf


def _snapshot(mixer: Mixer) -> dict[str, Tensor]:
    return {name: tensor.clone() for name, tensor in mixer.state_dict().items()}


class Alignment:
    """Trains one layer in place, and sees to it that it ends no worse on held-out text than it has been.

    Args:
        condition: Moves the mixer to where a short run goes furthest. The paper's recipe goes without.
    """

    def __init__(
        self,
        mixer: Mixer,
        layer: Capture,
        recipe: Recipe,
        generator: torch.Generator,
        condition: Callable[[Mixer, Capture], None],
        relaxation: Relaxation,
    ) -> None:
        self.mixer = mixer
        self.layer = layer
        self.paper = recipe.paper
        self.relaxation = relaxation
        self.error_before = self.best_error = self.last_error = held_out_error(mixer, layer)
        self.best = _snapshot(mixer)
        order = batch_order(layer.held_out, len(layer.inputs), recipe.steps, recipe.batch_size, generator)
        self.order = order
        self.pairs = [layer.inputs, layer.outputs]
        if layer.spilled:  # the device holds only the rows of the step in hand
            self.pairs = [rows[order[0]].to(layer.device) for rows in self.pairs]
            order = torch.arange(order.shape[1]).expand_as(order)
        if recipe.paper:
            self.rates = paper_rates(mixer, recipe.projection_rate, recipe.gate_rate)
            self.unit = 1.0
            self.fittest = _snapshot(mixer)
            self.lowest_loss = torch.tensor(math.inf, device=layer.device)
            rates = by_parameter(mixer, self.rates)
            self.stepper = Stepper(self._loss, rates, order, torch.ones(recipe.steps), (0.9, 0.999), 0.01)
        else:
            x = layer.sample()
            condition(mixer, layer)
            self.rates = relative_rates(mixer, x, recipe.projection_rate, recipe.gate_rate)
            self.unit = max(float(rms(layer.outputs[: layer.held_out].to(layer.device))) ** 2, 1e-30)
            self.stepper = Stepper(self._loss, by_parameter(mixer, self.rates), order, warm_up_then_decay(recipe.steps))

    def _loss(self, rows: Tensor) -> Tensor:
        self.relaxation.draw()
        x, y = (each.index_select(0, rows) for each in self.pairs)
        output = stand_in(self.layer.block, self.mixer)(x, **self.layer.positions)
        loss = F.mse_loss(output.float(), y.float()) / self.unit
        if self.paper:  # the paper keeps the step with the lowest training loss
            better = loss.detach() < self.lowest_loss
            self.lowest_loss.copy_(loss.detach().where(better, self.lowest_loss))
            for name in self.rates:
                torch.where(better, self.mixer.get_parameter(name).detach(), self.fittest[name], out=self.fittest[name])
        return loss

    def step(self) -> None:
        if self.layer.spilled:
            rows = self.order[self.stepper.taken]
            batch = [
                each.index_select(0, rows).to(self.layer.device) for each in (self.layer.inputs, self.layer.outputs)
            ]
            self.stepper.wait()  # the step before ran during that copy
            for held, new in zip(self.pairs, batch, strict=True):
                held.copy_(new)
        self.stepper.step()

    def check(self) -> float:
        self.stepper.wait()
        error = self.last_error = held_out_error(self.mixer, self.layer)
        if error < self.best_error:
            self.best_error, self.best = error, _snapshot(self.mixer)
        return error

    def finish(self) -> Report:
        self.stepper.close()
        self.relaxation.settle()
        self.mixer.load_state_dict(self.fittest if self.paper and self.last_error <= self.error_before else self.best)
        # A layer that started well may end a little worse by chance, which is no cause for a warning.
        diverged = self.last_error > _DIVERGED * self.error_before + _NEGLIGIBLE
        after = held_out_error(self.mixer, self.layer) if self.paper else self.best_error
        del self.stepper  # it refers back to this object, which would keep the activations alive
        return {"error_before": self.error_before, "error_after": after, "diverged": diverged}


def align(
    alignments: Sequence[Alignment], steps: int, progress: Callable[[int], object], workers: int = 1
) -> list[Report]:
    """Run the alignments side by side, on `workers` threads, and return each one's errors."""
    checks = check_steps(steps, _CHECKS)
    with sharing_cores(workers) as each:
        for step in range(1, steps + 1):
            list(each(Alignment.step, alignments))
            if step in checks:
                list(each(Alignment.check, alignments))
            progress(len(alignments))
    return [alignment.finish() for alignment in alignments]
