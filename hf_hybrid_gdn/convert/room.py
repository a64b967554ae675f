"""Whether a conversion fits on a device. `plan` and `convert` both ask here, before any weights are read."""

import math
import warnings
from collections.abc import Mapping
from dataclasses import dataclass

import torch
from accelerate.utils import get_max_memory

from ..teachers.capture import MOST_ON_DEVICE
from ..utils.capacity import device_memory, working_dtype
from ..utils.quantities import format_bytes
from . import budget
from .design import Design
from .job import LESS_MEMORY
from .methods.base import Method
from .options import Options
from .sizes import Sizes
from .text.calibration import row_counts

SLOW_WRITING = (
    "The teacher does not fit on the device, so it is streamed there for every token that it writes. "
    "That can take hours: give your own text as `calibration`, with at least an eighth of the recipe's `tokens`."
)


@dataclass(frozen=True)
class Room:
    """What each stage needs of the device, with the `whole` teacher on it and at `least`, with its blocks streamed."""

    whole: dict[str, int]
    least: dict[str, int]
    host: int

    @classmethod
    def of(cls, design: Design, method: Method, dtype: torch.dtype, writes_text: bool) -> "Room":
        """`dtype` is the precision on the device."""
        config, recipe = design.student, design.recipe
        context = config.max_position_embeddings
        student, teacher = Sizes.of(config, dtype), Sizes.of_teacher(config, dtype)
        length = min(recipe.sequence_length, context)
        train, held_out = row_counts(recipe, length)
        rows = min(train, method.aligned_rows(recipe, length)) + held_out
        activations = rows * length * config.hidden_size * dtype.itemsize
        # A block's input, its attention's input and its attention's output.
        on_host, on_device = (3 * activations, 0) if activations > MOST_ON_DEVICE else (0, 3 * activations)
        alignment = {"alignment": budget.alignment_bytes(config, recipe, length) + on_device}

        writing = {"sampling": budget.sampling_bytes(config, recipe, dtype.itemsize)} if writes_text else {}
        training = {}
        if method.needs_whole_teacher:
            training["survey"] = budget.end_to_end_bytes(config, 0, length)["recompute"]
        if recipe.polish_steps:
            tokens = recipe.polish_batch_size * min(recipe.polish_length, context)
            training["polish"] = budget.end_to_end_bytes(config, student.mixer_parameters, tokens)["recompute"]
        with_margins = writing | {stage: round(size / budget.USABLE_MEMORY) for stage, size in training.items()}
        one_block = teacher.streamable_bytes // config.num_hidden_layers
        staying = teacher.weight_bytes - teacher.streamable_bytes + one_block
        return cls(
            whole=alignment | {stage: teacher.weight_bytes + size for stage, size in with_margins.items()},
            least=alignment | {stage: staying + size for stage, size in (writing | training).items()},
            host=teacher.weight_bytes + 4 * student.mixer_parameters + on_host,
        )

    def obstacle(self, available: float) -> str | None:
        """Why the conversion cannot run in so many bytes, if it cannot."""
        stage = max(self.least, key=self.least.__getitem__)
        if self.least[stage] <= available:
            return None
        return (
            f"The {stage} needs about {format_bytes(self.least[stage])} even with the teacher streamed, and the device "
            f"has {format_bytes(available)}. Use a larger one. Or, for a poorer student: {LESS_MEMORY[stage]}"
        )

    def streamed(self, available: float) -> list[str]:
        """The stages that have no room for the whole teacher."""
        return [stage for stage, size in self.whole.items() if size > available and size != self.least[stage]]


def memory_cap(options: Options, device: torch.device) -> int | None:
    if device.type == "cuda":
        return options.memory_cap(device.index)
    if options.max_memory is not None:
        raise ValueError("`max_memory` limits GPUs, and this conversion runs on the CPU. Leave it out.")
    return None


def other_gpus(options: Options, device: torch.device) -> dict[torch.device, int]:
    """Those that may hold some of the teacher, with their bytes."""
    named = options.max_memory if isinstance(options.max_memory, Mapping) else {}
    if device.type != "cuda" or not (named or options.device_map):
        return {}
    free = get_max_memory()
    if unknown := [gpu for gpu in named if gpu not in free]:
        raise ValueError(f"`max_memory` names GPU {unknown[0]}, which is not here. They are counted from 0.")
    others = [gpu for gpu in named or free if gpu not in ("cpu", device.index)]
    return {torch.device("cuda", gpu): min(free[gpu], options.memory_cap(gpu) or free[gpu]) for gpu in others}


def check_room(design: Design, options: Options, device: torch.device, writes_text: bool) -> None:
    available = min(device_memory(device), memory_cap(options, device) or math.inf)
    if math.isinf(available):
        return
    room = Room.of(design, options.method, working_dtype(device), writes_text)
    if obstacle := room.obstacle(available):
        raise ValueError(obstacle)
    if "sampling" in room.streamed(available):
        warnings.warn(SLOW_WRITING, stacklevel=4)
