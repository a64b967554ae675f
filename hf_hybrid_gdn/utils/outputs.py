"""Sees to it that a command's result replaces nothing."""

import contextlib
import os
import tempfile
from pathlib import Path

from ..model.checkpoint.atomic import remove_abandoned, staged


def check_free(path: Path, folder: bool) -> None:
    """Refuse a destination that is taken or cannot be written. An empty folder is free for a folder."""
    remove_abandoned(path.resolve())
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


def new_output(path: Path, folder: bool) -> contextlib.AbstractContextManager[Path]:
    """A temporary path to write at, which becomes `path` unless something has taken that name meanwhile."""
    resolved = path.resolve()
    return staged(resolved, lambda: check_free(resolved, folder))
