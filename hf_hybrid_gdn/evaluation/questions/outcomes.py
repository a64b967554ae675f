"""Marks a document's answers, and finds where in it each lost one stood."""

import dataclasses
import functools
import re
from collections.abc import Sequence

import torch
from torch import Tensor
from transformers import PreTrainedModel

from ...convert.findings import kept_tokens
from ...model import HybridGDNConfig
from ...model.ops.token_wise.settings import Settings
from ...utils.templates import Tokenizer, opening_turns
from .marking import Answer, Outcome, words
from .reading import Document

_TOKENS_AROUND = 60


def _place_of_answer(document: Document, outcome: Outcome) -> int | None:
    """Where in `document.shown` the answer stands: of several places, that with most of the question's words near."""
    assert outcome.teacher is not None
    asked, text = set(words(outcome.question)), document.shown
    rare_words = sorted(set(words(outcome.teacher.text)) - asked, key=lambda word: (text.lower().count(word), word))
    for phrase in (*outcome.expected, *rare_words):
        if places := [found.start() for found in re.finditer(re.escape(phrase), text, re.IGNORECASE)]:
            return max(places, key=lambda at: len(asked.intersection(words(text[max(at - 150, 0) : at + 150]))))
    return None


def _kept_shares(student: PreTrainedModel, document: Document) -> Tensor:
    """[T]: the share of the heads that hold each of the document's tokens when the question comes."""
    config, ids = student.config, torch.tensor(document.ids)
    settings = Settings(config.head_dim, config.window, config.window_sinks, config.cache_bits, ())
    closed, shares = settings.blocks_after(len(ids) + 1) * settings.block, torch.ones(len(ids))
    if closed:
        shares[:closed] = kept_tokens(student, ids[:closed]).float().mean(0)
    return shares


def _with_passages(
    outcomes: list[Outcome], student: PreTrainedModel, tokenizer: Tokenizer, document: Document
) -> list[Outcome]:
    shares = functools.cache(lambda: _kept_shares(student, document).tolist())
    options = {"add_special_tokens": opening_turns(tokenizer) is None, "return_offsets_mapping": True, "verbose": False}
    ends = [end for _, end in tokenizer(document.shown, **options)["offset_mapping"]][: len(document.ids)]

    def with_passage(outcome: Outcome) -> Outcome:
        if not outcome.is_lost or (place := _place_of_answer(document, outcome)) is None:
            return outcome
        middle = sum(end <= place for end in ends)
        tokens = range(max(middle - _TOKENS_AROUND, 0), min(middle + _TOKENS_AROUND, len(ends)))
        passage = [(document.shown[ends[i - 1] if i else 0 : ends[i]], shares()[i]) for i in tokens]
        return dataclasses.replace(outcome, passage=passage)

    return list(map(with_passage, outcomes))


def marked_answers(
    model: PreTrainedModel, tokenizer: Tokenizer, document: Document, own: Sequence[str], teachers: Sequence[str] | None
) -> list[Outcome]:
    outcomes, in_document = [], set(words(document.text))
    for index, question in enumerate(document.questions):
        reference = "" if teachers is None else teachers[index]
        marking = question.expected, reference, in_document.union(words(question.text))
        teacher = None if teachers is None else Answer.marked(reference, *marking)
        outcomes.append(
            Outcome(question.number, question.text, question.expected, Answer.marked(own[index], *marking), teacher)
        )
    is_token_wise = model.config.model_type == HybridGDNConfig.model_type and model.config.share_logits is not None
    if is_token_wise and model.config.converted_layers and any(each.is_lost for each in outcomes):
        return _with_passages(outcomes, model, tokenizer, document)
    return outcomes
