"""What every model is measured on. The teacher is measured once, for all of a student's budgets."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from tqdm.auto import tqdm
from transformers import PreTrainedModel

from ..utils.templates import Tokenizer
from .cache_size import cache_bytes
from .chat import ChatScores, chat_scores, greedy_answers
from .measures import perplexity_by_position, probe_outcomes, recall_cells
from .prompts import Prompt
from .questions.answering import answer_questions
from .questions.marking import QuestionScores
from .questions.outcomes import marked_answers
from .questions.reading import Document
from .results import PositionBand, RecallCell, Scores
from .tasks import probes


@dataclass(frozen=True)
class Sitting:
    """What one model did. `trials` says for each probe whether it was right."""

    recall: list[RecallCell]
    trials: list[bool]
    cache_bytes: dict[int, int]
    by_position: list[PositionBand]
    replies: list[list[int]]
    answers: list[list[str]]

    def scores(self, perplexity: float) -> Scores:
        return Scores(perplexity, self.recall, self.cache_bytes, self.by_position)


@dataclass(frozen=True)
class Probing:
    """The probes of recall at each of `lengths`."""

    tokenizer: Tokenizer
    tasks: list[str]
    lengths: list[int]
    trials: int
    seed: int

    @property
    def cells(self) -> list[tuple[str, int]]:
        return [(task, length) for task in self.tasks for length in self.lengths if self.trials]

    def check(self, filler: Tensor) -> None:
        """Refuse probes that cannot be made."""
        if self.tokenizer is None and self.trials and self.tasks:
            raise ValueError("Recall probes need a tokenizer. Pass tokenizer=..., or trials=0 to go without them.")
        for task, length in self.cells:
            next(probes(task, self.tokenizer, filler, length, self.trials, self.seed))


@dataclass(frozen=True)
class Bench:
    """`filler` [T] goes between a probe's facts, and `long_rows` give the perplexity by position."""

    probing: Probing
    filler: Tensor
    long_rows: Tensor | None
    prompts: Sequence[Prompt]
    prompt_source: str
    documents: Sequence[Document]
    stops: list[int]
    answer_tokens: int
    context: int
    progress: bool

    def _bar(self, title: str, total: int) -> tqdm:
        return tqdm(desc=title, total=total, disable=not (self.progress and total))

    def sit(self, model: PreTrainedModel, name: str) -> Sitting:
        probing, limits = self.probing, (self.stops, self.answer_tokens, self.context)
        recall, trials = list[RecallCell](), list[bool]()
        with self._bar(f"Probing the recall of the {name}", len(probing.cells)) as bar:
            for task, length in probing.cells:
                made = probes(task, probing.tokenizer, self.filler, length, probing.trials, probing.seed)
                outcomes = probe_outcomes(model, length, made)
                recall += recall_cells(task, length, outcomes)
                trials += [right for _, right in outcomes]
                bar.update()
        with self._bar(f"Chatting with the {name}", len(self.prompts)) as bar:
            replies = greedy_answers(model, self.prompts, *limits, bar.update)
        with self._bar(f"Asking the {name}", sum(len(each.questions) for each in self.documents)) as bar:
            answers = [answer_questions(model, probing.tokenizer, each, *limits, bar.update) for each in self.documents]
        sizes = {n: cache_bytes(model, self.filler[torch.arange(n) % len(self.filler)]) for n in probing.lengths}
        bands = [] if self.long_rows is None else perplexity_by_position(model, self.long_rows)
        return Sitting(recall, trials, sizes, bands, replies, answers)

    def chat(self, models: Sequence[PreTrainedModel], sittings: Sequence[Sitting]) -> ChatScores | None:
        if not self.prompts:
            return None
        replies = [sitting.replies for sitting in sittings]
        return chat_scores(
            models, replies, self.probing.tokenizer, self.prompts, self.prompt_source, self.answer_tokens
        )

    def questions(self, model: PreTrainedModel, own: Sitting, teacher: Sitting | None) -> QuestionScores | None:
        outcomes = []
        for index, document in enumerate(self.documents):
            teachers = None if teacher is None else teacher.answers[index]
            outcomes += marked_answers(model, self.probing.tokenizer, document, own.answers[index], teachers)
        return QuestionScores.of(sorted(outcomes, key=lambda each: each.number)) if outcomes else None
