"""Fingerprints of token sequences, which tell whether a text was used for calibration or distillation.

Whoever has them can test any text, so they stay in this machine's cache. A student's report has only a random name.
"""

import base64
import contextlib
import uuid
import warnings
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch
from huggingface_hub import cached_assets_path
from torch import Tensor

from ..model.checkpoint.atomic import staged
from ..model.checkpoint.files import Report

# In a report's `calibration`, and in each of its `distillation`s. Formats 1 and 2 held the fingerprints themselves.
NAME_KEY, INLINE_KEY = "fingerprints_name", "fingerprints"
_SPAN = 24
_ONE_IN = 16
_PRIME = 2**31 - 1
_BASE = 1_234_567_891
_FALSE_ALARMS = 1e-4


def _hashes(rows: Tensor) -> Tensor:
    """[n, T] -> the hash of every run of `_SPAN` tokens, [n, T - _SPAN + 1]."""
    rows, count = rows.cpu(), max(rows.shape[1] - _SPAN + 1, 0)
    hashes = torch.zeros(len(rows), count, dtype=torch.long)
    for offset in range(_SPAN):
        hashes = (hashes + rows[:, offset : offset + count] + 1) * _BASE % _PRIME
    return hashes


def fingerprint(rows: Tensor) -> bytes:
    """A sample of the hashes, chosen by their value so that it does not depend on where a text was cut."""
    hashes = _hashes(rows)
    return hashes[hashes % _ONE_IN == 0].unique().numpy().astype("<u4").tobytes()


def overlaps(rows: Tensor, fingerprints: bytes) -> Tensor:
    """[n], true for each row that shares a passage with the fingerprinted text."""
    from scipy.stats import binom  # every command imports this module, and few need SciPy

    # A long run leaves millions, for which NumPy's `unique` and `isin` take many times as long as a search.
    known, hashes = np.sort(np.frombuffer(fingerprints, "<u4")), _hashes(rows).numpy().astype("<u4")
    is_known = known.searchsorted(hashes, "right") > known.searchsorted(hashes, "left")
    matches, tries = is_known.sum(1), (hashes % _ONE_IN == 0).sum(1)
    # The hashes have 31 bits, so the more text there was, the more of them match by chance.
    distinct = np.count_nonzero(np.diff(known)) + 1
    by_chance = binom.sf(matches - 1, tries, min(distinct * _ONE_IN / _PRIME, 1))
    return torch.from_numpy((matches >= 2) & (by_chance < _FALSE_ALARMS))


def _stored_at(name: uuid.UUID) -> Path:
    return cached_assets_path("hf_hybrid_gdn", "calibration") / name.hex


@contextlib.contextmanager
def _warning_if_unwritable() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        warnings.warn(f"`evaluate` will not know the training text: {error}. Set HF_ASSETS_CACHE.", stacklevel=1)


def store_fingerprints(fingerprints: bytes) -> Report:
    """Returns the entry by which a report finds them again."""
    name, entry = uuid.uuid4(), {}
    with _warning_if_unwritable():
        with staged(_stored_at(name)) as file:
            file.write_bytes(fingerprints)
        entry = {NAME_KEY: name.hex}
    return entry


def stored_fingerprints(report: Report) -> bytes:
    """Of all the user's text that a student was trained on. On another machine there are none."""
    calibration = report.get("calibration", {})
    found = [base64.b64decode(calibration.get(INLINE_KEY, ""))]
    for entry in (calibration, *report.get("distillation", [])):
        with contextlib.suppress(KeyError, OSError):
            found.append(_stored_at(uuid.UUID(entry[NAME_KEY])).read_bytes())
    return b"".join(found)


class RunFingerprints:
    """Those of a training run so far. All its ranks add to one file, which a resumed run finds by its `folder`."""

    def __init__(self, folder: Path) -> None:
        self.name = uuid.uuid5(uuid.NAMESPACE_URL, folder.resolve().as_uri())

    def clear(self) -> None:
        with _warning_if_unwritable():
            _stored_at(self.name).unlink(missing_ok=True)

    def add(self, rows: Tensor) -> None:
        with _warning_if_unwritable(), _stored_at(self.name).open("ab", buffering=0) as file:
            file.write(fingerprint(rows))

    def store(self) -> Report:
        """Under a name that says nothing of the folder."""
        with _warning_if_unwritable():
            return store_fingerprints(_stored_at(self.name).read_bytes())
        return {}
