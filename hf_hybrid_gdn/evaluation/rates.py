"""A count of successes, with its uncertainty."""

from dataclasses import dataclass

from ..model.checkpoint.files import Report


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

    def to_dict(self, teacher: "Rate | None" = None) -> Report:
        figures = {"count": self.count, "trials": self.trials, "rate": self.rate, "interval": list(self.interval)}
        return figures | {"share_of_teacher": self.share_of(teacher)}

    def __str__(self) -> str:
        low, high = self.interval
        return f"{self.rate:.0%} ({100 * low:.0f} to {100 * high:.0f})"
