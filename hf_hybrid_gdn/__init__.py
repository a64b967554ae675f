"""Turn a pretrained Transformer into a Gated DeltaNet hybrid. Importing this registers the Auto classes."""

from typing import TYPE_CHECKING

from transformers import (
    AutoConfig,
    AutoModel,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoModelForSequenceClassification,
    AutoModelForTokenClassification,
)

from .convert.recipe import Recipe
from .data.sources import TextSource
from .distill.lora import lora_config, register_default_targets
from .evaluation import Evaluation, evaluate
from .export import Export, export
from .model import (
    HybridGDNConfig,
    HybridGDNForCausalLM,
    HybridGDNForSequenceClassification,
    HybridGDNForTokenClassification,
    HybridGDNModel,
)
from .model.layers.modules import FullPrecision
from .model.ops.orthogonal_read.reference import orthogonal_read
from .planning import Plan, plan
from .utils.version import __version__

if TYPE_CHECKING:
    from .distill.arguments import HybridDistillationArguments
    from .distill.fade import FadeReadout
    from .distill.trainer import HybridDistillationTrainer

AutoConfig.register(HybridGDNConfig.model_type, HybridGDNConfig, exist_ok=True)
AutoModel.register(HybridGDNConfig, HybridGDNModel, exist_ok=True)
AutoModelForCausalLM.register(HybridGDNConfig, HybridGDNForCausalLM, exist_ok=True)
AutoModelForImageTextToText.register(HybridGDNConfig, HybridGDNForCausalLM, exist_ok=True)
AutoModelForSequenceClassification.register(HybridGDNConfig, HybridGDNForSequenceClassification, exist_ok=True)
AutoModelForTokenClassification.register(HybridGDNConfig, HybridGDNForTokenClassification, exist_ok=True)
register_default_targets()

__all__ = [
    "Evaluation",
    "Export",
    "FadeReadout",
    "FullPrecision",
    "HybridDistillationArguments",
    "HybridDistillationTrainer",
    "HybridGDNConfig",
    "HybridGDNForCausalLM",
    "HybridGDNForSequenceClassification",
    "HybridGDNForTokenClassification",
    "HybridGDNModel",
    "Plan",
    "Recipe",
    "TextSource",
    "__version__",
    "evaluate",
    "export",
    "lora_config",
    "orthogonal_read",
    "plan",
]


def __getattr__(name: str) -> type:
    # Trainer brings in datasets and pandas, which take seconds to import and which conversion does not need.
    if name in ("FadeReadout", "HybridDistillationArguments", "HybridDistillationTrainer"):
        from .distill import trainer

        return getattr(trainer, name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
