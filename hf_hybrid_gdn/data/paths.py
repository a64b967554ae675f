"""Tells a path from a Hub id and from text, and finds the files that it names."""

import glob
import os
import re
import warnings
from pathlib import Path
from typing import Any

from . import files

_FORMATS = f"{', '.join(filter(None, files.SUFFIXES))}, plain or packed as {', '.join(files.PACKED)}"
_CARDS = re.compile(r"(readme|licen[cs]e)(\.md|\.txt)?", re.IGNORECASE)
# What `datasets` saves beside its rows.
_METADATA = ("dataset_info.json", "dataset_infos.json", "dataset_dict.json")


def _has_known_suffix(name: str | os.PathLike) -> bool:
    return files.suffix(Path(name)) in filter(None, files.SUFFIXES)


def _is_list_of_paths(items: Any) -> bool:
    """Every item could be a path, and one surely is. A mistyped one is then an error, and not a document."""

    def could_be(item: Any) -> bool:
        is_name = isinstance(item, str) and (re.fullmatch(r"\S+", item) or os.path.exists(item))
        return bool(is_name) or isinstance(item, os.PathLike)

    if not isinstance(items, list | tuple) or not all(map(could_be, items)):
        return False
    return any(isinstance(item, os.PathLike) or _has_known_suffix(item) or os.path.exists(item) for item in items)


def is_hub_id(source: object) -> bool:
    if not isinstance(source, str) or not re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", source, re.ASCII):
        return False
    return not (_has_known_suffix(source) or source.endswith(files.PACKED) or os.path.isdir(source.split("/")[0]))


def _is_description(path: Path, among_rows: bool) -> bool:
    """Whether it describes a folder's data. Among plain texts, a README is one of them."""
    is_state = path.name == "state.json" and path.with_name("dataset_info.json").exists()
    return is_state or path.name in _METADATA or (among_rows and bool(_CARDS.fullmatch(path.name)))


def _files_at(name: str | os.PathLike) -> list[Path]:
    if not str(name).strip():
        raise ValueError("The source of text is an empty string. Name a file or folder; '.' is the current one.")
    path = Path(os.path.expanduser(name))
    if os.path.isfile(path):
        if files.suffix(path) not in files.SUFFIXES:
            raise ValueError(f"Cannot read {path}: use one of {_FORMATS}.")
        return [path]
    pattern = os.path.join(glob.escape(str(path)), "**") if os.path.isdir(path) else str(path)
    if not (matches := sorted(map(Path, glob.glob(pattern, recursive=True)))):
        raise FileNotFoundError(
            f"There is no file or folder {str(name)[:200]!r}. To pass text itself, put it in a list."
        )
    among_rows = any(_has_known_suffix(each) and files.suffix(each) not in files.PLAIN for each in matches)
    present = [each for each in matches if each.is_file() and not _is_description(each, among_rows)]
    found, others = ([each for each in present if _has_known_suffix(each) == known] for known in (True, False))
    unread = f" Not read: {', '.join(each.name for each in others[:5])}." if others else ""
    # A dataset's card is not its data.
    if not found or (others and all(_CARDS.fullmatch(each.name) for each in found)):
        raise FileNotFoundError(f"{name} holds no data of these kinds: {_FORMATS}.{unread}")
    if total_bytes(others) > total_bytes(found):
        warnings.warn(f"Most of {name} is not of these kinds: {_FORMATS}.{unread}", stacklevel=1)
    return found


def total_bytes(paths: list[Path]) -> int:
    return sum(path.stat().st_size for path in paths)


def named_files(source: Any) -> list[Path]:
    """The files that a path, a glob or a list of them names; none for any other kind of source."""
    if isinstance(source, str | os.PathLike):
        return [] if is_hub_id(source) else _files_at(source)
    return [path for name in source for path in _files_at(name)] if _is_list_of_paths(source) else []
