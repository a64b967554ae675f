"""An evaluation's figures, as JSON and as a table, and the warnings that follow from them."""

import dataclasses
import os
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from rich.table import Column, Table
from rich.text import Text

from ..model.checkpoint.atomic import staged
from ..model.checkpoint.files import Report
from ..utils.outputs import check_free, new_output
from ..utils.terminal import printable
from .chat import ChatScores
from .gate import Gate
from .questions.marking import QuestionScores
from .rates import Rate
from .replies import replies_page
from .tasks import TASKS

# Students of SmolLM2 that still follow instructions stay well below this, and those that do not are well above.
_POOR_CHAT_KL = 0.15
# How much further from the teacher's perplexity the last positions may be than the first.
_DRIFT = 1.25
_HABIT_NAMES = {"stops": "answers that stop", "loops": "answers that loop", "valid_json": "valid JSON when asked"}
USUAL_ADVICE = "Convert without `keep`, for a token-wise student, which stays far closer to the teacher."


@dataclass(frozen=True)
class RecallCell:
    task: str
    length: int
    depth: float
    correct: int
    trials: int


@dataclass(frozen=True)
class PositionBand:
    """The perplexity of the tokens from position `start` up to `end`."""

    start: int
    end: int
    perplexity: float


@dataclass(frozen=True)
class Scores:
    """One model's figures. `cache_bytes` maps a context length to the cache's size for one sequence."""

    perplexity: float
    recall: list[RecallCell]
    cache_bytes: dict[int, int]
    by_position: list[PositionBand] = field(default_factory=list)

    def recalled(self, task: str, length: int) -> Rate:
        """The trials of a task at a length, over all depths."""
        cells = [cell for cell in self.recall if (cell.task, cell.length) == (task, length)]
        return Rate(sum(cell.correct for cell in cells), sum(cell.trials for cell in cells))

    def recall_rate(self, task: str, length: int) -> float:
        """The share of keys recalled, over all depths."""
        return self.recalled(task, length).rate

    @classmethod
    def from_dict(cls, figures: Report) -> "Scores":
        return cls(
            figures["perplexity"],
            [RecallCell(**cell) for cell in figures["recall"]],
            {int(length): size for length, size in figures["cache_bytes"].items()},
            [PositionBand(**band) for band in figures.get("by_position", [])],
        )


