"""The hybrid model. Saved beside the weights as remote code, so it is flat and imports only its siblings."""

from .configuration_hybrid_gdn import HybridGDNConfig
from .modeling_hybrid_gdn import (
    HybridGDNForCausalLM,
    HybridGDNForSequenceClassification,
    HybridGDNForTokenClassification,
    HybridGDNModel,
)

__all__ = [
    "HybridGDNConfig",
    "HybridGDNForCausalLM",
    "HybridGDNForSequenceClassification",
    "HybridGDNForTokenClassification",
    "HybridGDNModel",
]
