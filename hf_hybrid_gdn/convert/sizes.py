"""The bytes that a model's weights and cache take, from its configuration alone."""

import bisect
from dataclasses import dataclass

import torch

from ..model import HybridGDNConfig, HybridGDNForCausalLM
from ..model.configuration_hybrid_gdn import FULL, HYBRID, SLIDING
from ..model.mixer import RecurrentMixer
from ..teachers.wrapping import always_fp32, hybrid_config

_LONGEST = 2**40


@dataclass(frozen=True)
class Sizes:
    """One model's memory, for a single sequence in the default cache.

    Attributes:
        mixer_parameters: How many of the parameters are in GDN layers.
        state_bytes: What the GDN layers hold, at any length.
        bytes_per_token: The keys and values of the attention that sees every token.
        sliding_bytes_per_token: The same for the attention that holds at most `sliding_tokens`.
    """

    parameters: int
    mixer_parameters: int
    weight_bytes: int
    state_bytes: int
    bytes_per_token: int
    sliding_bytes_per_token: int
    sliding_tokens: int

    @classmethod
    def of(cls, config: HybridGDNConfig, dtype: torch.dtype) -> "Sizes":
        with torch.device("meta"):
            model = HybridGDNForCausalLM(config)
        exact = always_fp32(model)
        mixers = [module for module in model.modules() if isinstance(module, RecurrentMixer)]
        layer_types = config.layer_types or []
        per_head = 2 * config.head_dim * dtype.itemsize
        per_layer = per_head * config.num_key_value_heads
        kept_beside_memories = sum(layer_types[layer] == HYBRID for layer, _ in config.kept_heads or [])
        return cls(
            parameters=sum(p.numel() for p in model.parameters()),
            mixer_parameters=sum(p.numel() for mixer in mixers for p in mixer.parameters()),
            weight_bytes=sum(p.numel() * (4 if p in exact else dtype.itemsize) for p in model.parameters()),
            state_bytes=sum(mixer.cache_bytes(dtype.itemsize) for mixer in mixers),
            bytes_per_token=per_layer * layer_types.count(FULL) + per_head * kept_beside_memories,
            sliding_bytes_per_token=per_layer * layer_types.count(SLIDING),
            # The token in hand completes the window.
            sliding_tokens=(config.sliding_window or 1) - 1,
        )

    @classmethod
    def of_teacher(cls, student_config: HybridGDNConfig, dtype: torch.dtype) -> "Sizes":
        return cls.of(hybrid_config(student_config.teacher_config), dtype)

    def cache_bytes(self, length: int) -> int:
        sliding = self.sliding_bytes_per_token * min(length, self.sliding_tokens)
        return self.state_bytes + self.bytes_per_token * length + sliding


def break_even(student: Sizes, teacher: Sizes, with_weights: bool = True) -> int | None:
    """The shortest sequence at which the student takes less memory than its teacher. None if there is none."""
    extra = student.weight_bytes - teacher.weight_bytes if with_weights else 0

    def saves(length: int) -> bool:
        return student.cache_bytes(length) + extra < teacher.cache_bytes(length)

    length = bisect.bisect_left(range(_LONGEST), True, lo=1, key=saves)
    return length if length < _LONGEST else None
