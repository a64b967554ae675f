"""Has the teacher write a distillation's text, once: a resumed run finds it beside the checkpoints."""

import math
from pathlib import Path
from typing import Any

from tqdm.auto import tqdm

from ..convert.calibration import Calibration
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


def teacher_text(teacher: Any, rows: RowStream, args: HybridDistillationArguments, ranks: Ranks) -> Calibration:
    length = math.ceil(rows.length / math.ceil(rows.length / _SAMPLE_LENGTH))
    count = math.ceil(min(rows.tokens * rows.teacher_share, int(args.teacher_tokens)) / length)
    name = "text-" + identity({"shape": (count, length), "seed": rows.seed}, teacher.state_dict())
    workspace = Workspace(None if args.save_strategy == "no" else Path(args.output_dir) / "teacher_text")

    def compute() -> Result:
        with tqdm(desc="Sampling the teacher", total=count * length, unit="tok", disable=args.disable_tqdm) as bar:
            ids = sample_text(teacher, rows.tokenizer, count, length, seeded(rows.seed, _STREAM), bar.update)
        return Result({"ids": ids})

    ids = workspace.once(name, compute, ranks).tensors["ids"]
    ranks.close()
    alphabets = span_alphabets(ids, teacher.config.vocab_size, rows.tokenizer)
    return Calibration(ids, 0, Recipe.named("standard").repeats, alphabets)
