"""A GDN layer with exact attention over a document's first tokens and its most recent ones."""

from typing import Self

from torch import Tensor, nn
from transformers import Cache, PreTrainedConfig

from ...cache.memory import LayerMemory
from ...layers.adoption import Adopter, output_projection
from ...layers.mixer import ProjectedGates, Role
from ...layers.modules import HeadMap
from ...ops.attention.reference import Heads
from ...ops.layout import TokenLayout
from ...ops.rotation import Rope
from .sliding import SlidingMixer


class WindowedGatedDeltaNet(SlidingMixer, ProjectedGates, Adopter):
    """The teacher's attention over the window, and a GDN state for the tokens that have left it.

    It takes over the weights of the teacher's `attention` module, and runs that module's code around its own.
    A token is written to the state as it leaves the window. The state's read joins the softmax as one more
    value, whose score `far_proj` predicts, so until a token has left the layer is plain attention.
    """

    # The window is already right with the teacher's projections.
    projection_freedom = 0.02

    def __init__(self, config: PreTrainedConfig, layer_idx: int, attention: nn.Module) -> None:
        super().__init__(config, layer_idx, range(config.num_key_value_heads))
        self.add_gates()

        for name, parameter in attention.named_parameters():
            if parameter is output_projection(attention).weight:
                self.roles[name] = Role.OUTPUT_PROJECTION
            elif parameter.ndim == 2 and parameter.shape[1] == config.hidden_size:
                self.roles[name] = Role.INPUT_PROJECTION
            else:
                self.roles[name] = Role.TEACHER_VECTOR
        self.adopt(attention)

        self.q_map = HeadMap(self.heads, self.head_dim)
        self.k_map = HeadMap(self.heads, self.head_dim)
        self.v_map = HeadMap(self.heads, self.head_dim)
        self.far_proj = nn.Linear(config.hidden_size, self.heads)
        self.roles |= {"far_proj.weight": Role.GATE, "far_proj.bias": Role.GATE_BIAS}

    @classmethod
    def for_attention(cls, config: PreTrainedConfig, layer_idx: int, attention: nn.Module) -> Self:
        return cls(config, layer_idx, attention)

    def _remember(self, x: Tensor, heads: Heads, rope: Rope, layout: TokenLayout, memory: LayerMemory) -> Tensor:
        x = layout.pads_first(x)
        branches = self.branches(self.a_proj(x), self.b_proj(x), heads, rope, layout, memory)
        mixed = branches.near
        if not self.config.window_only:
            mixed = branches.joined(self.gate(x, branches.read), self.far_proj(x))
        return layout.pads_back(mixed.to(x.dtype))

    def forward(
        self,
        hidden_states: Tensor,
        position_embeddings: Rope,
        layout: TokenLayout | None = None,
        cache: Cache | None = None,
        **kwargs: object,
    ) -> Tensor:
        """[B, T, hidden] -> [B, T, hidden]. `kwargs` go to the teacher's attention."""
        tokens = (layout or TokenLayout()).to(hidden_states.device)

        def attend(heads: Heads) -> Tensor:
            return self._remember(hidden_states, heads, position_embeddings, tokens, LayerMemory(cache, self.layer_idx))

        kwargs |= {"position_embeddings": position_embeddings, "attention_mask": None, "attend": attend}
        return self.adopted.forward(hidden_states, **kwargs)[0]
