"""Which answers are right, and what the two models' marks add up to."""

import re
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass, field

from ...model.checkpoint.files import Report
from ..rates import Paired, Rate

# A number keeps its sign and its decimal point. Scripts that are written without spaces are taken sign by sign.
_UNSPACED = r"\u0e00-\u0eff\u3040-\u30ff\u3400-\u9fff"
_WORD = re.compile(rf"(?:(?<![\w)])-)?\d+(?:\.\d+)*|[{_UNSPACED}]|[^\W\d_{_UNSPACED}]+")
_ARTICLES = ("a", "an", "the")
# With these a model frames an answer, whatever the document says. Shorter words are not counted either.
_FRAMING = (
    *("about", "according", "answer", "based", "context", "document", "from", "given", "information", "mentioned"),
    *("passage", "provided", "question", "says", "stated", "states", "text", "that", "there", "this", "which", "with"),
)
_SHORTEST_WORD = 4


def words(text: str) -> list[str]:
    """Without case, punctuation, or the commas in a number."""
    return _WORD.findall(re.sub(r"(?<=\d),(?=\d{3})", "", unicodedata.normalize("NFKC", text).casefold()))


def holds(answer: str, expected: str) -> bool:
    """Whether the expected words stand in the answer, whole and in order."""
    wanted = words(expected)
    if len(wanted) > 1 and wanted[0] in _ARTICLES:
        del wanted[0]
    if not wanted:  # a symbol
        return expected.strip() in answer
    return f" {' '.join(wanted)} " in f" {' '.join(words(answer))} "


def new_words(answer: str, known: set[str]) -> list[str]:
    telling = (word for word in words(answer) if len(word) >= _SHORTEST_WORD or word[-1].isdigit())
    return list(dict.fromkeys(word for word in telling if word not in known and word not in _FRAMING))


@dataclass(frozen=True)
class Answer:
    """`invented` is the words of a wrong answer that are neither in the document nor in the question."""

    text: str
    is_right: bool
    invented: list[str]

    @classmethod
    def marked(cls, text: str, expected: Sequence[str], teachers: str, known: set[str]) -> "Answer":
        """With no `expected` answers, it is right if it has the very words of the teacher's."""
        is_right = any(holds(text, each) for each in expected) if expected else words(text) == words(teachers)
        return cls(text, is_right, [] if is_right else new_words(text, known))


@dataclass(frozen=True)
class Outcome:
    """One question. For one that was lost, `passage` is the tokens around the answer, each with the share of the heads
    that keep it."""

    number: int
    question: str
    expected: list[str]
    student: Answer
    teacher: Answer | None
    passage: list[tuple[str, float]] | None = None

    @property
    def is_lost(self) -> bool:
        return self.teacher is not None and self.teacher.is_right and not self.student.is_right


@dataclass(frozen=True)
class QuestionScores:
    """The figures on the user's questions.

    Attributes:
        scored_by: "answers", or "agreement" with the teacher.
        invented: How many of the student's answers are wrong with words that are nowhere in the context.
        outcomes: The answers themselves. They are left out of the JSON, and so of conversion reports and cards.
    """

    scored_by: str
    student: Rate
    teacher: Rate | None
    paired: Paired | None
    invented: int
    teacher_invented: int | None
    outcomes: list[Outcome] = field(default_factory=list, compare=False, repr=False)

    @classmethod
    def of(cls, outcomes: list[Outcome]) -> "QuestionScores":
        def totals(answers: list[Answer]) -> tuple[Rate, int]:
            return Rate(sum(each.is_right for each in answers), len(answers)), sum(
                bool(each.invented) for each in answers
            )

        scored_by = "answers" if outcomes[0].expected else "agreement"
        own, others = [each.student for each in outcomes], [each.teacher for each in outcomes if each.teacher]
        student, invented = totals(own)
        if not others:
            return cls(scored_by, student, None, None, invented, None, outcomes)
        teacher, teacher_invented = totals(others)
        paired = Paired.of([each.is_right for each in own], [each.is_right for each in others])
        return cls(scored_by, student, teacher, paired, invented, teacher_invented, outcomes)

    def to_dict(self) -> Report:
        student, teacher, paired = self.student, self.teacher, self.paired
        return {
            "scored_by": self.scored_by,
            "count": student.trials,
            "student": student.rate,
            "student_interval": list(student.interval),
            "teacher": teacher and teacher.rate,
            "teacher_interval": teacher and list(teacher.interval),
            "difference": paired and paired.difference,
            "difference_interval": paired and list(paired.interval),
            "lost": paired and paired.lost,
            "gained": paired and paired.gained,
            "invented": self.invented,
            "teacher_invented": self.teacher_invented,
        }

    @classmethod
    def from_dict(cls, figures: Report) -> "QuestionScores":
        count = figures["count"]
        student, teacher, paired = Rate(round(figures["student"] * count), count), None, None
        if figures["teacher"] is not None:
            teacher, paired = (
                Rate(round(figures["teacher"] * count), count),
                Paired(figures["lost"], figures["gained"], count),
            )
        return cls(figures["scored_by"], student, teacher, paired, figures["invented"], figures["teacher_invented"])
