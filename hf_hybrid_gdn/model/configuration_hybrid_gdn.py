"""Configuration of a hybrid of softmax attention and Gated DeltaNet layers."""

import copy
import dataclasses
import itertools
import math
import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any, Generic, TypeVar

from huggingface_hub.dataclasses import strict
from transformers import AutoConfig, PreTrainedConfig
from transformers.integrations.heterogeneity.configuration_utils import AmbiguousGlobalPerLayerAttributeError

from .cache.layer_types import FULL, HYBRID, LINEAR, RECURRENT, SLIDING, attention_types
from .checkpoint.files import Report
from .checkpoint.remote_code import AUTO_MAP, write_remote_code
from .checkpoint.versions import FORMAT_VERSION, check_version, version_1_teacher
from .ops.backends import BACKENDS
from .ops.token_wise.settings import FIXED_LOGIT, head_counts
from .options import check_cache_bits, check_choice, check_far_limit, check_keep_tokens, check_sizes, check_window

READOUTS = ("plain", "orthogonal")
# Fields that describe a checkpoint as a whole. The student has its own, and the teacher's would mislead.
NOT_INHERITED = ("_name_or_path", "architectures", "auto_map", "dtype", "quantization_config", "transformers_version")
Value = TypeVar("Value")


class _Shared(Generic[Value]):
    """An attribute that is read from and written to `teacher_config`, so that the two cannot disagree.

    `fallback` gives its value, from the student's configuration, for a family that lacks it.
    """

    def __init__(self, fallback: Callable[[PreTrainedConfig], Any] = lambda config: None) -> None:
        self.fallback = fallback

    def __set_name__(self, owner: type, name: str) -> None:
        self.name = name

    def __get__(self, config: PreTrainedConfig, owner: type | None = None) -> Value:
        if config is None:
            return self  # type: ignore[return-value]
        teacher = config.teacher_config
        try:
            value = getattr(teacher, self.name, None)
        except AmbiguousGlobalPerLayerAttributeError:  # Gemma 4's full-attention layers have heads of their own size
            value = getattr(teacher.per_layer_config[attention_types(teacher).index(FULL)], self.name)
        return self.fallback(config) if value is None else value

    def __set__(self, config: PreTrainedConfig, value: Value) -> None:
        setattr(config.teacher_config, self.name, value)


