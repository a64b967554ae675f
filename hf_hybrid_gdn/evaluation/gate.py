"""Names the smallest budget at which a student is shown to lose no more than the user will accept."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from .rates import Paired


@dataclass(frozen=True)
class Evidence:
    """The trials at one budget. `is_teacher` says that nothing was dropped or rounded, so nothing can be lost."""

    keep_tokens: float | None
    paired: Paired
    teacher_right: int
    is_teacher: bool

    def supports(self, max_loss: float) -> bool:
        # A teacher that gets next to nothing right has nothing to lose, and so shows nothing.
        could_fail = self.teacher_right > max_loss * self.paired.trials
        return self.is_teacher or (could_fail and -self.paired.interval[0] <= max_loss)


@dataclass(frozen=True)
class Gate:
    """`keep_tokens` is None if it has not `passed`, or for a model that has no such budget."""

    max_loss: float
    passed: bool
    keep_tokens: float | None
    reason: str


def _at(evidence: Evidence) -> str:
    return "" if evidence.keep_tokens is None else f" at keep_tokens={evidence.keep_tokens:g}"


def _why_not(evidence: Evidence, max_loss: float) -> str:
    paired = evidence.paired
    if evidence.teacher_right <= max_loss * paired.trials:
        return f"The teacher itself gets only {evidence.teacher_right} of {paired.trials} right. Give easier trials."
    found = f"The difference from the teacher{_at(evidence)} is {paired}."
    if -paired.difference > max_loss:
        return found
    # With no trial lost or gained, the interval reaches this far.
    fewest = math.ceil(1.96 * math.sqrt(2) / max_loss) - 2
    return f"{found} {paired.trials} trials are too few to tell: give more, and at least {fewest:,}."


def judge(budgets: Sequence[Evidence], max_loss: float) -> Gate:
    """Budgets are tested from the largest down, up to the first that fails. So trying more gives none a free chance."""
    supported = None
    for evidence in sorted(budgets, key=lambda each: -(each.keep_tokens or 0)):
        if not evidence.supports(max_loss):
            break
        supported = evidence
    limit = f"a loss of at most {100 * max_loss:g} points"
    if supported is None:
        return Gate(
            max_loss, False, None, f"Failed: the evidence does not support {limit}. {_why_not(evidence, max_loss)}"
        )
    reason = f"Passed: the evidence supports {limit}{_at(supported)}, where the difference is {supported.paired}."
    return Gate(max_loss, True, supported.keep_tokens, reason)
