"""The calibration text of a head-wise student: long rows of chats, passages and look-ups."""

import math
import random

import torch
from torch import Tensor
from tqdm.auto import tqdm
from transformers import PreTrainedModel

from ...data.lookups import Records, Tokens, fragments, mixed_pieces, with_lookups
from ...data.repeats import span_alphabets
from ...teachers.chats import can_chat, sample_chats
from ...teachers.sampling import sample_text, stop_tokens
from ...utils.templates import Tokenizer
from ..recipe import Recipe
from .calibration import Calibration, row_counts

_SHORTEST_SAMPLE, _LONGEST_SAMPLE = 256, 1024
_TOKENS_PER_SET = 1024
# A little below 1, samples stay on their topic and come back to their names, as real documents do.
_TEMPERATURE = 0.9


def _rng(generator: torch.Generator) -> random.Random:
    return random.Random(int(torch.randint(2**62, (), generator=generator)))


def _sets(recipe: Recipe, length: int) -> int:
    return max(round(recipe.lookups * length / _TOKENS_PER_SET), 1) if recipe.lookups else 0


def _records(tokenizer: Tokenizer, text: Tensor, rng: random.Random) -> Records | None:
    return None if tokenizer is None else Records(tokenizer, text, rng)


def add_lookups(text: Calibration, tokenizer: Tokenizer, recipe: Recipe, generator: torch.Generator) -> Calibration:
    """The user's text with look-ups between its lines, since selection must see which heads recall."""
    length = text.length
    records = _records(tokenizer, text.ids, _rng(generator))
    rows = [with_lookups(fragments(row), length, _sets(recipe, length), records) for row in text.ids.tolist()]
    return Calibration(torch.tensor(rows), text.held_out, text.repeats, text.alphabets)


def write_head_text(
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
        samples = sample_text(model, tokenizer, count, sample_length, generator, bar.update, _TEMPERATURE, stops)
        samples = samples[torch.randperm(count, generator=generator)]
        chats = []
        if chatting:
            chats = sample_chats(model, tokenizer, samples, range(0, count, stride), chat_length, generator, bar.update)

    rng = _rng(generator)
    records = _records(tokenizer, samples, rng)
    by_stride = samples.unflatten(0, (-1, stride))
    held_out_samples, train_samples = (part.flatten(0, 1).tolist() for part in by_stride.split(strides))
    held_out_chats, train_chats = chats[: strides[0]], chats[strides[0] :]

    def rows(count: int, samples: list[Tokens], chats: list[Tokens]) -> list[Tokens]:
        pieces = (mixed_pieces(samples, chats, length, recipe.chat_share, rng) for _ in range(count))
        return [with_lookups(each, length, _sets(recipe, length), records) for each in pieces]

    # Samples are used again in new company, so that the polish seldom sees a row twice.
    long_steps = recipe.polish_steps // (2 if recipe.polish_short_length else 1)
    train = max(train, long_steps * recipe.polish_batch_size * recipe.polish_length // length)
    ids = torch.tensor(rows(held_out, held_out_samples, held_out_chats) + rows(train, train_samples, train_chats))

    short = None
    if long_steps and 0 < (short_length := recipe.polish_short_length) <= length:
        # A chat is in use at the start of its row, so most of these open with one.
        share = math.sqrt(recipe.chat_share)
        count = long_steps * (length // short_length)
        pieces = (mixed_pieces(train_samples, train_chats, short_length, share, rng) for _ in range(count))
        short = torch.tensor([with_lookups(each, short_length, 0, None) for each in pieces])
    return Calibration(ids, held_out, recipe.repeats, span_alphabets(ids, model.config.vocab_size, tokenizer), short)
