"""The one way in which a file or folder is written: a reader sees all of it, or none."""

import contextlib
import glob
import json
import shutil
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

from filelock import FileLock

_LOCK, _MOVING = ".lock", ".moving"


def _prefix(path: Path) -> str:
    return f".{path.name}.partial-"


def remove_abandoned(path: Path) -> None:
    """Remove what a killed process was writing for `path`. One that is still at work holds its folder's lock."""
    for lock in path.parent.glob(f"{glob.escape(_prefix(path))}*/{_LOCK}"):
        with contextlib.suppress(OSError), FileLock(lock, timeout=0):
            _take_back(lock.parent / path.name, path)
            shutil.rmtree(lock.parent)


def _take_back(written: Path, path: Path) -> None:
    """Undo a move into the folder `path` that had begun, and had not ended."""
    moving = written.with_name(_MOVING)
    if moving.exists() and any(written.iterdir()):
        names = json.loads(moving.read_text(encoding="utf-8"))
        for entry in (entry for entry in path.iterdir() if entry.name in names):
            shutil.move(entry, written / entry.name)


def _move_into_place(written: Path, path: Path) -> None:
    if not path.is_dir():
        written.replace(path)
        return
    # The user's empty folder stays, with its permissions and whoever stands in it. A model is not there until its
    # config.json is.
    entries = sorted(written.iterdir(), key=lambda entry: entry.name == "config.json")
    listing = written.with_name(f"{_MOVING}.new")
    listing.write_text(json.dumps([entry.name for entry in entries]), encoding="utf-8")
    listing.replace(written.with_name(_MOVING))
    for entry in entries:
        shutil.move(entry, path)


@contextlib.contextmanager
def staged(path: Path, check: Callable[[], None] = lambda: None) -> Iterator[Path]:
    """Yield a temporary path beside `path`, and move what was written there into place.

    If `check` refuses the move with an `OSError`, or the move fails, the result is kept under another name.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    remove_abandoned(path)
    with tempfile.TemporaryDirectory(prefix=_prefix(path), dir=path.parent) as staging, FileLock(Path(staging, _LOCK)):
        written = Path(staging, path.name)
        yield written
        try:
            check()
            _move_into_place(written, path)
        except KeyboardInterrupt:
            _take_back(written, path)
            raise
        except OSError as error:
            _take_back(written, path)
            kept = written.replace(Path(tempfile.mkdtemp(prefix=f"{path.name}.kept-", dir=path.parent), path.name))
            raise OSError(f"{error} The result is kept in {kept}.") from None
