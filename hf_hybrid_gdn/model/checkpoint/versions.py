"""The versions of the checkpoint format, and the migration of those that are stored."""

from collections.abc import Mapping

from ..cache.layer_types import FULL, SLIDING

FORMAT_VERSION = 3


def check_version(version: int) -> None:
    if version > FORMAT_VERSION:
        raise ValueError(
            f"This checkpoint has format version {version}, and this code reads up to version {FORMAT_VERSION}. "
            "Upgrade hf-hybrid-gdn to load it."
        )


def version_1_teacher(fields: Mapping[str, object], layer_types: list[str]) -> dict[str, object]:
    """The `teacher_config` that version 1 lacks. Its other `fields` stand where version 2 has them."""
    family = fields["teacher_model_type"]
    if family not in ("qwen2", "qwen3"):
        return {"model_type": family}
    return {
        "model_type": family,
        "layer_types": [SLIDING if layer_type == SLIDING else FULL for layer_type in layer_types],
        "use_sliding_window": fields["sliding_window"] is not None,
    }
