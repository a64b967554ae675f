"""Where a teacher came from, as far as that can be published."""

import os
import re

import yaml
from huggingface_hub import metadata_load
from transformers import PreTrainedModel
from transformers.utils.hub import cached_file, extract_commit_hash

from ..model.checkpoint.files import Report

_LICENCE_FIELDS = ("license", "license_name", "license_link")


def is_repo_id(name: object) -> bool:
    return isinstance(name, str) and re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", name, re.ASCII) is not None


def _licence(name: str, hub: dict[str, object]) -> dict[str, str]:
    try:
        card = metadata_load(cached_file(name, "README.md", **hub)) or {}
    except (OSError, ValueError, yaml.YAMLError):
        return {}
    return {field: card[field] for field in _LICENCE_FIELDS if isinstance(card.get(field), str)}


def teacher_origin(teacher: PreTrainedModel, hub: dict[str, object]) -> Report:
    """The teacher's Hub `id` and `commit`, each None for a local one, and the licence that its card states."""
    named = isinstance(teacher, str | os.PathLike)
    name = os.fspath(teacher) if named else teacher.name_or_path
    on_hub = is_repo_id(name) and not os.path.exists(name)
    # A model that was loaded earlier may come from any revision.
    commit = extract_commit_hash(cached_file(name, "config.json", **hub), None) if on_hub and named else None
    return {"id": name if on_hub else None, "commit": commit, **(_licence(name, hub) if name else {})}
