"""Writes results so that a reader sees all of one or none of it, and nothing is replaced unasked."""

import contextlib
import glob
import os
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

from filelock import FileLock

_LOCK = ".lock"


def check_free(path: Path, folder: bool) -> None:
    """Refuse a destination that is taken or cannot be written. An empty folder is free for a folder."""
    if os.path.lexists(path) and not (folder and path.is_dir() and not any(path.iterdir())):
        raise FileExistsError(f"{path} already exists{' and is not an empty folder' * folder}. Choose another name.")
    check_writable(path.resolve().parent)


def check_writable(folder: Path) -> None:
    """Refuse a folder that cannot be written in or, if it is missing, made."""
    parent = next(parent for parent in (folder.resolve(), *folder.resolve().parents) if parent.exists())
    try:
        tempfile.TemporaryDirectory(dir=parent).cleanup()
    except OSError as error:
        raise OSError(f"Cannot write in {parent}: {error.strerror}. Choose another place.") from None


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
def staged(path: Path, folder: bool) -> Iterator[Path]:
    """Yield a temporary path beside `path`, and move what was written there into place."""
    path = path.resolve()
    path.parent.mkdir(parents=True, exist_ok=True)
    prefix = f".{path.name}.partial-"
    _remove_abandoned(path.parent, prefix)
    with tempfile.TemporaryDirectory(prefix=prefix, dir=path.parent) as staging, FileLock(Path(staging, _LOCK)):
        written = Path(staging, path.name)
        yield written
        try:
            check_free(path, folder)
            _move_into_place(written, path)
        except OSError as error:
            kept = written.replace(Path(tempfile.mkdtemp(prefix=f"{path.name}.kept-", dir=path.parent), path.name))
            raise OSError(f"{error} The result is kept in {kept}.") from None
