"""Turns documents into rows of one length, and rows into batches, so that no document sees another."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from ..model.ops.layout import find_document_starts

IGNORED = -100
_FILLS = {"input_ids": 0, "attention_mask": 0, "labels": IGNORED, "position_ids": 0}
_BOUNDARIES = ("cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k")
Row = dict[str, Tensor]


def check_token_ids(ids: Tensor, vocab_size: int) -> None:
    if ids.numel() and (ids.min() < 0 or ids.max() >= vocab_size):
        raise ValueError(
            f"The token ids run from {int(ids.min())} to {int(ids.max())}, but the model's vocabulary has "
            f"{vocab_size} entries. Use the model's own tokenizer."
        )


def pack(documents: Iterable[tuple[list[int], list[int]]], length: int, opening: Sequence[int] = ()) -> Iterator[Row]:
    """Rows of `length` tokens from (ids, labels) pairs. A document that reaches a row's end starts anew in the next.

    There it has the `opening` tokens again, if it began with them. The last row is filled up with an unscored document.
    """
    columns: dict[str, list[int]] = {"input_ids": [], "labels": [], "position_ids": []}

    def add(ids: list[int], labels: list[int]) -> Iterator[Row]:
        start, again = 0, list(opening) if ids[: len(opening)] == list(opening) else []
        while start < len(ids):
            prefix = again if start else []
            end = min(start + length - len(columns["labels"]) - len(prefix), len(ids))
            columns["input_ids"] += prefix + ids[start:end]
            columns["labels"] += [IGNORED] * len(prefix) + labels[start:end]
            columns["position_ids"] += range(len(prefix) + end - start)
            if len(columns["labels"]) == length:
                yield {name: torch.tensor(column) for name, column in columns.items()}
                for column in columns.values():
                    column.clear()
            start = end

    for document in documents:
        yield from add(*document)
    spare = -len(columns["labels"]) % length
    yield from add([0] * spare, [IGNORED] * spare)


def _padded(rows: Sequence[Any]) -> dict[str, Tensor]:
    tensors = [{name: torch.as_tensor(value).long() for name, value in row.items() if name in _FILLS} for row in rows]
    for row in tensors:
        row.setdefault("attention_mask", torch.ones_like(row["input_ids"]))
    return {
        name: pad_sequence([row[name] for row in tensors], batch_first=True, padding_value=fill)
        for name, fill in _FILLS.items()
        if all(name in row for row in tensors)
    }


@dataclass
class Collator:
    """Batches rows with `collate`, and takes the label off every token that follows a pad or another document."""

    vocab_size: int
    collate: Callable[[Any], Mapping[str, Any]] | None = None

    def __call__(self, rows: Any) -> dict[str, Any]:
        given = (self.collate or _padded)(rows)
        batch = {name: given[name] for name in (*_FILLS, *_BOUNDARIES) if given.get(name) is not None}
        ids = batch["input_ids"]
        check_token_ids(ids, self.vocab_size)
        real = batch.setdefault("attention_mask", torch.ones_like(ids)).bool()
        follows = real & real.roll(1, 1)
        follows[:, :1] = False
        starts = find_document_starts(ids.shape, batch.get("position_ids"), batch.get("cu_seq_lens_q"), real)
        batch["labels"] = batch.get("labels", ids).where(follows if starts is None else follows & ~starts, IGNORED)
        return batch