@strict
class HybridGDNConfig(PreTrainedConfig):
    """The teacher's decoder, in which `layer_types` says which layers' attention is replaced by Gated DeltaNet.

    The fields that most families have, such as `hidden_size`, are attributes of this class too, and arguments to it.

    Args:
        teacher_config: The configuration of the teacher's text model. It is copied.
        vision_language_config: If the student takes pictures, the rest of its teacher's configuration, as saved.
        layer_types: Per layer, `"full_attention"`, `"sliding_attention"` or `"linear_attention"` (GDN). A hybrid
            teacher's own recurrent layers keep their type. By default every fourth from layer 0 is full attention.
        share_logits: For a token-wise student, each layer's logits, one for each key-value head, or none for a layer
            that is not converted. The higher a head's logit, the larger its part of `keep_tokens`.
        keep_tokens: The share of the tokens beyond the window that stay in the cache, over all those heads.
        cache_bits: What they are rounded to: 4, 8, or 16 for no rounding.
        kept_heads: If the shares were fixed by head, the [layer, key-value head] pairs that keep every token.
        teacher_name_or_path: The model this one was converted from.
        teacher_revision: Its commit on the Hub, if that is known.
        teacher_quantization: Its `quantization_config`, if its weights were unpacked for this model.
        conv_kernel_size: Width of the GDN layers' causal convolution.
        window: If set, GDN layers see at least this many recent tokens exactly, and the recurrence carries the rest.
        window_sinks: How many of a document's first tokens stay in the window.
        far_limit: If set, the state's logit stops growing once this many tokens have left the window.
        layers_without_rope: Layers whose queries and keys carry no rotation for the recurrence to undo.
        window_only: Switch the GDN state off, for ablations.
        readout: `"plain"`, or `"orthogonal"` to read the state through Newton-Schulz steps. Read on every call.
        readout_fade: How far, from 0 to 1, the orthogonal read has been faded into the plain one.
        recurrence_backend: `"auto"`, `"fla"`, `"chunked"` or `"reference"`. Read on every call, and never saved.
        format_version: Version of the checkpoint format.

    Example:
        >>> from transformers import Qwen3Config
        >>> HybridGDNConfig(teacher_config=Qwen3Config(num_hidden_layers=8)).kept_layers
        [0, 4]
    """

    model_type = "hybrid_gdn"
    has_no_defaults_at_init = True
    keys_to_ignore_at_inference = ["cache", "past_key_values", "router_logits"]

    # Not `text_config`: under that name, Transformers' caches would follow the teacher's `layer_types`.
    teacher_config: Any = None
    vision_language_config: dict[str, Any] | None = None
    layer_types: list[str] = dataclasses.field(default_factory=list)
    share_logits: list[list[float | int]] | None = None
    keep_tokens: float | int | None = None
    cache_bits: int | None = None
    kept_heads: list[list[int]] | None = None
    teacher_name_or_path: str | None = None
    teacher_revision: str | None = None
    teacher_quantization: dict[str, Any] | None = None
    conv_kernel_size: int = 4
    window: int | None = None
    window_sinks: int = 4
    far_limit: int | None = None
    layers_without_rope: list[int] | None = None
    window_only: bool = False
    readout: str = "plain"
    readout_fade: float | int = 0.0
    recurrence_backend: str = "auto"
    use_cache: bool = True
    format_version: int = FORMAT_VERSION

    vocab_size = _Shared[int]()
    hidden_size = _Shared[int]()
    intermediate_size = _Shared[int](lambda config: 4 * config.hidden_size)
    num_hidden_layers = _Shared[int]()
    num_attention_heads = _Shared[int]()
    num_key_value_heads = _Shared[int](lambda config: config.num_attention_heads)
    head_dim = _Shared[int](lambda config: config.hidden_size // config.num_attention_heads)
    hidden_act = _Shared[str | None]()
    max_position_embeddings = _Shared[int]()
    initializer_range = _Shared[float](lambda config: 0.02)
    rms_norm_eps = _Shared[float](lambda config: 1e-6)
    tie_word_embeddings = _Shared[bool](lambda config: False)
    rope_parameters = _Shared[dict[str, Any]](lambda config: {})
    attention_bias = _Shared[bool](lambda config: False)
    attention_dropout = _Shared[float](lambda config: 0.0)
    mlp_bias = _Shared[bool](lambda config: False)
    sliding_window = _Shared[int | None]()
    output_router_logits = _Shared[bool](lambda config: False)
    router_aux_loss_coef = _Shared[float](lambda config: 0.0)
    pad_token_id = _Shared[int | None]()
    bos_token_id = _Shared[int | None]()
    eos_token_id = _Shared[int | list[int] | None]()
    _attn_implementation_internal = _Shared[str | None]()
    _experts_implementation_internal = _Shared[str | None]()

    def __post_init__(self, **kwargs: object) -> None:
        check_version(self.format_version)
        for layer_type in self.layer_types:
            check_choice("layer type", layer_type, (FULL, SLIDING, *RECURRENT, HYBRID))
        if self.format_version == 1:
            self.teacher_config = version_1_teacher(kwargs, self.layer_types)
        self.format_version = FORMAT_VERSION
        if self.teacher_config is None:
            raise ValueError(
                "HybridGDNConfig needs its teacher's configuration, as in teacher_config=LlamaConfig(...)."
            )

        # Saved for tools to read. The teacher's configuration has it too.
        kwargs.pop("teacher_model_type", None)
        shared = {name: kwargs.pop(name) for name in (*_SHARED, "rope_theta", "rope_scaling") if name in kwargs}
        is_saved = isinstance(self.teacher_config, dict)
        fields = (self.teacher_config if is_saved else self.teacher_config.to_dict()) | shared
        inherited = {name: copy.deepcopy(value) for name, value in fields.items() if name not in NOT_INHERITED}
        self.teacher_config = AutoConfig.for_model(**inherited)

        if not self.layer_types:
            types = attention_types(self.teacher_config)
            self.layer_types = [LINEAR if kind == FULL and index % 4 else kind for index, kind in enumerate(types)]
        if SLIDING in self.layer_types and self.sliding_window is None:
            raise ValueError("`layer_types` has sliding_attention layers: set `sliding_window` too.")
        self._check_mixers()
        super().__post_init__(**kwargs)

    def _check_mixers(self) -> None:
        check_choice("recurrence_backend", self.recurrence_backend, BACKENDS)
        check_choice("readout", self.readout, READOUTS)
        if not 0 <= self.readout_fade <= 1:
            raise ValueError(f"`readout_fade` is a share from 0 to 1, not {self.readout_fade}.")
        if self.window is not None and min(self.window, self.window_sinks) < 1:
            raise ValueError("`window` and `window_sinks` must be at least 1. For pure GDN layers set window=None.")
        if self.kept_heads is not None and self.window is None:
            raise ValueError("The heads that are not in `kept_heads` attend to a window: set `window` too.")
        self.check_budget()
        for index, layer_type in enumerate(self.layer_types):
            partly_kept = self.share_logits is None and 0 < len(self.kept_heads_in(index)) < self.num_key_value_heads
            if partly_kept != (layer_type == HYBRID):
                raise ValueError(f"Layer {index} is of type {HYBRID!r} if and only if `kept_heads` has a part of it.")
        if self.window_only and self.window is None:
            raise ValueError("`window_only` leaves only the window: set `window` too.")

    def check_budget(self) -> None:
        """Refuse a `keep_tokens`, `cache_bits`, `window` or `far_limit` that this student cannot run with."""
        check_far_limit(self.far_limit)
        if self.share_logits is None:
            if self.keep_tokens is not None or self.cache_bits is not None:
                raise ValueError(
                    "`keep_tokens` and `cache_bits` are for token-wise students, and this is another kind. "
                    "Convert its teacher again, without `keep`."
                )
            return
        converted = self.converted_layers
        expected = [self.num_key_value_heads * (index in converted) for index in range(len(self.layer_types))]
        logits = list(itertools.chain.from_iterable(self.share_logits))
        if list(map(len, self.share_logits)) != expected or not all(map(math.isfinite, logits)):
            raise ValueError("`share_logits` needs a finite number for each key-value head of each converted layer.")
        check_cache_bits(self.cache_bits)
        check_window(self.window, self.max_position_embeddings)
        if self.has_learned_shares:
            check_keep_tokens(self.keep_tokens)
        elif logits and self.keep_tokens not in (logits.count(FIXED_LOGIT) / len(logits), 1):
            raise ValueError(
                f"This student's shares were fixed by `keep_heads` or `keep`, so `keep_tokens` cannot be "
                f"{self.keep_tokens}. Convert its teacher without those for a student that takes any share."
            )

    def convert_rope_params_to_dict(self, **kwargs: object) -> dict[str, object]:
        """The teacher's configuration has done this, in its family's way."""
        return kwargs

    def validate_rope(self) -> None:
        """The teacher's configuration has done this, against its own `layer_types`."""

    @classmethod
    def from_dict(cls, config_dict: dict[str, Any], **kwargs: object) -> PreTrainedConfig:
        # Transformers comes here with any model's configuration, and with an empty one if the folder has none.
        if not config_dict.keys() & {"format_version", "teacher_config"}:
            raise ValueError(
                "There is no config.json of a student here. Give a saved student's folder or Hub id, or convert a "
                "teacher with `from_teacher`."
            )
        # A later format may change a field's type, and that error would come first and say nothing useful.
        check_version(config_dict.get("format_version", FORMAT_VERSION))
        check_sizes(config_dict)
        # Transformers would set these after all checks.
        check_far_limit(kwargs.get("far_limit"))
        checks: dict[str, Callable[[object], float]]
        checks = {"keep_tokens": check_keep_tokens, "cache_bits": check_cache_bits, "window": check_window}
        given = {name: kwargs.pop(name) for name in checks if name in kwargs}
        budget = {name: checks[name](value) for name, value in given.items() if value is not None}
        if "window" in budget and config_dict.get("window") is None:
            raise ValueError("This student's GDN layers have no window. Convert its teacher again, without `keep`.")
        return super().from_dict(config_dict | budget, **kwargs)

    def save_pretrained(self, save_directory: str | os.PathLike, push_to_hub: bool = False, **kwargs: object) -> None:
        """As in Transformers, with the model's code."""
        self.auto_map = dict(AUTO_MAP)
        if self.vision_language_config is not None:
            self.auto_map["AutoModelForImageTextToText"] = AUTO_MAP["AutoModelForCausalLM"]
        # Remote code is flat already, and Transformers copies it.
        if not self.is_remote_code():
            write_remote_code(Path(save_directory))
        super().save_pretrained(save_directory, push_to_hub, **kwargs)

    def to_dict(self) -> Report:
        """Each field stands once: the shared ones at the top, where tools look for them, and the rest nested."""
        fields = super().to_dict()
        nested = {name: value for name, value in fields["teacher_config"].items() if name not in NOT_INHERITED}
        shared = {name: nested.pop(name) for name in _SHARED if name in nested}
        # It belongs to a process and its hardware, and changes no result.
        del fields["recurrence_backend"]
        return fields | shared | {"teacher_config": nested, "teacher_model_type": self.teacher_model_type}

    @property
    def teacher_model_type(self) -> str:
        """The family whose decoder this model runs."""
        return self.teacher_config.model_type

    @property
    def rope_types(self) -> set[str]:
        """The kinds of RoPE in use. A family may have one for each type of layer."""
        by_layer_type = [each for each in self.rope_parameters.values() if isinstance(each, dict)]
        return {each.get("rope_type", "default") for each in by_layer_type or [self.rope_parameters]}

    @property
    def number_of_conv_states(self) -> int:
        """How many states of each kind Transformers' caches have room for in a GDN layer."""
        if self.window is not None and self.share_logits is None:  # format 2's, which keep their windows as a state
            return 2
        return getattr(self.teacher_config, "number_of_conv_states", 1)

    @property
    def orthogonal_share(self) -> float:
        """How much of the read is orthogonalised."""
        check_choice("readout", self.readout, READOUTS)
        return 1.0 - self.readout_fade if self.readout == "orthogonal" else 0.0

    @property
    def kept_layers(self) -> list[int]:
        """Indices of the layers that are softmax attention throughout."""
        return [i for i, layer_type in enumerate(self.layer_types) if layer_type in (FULL, SLIDING)]

    @property
    def recurrent_layers(self) -> list[int]:
        """Indices of the teacher's own recurrent layers."""
        return [
            i for i, kind in enumerate(getattr(self.teacher_config, "layer_types", None) or ()) if kind in RECURRENT
        ]

    @property
    def converted_layers(self) -> list[int]:
        """Indices of the layers that have a mixer."""
        own = self.recurrent_layers
        return [i for i, layer_type in enumerate(self.layer_types) if layer_type in (LINEAR, HYBRID) and i not in own]

    @property
    def kv_sharing_modes(self) -> list[str | None] | None:
        """The teacher's, for Transformers' caches. A converted layer keeps its own choice of the shared tokens."""
        modes = getattr(self.teacher_config, "kv_sharing_modes", None)
        converted = self.converted_layers
        return modes and [None if index in converted else mode for index, mode in enumerate(modes)]

    def is_new(self, tensor_name: str) -> bool:
        """Whether that tensor is a mixer's. Qwen3.5's own recurrent layers are called `linear_attn` too."""
        found = re.search(r"\blayers\.(\d+)\.linear_attn\.", tensor_name)
        return found is not None and int(found[1]) not in self.recurrent_layers

    @property
    def has_learned_shares(self) -> bool:
        """Whether it is token-wise, with shares that were not fixed by `keep_heads` or `keep`."""
        return any(abs(logit) != FIXED_LOGIT for layer in self.share_logits or [] for logit in layer)

    def kept_counts(self) -> list[tuple[int, ...]]:
        """For each layer of a token-wise student, how many tokens of a block each key-value head keeps."""
        self.check_budget()
        assert self.share_logits is not None and self.keep_tokens is not None and self.window is not None
        return head_counts(self.share_logits, self.keep_tokens, self.window)

    def kept_heads_in(self, layer_idx: int) -> list[int]:
        return [head for layer, head in self.kept_heads or [] if layer == layer_idx]


_SHARED = [name for name, value in vars(HybridGDNConfig).items() if isinstance(value, _Shared) and name[0] != "_"]
