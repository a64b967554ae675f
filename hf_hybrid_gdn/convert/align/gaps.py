"""Teaches a student to recall from further back than its rows are long, by a gap in their positions.

Only the student has the gap. Far back a teacher is itself unsure, and a student that imitates it there ends up wrong.
The teacher's answer from nearby is the better target.
"""

from collections.abc import Mapping

import torch
from torch import Tensor

from ...training.divergence import mean_kl
from ..end_to_end import EndToEnd, StandIn

# As shares of a row. Look-ups are stated before this place, and asked for after it.
_PLACE = 0.55
# The tokens right after the gap have lost their neighbours, which no real token has.
_UNSCORED = 1 / 32


class GapLoss:
    """The KL on rows of `length` tokens, whose positions may go up to `reach`."""

    def __init__(self, model: EndToEnd, stand_ins: Mapping[int, StandIn], length: int, reach: int) -> None:
        self.model = model
        self.stand_ins = stand_ins
        self.rotations = model.teacher.rotations(reach)
        self.place = int(_PLACE * length)
        self.scored_again = self.place + int(_UNSCORED * length)
        self.positions = torch.arange(length, device=model.teacher.device)

    def _scored(self, hidden_states: Tensor) -> Tensor:
        return torch.cat([hidden_states[:, : self.place], hidden_states[:, self.scored_again :]], 1)

    def __call__(self, ids: Tensor, gap: Tensor) -> Tensor:
        """Per scored token of `ids` [B, T], when the student's positions skip `gap` [1]."""
        positions = self.positions + gap * (self.positions >= self.place)
        # A sliding layer never sees a token that far back.
        blocks = [
            block if block.slides else block.at(positions, rotation)
            for block, rotation in zip(self.model.blocks, self.rotations, strict=True)
        ]

        embeddings = self.model.teacher.embed(ids)
        target = self.model.run(self.model.blocks, embeddings, {})
        hidden_states = self.model.run(blocks, embeddings, self.stand_ins)
        return mean_kl(self.model.head, self._scored(hidden_states), self._scored(target))
