"""The kinds of row that take turns in the polish.

Long rows teach a memory what holds far out, short ones what holds in a chat that has only just begun, and rows with a
gap how to recall across the teacher's context.
"""

from collections.abc import Callable, Mapping
from typing import TypeAlias

import torch
from torch import Tensor

from ...model import HybridGDNConfig
from ...model.modeling_hybrid_gdn import mixer_class
from ..end_to_end import EndToEnd, StandIn
from ..recipe import Recipe
from ..text.calibration import Calibration
from .gaps import GapLoss

# The loss in a round, given the round's number as a tensor [1] on the device.
Turn: TypeAlias = Callable[[Tensor], Tensor]


def rows_joined(config: HybridGDNConfig, text: Calibration, recipe: Recipe) -> int:
    """How many rows of the text make a long one."""
    return max(min(recipe.polish_length, config.max_position_embeddings) // text.length, 1)


def polish_turns(
    model: EndToEnd,
    stand_ins: Mapping[int, StandIn],
    config: HybridGDNConfig,
    text: Calibration,
    recipe: Recipe,
    generator: torch.Generator,
) -> list[Turn]:
    """One round of steps: long rows, then rows with a gap, each followed by short ones if the recipe has them."""
    device, length, short_length = model.teacher.device, text.length, recipe.polish_short_length
    reach = min(recipe.polish_reach, config.max_position_embeddings)
    has_gaps = reach > length
    has_short = mixer_class(config).exact_tokens(config) < short_length <= length
    steps_per_round = (2 if has_gaps else 1) * (2 if has_short else 1)
    rounds = -(-recipe.polish_steps // steps_per_round)

    def batches(parts: int) -> Tensor:
        rows = text.long_rows(rounds * recipe.polish_batch_size, parts, generator)
        return rows.unflatten(0, (rounds, -1)).to(device)

    def unbroken(rows: Tensor) -> Turn:
        return lambda number: model.kl(rows.index_select(0, number)[0], stand_ins)

    turns = [unbroken(batches(rows_joined(config, text, recipe)))]
    if has_gaps:
        gap_loss, gap_rows = GapLoss(model, stand_ins, length, reach), batches(1)
        gaps = torch.randint(reach - length + 1, (rounds,), generator=generator).to(device)
        turns.append(lambda number: gap_loss(gap_rows.index_select(0, number)[0], gaps.index_select(0, number)))
    if not has_short:
        return turns

    count = length // short_length
    short_rows = text.short_rows(len(turns) * rounds * count, short_length, generator)
    short_batches = short_rows.view(len(turns), rounds, count, short_length).to(device)
    return [each for turn, rows in zip(turns, short_batches, strict=True) for each in (turn, unbroken(rows))]
