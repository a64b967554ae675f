"""Finds the files that a saved student may have beside its weights, in a folder or on the Hub."""

import os
from collections.abc import Mapping
from typing import Any, TypeAlias

from transformers.utils import cached_file

REPORT_NAME = "conversion_report.json"
# That file, or a part of it, as JSON holds it.
Report: TypeAlias = dict[str, Any]
ACCESS_OPTIONS = ("cache_dir", "local_files_only", "token")
HUB_OPTIONS = (*ACCESS_OPTIONS, "revision", "subfolder")
# Arguments of `from_pretrained` that say where a model is found.
HubOptions: TypeAlias = Mapping[str, object]


def optional_file(name_or_path: str | os.PathLike | None, file_name: str, options: HubOptions) -> str | None:
    """The file's local path, or None. `options` are those of `from_pretrained`."""
    if name_or_path is None:
        return None
    try:
        return cached_file(name_or_path, file_name, **{name: options[name] for name in HUB_OPTIONS if name in options})
    except OSError:
        return None
