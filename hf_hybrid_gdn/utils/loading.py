"""Loads a student by name, and says so plainly when the name is something else."""

import json
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from peft import PeftModel
from transformers import AutoTokenizer, PreTrainedConfig, PreTrainedModel
from transformers.utils import ADAPTER_CONFIG_NAME, ADAPTER_SAFE_WEIGHTS_NAME

from ..model import HybridGDNConfig, HybridGDNForCausalLM
from ..model.checkpoint.files import optional_file
from ..model.options import check_sizes
from .templates import Tokenizer

_ADVICE = "Give a Hub model id or a saved model's folder."
_LARGEST_CONFIG = 16_000_000
_TOKENIZER_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json", "tekken.json")


@contextmanager
def explaining_missing(name: str | os.PathLike) -> Iterator[None]:
    """Say that a folder is missing, where Transformers would speak only of a bad Hub id or of the network."""
    looks_local = not isinstance(name, str) or name.startswith((".", "~")) or os.path.isabs(name) or name.count("/") > 1
    if looks_local and not os.path.exists(name):
        raise FileNotFoundError(f"There is no folder {name}. {_ADVICE}")
    try:
        yield
    except OSError as error:
        if os.path.exists(name):
            raise
        raise OSError(f"There is no folder {name}, and fetching it from the Hub failed: {error}") from error


def config_fields(name: str | os.PathLike, **hub: object) -> dict[str, Any]:
    """The contents of a model's config.json."""
    if os.path.isfile(name) and not str(name).endswith(".json"):
        raise NotADirectoryError(f"{name} is a file. GGUF and other single files are not read. {_ADVICE}")
    if os.path.isfile(path := os.path.join(name, "config.json")) and os.path.getsize(path) > _LARGEST_CONFIG:
        raise ValueError(f"{path} has more than {_LARGEST_CONFIG:,} bytes, which no configuration has. Restore it.")
    with explaining_missing(name), explaining_config(name):
        fields, _ = PreTrainedConfig.get_config_dict(name, **hub)
    if not isinstance(fields, dict):
        raise ValueError(f"The config.json of {name} is not a JSON object. Restore that file.")
    if not fields and optional_file(name, ADAPTER_CONFIG_NAME, hub):
        raise ValueError(f"{name} is a peft adapter. Merge it into its model with merge_and_unload(), and save that.")
    if not fields:
        raise FileNotFoundError(f"{name} has no config.json. {_ADVICE}")
    with explaining_config(name):
        check_sizes(fields, f"The config.json of {name}")
    return fields


@contextmanager
def explaining_config(name: object) -> Iterator[None]:
    """Transformers checks few of a configuration's fields, and fails in many ways on a wrong one."""
    try:
        yield
    except (AssertionError, AttributeError, LookupError, RecursionError, TypeError, ZeroDivisionError) as error:
        raise ValueError(
            f"No model can be built from the config.json of {name} ({type(error).__name__}: {error}). "
            "Restore that file, or upgrade Transformers."
        ) from error


def load_whole(load: Callable[..., tuple], name: str | os.PathLike, **options: object) -> PreTrainedModel:
    """Call a `from_pretrained`, and refuse a checkpoint that Transformers would fill up with random weights."""
    with explaining_missing(name), explaining_config(name):
        model, info = load(name, output_loading_info=True, ignore_mismatched_sizes=True, **options)
    if missing := info["missing_keys"]:
        raise ValueError(f"The checkpoint {name} lacks {min(missing)} and {len(missing) - 1} more. Give a whole model.")
    if info["mismatched_keys"]:
        key, saved, expected = min(info["mismatched_keys"])
        raise ValueError(
            f"In {name}, {key} has the shape {list(saved)}, and config.json asks for {list(expected)}. "
            "Restore the config.json that belongs to these weights."
        )
    return model


def student_config(name: str | os.PathLike) -> HybridGDNConfig:
    fields = config_fields(name)
    if fields.get("model_type") != HybridGDNConfig.model_type:
        raise ValueError(f"{name} is not a student. Make one with: hybrid-gdn convert TEACHER OUT")
    with explaining_config(name):
        return HybridGDNConfig.from_dict(fields)


def load_student(name: str | os.PathLike, **options: object) -> HybridGDNForCausalLM:
    student_config(name)
    return load_whole(HybridGDNForCausalLM.from_pretrained, name, use_safetensors=True, **options)


def load_tokenizer(name_or_path: str | os.PathLike, **hub: object) -> Tokenizer:
    # Where mistral-common is installed, a Mistral would get a tokenizer with no template, which a student cannot save.
    return AutoTokenizer.from_pretrained(name_or_path, mistral_format=False, trust_remote_code=False, **hub)


def find_tokenizer(name_or_path: str | os.PathLike | None, **hub: object) -> Tokenizer | None:
    """The tokenizer saved with a model, or None."""
    if not name_or_path:
        return None
    try:
        tokenizer = load_tokenizer(name_or_path, **hub)
    except Exception as error:  # `tokenizers` raises a bare Exception for a damaged file
        if not any(optional_file(name_or_path, file_name, hub) for file_name in _TOKENIZER_FILES):
            return None
        raise ValueError(
            f"The tokenizer of {name_or_path} cannot be loaded: {error}\nFetch its files again, or give another."
        ) from error
    # From a folder without tokenizer files, some families build a tokenizer that knows only special tokens.
    return tokenizer if len(tokenizer) > len(tokenizer.all_special_ids) + 1 else None


def student_tokenizer(student: PreTrainedModel) -> Tokenizer | None:
    """The student's own, or else its teacher's, since a merged adapter is often saved without one. Or None."""
    config = student.config
    return (
        student.teacher_tokenizer
        or find_tokenizer(student.name_or_path)
        or find_tokenizer(config.teacher_name_or_path, revision=config.teacher_revision)
    )


def adapter_base(name: str | os.PathLike) -> str | None:
    """The model that `name` is a peft adapter for, or None if it is not an adapter."""
    path = optional_file(name, ADAPTER_CONFIG_NAME, {})
    if path is None:
        return None
    base = json.loads(Path(path).read_text(encoding="utf-8")).get("base_model_name_or_path")
    if not base:
        raise ValueError(f"The adapter {name} does not name its model. Set base_model_name_or_path in {path}.")
    return base


def load_merged_student(name: str | os.PathLike, **options: object) -> HybridGDNForCausalLM:
    """A student with its `teacher_tokenizer`. If `name` is an adapter, it is merged into the student that it names."""
    base = adapter_base(name)
    student = load_student(base or name, **options)
    if base is not None:
        if optional_file(name, ADAPTER_SAFE_WEIGHTS_NAME, {}) is None:
            raise FileNotFoundError(f"{name} has no {ADAPTER_SAFE_WEIGHTS_NAME}. Save the adapter as safetensors.")
        adapted = PeftModel.from_pretrained(student, os.fspath(name))
        if adapted.active_peft_config.is_prompt_learning:
            raise ValueError(f"{name} holds a learnt prompt, which cannot be merged. Train a LoRA adapter instead.")
        student = adapted.merge_and_unload(safe_merge=True)
        student.conversion_report = (student.conversion_report or {}) | {"merged_adapter": True}
        # Fine-tuning may have given it a chat template or new tokens.
        student.teacher_tokenizer = find_tokenizer(name)
    student.teacher_tokenizer = student_tokenizer(student)
    return student
