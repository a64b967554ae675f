"""The entries of `layer_types`, from which Transformers' caches choose each layer's class."""

from transformers import PreTrainedConfig
from transformers.cache_utils import get_layer_types_and_kwargs

FULL, SLIDING, LINEAR = "full_attention", "sliding_attention", "linear_attention"
# A layer of a head-wise student in which some heads are kept and some are not.
HYBRID = "hybrid"
# A teacher's own layers that hold a state and no keys, such as Qwen3.5's, Mamba's or LFM2's. They are left as they are.
RECURRENT = (LINEAR, "conv")


def attention_types(teacher_config: PreTrainedConfig) -> list[str]:
    """The type of each of a teacher's layers, by Transformers' names."""
    types = list(get_layer_types_and_kwargs(teacher_config)[0])
    for index in borrowing_layers(teacher_config):
        types[index] = teacher_config.layer_types[index]
    return types


def borrowing_layers(teacher_config: PreTrainedConfig) -> list[int]:
    """The layers that attend to an earlier layer's keys and values, and cache none, as in Gemma 3n and 4."""
    return [
        index for index, mode in enumerate(getattr(teacher_config, "kv_sharing_modes", None) or ()) if mode == "reuse"
    ]
