"""What the options mean for a teacher: the student's shape, as far as the configuration alone can tell."""

import warnings
from dataclasses import dataclass
from typing import Any

from transformers import PreTrainedConfig

from ..model import HybridGDNConfig
from ..teachers.wrapping import convertible_layers, full_attention_layers, hybrid_config
from .options import Options
from .select.heads import HeadChoice, planned_heads
from .select.layers import LayerChoice, planned_layers

# Below this share of the heads, too few are left to find and copy what stood far back.
_TOO_FEW_HEADS = 1 / 20
# How many tokens of a row must lie beyond the window for the memory to learn anything.
_BEYOND_THE_WINDOW = 4


@dataclass(frozen=True)
class Design:
    """`choice` is among the layers `candidates`, or among their heads. Rows need `shortest_row` tokens."""

    choice: LayerChoice | HeadChoice
    candidates: list[int]
    key_value_heads: int
    shortest_row: int

    @property
    def converted(self) -> list[int]:
        """The layers that get a GDN layer or a memory."""
        if isinstance(self.choice, LayerChoice):
            return [index for index in self.candidates if index not in self.choice.kept]
        return [index for index in self.candidates if len(self.choice.in_layer(index)) < self.key_value_heads]

    def config(self, checkpoint: PreTrainedConfig, **fields: Any) -> HybridGDNConfig:
        kept_heads = self.choice.kept_heads if isinstance(self.choice, HeadChoice) else None
        return hybrid_config(checkpoint, self.converted, kept_heads=kept_heads, **fields)


def design_for(teacher: HybridGDNConfig, options: Options) -> Design:
    """Refuses options that do not suit this teacher."""
    heads = teacher.num_key_value_heads
    if options.heads_to_keep is None:
        layers = planned_layers(teacher, options.layers_to_keep, options.selection)
        return Design(layers, convertible_layers(teacher), heads, shortest_row=2)

    choice = planned_heads(teacher, options.heads_to_keep, options.selection)
    assert options.window_size is not None
    shortest_row = options.window_size + teacher.window_sinks + _BEYOND_THE_WINDOW
    design = Design(choice, full_attention_layers(teacher), heads, shortest_row)
    if design.converted and shortest_row > teacher.max_position_embeddings:
        raise ValueError(
            f"A window of {options.window_size:,} tokens leaves the memory nothing to hold: the teacher's context is "
            f"{teacher.max_position_embeddings:,}. Give a shorter `window`."
        )
    kept, total = len(choice.kept_heads), len(design.candidates) * heads
    if kept < _TOO_FEW_HEADS * total:
        warnings.warn(
            f"This keeps {kept} of the teacher's {total} heads ({kept / total:.1%}), which is too few to recall what "
            f"has left the window of {options.window_size}. keep_heads=0.125 keeps {total // 8}.",
            stacklevel=4,
        )
    return design
