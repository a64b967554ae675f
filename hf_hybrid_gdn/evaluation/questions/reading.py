"""Reads the questions, and turns each into a prompt in which its document comes first."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from jinja2 import TemplateError

from ...data import chats
from ...data.documents import missing_column
from ...data.sources import TextSource, records
from ...utils.templates import Tokenizer, opening_turns, render, well_formed

_CONTEXT, _QUESTION, _ANSWER = ("context", "document"), ("question",), ("answer", "answers")
_SHORTEST_ANSWER = 16
# No tokenizer packs more, so a longer text is refused without being tokenised.
_MOST_CHARACTERS_A_TOKEN = 64
_RENAME = "Questions need the columns context and question, and may have answer."


@dataclass(frozen=True)
class Question:
    """`expected` lists the answers that are right, and is empty if none were given. `ids` follow the document's."""

    number: int
    text: str
    expected: list[str]
    ids: list[int]


@dataclass
class Document:
    """`shown` is what stands before the question in each prompt, and `ids` are its tokens but for the last few."""

    text: str
    shown: str
    ids: list[int]
    questions: list[Question] = field(default_factory=list)


def _text(row: Mapping[str, Any], names: tuple[str, ...], place: str) -> str:
    if not chats.columns_called(row, *names):
        raise missing_column(row, names, place, _RENAME)
    if not isinstance(value := chats.cell(row, *names), str):
        raise ValueError(f"The {names[0]} in {place} is {'empty' if value is None else 'not text'}. Mend that row.")
    return well_formed(value)


def _expected(row: Mapping[str, Any], place: str) -> list[str]:
    if not chats.columns_called(row, *_ANSWER):
        return []
    value = chats.from_json(chats.cell(row, *_ANSWER))
    if isinstance(value, Mapping):  # as in SQuAD
        value = value.get("text")
    answers = value if isinstance(value, list) else [value]
    if not answers or any(chats.is_blank(each) or isinstance(each, list | Mapping) for each in answers):
        raise ValueError(
            f"The answer in {place} is empty, or is not text. Fill it in, or leave the column out of every row to "
            "score agreement with the teacher."
        )
    # A spreadsheet turns a column of whole numbers with a gap in it into decimals.
    return [well_formed(str(int(each) if isinstance(each, float) and each.is_integer() else each)) for each in answers]


def _prompt(tokenizer: Tokenizer, context: str, question: str) -> str:
    if (opening := opening_turns(tokenizer)) is None:
        return f"{context}\n\nQuestion: {question}\nAnswer:"
    chat = [*opening, {"role": "user", "content": f"{context}\n\n{question}"}]
    # Reasoning would use up the answer's tokens.
    return render(tokenizer, chat, prompt=True, enable_thinking=False)


def _encoded(tokenizer: Tokenizer, prompt: str) -> list[int]:
    return tokenizer(prompt, add_special_tokens=opening_turns(tokenizer) is None, verbose=False)["input_ids"]


def _common_start(*sequences: Any) -> Any:
    return os.path.commonprefix(sequences)  # noqa: RUF071


def _document(tokenizer: Tokenizer, context: str) -> Document:
    prompts = [_prompt(tokenizer, context, question) for question in ("A", " 1")]
    # The last of the shared tokens can still merge with what follows.
    return Document(
        context, _common_start(*prompts), _common_start(*(_encoded(tokenizer, each) for each in prompts))[:-2]
    )


def _too_long(place: str, size: str, context: int) -> ValueError:
    return ValueError(
        f"The document and question in {place} have {size}, and the model takes {context:,} tokens with the answer. "
        "Shorten that document, or leave it out."
    )


def read_questions(source: object, tokenizer: Tokenizer | None, context: int) -> list[Document]:
    """Each distinct document with its questions. Whatever would fail later is refused here, with its row."""
    if tokenizer is None:
        raise ValueError("Questions need a tokenizer. Pass tokenizer=...")
    documents: dict[str, Document] = {}
    has_answers = None
    for number, (place, row) in enumerate(records(TextSource.of(source)), 1):
        if not isinstance(row, Mapping):
            raise ValueError(f"There is a {type(row).__name__} in {place}, not a row. {_RENAME}")
        text, question, expected = _text(row, _CONTEXT, place), _text(row, _QUESTION, place), _expected(row, place)
        has_answers = bool(expected) if has_answers is None else has_answers
        if bool(expected) != has_answers:
            raise ValueError(
                f"Of the first row and {place}, only one has an answer. Give one in every row, or in none."
            )
        if (characters := len(text) + len(question)) > _MOST_CHARACTERS_A_TOKEN * context:
            raise _too_long(place, f"{characters:,} characters", context)
        try:
            ids = _encoded(tokenizer, _prompt(tokenizer, text, question))
        except TemplateError as error:
            raise ValueError(f"The model's chat template refuses {place}: {error}") from None
        if len(ids) + _SHORTEST_ANSWER > context:
            raise _too_long(place, f"{len(ids):,} tokens", context)
        if text not in documents:
            documents[text] = _document(tokenizer, text)
        document = documents[text]
        _cut(document, len(_common_start(document.ids, ids[:-1])))
        document.questions.append(Question(number, question, expected, ids[len(document.ids) :]))
    if not documents:
        raise ValueError(f"There are no questions in what was given: it is empty. {_RENAME}")
    return list(documents.values())


def _cut(document: Document, length: int) -> None:
    """Hand the document's tokens from `length` on over to its questions."""
    for question in document.questions:
        question.ids[:0] = document.ids[length:]
    del document.ids[length:]
