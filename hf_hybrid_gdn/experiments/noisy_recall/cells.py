"""The cells of the experiment, and what has been published for them."""

import math
from dataclasses import dataclass

from ...model.configuration_hybrid_gdn import READOUTS
from ...model.options import check_choice
from .memories import MEMORIES
from .task import check_task

STEPS, BATCH_SIZE, LEARNING_RATE = 2000, 64, 3e-3
# Tambde (2026), for mLSTM, by vocabulary and length: mean accuracy, its interval, and seeds solved of 24.
PUBLISHED = {
    (80, 512): {"orthogonal": (87.5, 12.4, 20), "plain": (69.1, 17.8, 17)},
    (80, 768): {"orthogonal": (91.7, 11.4, 22), "plain": (75.9, 12.0, 13)},
    (80, 1024): {"orthogonal": (98.5, 2.4, 23), "plain": (83.3, 13.6, 19)},
    (96, 768): {"orthogonal": (62.4, 18.4, 14), "plain": (22.0, 14.4, 4)},
    (96, 1024): {"orthogonal": (68.5, 18.3, 16), "plain": (23.1, 15.3, 4)},
}
PUBLISHED_SEEDS = 24


def published_rate(vocab: int, length: int, memory: str, readout: str) -> float:
    return 1e-2 if (vocab, length, memory, readout) == (80, 768, "mlstm", "plain") else LEARNING_RATE


@dataclass(frozen=True, order=True)
class Cell:
    """All that defines a run, apart from its seed."""

    vocab: int
    length: int
    memory: str
    readout: str
    steps: int = STEPS
    batch_size: int = BATCH_SIZE
    learning_rate: float = LEARNING_RATE

    def __post_init__(self) -> None:
        check_task(self.vocab, self.length)
        check_choice("memory", self.memory, tuple(MEMORIES))
        check_choice("readout", self.readout, READOUTS)
        for name in ("steps", "batch_size", "learning_rate"):
            if not 0 < getattr(self, name) < math.inf:
                raise ValueError(f"`{name}` must be above 0, not {getattr(self, name)}.")

    @property
    def changes(self) -> str:
        """How the schedule differs from the published one."""
        rate = published_rate(self.vocab, self.length, self.memory, self.readout)
        changed = {
            f"{self.steps} steps": self.steps != STEPS,
            f"batch {self.batch_size}": self.batch_size != BATCH_SIZE,
            f"rate {self.learning_rate:g}": self.learning_rate != rate,
        }
        return ", ".join(name for name, differs in changed.items() if differs)

    @property
    def published(self) -> tuple[float, float, int] | None:
        if self.memory != "mlstm" or self.changes:
            return None
        return PUBLISHED.get((self.vocab, self.length), {}).get(self.readout)
