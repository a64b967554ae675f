"""Names that change whenever any weight or input does."""

import hashlib
import json
from collections.abc import Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch
from torch import Tensor
from transformers import PreTrainedModel

from .templates import Tokenizer

# Numbers copied to the host at once, by each thread.
_PIECE = 2**24


def _values_digest(tensor: Tensor, dtype: torch.dtype) -> bytes:
    digest = hashlib.sha256()
    for piece in tensor.detach().flatten().split(_PIECE):
        digest.update(piece.to("cpu", dtype).contiguous().view(torch.uint8).numpy().data)
    return digest.digest()


def identity(
    settings: Mapping[str, object],
    weights: Mapping[str, Tensor],
    text: Tensor | None = None,
    dtype: torch.dtype = torch.float32,
) -> str:
    """The name of some settings, weights and token ids. Weights count by their values in `dtype`."""
    digest = hashlib.sha256(json.dumps(settings, sort_keys=True, default=str).encode())
    with ThreadPoolExecutor(torch.get_num_threads()) as pool:
        digest.update(b"".join(pool.map(lambda name: _values_digest(weights[name], dtype), sorted(weights))))
    if text is not None:
        digest.update(_values_digest(text, torch.long))
    return digest.hexdigest()[:24]


def file_digests(paths: Iterable[Path]) -> list[str]:
    """Settings that stand for the files' contents."""

    def digest(path: Path) -> str:
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()

    with ThreadPoolExecutor(torch.get_num_threads()) as pool:
        return list(pool.map(digest, paths))


def tokenizer_settings(tokenizer: Tokenizer) -> list[object] | None:
    """Settings that stand for what a tokenizer makes of texts and chats."""
    if tokenizer is None:
        return None
    rules = tokenizer.backend_tokenizer.to_str() if tokenizer.is_fast else tokenizer.get_vocab()
    return [rules, tokenizer.chat_template, tokenizer.special_tokens_map]


def whole_weights(model: PreTrainedModel) -> dict[str, Tensor] | None:
    """The model's tensors, or None if they are sharded, offloaded or quantised."""
    weights = model.state_dict()
    is_whole = all(type(tensor) is Tensor and not tensor.is_meta for tensor in weights.values())
    return weights if is_whole and getattr(model, "hf_quantizer", None) is None else None


def weights_mark(model: PreTrainedModel) -> str | None:
    """What a report keeps, to tell later whether the student has been trained since. A cast to bf16 keeps it."""
    weights = whole_weights(model)
    return None if weights is None else identity({}, weights, dtype=torch.bfloat16)
