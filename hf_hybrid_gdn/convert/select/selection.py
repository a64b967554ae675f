"""What stays softmax attention. Its fields are the report's `selection`."""

from dataclasses import dataclass

from ...model import HybridGDNConfig
from ...teachers.wrapping import full_attention_layers


@dataclass(frozen=True)
class Selection:
    """`kept` is the layers that stay whole. Until they are scored, it says only how many.

    Attributes:
        scores: For each layer, what keeping it is worth in nats per token. None for one that stays in any case.
    """

    policy: str
    kept: list[int]
    scores: list[float | None] | None = None

    @property
    def needs_scores(self) -> bool:
        return self.policy not in ("list", "uniform") and bool(self.kept)

    @property
    def compares_mixers(self) -> bool:
        """Whether scoring needs an aligned mixer in every layer. `ppl` looks at the teacher alone."""
        return self.needs_scores and self.policy != "ppl"

    def converted(self, config: HybridGDNConfig) -> list[int]:
        """The layers that get a mixer."""
        return [index for index in full_attention_layers(config) if index not in self.kept]


def evenly_spaced(layers: int, count: int) -> list[int]:
    """`count` layers from layer 0 on, a whole step apart where that reaches to the last step: 0, 4, ... 28 of 30."""
    if count and (count - 1) * (step := -(-layers // count)) < layers:
        return list(range(0, count * step, step))
    return [i * layers // count for i in range(count)]
