"""Takes each layer from capture to an aligned GDN layer."""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from ..model.checkpoint.files import Report
from ..model.layers.mixer import Mixer
from ..teachers.capture import Capture, capture_layers, is_large
from ..teachers.teacher import Teacher
from ..training.workspace import Result
from ..utils.capacity import device_memory
from .align.alignment import Alignment, align, held_out_error
from .budget import alignment_bytes
from .job import Job
from .methods.base import Method
from .recipe import Recipe
from .start.taylor import log_decay_to_half_life

_MOST_AT_ONCE = 6
_SHARE_OF_MEMORY, _HOST_BYTES = 0.2, 2**29
# Narrower layers wait on Python, which threads cannot share. Wider ones fill the device alone.
_THREADED_WIDTH, _FILLING_WIDTH = 256, 2048


@dataclass
class ConvertedLayer:
    """A GDN layer in host memory, with its entry in the report and the rates it was aligned at."""

    mixer: Mixer
    report: Report
    rates: dict[str, float] = field(default_factory=dict)

    def result(self) -> Result:
        return Result(self.mixer.state_dict(), {"report": self.report, "rates": self.rates})


def _layers_at_once(teacher: Teacher, ids: Tensor, recipe: Recipe) -> int:
    """A small layer cannot fill a GPU or many cores, so several are aligned side by side if their activations fit."""
    width = teacher.config.hidden_size
    if width >= _FILLING_WIDTH or is_large(teacher, ids):
        return 1
    if teacher.device.type != "cuda":
        threads = torch.get_num_threads() if width >= _THREADED_WIDTH else 1
        fitting = min(_MOST_AT_ONCE, max(_HOST_BYTES // (8 * width * ids.numel()), 1))
        return max(count for count in range(1, fitting + 1) if threads % count == 0)
    each = 2 * width * teacher.dtype.itemsize * ids.numel() + alignment_bytes(teacher.config, recipe, ids.shape[1])
    return max(min(int(device_memory(teacher.device) * _SHARE_OF_MEMORY // each), _MOST_AT_ONCE), 1)


def convert_layers(
    job: Job,
    method: Method,
    indices: Sequence[int],
    ids: Tensor,
    held_out: int,
    progress: Callable[[int], object],
) -> Iterator[tuple[int, ConvertedLayer]]:
    """Start, align and yield the layers `indices`. The first `held_out` rows of `ids` only judge them."""
    teacher, recipe = job.teacher, job.recipe
    size = _layers_at_once(teacher, ids, recipe)

    def convert_group(group: list[Capture]) -> dict[int, ConvertedLayer]:
        converted, alignments = {}, []
        for layer in group:
            generator = job.random(layer.index)
            mixer, heads = method.start_mixer(job, layer, generator)
            error = held_out_error(mixer, layer)
            if not math.isfinite(error):
                raise FloatingPointError(
                    f"Layer {layer.index} gives NaN or infinity on the calibration text. Check that the teacher runs."
                )
            report = {**heads, "error_before": error, "error_after": error, "diverged": False}
            converted[layer.index] = ConvertedLayer(mixer, report)
            if recipe.steps:
                relaxation = method.relaxation(job, [mixer], generator, is_polish=False)
                alignments.append(Alignment(mixer, layer, recipe, generator, method.condition, relaxation))
        results = align(alignments, recipe.steps, progress, size if teacher.device.type == "cpu" else 1)
        for alignment, errors in zip(alignments, results, strict=True):
            converted[alignment.layer.index].report |= errors
            converted[alignment.layer.index].rates = alignment.rates
        for layer, result in zip(group, converted.values(), strict=True):
            result.report["half_life_after"] = log_decay_to_half_life(method.log_decay(result.mixer, layer)).tolist()
            result.mixer.cpu()
        progress(0 if recipe.steps else len(group))
        return converted

    captures = capture_layers(teacher, ids, held_out, indices, size)
    for _ in range(0, len(indices), size):
        yield from convert_group(list(itertools.islice(captures, size))).items()
