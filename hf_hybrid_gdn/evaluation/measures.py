"""The single measurements that an evaluation is made of."""

import collections
import itertools
import math
from collections.abc import Iterable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import PreTrainedModel

from ..data.passkeys import Probe
from ..model.ops.attention.reference import without_cudnn_attention
from .results import PositionBand, RecallCell

_POSITIONS_AT_ONCE = 512
_FIRST_BAND = 256
_DEPTH_BANDS = 5


def _rows_at_once(model: PreTrainedModel, length: int) -> int:
    return max((16384 if model.device.type == "cuda" else 1024) // length, 1)


@torch.no_grad()
def text_scores(model: PreTrainedModel, rows: Tensor, teacher: PreTrainedModel | None = None) -> dict[str, float]:
    """Perplexity on `rows` [n, T]. With a teacher, also its perplexity, KL(teacher || model) and top-1 agreement."""

    def logits(scored: PreTrainedModel, batch: Tensor) -> Sequence[Tensor]:
        output = scored(input_ids=batch.to(scored.device), use_cache=False).logits
        return output[:, :-1].flatten(0, 1).to(model.device).split(_POSITIONS_AT_ONCE)

    sums = torch.zeros(4, dtype=torch.float64)
    for batch in rows.split(_rows_at_once(model, 4 * rows.shape[1])):
        ours, targets = logits(model, batch), batch[:, 1:].flatten().to(model.device).split(_POSITIONS_AT_ONCE)
        for own, other, target in zip(ours, ours if teacher is None else logits(teacher, batch), targets, strict=True):
            q, p = own.float().log_softmax(-1), other.float().log_softmax(-1)
            losses = [F.nll_loss(log_probabilities, target, reduction="sum") for log_probabilities in (q, p)]
            divergence = F.kl_div(q, p, reduction="sum", log_target=True)
            sums += torch.stack([*losses, divergence, (p.argmax(-1) == q.argmax(-1)).sum()]).cpu()
    loss, teacher_loss, kl, agreement = (sums / rows[:, 1:].numel()).tolist()
    if teacher is None:
        return {"perplexity": math.exp(loss)}
    return {
        "perplexity": math.exp(loss),
        "teacher_perplexity": math.exp(teacher_loss),
        "kl": kl,
        "agreement": agreement,
    }


@torch.no_grad()
def answers_exactly(model: PreTrainedModel, probes: Sequence[Probe]) -> list[bool]:
    """Whether greedy decoding would give each probe's answer: each of its tokens is the likeliest in its turn."""
    correct, waiting = [False] * len(probes), sorted(range(len(probes)), key=lambda i: -len(probes[i].ids))
    while waiting:
        # Pads on the right need no mask: nothing before them can see them.
        count = _rows_at_once(model, len(probes[waiting[0]].ids))
        batch, waiting = waiting[:count], waiting[count:]
        ids = pad_sequence([probes[i].ids for i in batch], batch_first=True).to(model.device)
        first = min(len(probes[i].ids) - probes[i].answer_length for i in batch)
        scored = ids.shape[1] - first
        logits = model(input_ids=ids[:, :-1], use_cache=False, logits_to_keep=scored).logits
        for i, hits in zip(batch, (logits[:, -scored:].argmax(-1) == ids[:, first:]).cpu(), strict=True):
            end = len(probes[i].ids) - first
            hits[[end + place for place in probes[i].given]] = True
            correct[i] = bool(hits[end - probes[i].answer_length : end].all())
    return correct


def probe_outcomes(
    model: PreTrainedModel, length: int, probes: Iterable[tuple[float, Probe]]
) -> list[tuple[float, bool]]:
    """Each probe's depth, as it was given, and whether the answer was right. One batch is held at a time."""
    outcomes: list[tuple[float, bool]] = []
    waiting = iter(probes)
    while batch := list(itertools.islice(waiting, _rows_at_once(model, length))):
        depths, own = zip(*batch, strict=True)
        outcomes += zip(depths, answers_exactly(model, own), strict=True)
    return outcomes


def recall_cells(task: str, length: int, outcomes: Iterable[tuple[float, bool]]) -> list[RecallCell]:
    """Those outcomes in five bands of depth."""
    bands: dict[float, collections.Counter[bool]] = collections.defaultdict(collections.Counter)
    for depth, right in outcomes:
        bands[(int(depth * _DEPTH_BANDS) + 0.5) / _DEPTH_BANDS][right] += 1
    return [RecallCell(task, length, band, counts[True], counts.total()) for band, counts in bands.items()]


@torch.no_grad()
def perplexity_by_position(model: PreTrainedModel, rows: Tensor) -> list[PositionBand]:
    """On `rows` [n, T], in bands that double in width. Rows go through the cache in pieces, so few logits exist."""
    length = rows.shape[1]
    # Entry i is the loss of the token at position i + 1.
    losses = torch.zeros(length - 1, dtype=torch.float64)
    for batch in rows.to(model.device).split(_rows_at_once(model, length)):
        cache = None
        size = max((2048 if model.device.type == "cuda" else _POSITIONS_AT_ONCE) // len(batch), 1)
        for start in range(0, length - 1, size):
            piece = slice(start, start + size)
            with without_cudnn_attention():
                output = model(input_ids=batch[:, :-1][:, piece], cache=cache, use_cache=True)
            if (cache := output.get("cache")) is None:  # a model that cannot go on from where it stopped
                return []
            each = F.cross_entropy(
                output.logits.flatten(0, 1).float(), batch[:, 1:][:, piece].flatten(), reduction="none"
            )
            losses[piece] += each.view(len(batch), -1).sum(0).cpu()
    starts = [0, *itertools.takewhile(lambda start: start < length, (_FIRST_BAND * 2**i for i in itertools.count()))]
    return [
        PositionBand(start, end, float((losses[max(start - 1, 0) : end - 1].mean() / len(rows)).exp()))
        for start, end in itertools.pairwise([*starts, length])
    ]
