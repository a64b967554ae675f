"""Prepares the text of a conversion: what is trained on, what is held out, and what probes the layers."""

import dataclasses
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from tqdm.auto import tqdm
from transformers import PreTrainedModel

from ...data.repeats import plant_spans, rename_tokens, span_alphabets
from ...data.sources import TextSource, opening_for, read_tokens, windows, with_opening
from ...model import HybridGDNConfig
from ...teachers.sampling import sample_text
from ...training.stepping import batch_order
from ...utils.templates import Tokenizer, opening_tokens
from ..recipe import Recipe

_SHORTEST = 16
_SAMPLE_LENGTH = 512
_PROBE_LENGTH = 1024
_PROBE_SPACING = 128
_READ_AT_LEAST = 2_000_000


@dataclass(frozen=True)
class Calibration:
    """`ids` is [n, T] token ids whose first `held_out` rows are never trained on.

    `repeats` is the share of rows that get planted spans, made of `alphabets`. `short` is rows that were made to
    stand alone at the polish's short length, if any were. Every row that is drawn starts with the `opening` tokens, as
    the teacher's texts do: many models are lost without their BOS. A user's text that `is_scant` would be overfitted.
    """

    ids: Tensor
    held_out: int
    repeats: float
    alphabets: list[Tensor]
    short: Tensor | None = None
    opening: Sequence[int] = ()
    is_scant: bool = False

    @classmethod
    def written(
        cls, tensors: Mapping[str, Tensor], held_out: int, recipe: Recipe, vocab_size: int, tokenizer: Tokenizer
    ) -> "Calibration":
        """From the `tensors` of a text that the teacher wrote."""
        alphabets = span_alphabets(tensors["ids"], vocab_size, tokenizer)
        return cls(tensors["ids"], held_out, recipe.repeats, alphabets, tensors.get("short"), opening_tokens(tokenizer))

    @property
    def length(self) -> int:
        return self.ids.shape[1]

    @property
    def tensors(self) -> dict[str, Tensor]:
        """The rows, by the names under which a workspace keeps them."""
        return {"ids": self.ids} | ({} if self.short is None else {"short": self.short})

    def with_rows(self, rows: Tensor) -> "Calibration":
        """With `rows`, which are no longer than its own, at the start of its first training rows."""
        ids, rows = self.ids.clone(), rows[: len(self.ids) - self.held_out]
        ids[self.held_out : self.held_out + len(rows), : rows.shape[1]] = rows
        return dataclasses.replace(self, ids=ids)

    def short_rows(self, count: int, length: int, generator: torch.Generator) -> Tensor:
        """`count` training rows of `length` tokens."""
        rows = windows(self.ids[self.held_out :], length) if self.short is None else self.short
        return with_opening(rows[batch_order(0, len(rows), count, 1, generator)[:, 0]], self.opening)

    def long_rows(self, count: int, parts: int, generator: torch.Generator) -> Tensor:
        """`count` rows, each of `parts` training rows end to end. A row that comes twice is planted differently."""
        order = batch_order(self.held_out, len(self.ids), count * parts, 1, generator)
        return self.planted(self.ids[order].view(count, -1), generator)

    def planted(self, rows: Tensor, generator: torch.Generator) -> Tensor:
        chosen, rows = torch.rand(len(rows), generator=generator) < self.repeats, rows.clone()
        if chosen.any():
            rows[chosen] = plant_spans(rename_tokens(rows[chosen], generator), self.alphabets, generator)
        return with_opening(rows, self.opening)

    def probe_text(self, context: int) -> Tensor:
        """The held-out text in rows long enough to test recall, topped up with training text if it is too short."""
        length = min(max(_PROBE_LENGTH, self.length), context, self.ids.numel())
        rows = windows(self.ids.view(1, -1)[:, : max(self.ids[: self.held_out].numel(), length)], length)
        return with_opening(rows, self.opening)

    def recall_text(self, context: int, generator: torch.Generator) -> Tensor:
        rows = plant_spans(self.probe_text(context), self.alphabets, generator, _PROBE_SPACING)
        return with_opening(rows, self.opening)


