"""Prefix caching beside speculative decoding."""

import torch
from torch import Tensor
from vllm.v1.worker.gpu.model_states.mamba_hybrid import MambaHybridModelState


def last_boundary_or_end(computed: Tensor, accepted: Tensor, block_size: int) -> Tensor:
    """The end of a block that one of the `accepted` tokens completed or, if none did, `computed` itself."""
    boundary = computed // block_size * block_size
    return boundary.where(boundary > computed - accepted, computed)


class WholePageCopies(MambaHybridModelState):
    """vLLM copies the page of the last accepted draft. Here one page serves for all of a step's tokens.

    So vLLM is told that a single token was accepted, which was the last of a block if any of them was.
    """

    def postprocess_state(
        self, idx_mapping: Tensor, num_sampled: Tensor | int, num_computed_tokens: Tensor | None = None
    ) -> None:
        if isinstance(num_sampled, Tensor) and num_computed_tokens is not None:
            # A row that vLLM has filtered out has the index -1, and so lands in the spare place.
            accepted = torch.ones(len(num_computed_tokens) + 1, dtype=num_sampled.dtype, device=num_sampled.device)
            accepted[idx_mapping.long()] = num_sampled.clamp_min(1)
            block_size = self.cache_config.mamba_block_size
            num_computed_tokens = last_boundary_or_end(num_computed_tokens, accepted[:-1], block_size)
        super().postprocess_state(idx_mapping, 1, num_computed_tokens)
