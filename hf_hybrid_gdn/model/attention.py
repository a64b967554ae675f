"""The kept layers: each family's own attention and norm, with quicker ways to the same result on a GPU."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import Cache
from transformers.models.llama.modeling_llama import LlamaAttention, LlamaRMSNorm
from transformers.models.mistral.modeling_mistral import MistralAttention
from transformers.models.qwen2.modeling_qwen2 import Qwen2Attention
from transformers.models.qwen3.modeling_qwen3 import Qwen3Attention
from transformers.utils.deprecation import deprecate_kwarg

from .fused import may_fuse_step


class RMSNorm(LlamaRMSNorm):
    """Llama's norm, rounded at the same points, in two GPU kernels rather than eight."""

    def forward(self, hidden_states: Tensor) -> Tensor:
        if not hidden_states.is_cuda:
            return super().forward(hidden_states)
        normalised = F.rms_norm(hidden_states, self.weight.shape, None, self.variance_epsilon)
        return self.weight * normalised.to(hidden_states.dtype)


class _KeptAttention(nn.Module):
    """Where SDPA is asked for, a single token attends through kernels that split the cache among the GPU's cores."""

    def __init__(self, config: Any, layer_idx: int) -> None:
        super().__init__(config, layer_idx)
        if hasattr(self, "q_norm"):
            self.q_norm, self.k_norm = (RMSNorm(config.head_dim, config.rms_norm_eps) for _ in "qk")

    def _can_step(self: Any, x: Tensor, mask: Tensor | None) -> bool:
        if self.training or self.config._attn_implementation != "sdpa" or not may_fuse_step(self.config, x):
            return False
        return mask is None or (mask.dtype == torch.bool and mask.shape[1:3] == (1, 1))

    @deprecate_kwarg("past_key_values", "5.40.0", new_name="cache")
    def forward(
        self: Any,
        hidden_states: Tensor,
        position_embeddings: tuple[Tensor, Tensor],
        attention_mask: Tensor | None = None,
        cache: Cache | None = None,
        **kwargs: Any,
    ) -> tuple[Tensor, Tensor | None]:
        x, mask = hidden_states, attention_mask
        if cache is None or not self._can_step(x, mask):
            return super().forward(x, position_embeddings, mask, cache=cache, **kwargs)

        from .attention_kernels import attend, rotate

        shape = len(x), -1, 1, self.head_dim
        q, k, v = self.q_proj(x).view(shape), self.k_proj(x).view(shape), self.v_proj(x).view(shape)
        if hasattr(self, "q_norm"):
            q, k = self.q_norm(q), self.k_norm(k)
        q, k = rotate(q, k, *position_embeddings)
        keys, values = cache.update(k, v, self.layer_idx)
        return self.o_proj(attend(q, keys, values, mask, self.scaling)), None


class KeptLlamaAttention(_KeptAttention, LlamaAttention):
    pass


class KeptMistralAttention(_KeptAttention, MistralAttention):
    pass


class KeptQwen2Attention(_KeptAttention, Qwen2Attention):
    pass


class KeptQwen3Attention(_KeptAttention, Qwen3Attention):
    pass


ATTENTION = {
    "llama": KeptLlamaAttention,
    "mistral": KeptMistralAttention,
    "qwen2": KeptQwen2Attention,
    "qwen3": KeptQwen3Attention,
}