@dataclass(frozen=True)
class Evaluation:
    """What `evaluate` measured. Print it with rich for a table.

    Attributes:
        model: The model's figures.
        teacher: The teacher's figures on the same text and probes, if one was given.
        kl: KL(teacher || model), in nats per token.
        agreement: The share of positions at which both rank the same token first.
        tokens: How many tokens the perplexity is over.
        overlapping_windows: How many windows of the text were left out because the model was trained on them.
        chat: The figures on chats, unless they were skipped.
        questions: The figures on the user's questions, if any were given.
        keep_tokens: The budget of a token-wise student, as it was scored.
        budgets: If several were asked for, the whole result at each, the largest first. This result is that one.
        gate: The outcome of `max_loss`.
        notes: What was skipped, and why.
        advice: What to try next if the model has lost too much.

    Example:
        >>> result = evaluate("student", chats=0, trials=0)
        >>> Evaluation.from_dict(result.to_dict()).model.perplexity == result.model.perplexity
        True
    """

    model: Scores
    teacher: Scores | None
    kl: float | None
    agreement: float | None
    tokens: int
    overlapping_windows: int
    chat: ChatScores | None = None
    notes: list[str] = field(default_factory=list)
    advice: str = USUAL_ADVICE
    questions: QuestionScores | None = None
    keep_tokens: float | None = None
    budgets: list["Evaluation"] = field(default_factory=list)
    gate: Gate | None = None

    def _columns(self) -> dict[str, Scores]:
        return {"model": self.model} if self.teacher is None else {"teacher": self.teacher, "model": self.model}

    def probed(self) -> list[tuple[str, int]]:
        """Each task and length at which recall was measured."""
        return list(dict.fromkeys((cell.task, cell.length) for cell in self.model.recall))

    def _question_losses(self) -> Iterator[str]:
        if self.questions is not None and (paired := self.questions.paired) is not None and paired.interval[1] < 0:
            yield f"On the questions the model is behind its teacher: {paired}."

    def recall_losses(self) -> Iterator[str]:
        """A sentence for each task and length at which recall is far below the teacher's."""
        if (teacher := self.teacher) is None:
            return
        for task, length in self.probed():
            own, other = self.model.recalled(task, length), teacher.recalled(task, length)
            if task == "passkey" and own.rate < other.rate / 2 and other.rate >= 0.5:
                yield (
                    f"Recall has collapsed at {length:,} tokens: the model finds {own.rate:.0%} of pass keys, its "
                    f"teacher {other.rate:.0%}."
                )
            elif own.is_far_below(other):
                yield (
                    f"Recall has fallen badly at {length:,} tokens ({TASKS[task]}): the model gets {own.rate:.0%} "
                    f"right, its teacher {other.rate:.0%}."
                )

    def _chat_losses(self) -> Iterator[str]:
        if self.chat is None or self.chat.teacher is None or self.chat.kl is None:
            return
        signs = [f"its KL on the teacher's answers is {self.chat.kl:.2f}"] if not self.chat.kl <= _POOR_CHAT_KL else []
        for habit, own in self.chat.model.items():
            other = self.chat.teacher[habit]
            # For loops, success is not to loop.
            good = [Rate(each.trials - each.count, each.trials) if habit == "loops" else each for each in (own, other)]
            if good[0].is_far_below(good[1]):
                signs.append(f"{_HABIT_NAMES[habit]}: {own.rate:.0%}, against the teacher's {other.rate:.0%}")
        if signs:
            yield f"Chat has fallen badly ({'; '.join(signs)}), so expect it to ignore instructions."

    def _drift(self, teacher: Scores) -> Iterator[str]:
        bands = zip(self.model.by_position, teacher.by_position, strict=True)
        ratios = [own.perplexity / other.perplexity for own, other in bands]
        if ratios and not ratios[-1] <= _DRIFT * ratios[0]:
            yield (
                f"The model drifts: from position {teacher.by_position[-1].start:,} on its perplexity is "
                f"{ratios[-1]:.2f} times the teacher's, against {ratios[0]:.2f} at the start."
            )

    @property
    def warnings(self) -> list[str]:
        """A message, with the next thing to try, wherever recall or chat is far below the teacher's."""
        if self.teacher is None:
            return []
        losses = [
            *self._question_losses(),
            *self.recall_losses(),
            *self._chat_losses(),
            *self._drift(self.teacher),
        ]
        return [f"{loss} {self.advice}" for loss in losses]

    def to_dict(self) -> Report:
        """Every figure, ready for `json.dumps`."""
        rates = []
        for task, length in self.probed():
            other = self.teacher.recalled(task, length) if self.teacher else None
            own = self.model.recalled(task, length).to_dict(other)
            rates.append({"task": task, "length": length, "model": own, "teacher": other and other.to_dict()})
        figures = dataclasses.asdict(dataclasses.replace(self, chat=None, questions=None, budgets=[]))
        return figures | {
            "chat": self.chat and self.chat.to_dict(),
            "questions": self.questions and self.questions.to_dict(),
            "budgets": [each.to_dict() for each in self.budgets],
            "recall_rates": rates,
            "warnings": self.warnings,
        }

    @classmethod
    def from_dict(cls, figures: Report) -> "Evaluation":
        """The inverse of `to_dict`, also after a passage through JSON."""
        fields = {each.name: figures[each.name] for each in dataclasses.fields(cls) if each.name in figures}
        for name, kind in (("model", Scores), ("teacher", Scores), ("chat", ChatScores), ("questions", QuestionScores)):
            if fields.get(name):
                fields[name] = kind.from_dict(fields[name])  # type: ignore[attr-defined]
        fields["budgets"] = list(map(cls.from_dict, fields.get("budgets", [])))
        fields["gate"] = fields.get("gate") and Gate(**fields["gate"])
        return cls(**fields)

    def _question_rows(self) -> Iterator[list[str]]:
        if (questions := self.questions) is None:
            return
        right = "right" if questions.scored_by == "answers" else "as the teacher's"
        yield _rate_row(f"answers {right}, of {questions.student.trials}", questions.student, questions.teacher)
        invented = "wrong, with words not in the context"
        if (paired := questions.paired) is None:
            yield [invented, str(questions.invented)]
            return
        yield ["difference", "", str(paired), ""]
        yield ["lost, and gained", "", f"{paired.lost}, {paired.gained}", ""]
        yield [invented, str(questions.teacher_invented), str(questions.invented), ""]

    def _chat_rows(self) -> Iterator[list[str]]:
        if (chat := self.chat) is None:
            return
        if chat.teacher is not None:
            yield [f"chat KL, {chat.prompts} {chat.source} prompts", "", f"{chat.kl:.3f}", ""]
            yield ["chat top-1 agreement", "", f"{chat.agreement:.1%}", ""]
        for habit, own in chat.model.items():
            yield _rate_row(f"{_HABIT_NAMES[habit]}, of {own.trials}", own, (chat.teacher or {}).get(habit))

    def rows(self) -> list[list[str]]:
        """The table's cells, header first. A rate has its 95% interval in brackets."""
        if len(self.budgets) < 2:
            return self._own_rows()
        # The label, any teacher's figure, and then the model's at each budget.
        shared = len(self._columns())
        tables = [each._own_rows() for each in self.budgets]
        rows = [[*same[0][:shared], *(row[shared] for row in same)] for same in zip(*tables, strict=True)]
        rows[0][shared:] = [f"keep_tokens={each.keep_tokens:g}" for each in self.budgets]
        return rows

    def _own_rows(self) -> list[list[str]]:
        columns = self._columns().values()

        def compared(label: str, values: list[float], form: str) -> list[str]:
            share = [f"{values[1] / values[0]:.1%}" if values[0] else ""] if len(values) == 2 else []
            return [label, *map(form.format, values), *share]

        rows = [
            ["", *self._columns(), *["of the teacher's"] * (self.teacher is not None)],
            *self._question_rows(),
            *self._chat_rows(),
        ]
        for task, length in self.probed():
            own = self.model.recalled(task, length)
            label = f"{TASKS[task]} at {length:,} tokens, {own.trials} trials"
            rows.append(_rate_row(label, own, self.teacher.recalled(task, length) if self.teacher else None))
        label = f"perplexity, {self.tokens:,} held-out tokens"
        rows.append(compared(label, [scores.perplexity for scores in columns], "{:,.2f}"))
        if self.teacher is not None:
            rows.append(["KL from the teacher, nats per token", "", f"{self.kl:.3f}", ""])
            rows.append(["top-1 agreement", "", f"{self.agreement:.1%}", ""])
        for bands in zip(*(scores.by_position for scores in columns), strict=True):
            label = f"perplexity at positions {bands[0].start:,} to {bands[0].end:,}"
            rows.append(compared(label, [band.perplexity for band in bands], "{:,.2f}"))
        for length in self.model.cache_bytes:
            sizes = [scores.cache_bytes[length] / 1e6 for scores in columns]
            rows.append(compared(f"cache at {length:,} tokens", sizes, "{:,.1f} MB"))
        return rows

    def __rich__(self) -> Table:
        header, *rows = self.rows()
        columns = (Column(name, justify="right") for name in header[1:])
        table = Table("", *columns, caption=Text(printable(" ".join(self.notes))), caption_justify="left")
        for row in rows:
            table.add_row(*map(Text, row))
        return table

    def save_heat_map(self, path: str | os.PathLike) -> None:
        """Draw recall by length and depth, with a panel for each task and model. The suffix picks the format."""
        from .plots import heat_map

        if not self.model.recall:
            raise ValueError("No recall was measured, so there is nothing to draw. Evaluate with trials above 0.")
        figure = heat_map({name: scores.recall for name, scores in self._columns().items()})
        with staged(Path(path)) as file:
            figure.savefig(file, dpi=120)

    def save_report(self, path: str | os.PathLike) -> None:
        """Write a new HTML page: quality against cache, and each lost answer with the passage that held it."""
        from .page import report_page

        check_free(Path(path), folder=False)
        with new_output(Path(path), folder=False) as file:
            file.write_text(report_page(self), encoding="utf-8")

    def save_replies(self, path: str | os.PathLike) -> None:
        """Write the answers side by side to a new Markdown file, the most different first."""
        if self.chat is None or not self.chat.replies:
            raise ValueError(f"There are no replies to write. {' '.join(self.notes)}".strip())
        check_free(Path(path), folder=False)
        with new_output(Path(path), folder=False) as file:
            file.write_text(replies_page(self.chat.replies), encoding="utf-8")


def _rate_row(label: str, own: Rate, teacher: Rate | None) -> list[str]:
    if teacher is None:
        return [label, str(own)]
    share = own.share_of(teacher)
    return [label, str(teacher), str(own), "" if share is None else f"{share:.0%}"]
