"""Trains the seeds of one cell side by side."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ...training.stepping import Stepper, check_steps, conversion_state
from .cells import Cell
from .model import RecallModel
from .task import noisy_recall

VALIDATION_BATCHES, CHECKS = 8, 20
_STEPS_OF_DATA = 50
# A seed s starts the weights from s, and the sequences from s + 2^31.
_VALIDATION_SEED = 2**30


def next_token_loss(model: nn.Module, tokens: Tensor) -> Tensor:
    losses = F.cross_entropy(model(tokens[:, :-1]).flatten(0, 1), tokens[:, 1:].flatten(), reduction="none")
    return losses.mean()


def accuracy(model: nn.Module, tokens: Tensor, scored: Tensor, batch_size: int) -> float:
    """Of the values whose key came before, the percentage that the model predicts."""
    predicted = torch.cat([model(batch[:, :-1]).argmax(-1) for batch in tokens.split(batch_size)])
    return 100 * float(((predicted == tokens[:, 1:]) & scored[:, 1:]).sum() / scored.sum())


class _Run:
    """One seed. It fixes the starting weights and the sequences, whatever the memory and the read."""

    def __init__(
        self, cell: Cell, seed: int, device: torch.device, loss: Callable[[nn.Module, Tensor], Tensor]
    ) -> None:
        torch.default_generator.manual_seed(seed)
        self.cell, self.model = cell, RecallModel(cell.vocab, cell.memory, cell.readout).to(device)
        self.generator = torch.Generator(device).manual_seed(seed + 2**31)
        self.tokens = torch.empty(_STEPS_OF_DATA, cell.batch_size, cell.length, dtype=torch.long, device=device)
        model, tokens, step = self.model, self.tokens, torch.arange(cell.steps)
        self.stepper = Stepper(
            lambda place: loss(model, tokens.index_select(0, place)[0]),
            dict.fromkeys(model.parameters(), cell.learning_rate),
            step[:, None] % _STEPS_OF_DATA,
            0.5 + 0.5 * torch.cos(math.pi * step / cell.steps),
            betas=(0.9, 0.999),
            weight_decay=0.01,
        )
        self.curve: list[tuple[int, float]] = []

    def step(self) -> None:
        if self.stepper.taken % _STEPS_OF_DATA == 0:
            fresh, _ = noisy_recall(self.tokens[..., 0].numel(), self.cell.vocab, self.cell.length, self.generator)
            self.stepper.wait()
            self.tokens.copy_(fresh.view_as(self.tokens))
        self.stepper.step()

    def check(self, tokens: Tensor, scored: Tensor) -> None:
        self.stepper.wait()
        self.curve.append((self.stepper.taken, round(accuracy(self.model, tokens, scored, self.cell.batch_size), 2)))


def train_seeds(
    cell: Cell,
    seeds: Sequence[int],
    device: torch.device,
    compiled: bool = False,
    progress: Callable[[int], object] = lambda steps: None,
) -> list[dict[str, Any]]:
    """For each seed, its final `accuracy` and its `curve` of (step, accuracy), on one fixed validation set."""
    generator, count = torch.Generator().manual_seed(_VALIDATION_SEED), VALIDATION_BATCHES * cell.batch_size
    validation = [x.to(device) for x in noisy_recall(count, cell.vocab, cell.length, generator)]
    checks = check_steps(cell.steps, CHECKS)
    loss = torch.compile(next_token_loss, dynamic=False) if compiled else next_token_loss
    # Each cell is a graph of its own.
    with conversion_state(device), torch._dynamo.config.patch(recompile_limit=256):
        runs = [_Run(cell, seed, device, loss) for seed in seeds]
        for step in range(1, cell.steps + 1):
            for run in runs:
                run.step()
            for run in runs if step in checks else ():
                run.check(*validation)
            progress(len(runs))
        for run in runs:
            run.stepper.close()
    return [
        {"seed": seed, "accuracy": run.curve[-1][1], "curve": run.curve} for seed, run in zip(seeds, runs, strict=True)
    ]
