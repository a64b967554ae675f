"""Swaps the teacher's RMS norms for one that takes a single GPU kernel."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers.models.llama.modeling_llama import LlamaRMSNorm


class RMSNorm(LlamaRMSNorm):
    """The standard RMS norm in one GPU kernel rather than eight. It rounds once, where Llama's rounds twice."""

    def forward(self, hidden_states: Tensor) -> Tensor:
        if not hidden_states.is_cuda:
            return super().forward(hidden_states)
        if hidden_states.dtype == self.weight.dtype and not torch.is_autocast_enabled():
            return F.rms_norm(hidden_states, self.weight.shape, self.weight, self.variance_epsilon)
        # PyTorch's kernel takes no weight of another precision.
        normalised = F.rms_norm(hidden_states, self.weight.shape, None, self.variance_epsilon)
        return self.weight * normalised.to(hidden_states.dtype)


def use_fast_norms(decoder: nn.Module) -> None:
    """Most families have a class of their own with the very code of Llama's norm. Any other norm is left alone."""

    def code(kind: type[nn.Module]) -> tuple[object, ...]:
        compiled = kind.forward.__code__
        return compiled.co_code, compiled.co_names, compiled.co_consts

    for module in decoder.modules():
        if code(type(module)) == code(LlamaRMSNorm):
            module.__class__ = RMSNorm


def use_stock_norms(decoder: nn.Module) -> None:
    """Undo `use_fast_norms`, so that the decoder rounds just as its teacher does."""
    for module in decoder.modules():
        if isinstance(module, RMSNorm):
            module.__class__ = LlamaRMSNorm
