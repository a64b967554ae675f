"""Takes each layer from capture to an aligned GDN layer."""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from ..capacity import device_memory
from ..model import HybridGDNConfig
from ..model.modeling_hybrid_gdn import make_mixer
from .align import Alignment, align, held_out_error
from .capture import Capture, capture_layers, is_large
from .recipe import Recipe
from .start import STATISTICS_TOKENS, Mixer, half_lives, start_layer
from .teacher import Teacher
from .workspace import Piece

_MOST_AT_ONCE = 6
_SHARE_OF_MEMORY, _HOST_BYTES = 0.2, 2**29
# Narrower layers wait on Python, which threads cannot share. Wider ones fill the device alone.
_THREADED_WIDTH, _FILLING_WIDTH = 256, 2048


@dataclass
class ConvertedLayer:
    """A GDN layer in host memory, with its entry in the report and the rates it was aligned at."""

    mixer: Mixer
    report: dict[str, Any]
    rates: dict[str, float] = field(default_factory=dict)

    def piece(self) -> Piece:
        return Piece(self.mixer.state_dict(), {"report": self.report, "rates": self.rates})

    @classmethod
    def of(cls, config: HybridGDNConfig, index: int, piece: Piece) -> "ConvertedLayer":
        with torch.device("meta"):
            mixer = make_mixer(config, index)
        mixer.load_state_dict(piece.tensors, assign=True)
        return cls(mixer.requires_grad_(False), **piece.facts)


def seeded(seed: int, stream: int) -> torch.Generator:
    """One of a seed's independent random streams. Layer i uses stream i, so it does not depend on the others."""
    return torch.Generator().manual_seed((seed * 1_000_003 + stream) % 2**63)


def _layers_at_once(teacher: Teacher, ids: Tensor, recipe: Recipe) -> int:
    """A small layer cannot fill a GPU or many cores, so several are aligned side by side if their activations fit."""
    width = teacher.config.hidden_size
    if width >= _FILLING_WIDTH or is_large(teacher, ids):
        return 1
    if teacher.device.type != "cuda":
        threads = torch.get_num_threads() if width >= _THREADED_WIDTH else 1
        fitting = min(_MOST_AT_ONCE, max(_HOST_BYTES // (8 * width * ids.numel()), 1))
        return max(count for count in range(1, fitting + 1) if threads % count == 0)
    each = width * (2 * teacher.dtype.itemsize * ids.numel() + 300 * recipe.batch_size * ids.shape[1] + 200 * width)
    return max(min(int(device_memory(teacher.device) * _SHARE_OF_MEMORY // each), _MOST_AT_ONCE), 1)


def convert_layers(
    teacher: Teacher,
    config: HybridGDNConfig,
    indices: Sequence[int],
    ids: Tensor,
    held_out: int,
    init: str,
    recipe: Recipe,
    seed: int,
    progress: Callable[[int], object],
) -> Iterator[tuple[int, ConvertedLayer]]:
    """Start, align and yield the layers `indices`. The first `held_out` rows of `ids` only judge them."""
    size = _layers_at_once(teacher, ids, recipe)

    def convert_group(group: list[Capture]) -> dict[int, ConvertedLayer]:
        converted, alignments = {}, []
        for layer in group:
            generator = seeded(seed, layer.index)
            mixer, heads = start_layer(config, layer, init, recipe.paper, generator)
            error = held_out_error(mixer, layer)
            if not math.isfinite(error):
                raise FloatingPointError(
                    f"Layer {layer.index} gives NaN or infinity on the calibration text. Check that the teacher runs."
                )
            report = {**heads, "error_before": error, "error_after": error, "diverged": False}
            converted[layer.index] = ConvertedLayer(mixer, report)
            if recipe.steps:
                alignments.append(Alignment(mixer, layer, recipe, generator))
        results = align(alignments, recipe.steps, progress, size if teacher.device.type == "cpu" else 1)
        for alignment, errors in zip(alignments, results, strict=True):
            converted[alignment.layer.index].report |= errors
            converted[alignment.layer.index].rates = alignment.rates
        for layer, result in zip(group, converted.values(), strict=True):
            result.report["half_life_after"] = half_lives(result.mixer, layer.sample(STATISTICS_TOKENS))
            result.mixer.cpu()
        progress(0 if recipe.steps else len(group))
        return converted

    captures = capture_layers(teacher, ids, held_out, indices, size)
    for _ in range(0, len(indices), size):
        yield from convert_group(list(itertools.islice(captures, size))).items()
