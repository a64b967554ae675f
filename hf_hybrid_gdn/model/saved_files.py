"""Finds the files that a saved student may have beside its weights, in a folder or on the Hub."""

from typing import Any

from transformers.utils import cached_file

ACCESS_OPTIONS = ("cache_dir", "local_files_only", "token")
HUB_OPTIONS = (*ACCESS_OPTIONS, "revision", "subfolder")


def optional_file(name_or_path: Any, file_name: str, options: dict[str, Any]) -> str | None:
    """The file's local path, or None. `options` are those of `from_pretrained`."""
    if name_or_path is None:
        return None
    try:
        return cached_file(name_or_path, file_name, **{name: options[name] for name in HUB_OPTIONS if name in options})
    except OSError:
        return None
