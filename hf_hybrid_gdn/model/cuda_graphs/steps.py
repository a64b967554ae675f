"""Decodes from a static cache by replaying one recorded step, so that Python launches no kernels."""

import threading
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_flatten, tree_unflatten
from transformers import Cache, PreTrainedModel
from transformers.modeling_outputs import CausalLMOutputWithPast

from ..cache.layer_types import LINEAR, SLIDING
from ..cache.token_wise import TokenWiseCacheLayer, token_wise_layers
from ..layers.hooks import Keywords, has_foreign_hooks
from ..layers.mixer import Mixer
from ..ops.backends import may_fuse
from ..ops.streams import side_stream
from ..wrapper.masks import SEEN

_RECORDING = threading.Lock()


def has_experts(model: nn.Module) -> bool:
    """Whether tokens are routed among experts, which may wait for the device and so cannot be recorded."""
    return any(name.rpartition(".")[2] == "experts" for name, _ in model.named_modules())


@torch.no_grad()
def can_replay(model: PreTrainedModel) -> bool:
    """Whether a decoding step is the same kernels on the same memory every time."""
    config, like = model.config, model.get_input_embeddings().weight
    return (
        may_fuse(config, like, model.mixer_class.largest_fused_head)
        and all(module.is_recordable(like) for module in model.modules() if isinstance(module, Mixer))
        and config._attn_implementation == "sdpa"
        # These two branch on the position, in Python.
        and SLIDING not in config.layer_types
        and not any("dynamic" in kind or kind == "longrope" for kind in config.rope_types)
        and not (has_experts(model) or config.recurrent_layers)
        and getattr(model, "hf_quantizer", None) is None
        and not any(module.training or has_foreign_hooks(module) for module in model.modules())
        and all(type(p) is nn.Parameter and p.device == model.device for p in model.parameters())
    )


def record(work: Callable[[], None], device: torch.device, pool: Any = None) -> torch.cuda.CUDAGraph:
    """A graph of what `work` launches. Graphs with the same `pool` share the memory of their passing results."""
    graph = torch.cuda.CUDAGraph()
    # Graphs cannot be recorded on the default stream.
    with _RECORDING, torch.cuda.stream(side_stream(device, "recording")):
        torch.cuda.current_blas_handle()  # its workspace must not come from the graph's own memory
        graph.capture_begin(pool, capture_error_mode="thread_local")
        try:
            work()
        finally:
            graph.capture_end()
    return graph


def _addresses(cache: Cache) -> list[int]:
    """Where the cache's contents are. Beam search, for one, moves them."""
    tensors: list[Tensor | None] = []
    for layer in cache.layers:
        if isinstance(layer, TokenWiseCacheLayer) and layer.pools is not None:
            tensors += vars(layer.pools).values()
        if hasattr(layer, "conv_states"):
            tensors += [*layer.conv_states.values(), *layer.recurrent_states.values()]
        if hasattr(layer, "keys"):
            tensors += [layer.keys, layer.values]
    return [0 if tensor is None else tensor.data_ptr() for tensor in tensors]


def _with_counts(arguments: Keywords, seen: list[int], device: torch.device) -> Keywords:
    """A step's `arguments` for layers that count their tokens on the host. `generate` makes no token a pad."""
    given = arguments.get("attention_mask")
    masks = {kind: mask for kind, mask in given.items() if kind != LINEAR} if isinstance(given, dict) else {}
    return arguments | {"attention_mask": masks | {SEEN: torch.tensor(seen).to(device, non_blocking=True)}}


class StepReplay:
    """Stands for `model.__call__` during one generation. It holds on to the cache, so do not keep it longer.

    The first single-token call runs as usual, the second like it is recorded as a CUDA graph, and the rest replay
    that graph. Any other call goes to the model.
    """

    def __init__(self, model: PreTrainedModel) -> None:
        self.model = model
        self.device = model.device
        self.signature: object = None
        self.graph: torch.cuda.CUDAGraph | None = None

    def __call__(self, cache: Cache | None = None, **arguments: object) -> CausalLMOutputWithPast:
        if cache is None or not self._is_step(cache, arguments):
            return self.model(cache=cache, **arguments)
        counting = token_wise_layers(cache)
        if counting:
            arguments = _with_counts(arguments, counting[0].seen, self.device)
            longest = max(counting[0].seen)
            for layer in counting:
                layer.reserve(longest + 1)
        leaves, structure = tree_flatten(arguments)
        kinds = [(x.shape, x.dtype, x.device) if isinstance(x, Tensor) else x for x in leaves]
        signature = id(cache), _addresses(cache), structure, kinds
        if signature != self.signature:
            self.signature, self.graph = signature, None
            return self.model(cache=cache, **arguments)

        if self.graph is None:  # recording runs the layers' Python, which counts this token
            self.inputs = [x.clone() if isinstance(x, Tensor) else x for x in leaves]
            self.graph = record(lambda: self._run(cache, tree_unflatten(self.inputs, structure)), self.device)
        else:
            for layer in counting:
                layer.count_tokens(1)
        for held, new in zip(self.inputs, leaves, strict=True):
            if isinstance(held, Tensor):
                held.copy_(new)
        with torch.cuda.device(self.device):
            self.graph.replay()
        return CausalLMOutputWithPast(logits=self.logits.clone(), cache=cache)

    def _is_step(self, cache: Cache, arguments: Keywords) -> bool:
        ids, config = arguments.get("input_ids"), self.model.config
        extras = ("output_hidden_states", "output_attentions")
        return (
            ids is not None
            and ids.shape[1] == 1
            and cache.is_compileable
            and all(layer.is_settled and layer.seen for layer in token_wise_layers(cache))
            and not torch.is_grad_enabled()
            and not any(arguments.get(name, getattr(config, name)) for name in extras)
        )

    def _run(self, cache: Cache, arguments: Keywords) -> None:
        self.logits = self.model(cache=cache, **arguments).logits
