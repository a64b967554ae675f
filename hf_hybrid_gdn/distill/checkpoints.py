"""Finds the checkpoint to resume from, and keeps in it what Trainer does not."""

import json
import warnings
import zipfile
from pathlib import Path

from safetensors import SafetensorError, safe_open
from transformers.trainer import TRAINER_STATE_NAME
from transformers.trainer_utils import sort_checkpoints

from ..model.checkpoint.files import Report

_RUN_NAME = "distillation.json"


def _is_finished(checkpoint: Path) -> bool:
    """Trainer writes its state last, so a checkpoint that was cut short has none, or half of one."""
    try:
        return "global_step" in json.loads((checkpoint / TRAINER_STATE_NAME).read_text(encoding="utf-8"))
    except (OSError, ValueError):
        return False


def _is_damaged(path: Path) -> bool:
    """Both formats can tell that a file is cut, as after a crash of the machine, without reading all of it."""
    if path.suffix != ".safetensors":
        return path.suffix in (".pt", ".pth") and not zipfile.is_zipfile(path)
    try:
        with safe_open(path, "pt"):
            return False
    except SafetensorError:
        return True


def _is_whole(checkpoint: Path) -> bool:
    if not _is_finished(checkpoint):
        return False
    damaged = sorted(filter(_is_damaged, checkpoint.iterdir()))
    if damaged:
        warnings.warn(f"{damaged[0]} is damaged, so its checkpoint is passed over.", stacklevel=1)
    return not damaged


def last_whole_checkpoint(folder: str | Path) -> Path | None:
    return next(filter(_is_whole, map(Path, reversed(sort_checkpoints(str(folder))))), None)


def save_run(checkpoint: Path, rates: dict[str, float], inputs: Report) -> None:
    """Default rates follow the weights, which will have moved by the time the run is resumed."""
    checkpoint.mkdir(parents=True, exist_ok=True)
    (checkpoint / _RUN_NAME).write_text(json.dumps({"inputs": inputs, "rates": rates}, indent=1), encoding="utf-8")


def load_run(checkpoint: Path, rates: dict[str, float], inputs: Report) -> dict[str, float]:
    """The checkpoint's rates. Refused unless its run had these `inputs`, and trained the weights that have `rates`."""
    if not _is_whole(checkpoint) or not (checkpoint / _RUN_NAME).exists():
        raise ValueError(
            f"{checkpoint} is not a whole checkpoint of a distillation. resume_from_checkpoint=True finds the last one."
        )
    run = json.loads((checkpoint / _RUN_NAME).read_text(encoding="utf-8"))
    if run["rates"].keys() != rates.keys():
        raise ValueError(f"The run in {checkpoint} trained other weights. Resume it with the same stage and options.")
    if changed := [f"`{name}`" for name, value in inputs.items() if run["inputs"].get(name) != value]:
        raise ValueError(
            f"The run in {checkpoint} had another {' and '.join(changed)}. Resume it with the same, or load the "
            "student from that folder and start a new run."
        )
    return run["rates"]
