"""What some teachers' softmax holds beside the tokens up to the query.

Any set of entries acts on a softmax as a single one, whose logit is the log of their mass and whose value is their
mean. So it can be merged with the state's entry, and the attention itself need not know of it. An entry is
[..., H, 1 + D]: the logit, and then the value.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from ..attention.reference import MASKED, Heads, soft_capped
from ..precision import upcast


def merged(first: Tensor, second: Tensor) -> Tensor:
    weight = (first[..., :1] - second[..., :1]).sigmoid()
    return torch.cat([first[..., :1].logaddexp(second[..., :1]), second[..., 1:].lerp(first[..., 1:], weight)], -1)


def _later_in_picture(heads: Heads, pictures: Tensor) -> Tensor:
    """[B, T, H, 1 + D]. In Gemma 3 a picture's token also sees those after it in that picture."""
    query = upcast(heads.query)
    groups = query.shape[1] // heads.key.shape[1]
    entry = F.pad(torch.zeros_like(query).transpose(1, 2), (1, 0), value=MASKED)
    for row, numbers in enumerate(pictures):
        for number in numbers[numbers >= 0].unique():
            places = (numbers == number).nonzero()[:, 0]
            key, value = (upcast(x[row][:, places]).repeat_interleave(groups, 0) for x in (heads.key, heads.value))
            scores = soft_capped(query[row][:, places] * heads.scaling @ key.mT, heads.softcap)
            scores = scores.where(places[:, None] < places, MASKED)
            own = torch.cat([scores.logsumexp(-1, keepdim=True), scores.softmax(-1) @ value], -1)
            entry[row, places] = own.transpose(0, 1)
    return entry


def extra_entry(heads: Heads, pictures: Tensor | None) -> Tensor | None:
    """[B, T, H, 1 + D], or None if there is nothing. `pictures` is as `TokenLayout` has it."""
    batch, count, length, size = heads.query.shape
    later = None if pictures is None else _later_in_picture(heads, pictures)
    if heads.sink_logits is None:
        return later
    sink = F.pad(upcast(heads.sink_logits)[:, None], (0, size)).expand(batch, length, count, -1)
    return sink if later is None else merged(sink, later)
