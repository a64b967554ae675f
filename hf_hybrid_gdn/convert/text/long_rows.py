"""The calibration text of a token-wise student: long rows of chats, passages, look-ups and copies."""

import dataclasses
import math
import random
from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from tqdm.auto import tqdm
from transformers import PreTrainedModel

from ...data.copies import Copies
from ...data.lookups import Records, Tokens, fragments, mixed_pieces, with_lookups
from ...data.repeats import span_alphabets
from ...teachers.chats import can_chat, sample_chats
from ...teachers.sampling import sample_text, stop_tokens
from ...utils.templates import Tokenizer
from ..recipe import Recipe
from .calibration import Calibration, row_counts

_SHORTEST_SAMPLE, _LONGEST_SAMPLE = 256, 1024
_TOKENS_PER_SET = 1024
_CODE_EVERY = 8
_LONGEST_COPY = 1536
# A little below 1, samples stay on their topic and come back to their names, as real documents do.
_TEMPERATURE = 0.9


def _rng(generator: torch.Generator) -> random.Random:
    return random.Random(int(torch.randint(2**62, (), generator=generator)))


def _sets(recipe: Recipe, length: int) -> int:
    return max(round(recipe.lookups * length / _TOKENS_PER_SET), 1) if recipe.lookups else 0


def _records(tokenizer: Tokenizer, text: Tensor, rng: random.Random) -> Records | None:
    return None if tokenizer is None else Records(tokenizer, text, rng)


def _wholes(
    chats: Sequence[Tokens],
    chat_share: float,
    copies: Copies | None,
    copy_share: float,
    length: int,
    rng: random.Random,
) -> Callable[[], Tokens | None]:
    """Draws what stands whole in a row of `length` tokens, for `mixed_pieces`."""

    def draw() -> Tokens | None:
        if copies is not None and rng.random() < copy_share:
            return copies.make(min(length, _LONGEST_COPY))
        return rng.choice(chats) if chats and rng.random() < chat_share else None

    return draw


def add_recall(
    text: Calibration, tokenizer: Tokenizer | None, recipe: Recipe, generator: torch.Generator
) -> Calibration:
    """The user's text with look-ups between its lines and copies of its spans, so that heads are seen to recall."""
    records = _records(tokenizer, text.ids, _rng(generator))
    rows = []
    for row in text.ids.tolist():
        pieces = fragments(row)
        if records is not None and records.rng.random() < recipe.copy_share * text.length / _TOKENS_PER_SET:
            pieces.insert(0, Copies(records, [row], []).make(min(text.length, _LONGEST_COPY)))
        rows.append(with_lookups(pieces, text.length, _sets(recipe, text.length), records))
    return dataclasses.replace(text, ids=torch.tensor(rows))


def write_long_rows(
    model: PreTrainedModel, tokenizer: Tokenizer, recipe: Recipe, generator: torch.Generator, progress: bool
) -> Calibration:
    """Rows put together from the teacher's samples and chats. No sample is in both a held-out and a training row."""
    length = min(recipe.sequence_length, model.config.max_position_embeddings)
    # Many short samples are far cheaper to draw than a few long ones.
    sample_length = min(max(length // 4, _SHORTEST_SAMPLE), _LONGEST_SAMPLE, length)
    chat_length = min(2 * sample_length, _LONGEST_SAMPLE, length // 2)
    train, held_out = row_counts(recipe, length)
    chatting = recipe.chat_share > 0 and can_chat(tokenizer)
    passes = 2 if chatting else 1
    # Each chat is about the samples in one stride.
    stride = -(-chat_length // sample_length)
    strides = [-(-rows * length // (passes * stride * sample_length)) for rows in (held_out, train)]
    count = stride * sum(strides)

    # A teacher tuned for chat ends a text within a few lines, and then apologises in a loop. That is little like a
    # long document, so the samples are made to go on.
    stops = stop_tokens(model, tokenizer)
    total = count * sample_length + chatting * sum(strides) * chat_length
    with tqdm(desc="Sampling the teacher", total=total, unit="tok", disable=not progress) as bar:
        samples = sample_text(
            model, tokenizer, count, sample_length, generator, bar.update, _TEMPERATURE, stops, _CODE_EVERY
        )
        order = torch.randperm(count, generator=generator)
        samples, is_code = samples[order], (order + 1) % _CODE_EVERY == 0
        chats = []
        if chatting:
            chats = sample_chats(model, tokenizer, samples, range(0, count, stride), chat_length, generator, bar.update)

    rng = _rng(generator)
    records = _records(tokenizer, samples, rng)
    split = strides[0] * stride

    def rows(count: int, part: slice, chats: list[Tokens], length: int, chat_share: float, sets: int) -> list[Tokens]:
        own, code = samples[part].tolist(), samples[part][is_code[part]].tolist()
        copies = None if records is None else Copies(records, own, code)
        draw_whole = _wholes(chats, chat_share, copies, recipe.copy_share, length, rng)
        return [with_lookups(mixed_pieces(own, draw_whole, length, rng), length, sets, records) for _ in range(count)]

    held_out_chats, train_chats = chats[: strides[0]], chats[strides[0] :]
    # Samples are used again in new company, so that the polish seldom sees a row twice.
    long_steps = recipe.polish_steps // (2 if recipe.polish_short_length else 1)
    train = max(train, long_steps * recipe.polish_batch_size * recipe.polish_length // length)
    usual = length, recipe.chat_share, _sets(recipe, length)
    ids = torch.tensor(
        rows(held_out, slice(split), held_out_chats, *usual) + rows(train, slice(split, None), train_chats, *usual)
    )

    short = None
    if long_steps and 0 < (short_length := recipe.polish_short_length) <= length:
        # A chat is in use at the start of its row, so most of these open with one.
        share = math.sqrt(recipe.chat_share)
        count = long_steps * (length // short_length)
        short = torch.tensor(rows(count, slice(split, None), train_chats, short_length, share, 0))
    return Calibration(ids, held_out, recipe.repeats, span_alphabets(ids, model.config.vocab_size, tokenizer), short)
