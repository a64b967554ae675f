"""A count of successes, with its uncertainty."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from ..model.checkpoint.files import Report

_FEWEST_TRIALS, _FEWEST_SUCCESSES = 20, 5


@dataclass(frozen=True)
class Rate:
    count: int
    trials: int

    @property
    def rate(self) -> float:
        return self.count / self.trials

    @property
    def interval(self) -> tuple[float, float]:
        """Wilson's 95% interval."""
        from scipy.stats import binomtest  # it takes a second to import

        low, high = binomtest(self.count, self.trials).proportion_ci(method="wilson")
        return float(low), float(high)

    def share_of(self, teacher: "Rate | None") -> float | None:
        """None if there is no teacher, or it never succeeds."""
        return self.rate / teacher.rate if teacher is not None and teacher.count else None

    def is_far_below(self, teacher: "Rate") -> bool:
        """Whether over a quarter of what the teacher can do is lost, and not by the luck of a few trials."""
        return self.rate < 0.75 * teacher.rate and self.interval[1] < teacher.rate

    def is_too_few_to_tell(self, teacher: "Rate") -> bool:
        """Whether a bad loss could hide in so few trials, or behind a teacher that seldom succeeds itself."""
        return (self.trials < _FEWEST_TRIALS or teacher.count < _FEWEST_SUCCESSES) and not self.is_far_below(teacher)

    def to_dict(self, teacher: "Rate | None" = None) -> Report:
        figures = {"count": self.count, "trials": self.trials, "rate": self.rate, "interval": list(self.interval)}
        return figures | {"share_of_teacher": self.share_of(teacher)}

    def __str__(self) -> str:
        low, high = self.interval
        return f"{self.rate:.0%} ({100 * low:.0f} to {100 * high:.0f})"


@dataclass(frozen=True)
class Paired:
    """A model beside its teacher on the same trials. It `lost` those that only the teacher got right."""

    lost: int
    gained: int
    trials: int

    @classmethod
    def of(cls, model: Sequence[bool], teacher: Sequence[bool]) -> "Paired":
        pairs = list(zip(model, teacher, strict=True))
        return cls(pairs.count((False, True)), pairs.count((True, False)), len(pairs))

    @property
    def difference(self) -> float:
        """The model's share right, less the teacher's."""
        return (self.gained - self.lost) / self.trials

    @property
    def interval(self) -> tuple[float, float]:
        """The 95% interval of Bonett and Price (2012), which holds also where the two never differ."""
        size = self.trials + 2
        lost, gained = (self.lost + 1) / size, (self.gained + 1) / size
        margin = 1.96 * math.sqrt((lost + gained - (gained - lost) ** 2) / size)
        return max(gained - lost - margin, -1.0), min(gained - lost + margin, 1.0)

    def __str__(self) -> str:
        low, high = self.interval
        return f"{100 * self.difference:+.1f} points ({100 * low:+.1f} to {100 * high:+.1f})"
