"""Finds the files that a saved student may have beside its weights, in a folder or on the Hub."""

import os
from collections.abc import Mapping
from http import HTTPStatus
from typing import Any, TypeAlias, cast

from huggingface_hub import hf_hub_download, try_to_load_from_cache
from huggingface_hub.errors import (
    HfHubHTTPError,
    HFValidationError,
    LocalEntryNotFoundError,
    RemoteEntryNotFoundError,
    RepositoryNotFoundError,
    RevisionNotFoundError,
)

REPORT_NAME = "conversion_report.json"
# That file, or a part of it, as JSON holds it.
Report: TypeAlias = dict[str, Any]
ACCESS_OPTIONS = ("cache_dir", "local_files_only", "token")
HUB_OPTIONS = (*ACCESS_OPTIONS, "revision", "subfolder")
# Arguments of `from_pretrained` that say where a model is found.
HubOptions: TypeAlias = Mapping[str, object]


def optional_file(name_or_path: str | os.PathLike | None, file_name: str, options: HubOptions) -> str | None:
    """The file's local path, or None if the model has none. `options` are those of `from_pretrained`."""
    if not name_or_path:
        return None
    name, hub = os.fspath(name_or_path), cast(Any, {key: options[key] for key in HUB_OPTIONS if key in options})
    if os.path.exists(name):
        path = os.path.join(name, hub.get("subfolder") or "", file_name)
        return path if os.path.isfile(path) else None
    try:
        return hf_hub_download(name, file_name, **hub)
    # If the model itself is missing, the loading of its weights says so.
    except (RemoteEntryNotFoundError, RepositoryNotFoundError, RevisionNotFoundError, HFValidationError):
        return None
    except LocalEntryNotFoundError as error:
        status = error.__cause__.response.status_code if isinstance(error.__cause__, HfHubHTTPError) else 0
        noted = try_to_load_from_cache(name, file_name, hub.get("cache_dir"), hub.get("revision"))
        # With no connection a cached model loads as it is, as in Transformers. The cache notes missing files.
        if status < HTTPStatus.TOO_MANY_REQUESTS or noted is not None:
            return None
        raise OSError(f"Fetching {file_name} of {name} failed: {error.__cause__} Try again.") from error
