"""Fingerprints of token sequences, which tell whether a text was used for calibration.

Whoever has them can test any text, so they stay in this machine's cache. A student's report has only a random name.
"""

import base64
import contextlib
import uuid
import warnings
from pathlib import Path

import numpy as np
import torch
from huggingface_hub import cached_assets_path
from torch import Tensor

from ..model.checkpoint.atomic import staged
from ..model.checkpoint.files import Report

# In a report's `calibration`. Formats 1 and 2 held the fingerprints themselves.
NAME_KEY, INLINE_KEY = "fingerprints_name", "fingerprints"
_SPAN = 24
_ONE_IN = 16
_PRIME = 2**31 - 1
_BASE = 1_234_567_891


def _hashes(rows: Tensor) -> Tensor:
    """[n, T] -> the hash of every run of `_SPAN` tokens, [n, T - _SPAN + 1]."""
    count = max(rows.shape[1] - _SPAN + 1, 0)
    hashes = torch.zeros(len(rows), count, dtype=torch.long)
    for offset in range(_SPAN):
        hashes = (hashes + rows[:, offset : offset + count].cpu() + 1) * _BASE % _PRIME
    return hashes


def fingerprint(rows: Tensor) -> str:
    """A sample of the hashes, chosen by their value so that it does not depend on where a text was cut."""
    hashes = _hashes(rows)
    return base64.b64encode(hashes[hashes % _ONE_IN == 0].unique().numpy().astype("<u4").tobytes()).decode()


def overlaps(rows: Tensor, fingerprints: str) -> Tensor:
    """[n], true for each row that shares a passage with the fingerprinted text."""
    known = torch.from_numpy(np.frombuffer(base64.b64decode(fingerprints), "<u4").astype(np.int64))
    hashes = _hashes(rows)
    # One match can be chance: the hashes have 31 bits, and a long row has many.
    return torch.isin(hashes, known).sum(1) >= 2


def _stored_at(name: uuid.UUID) -> Path:
    return cached_assets_path("hf_hybrid_gdn", "calibration") / name.hex


def store_fingerprints(rows: Tensor) -> Report:
    """Returns the entry by which a report finds them again."""
    name = uuid.uuid4()
    try:
        with staged(_stored_at(name)) as file:
            file.write_text(fingerprint(rows), encoding="ascii")
    except OSError as error:
        warnings.warn(f"`evaluate` will not know the calibration text: {error}. Set HF_ASSETS_CACHE.", stacklevel=4)
        return {}
    return {NAME_KEY: name.hex}


def stored_fingerprints(calibration: Report) -> str:
    """Those of a report's `calibration`. On another machine there are none."""
    if NAME_KEY in calibration:
        with contextlib.suppress(OSError):
            return _stored_at(uuid.UUID(calibration[NAME_KEY])).read_text(encoding="ascii")
    return calibration.get(INLINE_KEY, "")
