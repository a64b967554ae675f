"""Configuration of a hybrid of softmax attention and Gated DeltaNet layers."""

from typing import Any

from huggingface_hub.dataclasses import strict
from transformers import PreTrainedConfig

FORMAT_VERSION = 1
FULL, SLIDING, LINEAR = "full_attention", "sliding_attention", "linear_attention"
FAMILIES = ("llama", "mistral", "qwen2", "qwen3")
BACKENDS = ("auto", "fla", "chunked", "reference")
READOUTS = ("plain", "orthogonal")


def check_choice(name: str, value: object, choices: tuple[str, ...]) -> None:
    """Raise a `ValueError` that lists the choices unless `value` is one of them."""
    if value not in choices:
        raise ValueError(f"Unknown {name} {value!r}. Choose one of: {', '.join(choices)}.")


@strict
class HybridGDNConfig(PreTrainedConfig):
    """A Llama-style decoder in which `layer_types` says which layers are Gated DeltaNet.

    Fields that Llama's configuration also has mean the same here.

    Args:
        layer_types: Per layer, `"full_attention"`, `"sliding_attention"` or `"linear_attention"` (GDN).
            By default every fourth layer from layer 0 is full attention.
        teacher_model_type: The family whose attention the kept layers compute.
        teacher_name_or_path: The model this one was converted from.
        teacher_revision: Its commit on the Hub, if that is known.
        conv_kernel_size: Width of the GDN layers' causal convolution.
        window: If set, GDN layers attend exactly to this many recent tokens, and the recurrence carries the rest.
        window_sinks: How many of a document's first tokens stay in the window.
        window_only: Switch the recurrence off and leave only the window, for ablations.
        readout: `"plain"`, or `"orthogonal"` to read the state through Newton-Schulz steps. Read on every call.
        readout_fade: How far, from 0 to 1, the orthogonal read has been faded into the plain one.
        recurrence_backend: `"auto"`, `"fla"`, `"chunked"` or `"reference"`. Read on every call.
        format_version: Version of the checkpoint format.
    """

    model_type = "hybrid_gdn"
    keys_to_ignore_at_inference = ["cache", "past_key_values"]

    vocab_size: int = 49152
    hidden_size: int = 576
    intermediate_size: int = 1536
    num_hidden_layers: int = 30
    num_attention_heads: int = 9
    num_key_value_heads: int | None = None
    head_dim: int | None = None
    hidden_act: str = "silu"
    max_position_embeddings: int = 8192
    initializer_range: float = 0.02
    rms_norm_eps: float = 1e-6
    use_cache: bool = True
    tie_word_embeddings: bool = False
    rope_parameters: dict | None = None
    attention_bias: bool = False
    attention_dropout: float | int = 0.0
    mlp_bias: bool = False
    sliding_window: int | None = None
    pad_token_id: int | None = None
    bos_token_id: int | None = None
    eos_token_id: int | list[int] | None = None

    layer_types: list[str] | None = None
    teacher_model_type: str = "llama"
    teacher_name_or_path: str | None = None
    teacher_revision: str | None = None
    conv_kernel_size: int = 4
    window: int | None = None
    window_sinks: int = 4
    window_only: bool = False
    readout: str = "plain"
    readout_fade: float | int = 0.0
    recurrence_backend: str = "auto"
    format_version: int = FORMAT_VERSION

    def __post_init__(self, **kwargs: Any) -> None:
        _check_format(self.format_version)
        self.num_key_value_heads = self.num_key_value_heads or self.num_attention_heads
        self.head_dim = self.head_dim or self.hidden_size // self.num_attention_heads
        if self.layer_types is None:
            self.layer_types = [LINEAR if i % 4 else FULL for i in range(self.num_hidden_layers)]
        for layer_type in self.layer_types:
            check_choice("layer type", layer_type, (FULL, SLIDING, LINEAR))
        check_choice("teacher_model_type", self.teacher_model_type, FAMILIES)
        check_choice("recurrence_backend", self.recurrence_backend, BACKENDS)
        check_choice("readout", self.readout, READOUTS)
        if not 0 <= self.readout_fade <= 1:
            raise ValueError(f"`readout_fade` is a share from 0 to 1, not {self.readout_fade}.")
        if SLIDING in self.layer_types and self.sliding_window is None:
            raise ValueError("`layer_types` has sliding_attention layers: set `sliding_window` too.")
        if self.window is not None and min(self.window, self.window_sinks) < 1:
            raise ValueError("`window` and `window_sinks` must be at least 1. For pure GDN layers set window=None.")
        if self.window_only and self.window is None:
            raise ValueError("`window_only` leaves only the window: set `window` too.")
        super().__post_init__(**kwargs)

    @classmethod
    def from_dict(cls, config_dict: dict[str, Any], **kwargs: Any) -> Any:
        # A later format may change a field's type, and that error would come first and say nothing useful.
        _check_format(config_dict.get("format_version", FORMAT_VERSION))
        return super().from_dict(config_dict, **kwargs)

    @property
    def number_of_conv_states(self) -> int:
        """How many rolling histories Transformers' caches hold for each GDN layer."""
        return 1 if self.window is None else 3

    @property
    def orthogonal_share(self) -> float:
        """How much of the read is orthogonalised."""
        check_choice("readout", self.readout, READOUTS)
        return 1.0 - self.readout_fade if self.readout == "orthogonal" else 0.0

    @property
    def kept_layers(self) -> list[int]:
        """Indices of the layers that are softmax attention."""
        return [i for i, layer_type in enumerate(self.layer_types or []) if layer_type != LINEAR]


def _check_format(version: int) -> None:
    if version > FORMAT_VERSION:
        raise ValueError(
            f"This checkpoint has format version {version}, and this code reads up to version {FORMAT_VERSION}. "
            "Upgrade hf-hybrid-gdn to load it."
        )


HybridGDNConfig.register_for_auto_class()
