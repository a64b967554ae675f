"""A student's cache as a safetensors file, so that a document is read once and asked about later."""

import dataclasses
import hashlib
import json
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor
from transformers import Cache, DynamicCache, PreTrainedModel

from ..cache.memory import fit_cache
from ..cache.token_wise import Drafts
from ..ops.token_wise.pools import Pools, Tokens
from ..ops.token_wise.settings import Settings
from .atomic import staged

_FORMAT = "hybrid_gdn cache 1"
_BUDGET = ("keep_tokens", "cache_bits", "window", "window_only", "readout")
_RECORDS: dict[str, Any] = {kind.__name__: kind for kind in (Drafts, Pools, Settings, Tokens)}
# Of each of the teacher's tensors. Hashing all of a large one would take longer than reading the document.
_SAMPLE = 4096


def _weights_digest(model: PreTrainedModel) -> str:
    digest = hashlib.sha256(
        json.dumps([model.config.share_logits, model.config.rope_parameters], sort_keys=True).encode()
    )
    for name, tensor in sorted(model.state_dict().items()):
        if not tensor.is_meta:
            step = 1 if model.config.is_new(name) else tensor.numel() // _SAMPLE | 1
            digest.update(tensor.flatten()[::step].to("cpu", torch.float32).numpy().tobytes())
    return digest.hexdigest()


def _maker(model: PreTrainedModel) -> dict[str, Any]:
    return {name: getattr(model.config, name) for name in _BUDGET} | {"dtype": str(model.dtype)}


def _encoded(value: Any, tensors: dict[str, Tensor]) -> Any:
    """As JSON, in which anything but a number, a string or None is a kind and its content."""
    if isinstance(value, Tensor):
        tensors[name := str(len(tensors))] = value.detach().cpu().clone(memory_format=torch.contiguous_format)
        return ["tensor" if value.ndim else "count", name]
    if isinstance(value, torch.dtype | torch.device):
        return [type(value).__name__, str(value).removeprefix("torch.")]
    if isinstance(value, dict):
        return ["dict", [[key, _encoded(each, tensors)] for key, each in value.items()]]
    if isinstance(value, list | tuple | Pools):
        parts = [getattr(value, each.name) for each in dataclasses.fields(value)] if isinstance(value, Pools) else value
        return [type(value).__name__, [_encoded(part, tensors) for part in parts]]
    return value


def _decoded(value: Any, file: Any, device: torch.device) -> Any:
    if not isinstance(value, list):
        return value
    kind, content = value
    if kind in ("tensor", "count"):
        return file.get_tensor(content).to(device if kind == "tensor" else "cpu", copy=True)
    if kind in ("dtype", "device"):
        return device if kind == "device" else getattr(torch, content)
    if kind == "dict":
        return {key: _decoded(each, file, device) for key, each in content}
    parts = [_decoded(part, file, device) for part in content]
    return _RECORDS[kind](*parts) if kind in _RECORDS else {"list": list, "tuple": tuple}[kind](parts)


def save_cache(model: PreTrainedModel, cache: Cache, path: Path, overwrite: bool) -> None:
    if type(cache) is not DynamicCache:
        raise ValueError(f"Only the default DynamicCache can be saved, not a {type(cache).__name__}.")
    if path.exists() and not overwrite:
        raise FileExistsError(f"{path} already exists. Choose another name, or pass overwrite=True.")
    for index in model.config.converted_layers:
        model.model.layers[index].linear_attn.check_cache(cache)
    tensors: dict[str, Tensor] = {}
    state = _encoded(
        {"layers": [vars(layer) for layer in cache.layers], "media": getattr(cache, "media", None)}, tensors
    )
    metadata = {"format": _FORMAT, "maker": json.dumps(_maker(model)), "weights": _weights_digest(model)}
    with staged(path) as file:
        save_file(tensors, file, metadata | {"state": json.dumps(state)})


def _check_maker(model: PreTrainedModel, metadata: dict[str, str], path: Path) -> None:
    if metadata.get("format") != _FORMAT:
        raise ValueError(f"{path} is not a cache that this release of `save_cache` wrote. Read the document again.")
    saved = json.loads(metadata["maker"])
    for name, own in _maker(model).items():
        if saved[name] != own:
            raise ValueError(
                f"The cache in {path} was filled with {name}={saved[name]}, and this student has {own}. "
                "Load the student with that, or read the document again."
            )
    if metadata["weights"] != _weights_digest(model):
        raise ValueError(
            f"The cache in {path} was filled by another student. Load that one, or read the document again."
        )


def load_cache(model: PreTrainedModel, path: Path) -> DynamicCache:
    cache = DynamicCache(config=model.config)
    fit_cache(cache, model.config, model.mixer_class.cache_layer)
    try:
        with safe_open(path, "pt") as file:
            _check_maker(model, file.metadata() or {}, path)
            state = _decoded(json.loads(file.metadata()["state"]), file, model.device)
    except SafetensorError as error:
        raise ValueError(f"{path} is damaged ({error}). Read the document again.") from None
    for layer, fields in zip(cache.layers, state["layers"], strict=True):
        if fields.keys() < vars(layer).keys():
            raise ValueError(f"{path} was saved under another release of Transformers. Read the document again.")
        vars(layer).update(fields)
    cache.media = state["media"]
    return cache
