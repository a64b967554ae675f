"""Turn a pretrained Transformer into a Gated DeltaNet hybrid. Importing this registers the Auto classes."""

from typing import TYPE_CHECKING, Any

from transformers import AutoConfig, AutoModel, AutoModelForCausalLM

from .convert import Recipe
from .data.sources import TextSource
from .distill.lora import lora_config
from .evaluate import Evaluation, evaluate
from .model import HybridGDNConfig, HybridGDNForCausalLM, HybridGDNModel
from .planning import Plan, plan
from .publish import Export, export
from .version import __version__

if TYPE_CHECKING:
    from .distill.arguments import HybridDistillationArguments
    from .distill.fade import FadeReadout
    from .distill.trainer import HybridDistillationTrainer

AutoConfig.register(HybridGDNConfig.model_type, HybridGDNConfig, exist_ok=True)
AutoModel.register(HybridGDNConfig, HybridGDNModel, exist_ok=True)
AutoModelForCausalLM.register(HybridGDNConfig, HybridGDNForCausalLM, exist_ok=True)

__all__ = [
    "Evaluation",
    "Export",
    "FadeReadout",
    "HybridDistillationArguments",
    "HybridDistillationTrainer",
    "HybridGDNConfig",
    "HybridGDNForCausalLM",
    "HybridGDNModel",
    "Plan",
    "Recipe",
    "TextSource",
    "__version__",
    "evaluate",
    "export",
    "lora_config",
    "plan",
]


def __getattr__(name: str) -> Any:
    # Trainer brings in peft, datasets and pandas, which take seconds to import and which conversion does not need.
    if name in ("FadeReadout", "HybridDistillationArguments", "HybridDistillationTrainer"):
        from .distill import trainer

        return getattr(trainer, name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
