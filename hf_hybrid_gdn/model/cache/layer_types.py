"""The entries of `layer_types`, from which Transformers' caches choose each layer's class."""

from transformers import PreTrainedConfig
from transformers.cache_utils import get_layer_types_and_kwargs

FULL, SLIDING, LINEAR = "full_attention", "sliding_attention", "linear_attention"
# A layer of a head-wise student in which some heads are kept and some are not.
HYBRID = "hybrid"


def attention_types(teacher_config: PreTrainedConfig) -> list[str]:
    """The type of each of a teacher's layers, as Transformers' caches take it."""
    return list(get_layer_types_and_kwargs(teacher_config)[0])
