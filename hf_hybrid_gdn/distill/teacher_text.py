"""Has the teacher write a distillation's text, once: a resumed run finds it beside the checkpoints."""

import math
from pathlib import Path
from typing import Any

from torch import Tensor
from tqdm.auto import tqdm

from ..convert.calibration import Calibration
from ..convert.head_text import write_head_text
from ..convert.recipe import Recipe
from ..data.repeats import span_alphabets
from ..identity import identity
from ..teachers.sampling import sample_text
from ..training.ranks import Ranks
from ..training.stepping import seeded
from ..training.workspace import Result, Workspace
from .arguments import HybridDistillationArguments
from .data import RowStream

_SAMPLE_LENGTH = 512
# Apart from the streams of a conversion with the same seed, whose text the student has seen.
_STREAM = -100


def _samples(teacher: Any, rows: RowStream, tokens: int, progress: bool) -> dict[str, Tensor]:
    """Plain samples, of which a row takes several."""
    length = math.ceil(rows.length / math.ceil(rows.length / _SAMPLE_LENGTH))
    count = math.ceil(tokens / length)
    with tqdm(desc="Sampling the teacher", total=count * length, unit="tok", disable=not progress) as bar:
        return {"ids": sample_text(teacher, rows.tokenizer, count, length, seeded(rows.seed, _STREAM), bar.update)}


def _head_text(teacher: Any, rows: RowStream, tokens: int, progress: bool) -> dict[str, Tensor]:
    """What a conversion would write for a polish on so many tokens.

    Plain samples are hardly longer than the window, and would leave the memory nothing that is worth remembering.
    """
    lengths = {"sequence_length": rows.length, "polish_length": rows.length}
    steps = math.ceil(tokens / rows.length)
    recipe = Recipe.named("standard_heads", tokens=steps * rows.length, polish_steps=steps, **lengths)
    return write_head_text(teacher, rows.tokenizer, recipe, seeded(rows.seed, _STREAM), progress).tensors


def teacher_text(
    teacher: Any, rows: RowStream, args: HybridDistillationArguments, ranks: Ranks, headwise: bool
) -> Calibration:
    """Text of the kind that the student was converted on."""
    write = _head_text if headwise else _samples
    recipe = Recipe.named("standard_heads" if headwise else "standard")
    tokens = math.ceil(min(rows.tokens * rows.teacher_share, int(args.teacher_tokens)))
    settings = {"tokens": tokens, "length": rows.length, "headwise": headwise, "seed": rows.seed}
    name = "text-" + identity(settings, teacher.state_dict())
    workspace = Workspace(None if args.save_strategy == "no" else Path(args.output_dir) / "teacher_text")

    tensors = workspace.once(name, lambda: Result(write(teacher, rows, tokens, not args.disable_tqdm)), ranks).tensors
    ranks.close()
    alphabets = span_alphabets(tensors["ids"], teacher.config.vocab_size, rows.tokenizer)
    return Calibration(tensors["ids"], 0, recipe.repeats, alphabets, tensors.get("short"))
