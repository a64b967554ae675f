"""Finds the checkpoint to resume from, and keeps in it what Trainer does not."""

import json
import warnings
import zipfile
from pathlib import Path

from safetensors import SafetensorError, safe_open
from transformers.trainer import TRAINER_STATE_NAME
from transformers.trainer_utils import sort_checkpoints

_RATES_NAME = "learning_rates.json"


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


def save_rates(checkpoint: Path, rates: dict[str, float]) -> None:
    """Default rates follow the weights, which will have moved by the time the run is resumed."""
    checkpoint.mkdir(parents=True, exist_ok=True)
    (checkpoint / _RATES_NAME).write_text(json.dumps(rates, indent=1), encoding="utf-8")


def load_rates(checkpoint: Path, expected: dict[str, float]) -> dict[str, float]:
    if not _is_whole(checkpoint) or not (checkpoint / _RATES_NAME).exists():
        raise ValueError(
            f"{checkpoint} is not a whole checkpoint of a distillation. resume_from_checkpoint=True finds the last one."
        )
    rates = json.loads((checkpoint / _RATES_NAME).read_text(encoding="utf-8"))
    if rates.keys() != expected.keys():
        raise ValueError(f"The run in {checkpoint} trained other weights. Resume it with the same stage and options.")
    return rates
