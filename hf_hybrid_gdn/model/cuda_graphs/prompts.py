"""Reads short prompts by replaying a recorded pass. Launching their kernels one by one takes longer than running them.

A prompt is padded at its end to a whole number of blocks, so that a few graphs serve every length. No real token sees
a later one, and the converted layers' kernels read the real length from the device.
"""

import threading
import weakref

import torch
from torch import Tensor, nn
from transformers import Cache, DynamicCache, PreTrainedModel
from transformers.modeling_outputs import CausalLMOutputWithPast

from ..cache.layer_types import FULL, HYBRID, LINEAR
from ..cache.memory import fit_cache
from ..cache.token_wise import TokenWiseCacheLayer
from ..layers.hooks import Keywords
from ..wrapper.masks import REAL_LENGTH
from .steps import can_replay, record

_BLOCK = 128
_LONGEST = 1024
# Each graph holds on to a cache of its own, so none is recorded on a device that is nearly full.
_FREE_SHARE = 0.25


class _Recording:
    """A pass over `size` tokens, with the tensors that it reads and writes."""

    def __init__(self, model: PreTrainedModel, size: int) -> None:
        self.ids = torch.zeros(1, size, dtype=torch.long, device=model.device)
        self.length = torch.full((1,), size - 1, device=model.device)

    def run(self, model: PreTrainedModel) -> None:
        self.cache = DynamicCache(config=model.config)
        masks = {FULL: None, REAL_LENGTH: self.length}
        self.logits = model(self.ids, masks, cache=self.cache, use_cache=True, logits_to_keep=self.length - 1).logits

    def copy_to(self, cache: Cache, length: int) -> None:
        for index, recorded in enumerate(self.cache.layers):
            if isinstance(recorded, TokenWiseCacheLayer):
                cache.layers[index].copy_from(recorded, length)
            else:
                cache.update(recorded.keys[:, :, :length], recorded.values[:, :, :length], index)


def _fingerprint(model: PreTrainedModel) -> list[object]:
    """All that a graph takes for granted. The weights' values are not part of it, since a graph reads them anew."""
    marks: list[object] = [model.dtype, torch.is_inference_mode_enabled(), torch.cuda.current_stream(model.device)]
    marks += [value for value in vars(model.config).values() if isinstance(value, bool | int | float | str | None)]
    # This runs before every prompt, and is several times quicker than `modules()` and `parameters()`.
    modules: list[nn.Module] = [model]
    for module in modules:
        modules += [child for child in module._modules.values() if child is not None]
        marks += type(module), module.training, "forward" in vars(module)
        marks += *module._forward_hooks, *module._forward_pre_hooks
        for tensor in (*module._parameters.values(), *module._buffers.values()):
            marks.append(None if tensor is None else tensor.data_ptr())
    return marks


class _Graphs:
    """One model's graphs by size. A size is recorded when it comes a second time, so a lone call pays nothing."""

    def __init__(self, model: PreTrainedModel, fingerprint: list[object]) -> None:
        self.fingerprint = fingerprint
        self.is_usable = can_replay(model)
        self.met: set[int] = set()
        self.recorded: dict[int, tuple[torch.cuda.CUDAGraph, _Recording]] = {}
        self.pool = torch.cuda.graph_pool_handle()

    def find(self, model: PreTrainedModel, size: int) -> tuple[torch.cuda.CUDAGraph, _Recording] | None:
        if self.is_usable and size in self.met and size not in self.recorded:
            self._record(model, size)
        self.met.add(size)
        return self.recorded.get(size)

    def _record(self, model: PreTrainedModel, size: int) -> None:
        free, total = torch.cuda.mem_get_info(model.device)
        if free < _FREE_SHARE * total:
            return
        recording = _Recording(model, size)
        # Kernels cannot be compiled while a graph is recorded.
        recording.run(model)
        self.recorded[size] = record(lambda: recording.run(model), model.device, self.pool), recording


# Beside the model and not in it, so that it can still be copied and pickled.
_GRAPHS: weakref.WeakKeyDictionary[PreTrainedModel, _Graphs] = weakref.WeakKeyDictionary()
_REPLAYING = threading.Lock()


def forget_prompts(model: PreTrainedModel) -> None:
    """Give back the memory of the model's graphs."""
    _GRAPHS.pop(model, None)


def _can_replay_prompt(model: PreTrainedModel, ids: Tensor, arguments: Keywords) -> bool:
    """Whether `generate` wants nothing but the last logits and the cache of one short text that starts here."""
    config, (rows, length) = model.config, ids.shape
    if not ids.is_cuda or rows != 1 or not 1 < length <= _LONGEST or torch.is_autocast_enabled():
        return False
    needs_exact_length = bool({LINEAR, HYBRID} & set(config.layer_types)) and not model.mixer_class.skips_trailing_pads
    # Adapters are switched without any trace in the fingerprint.
    if needs_exact_length or hasattr(model, "peft_config"):
        return False
    given = {name for name, value in arguments.items() if value is not None}
    if given - {"attention_mask"} != {"cache", "logits_to_keep", "position_ids", "use_cache"}:
        return False
    cache, mask = arguments["cache"], arguments.get("attention_mask")
    return (
        not getattr(cache, "_is_user_defined", False)
        and not (cache.offloading or config.output_hidden_states or config.output_attentions)
        and isinstance(arguments["logits_to_keep"], int)
        and arguments["logits_to_keep"] == 1
        and not any(getattr(layer, "record_past", False) for layer in cache.layers)
        and bool(cache.get_seq_length() == 0)
        and (mask is None or (mask.shape == ids.shape and bool(mask.all())))
        and arguments["position_ids"].tolist() == [list(range(length))]
    )


def replay_prompt(model: PreTrainedModel, ids: Tensor, arguments: Keywords) -> CausalLMOutputWithPast | None:
    """The model's output for the prompt `ids` and `generate`'s other `arguments`, or None if it must be called."""
    if not _can_replay_prompt(model, ids, arguments) or ids.device != model.device:
        return None
    cache, length = arguments["cache"], ids.shape[1]
    with _REPLAYING, torch.cuda.device(model.device):
        fingerprint = _fingerprint(model)
        if model not in _GRAPHS or _GRAPHS[model].fingerprint != fingerprint:
            _GRAPHS[model] = _Graphs(model, fingerprint)
        found = _GRAPHS[model].find(model, length + -length % _BLOCK)
        if found is None:
            return None
        graph, recording = found
        recording.ids[:, :length] = ids
        recording.length.fill_(length)
        graph.replay()
        fit_cache(cache, model.config, model.mixer_class.cache_layer)
        recording.copy_to(cache, length)
        return CausalLMOutputWithPast(logits=recording.logits.clone(), cache=cache)
