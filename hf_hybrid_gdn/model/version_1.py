"""All that remains of format version 1, in which the decoder was a Llama of this package's own."""

import functools
import warnings
from collections.abc import Callable
from typing import Any

from transformers.modeling_outputs import CausalLMOutputWithPast

FAMILIES = ("llama", "mistral", "qwen2", "qwen3")
DEFAULT_DEPTH = 30
# These differ from the defaults of the families' own configurations.
_DEFAULTS = {
    "vocab_size": 49152,
    "hidden_size": 576,
    "intermediate_size": 1536,
    "num_hidden_layers": DEFAULT_DEPTH,
    "num_attention_heads": 9,
    "num_key_value_heads": None,
    "head_dim": None,
    "max_position_embeddings": 8192,
    "sliding_window": None,
    "bos_token_id": None,
    "eos_token_id": None,
}


def teacher_fields(family: str, given: dict[str, Any], layer_types: list[str]) -> dict[str, Any]:
    """The teacher's configuration, from the flat fields that version 1 had in its place."""
    if family not in FAMILIES:
        raise ValueError(
            f"Unknown teacher_model_type {family!r}. Choose one of: {', '.join(FAMILIES)}. "
            "For any other family, pass its configuration as `teacher_config`."
        )
    fields: dict[str, Any] = _DEFAULTS | given | {"model_type": family}
    fields["num_key_value_heads"] = fields["num_key_value_heads"] or fields["num_attention_heads"]
    fields["head_dim"] = fields["head_dim"] or fields["hidden_size"] // fields["num_attention_heads"]
    if family.startswith("qwen"):
        fields["layer_types"] = [kind if kind == "sliding_attention" else "full_attention" for kind in layer_types]
        fields["use_sliding_window"] = fields["sliding_window"] is not None
    return fields


def accepts_objective(forward: Callable[..., Any]) -> Callable[..., Any]:
    """Keep `model(objective=f)` working for programs written when the trainer used it."""

    @functools.wraps(forward)
    def wrapper(self: Any, *args: Any, objective: Callable[[Any], Any] | None = None, **kwargs: Any) -> Any:
        if objective is None:
            return forward(self, *args, **kwargs)
        warnings.warn("`model(objective=f)` is deprecated. Call `f(model)`.", FutureWarning, stacklevel=2)
        return CausalLMOutputWithPast(loss=objective(self))

    return wrapper
