"""The hybrid model. It is saved as remote code, so it imports nothing from the rest of the package."""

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
