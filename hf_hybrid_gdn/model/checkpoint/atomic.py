"""The one way in which a file or folder is written: a reader sees all of it, or none."""

import contextlib
import glob
import shutil
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

from filelock import FileLock

_LOCK = ".lock"


def _remove_abandoned(parent: Path, prefix: str) -> None:
    """Remove what a killed process was writing. One that is still at work holds its folder's lock."""
    for lock in parent.glob(f"{glob.escape(prefix)}*/{_LOCK}"):
        with contextlib.suppress(OSError), FileLock(lock, timeout=0):
            shutil.rmtree(lock.parent)


def _move_into_place(written: Path, path: Path) -> None:
    if not path.is_dir():
        written.replace(path)
        return
    # The user's empty folder stays, with its permissions and whoever stands in it. A model is not there until its
    # config.json is.
    for entry in sorted(written.iterdir(), key=lambda entry: entry.name == "config.json"):
        shutil.move(entry, path)


@contextlib.contextmanager
def staged(path: Path, check: Callable[[], None] = lambda: None) -> Iterator[Path]:
    """Yield a temporary path beside `path`, and move what was written there into place.

    If `check` refuses the move with an `OSError`, or the move fails, the result is kept under another name.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    prefix = f".{path.name}.partial-"
    _remove_abandoned(path.parent, prefix)
    with tempfile.TemporaryDirectory(prefix=prefix, dir=path.parent) as staging, FileLock(Path(staging, _LOCK)):
        written = Path(staging, path.name)
        yield written
        try:
            check()
            _move_into_place(written, path)
        except OSError as error:
            kept = written.replace(Path(tempfile.mkdtemp(prefix=f"{path.name}.kept-", dir=path.parent), path.name))
            raise OSError(f"{error} The result is kept in {kept}.") from None
