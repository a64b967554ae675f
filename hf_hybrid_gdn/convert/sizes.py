"""The bytes that a model's weights and cache take, from its configuration alone."""

import bisect
from collections.abc import Callable
from dataclasses import dataclass

import torch

from ..model import HybridGDNConfig, HybridGDNForCausalLM
from ..model.layers.mixer import Mixer
from ..teachers.streaming import streamable_parameters
from ..teachers.wrapping import always_fp32, hybrid_config

_LONGEST = 2**40


@dataclass(frozen=True)
class Sizes:
    """One model's memory, for a single sequence in the default cache.

    Attributes:
        mixer_parameters: How many of the parameters are in GDN layers.
        streamable_bytes: Those of the weights that can wait off the device during a conversion.
        cache_bytes: A function of the sequence's length.
    """

    parameters: int
    mixer_parameters: int
    weight_bytes: int
    streamable_bytes: int
    cache_bytes: Callable[[int], int]

    @classmethod
    def of(cls, config: HybridGDNConfig, dtype: torch.dtype) -> "Sizes":
        with torch.device("meta"):
            model = HybridGDNForCausalLM(config)
        exact = always_fp32(model)
        mixers = [module for module in model.modules() if isinstance(module, Mixer)]
        return cls(
            parameters=sum(p.numel() for p in model.parameters()),
            mixer_parameters=sum(p.numel() for mixer in mixers for p in mixer.parameters()),
            weight_bytes=sum(p.numel() * (4 if p in exact else dtype.itemsize) for p in model.parameters()),
            streamable_bytes=dtype.itemsize * sum(map(streamable_parameters, model.model.layers)),
            cache_bytes=model.model.cache_sizes(dtype),
        )

    @classmethod
    def of_teacher(cls, student_config: HybridGDNConfig, dtype: torch.dtype) -> "Sizes":
        vision = student_config.vision_language_config
        return cls.of(hybrid_config(student_config.teacher_config, vision_language_config=vision), dtype)


def break_even(student: Sizes, teacher: Sizes, with_weights: bool = True) -> int | None:
    """The shortest sequence at which the student takes less memory than its teacher. None if there is none."""
    extra = student.weight_bytes - teacher.weight_bytes if with_weights else 0

    def saves(length: int) -> bool:
        return student.cache_bytes(length) + extra < teacher.cache_bytes(length)

    length = bisect.bisect_left(range(_LONGEST), True, lo=1, key=saves)
    return length if length < _LONGEST else None
