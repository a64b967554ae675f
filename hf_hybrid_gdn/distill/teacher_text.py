"""Has the teacher write a distillation's text, once: a resumed run finds it beside the checkpoints."""

import dataclasses
import math
from pathlib import Path

from transformers import PreTrainedModel

from ..convert.methods.base import Method
from ..convert.recipe import RECIPES
from ..convert.text.calibration import Calibration
from ..training.ranks import Ranks
from ..training.stepping import seeded
from ..training.workspace import Result, Workspace
from ..utils.identity import identity, tokenizer_settings
from .arguments import HybridDistillationArguments
from .data import RowStream

# Apart from the streams of a conversion with the same seed, whose text the student has seen.
_STREAM = -100


def teacher_text(
    teacher: PreTrainedModel, rows: RowStream, args: HybridDistillationArguments, ranks: Ranks, method: Method
) -> Calibration:
    """What the student's conversion would write for a polish as long as this run."""
    tokens = math.ceil(min(rows.tokens * rows.teacher_share, int(args.teacher_tokens)))
    steps = math.ceil(tokens / rows.length)
    recipe = dataclasses.replace(
        RECIPES[method.recipes.get("standard", "standard")],
        # The row that a conversion would hold out is trained on too.
        tokens=max(steps - 1, 1) * rows.length,
        held_out_tokens=rows.length,
        sequence_length=rows.length,
        polish_steps=steps,
        polish_length=rows.length,
    )
    settings = {"tokens": tokens, "length": rows.length, "method": type(method).__name__, "seed": rows.seed}
    name = "text-" + identity(settings | {"tokenizer": tokenizer_settings(rows.tokenizer)}, teacher.state_dict())
    workspace = Workspace(None if args.save_strategy == "no" else Path(args.output_dir) / "teacher_text")

    def write() -> Result:
        generator, progress = seeded(rows.seed, _STREAM), not args.disable_tqdm
        return Result(method.write_text(teacher, rows.tokenizer, recipe, generator, progress).tensors)

    tensors = workspace.once(name, write, ranks).tensors
    ranks.close()
    return Calibration.written(tensors, 0, recipe, teacher.config.vocab_size, rows.tokenizer)
