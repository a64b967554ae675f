"""`plan`: what a conversion will save and cost, from the teacher's configuration alone."""

import dataclasses
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from rich.table import Column, Table
from rich.text import Text

from .convert.design import design_for
from .convert.options import Options
from .convert.room import SLOW_WRITING, Room
from .convert.sizes import Sizes, break_even
from .export import gguf_limits, qwen3_5
from .model import HybridGDNConfig
from .model.cache.sizes import attention_bytes
from .model.checkpoint.files import Report
from .serve.obstacles import vllm_obstacle
from .teachers.loading import Source
from .teachers.miniature import miniature
from .teachers.parity import check_parity
from .utils.capacity import resolve_dtype
from .utils.quantities import format_bytes, parse_bytes, parse_lengths

_LENGTHS = (1024, 4096, 32768, 131072)
# The rest is for activations and the framework, as in vLLM.
_FOR_WEIGHTS_AND_CACHE = 0.9


@dataclass(frozen=True)
class Footprint:
    """One model's memory. The last two map a length to the cache of one sequence, and to how many fit on the card."""

    parameters: int
    weight_bytes: int
    cache_bytes: dict[int, int]
    sequences: dict[int, int]

    @classmethod
    def of(cls, sizes: Sizes, lengths: Sequence[int], all_cards: int, copies: float) -> "Footprint":
        """`copies` is how often the cards hold each head's cache."""
        spare = max(all_cards * _FOR_WEIGHTS_AND_CACHE - sizes.weight_bytes, 0)
        cache_bytes = {length: sizes.cache_bytes(length) for length in lengths}
        sequences = {length: int(spare // (copies * size)) for length, size in cache_bytes.items()}
        return cls(sizes.parameters, sizes.weight_bytes, cache_bytes, sequences)


@dataclass(frozen=True)
class Plan:
    """What `plan` found. Print it with rich for a table.

    Attributes:
        teacher_fp8: The teacher with its keys and values in one byte each, as with vLLM's `--kv-cache-dtype fp8`.
        break_even: The length from which one sequence takes less memory, weights included. None if it never does.
        cache_break_even: The same for the cache alone, which is what counts with many sequences.
        conversion_bytes: Estimates for each stage on the device, if it holds the whole teacher, and for the host.
        least_bytes: The smallest device on which it can be converted, with the teacher streamed.
        engines: For each engine, None if it can serve the student, or else why not.

    Example:
        >>> list(plan("HuggingFaceTB/SmolLM2-135M-Instruct").to_dict()["teacher"])
        ['parameters', 'weight_bytes', 'cache_bytes', 'sequences']
    """

    student: Footprint
    teacher: Footprint
    teacher_fp8: Footprint
    dtype: str
    card_bytes: int
    gpus: int
    break_even: int | None
    cache_break_even: int | None
    conversion_bytes: dict[str, int]
    least_bytes: int
    engines: dict[str, str | None]
    notes: list[str]

    def to_dict(self) -> Report:
        """Everything, ready for `json.dumps`."""
        return dataclasses.asdict(self)

    def _table(self) -> Table:
        table = Table("", *(Column(name, justify="right") for name in ("teacher", "with an fp8 cache", "student")))
        columns = (self.teacher, self.teacher_fp8, self.student)
        cards = f"{self.gpus} x " * (self.gpus > 1) + format_bytes(self.card_bytes)
        table.add_row("parameters", *(f"{each.parameters:,}" for each in columns))
        table.add_row(f"weights in {self.dtype}", *(format_bytes(each.weight_bytes) for each in columns))
        for length in self.student.cache_bytes:
            table.add_row(f"cache at {length:,} tokens", *(format_bytes(each.cache_bytes[length]) for each in columns))
        for length in self.student.sequences:
            label = f"sequences of {length:,} in {cards}"
            table.add_row(label, *(f"{each.sequences[length]:,}" for each in columns))
        return table

    def __rich_console__(self, *_: object) -> Iterator[Table | Text]:
        yield self._table()
        if self.break_even is None:
            yield Text("One sequence never takes less memory than with the teacher.")
        else:
            yield Text(
                f"The student saves memory from {self.break_even:,} tokens on, counting its weights. "
                f"Its cache alone is smaller from {self.cache_break_even:,}."
            )
        stages = ", ".join(f"{stage} {format_bytes(size)}" for stage, size in self.conversion_bytes.items())
        yield Text(f"Converting needs about: {stages}. More slowly, it can do with {format_bytes(self.least_bytes)}.")
        for engine, obstacle in self.engines.items():
            yield Text(f"{engine}: {obstacle or 'yes.'}")
        yield from map(Text, self.notes)


def _notes_on_room(room: Room, available: int) -> list[str]:
    if obstacle := room.obstacle(available):
        return [f"It cannot be converted on this card. {obstacle}"]
    if not (streamed := room.streamed(available)):
        return []
    notes = [f"On this card, a part of the teacher is streamed during: {', '.join(streamed)}. The student is the same."]
    return notes + [SLOW_WRITING] * ("sampling" in streamed)


def _with_fp8_cache(teacher: Sizes, config: HybridGDNConfig, dtype: torch.dtype) -> Sizes:
    """A hybrid teacher's own states stay as they are."""

    def cache_bytes(length: int) -> int:
        plain, fp8 = (
            sum(attention_bytes(config, index, length, each) for index in config.kept_layers)
            for each in (dtype, torch.float8_e4m3fn)
        )
        return teacher.cache_bytes(length) - plain + fp8

    return dataclasses.replace(teacher, cache_bytes=cache_bytes)


def _engines(config: HybridGDNConfig, dtype: torch.dtype) -> dict[str, str | None]:
    obstacles = {
        "Transformers and `hybrid-gdn serve`": None,
        "vLLM": vllm_obstacle(config),
        "llama.cpp, after `hybrid-gdn export` to a .gguf file": gguf_limits.obstacle(config),
        "Other engines, after `hybrid-gdn export` to a folder": qwen3_5.obstacle(config, dtype),
    }
    return {engine: obstacle and f"no, because {obstacle}." for engine, obstacle in obstacles.items()}


def plan(
    teacher: Source,
    *,
    lengths: Sequence[int | str] | None = None,
    memory: float | str = "80GB",
    gpus: int = 1,
    **options: Any,
) -> Plan:
    """What `from_teacher(teacher, **options)` would give and need. No weights are read, and no GPU is needed.

    Args:
        teacher: A Hub id, a folder or a loaded model.
        lengths: Context lengths, as in 4096 or "32K". By default 1K, 4K, 32K and 128K, up to the model's own.
        memory: The card's size, as in "24GB".
        gpus: How many such cards serve the model together, by tensor parallelism.
        options: Any of `from_teacher`'s. Unless `device` is "cpu", the plan is for a GPU.

    Example:
        >>> found = plan("HuggingFaceTB/SmolLM2-135M-Instruct", lengths=[8192])
        >>> found.student.cache_bytes[8192] < found.teacher.cache_bytes[8192] / 4
        True
    """
    chosen = Options(**options)
    if not isinstance(gpus, int) or gpus < 1:
        raise ValueError(f"`gpus` is a whole number, at least 1, not {gpus!r}.")
    card_bytes, dtype = parse_bytes(memory), resolve_dtype(chosen.dtype)
    asked = None if lengths is None else parse_lengths(lengths)
    on_cpu = str(chosen.device) == "cpu"

    design = design_for(teacher, chosen, "cpu" if on_cpu else "cuda")
    # A conversion runs this check on the real weights.
    if (toy := miniature(design.checkpoint)) is not None:
        check_parity(toy)
    context = design.teacher.max_position_embeddings
    if asked and asked[-1] > context:
        raise ValueError(f"The model's context is {context:,} tokens. Keep `lengths` within it.")
    asked = asked or sorted({min(length, context) for length in _LENGTHS})
    config = design.student

    # As in a conversion: the teacher's own precision.
    dtype = dtype or getattr(teacher, "dtype", None) or design.checkpoint.dtype or torch.float32
    student, source = Sizes.of(config, dtype), Sizes.of(design.teacher, dtype)
    room = Room.of(design, chosen.method, torch.float32 if on_cpu else torch.bfloat16, chosen.calibration is None)
    notes = [] if on_cpu else _notes_on_room(room, min(card_bytes, chosen.memory_cap(0) or card_bytes))
    if hasattr(design.checkpoint, "quantization_config"):
        notes.append("The teacher is quantised. Its weights are counted unpacked, as a conversion holds them.")
    # Where cards outnumber the key-value heads, several hold the same head.
    serving = asked, gpus * card_bytes, max(gpus / config.num_key_value_heads, 1)
    return Plan(
        student=Footprint.of(student, *serving),
        teacher=Footprint.of(source, *serving),
        teacher_fp8=Footprint.of(_with_fp8_cache(source, design.teacher, dtype), *serving),
        gpus=gpus,
        dtype=str(dtype).removeprefix("torch."),
        card_bytes=card_bytes,
        break_even=break_even(student, source),
        cache_break_even=break_even(student, source, with_weights=False),
        conversion_bytes=room.whole | {"host": room.host},
        least_bytes=max(room.least.values()),
        engines=_engines(config, dtype),
        notes=notes,
    )