def row_counts(recipe: Recipe, length: int) -> tuple[int, int]:
    """How many rows to train on and to hold out."""
    aligning = max(recipe.steps, 4) * recipe.batch_size * recipe.sequence_length
    read = max(aligning, recipe.polish_steps * recipe.polish_batch_size * recipe.polish_length)
    train = max(min(recipe.tokens, read) // length, 1)
    return train, max(min(recipe.held_out_tokens, max(train * length // 4, _PROBE_LENGTH)) // length, 1)


def read_calibration(
    source: TextSource,
    tokenizer: Tokenizer,
    config: HybridGDNConfig,
    recipe: Recipe,
    generator: torch.Generator,
    shortest_row: int = 2,
    announce: bool = False,
) -> Calibration:
    """Random windows of the user's text. Rows of token ids that are shorter than `shortest_row` are joined."""
    ids = read_tokens(source, tokenizer, config.vocab_size, max(2 * recipe.tokens, _READ_AT_LEAST), generator, announce)
    if ids.numel() < 2 * _SHORTEST or ids.shape[1] < 2:
        raise ValueError(
            f"The calibration text has {ids.numel()} tokens. At least {2 * _SHORTEST} are needed, in rows of 2 or "
            f"more, and this recipe uses up to {recipe.tokens:,}. Give more, or none to have the teacher write it."
        )
    if ids.numel() < 2 * shortest_row:
        raise ValueError(
            f"The calibration text has {ids.numel():,} tokens. A memory learns only from tokens that have left the "
            f"window, which takes two rows of {shortest_row:,} or more. Give more text, or a shorter `window`."
        )
    if ids.shape[1] < shortest_row:
        ids = ids.reshape(1, -1)
    length = min(recipe.sequence_length, config.max_position_embeddings, ids.shape[1], ids.numel() // 2)
    rows = windows(ids, length)
    train, held_out = row_counts(recipe, length)
    if len(rows) < train + held_out:
        held_out = max(min(held_out, len(rows) // 8), len(rows) - train, 1)
    is_scant = len(rows) - held_out < train / 8
    # Token ids are an expert's own choice of rows.
    is_exact = isinstance(source.source, Tensor)
    if is_scant and is_exact:
        warnings.warn(
            f"The calibration text has only {rows.numel():,} tokens, and this recipe can use {train * length:,}. "
            "The student may overfit: give more text, or none to have the teacher write it.",
            stacklevel=4,
        )
    rows = rows[torch.randperm(len(rows), generator=generator)[: train + held_out]]
    alphabets = span_alphabets(rows, config.vocab_size, tokenizer)
    return Calibration(
        rows,
        held_out,
        recipe.repeats,
        alphabets,
        opening=opening_for(source, tokenizer),
        is_scant=is_scant and not is_exact,
    )


def write_calibration(
    model: PreTrainedModel, tokenizer: Tokenizer, recipe: Recipe, generator: torch.Generator, progress: bool
) -> Calibration:
    """Text sampled from the teacher. A long row joins several samples, since short ones are far cheaper to draw."""
    length = min(recipe.sequence_length, model.config.max_position_embeddings)
    train, held_out = row_counts(recipe, length)
    parts = -(-length // _SAMPLE_LENGTH)
    shape = (train + held_out) * parts, -(-length // parts)
    with tqdm(desc="Sampling the teacher", total=shape[0] * shape[1], unit="tok", disable=not progress) as bar:
        samples = sample_text(model, tokenizer, *shape, generator, bar.update)
    rows = samples[torch.randperm(len(samples), generator=generator)].view(train + held_out, -1)[:, :length]
    alphabets = span_alphabets(rows, model.config.vocab_size, tokenizer)
    return Calibration(rows.contiguous(), held_out, recipe.repeats, alphabets)
