"""What every kind of GDN layer shares: the decay, the recurrence, and the roles of the parameters."""

import enum
from typing import Self

import torch
from torch import Tensor, nn
from transformers import Cache, PreTrainedConfig

from ..cache.layers import recurrent_layer
from ..cache.memory import LayerMemory
from ..ops.backends import LARGEST_HEAD
from ..ops.gated_delta_rule.dispatch import gated_delta_rule
from ..ops.layout import TokenLayout
from .modules import Decay, GatedRMSNorm


class Role(enum.Enum):
    """What a parameter does in its layer. Training sets its learning rate from this."""

    INPUT_PROJECTION = enum.auto()
    OUTPUT_PROJECTION = enum.auto()
    # A bias or a norm's gain that came with the teacher's projections.
    TEACHER_VECTOR = enum.auto()
    GATE = enum.auto()
    GATE_BIAS = enum.auto()
    # A gate's slope in the log of the length.
    GROWTH = enum.auto()
    CONVOLUTION = enum.auto()
    GAIN = enum.auto()
    HEAD_MAP = enum.auto()
    # These work on standardised numbers, so their scale is the same for every teacher.
    STANDARD_MATRIX = enum.auto()
    STANDARD_VECTOR = enum.auto()


class Mixer(nn.Module):
    """What stands in for a layer's attention: a recurrence with `heads` states, and a subclass's `decay_bias`.

    Each kind states here what the rest of the package needs to know of it, so that nothing tests for its class.
    Trainer exempts names that contain "bias" from weight decay, which would erode A_log.

    Attributes:
        replaces_attention: Whether the block calls it in place of `self_attn`. If not, it is called in place of that
            module's softmax, and holds none of the teacher's weights.
        reads_teacher_heads: Whether it works on the queries, keys and values of the teacher's attention module.
        skips_trailing_pads: Whether its kernels heed `TokenLayout.real_length`, so that a prompt can be replayed.
        prefers_static_cache: Whether the student's cache is so small that `generate` should reserve it unasked.
        is_traceable: Whether `torch.compile` can hold a step.
        largest_fused_head: The largest head that its kernels take.
        tunes_kernels: Whether its kernels take minutes to tune themselves on first use.
        rounds_rotated_keys: Whether its result depends on where a document starts, and not only on distances.
        cache_layer: Makes its layer of a cache from the one that Transformers has made.
        vllm_obstacle: Why the vLLM plug-in does not serve it, or None.
        heads_vary: Whether the student's layers have different counts of `heads`.
        projection_freedom: How far the projections may move from the teacher's, as a share of the usual rate.
        roles: The role of each parameter, by its name. A subclass adds its own.
    """

    decay_bias: Decay
    replaces_attention = True
    reads_teacher_heads = False
    skips_trailing_pads = False
    prefers_static_cache = False
    is_traceable = True
    largest_fused_head = LARGEST_HEAD
    tunes_kernels = True
    rounds_rotated_keys = False
    cache_layer = staticmethod(recurrent_layer)
    vllm_obstacle: str | None = None
    heads_vary = False
    projection_freedom = 1.0

    def __init__(self, config: PreTrainedConfig, layer_idx: int, heads: int) -> None:
        super().__init__()
        self.config = config
        self.layer_idx = layer_idx
        self.heads = heads
        self.head_dim = config.head_dim
        self.last_backend: str | None = None
        self.roles = {"decay_bias.A_log": Role.GATE_BIAS, "decay_bias.dt_bias": Role.GATE_BIAS}

    @classmethod
    def for_attention(cls, config: PreTrainedConfig, layer_idx: int, attention: nn.Module) -> Self:
        """The mixer for the teacher's module `attention`."""
        raise NotImplementedError

    @staticmethod
    def exact_tokens(config: PreTrainedConfig) -> int:
        """A row of up to this many tokens is read as the teacher reads it, and gives the mixers no gradient."""
        return 0

    def is_recordable(self, like: Tensor) -> bool:
        """Whether a step with activations `like` these is the same kernels every time, which a CUDA graph can hold."""
        return True

    def check_cache(self, cache: Cache) -> None:
        """Refuse a cache that can be seen to have been filled otherwise than this layer would fill it."""

    def cache_bytes(self, length: int, dtype: torch.dtype) -> int:
        """What the layer holds for one sequence, with activations of `dtype`. The state is fp32."""
        return 4 * self.heads * self.head_dim**2

    def split_heads(self, x: Tensor) -> Tensor:
        return x.unflatten(-1, (-1, self.head_dim))

    def recur(
        self, a: Tensor, q: Tensor, k: Tensor, v: Tensor, beta: Tensor, layout: TokenLayout, memory: LayerMemory
    ) -> Tensor:
        """Write `k` and `v` to the state and read it with `q`, all [B, T, H, D]. `a` [B, T, H] sets the decay."""
        g, beta = layout.gates(self.decay_bias(a), beta)
        output, states, self.last_backend = gated_delta_rule(
            (q, k, v, g, beta),
            memory.state,
            self.config.recurrence_backend,
            memory.rollback,
            self.config.orthogonal_share,
            self.heads_vary,
        )
        memory.store(states)
        return output


class ProjectedGates(Mixer):
    """The gates of a layer that replaces all of an attention module, in Qwen3.5's form."""

    def add_gates(self) -> None:
        width = self.config.hidden_size
        self.a_proj = nn.Linear(width, self.heads, bias=False)
        self.b_proj = nn.Linear(width, self.heads, bias=False)
        self.g_proj = nn.Linear(width, self.heads * self.head_dim, bias=False)
        self.decay_bias = Decay(self.heads)
        self.norm = GatedRMSNorm(self.head_dim, self.config.rms_norm_eps)
        self.roles |= {
            "a_proj.weight": Role.GATE,
            "b_proj.weight": Role.GATE,
            "g_proj.weight": Role.GATE,
            "norm.weight": Role.GAIN,
        }

    def gate(self, x: Tensor, read: Tensor) -> Tensor:
        return self.norm(read, self.split_heads(self.g_proj(x)))
