"""Which of the student's weights are trained, in what precision, and how fast."""

import math
import re
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel

from ..convert.recipe import Recipe
from ..model import HybridGDNForCausalLM
from ..training.rates import narrowing, relative_rates, rms
from .arguments import HybridDistillationArguments

# Shares of the rates at which `from_teacher` aligns. The kl stage's is that of its polish.
_MIXER_SHARE = {"kl": 0.1, "align": 0.25}
# Relative to a tensor's RMS.
_OTHER_RATE, _LORA_A_RATE, _SMALLEST_SCALE = 2e-4, 5e-3, 1e-3
# Those suit steps of up to the first size, in tokens. By the second, the kl stage's have grown by these factors.
_STEP_SIZES, _MIXER_GROWTH, _OTHER_GROWTH = (4096, 24576), 2.0, 2.5
_WRAPPERS = re.compile(r"\.(base_layer|(lora_[AB]|modules_to_save)\.[^.]+)(?=\.)")


class TrainedWeights:
    """Freezes what the stage does not train, until `release`."""

    def __init__(self, student: PreTrainedModel, args: HybridDistillationArguments) -> None:
        mixers_only = args.mixers_only
        if mixers_only is None:
            # Whoever has added adapters means to train them.
            mixers_only = not (student.mixer_class.replaces_attention or hasattr(student, "peft_config"))
        mixers_only = mixers_only or args.stage == "align"
        self.before = [(parameter, parameter.requires_grad, parameter.dtype) for parameter in student.parameters()]
        chosen = {
            p
            for name, p in student.named_parameters()
            if p.requires_grad and (student.config.is_new(name) or not mixers_only)
        }
        if not chosen:
            raise ValueError(
                "Nothing would be trained: the student has no GDN layers, or their weights are frozen. "
                "Unfreeze them, or use stage='kl' without mixers_only."
            )
        for parameter in student.parameters():
            parameter.requires_grad_(parameter in chosen)

    def widen(self) -> None:
        """A step is far smaller than the spacing of bf16 numbers. From here on the student runs only under autocast."""
        for parameter, _, dtype in self.before:
            if parameter.requires_grad and dtype.itemsize < 4:
                parameter.data = parameter.data.float()

    def release(self) -> None:
        for parameter, requires_grad, dtype in self.before:
            parameter.requires_grad_(requires_grad).data = parameter.data.to(dtype)


def _scale(tensor: Tensor) -> float:
    return max(float(rms(tensor)), 1e-12)


def _typical_inputs(block: Any, width: int, device: torch.device) -> Tensor:
    """Rows with the second moments of white noise that has passed the block's input norm, where it has one."""
    rows = torch.eye(width, device=device) * math.sqrt(width)
    if not hasattr(block, "input_layernorm"):
        return rows
    with torch.no_grad():
        return block.input_layernorm(rows.to(next(block.input_layernorm.parameters(), rows).dtype)).float()


def _mixer_rates(block: Any, share: float) -> dict[str, float]:
    """A share of the rates at which conversion aligns the block's GDN layer."""
    mixer, recipe = block.linear_attn, Recipe()
    weights = {
        _WRAPPERS.sub("", name).replace(".original_module", ""): parameter
        for name, parameter in mixer.named_parameters()
        if "lora_" not in name
    }
    weights = {name: weight for name, weight in weights.items() if name in mixer.roles}
    x = _typical_inputs(block, mixer.config.hidden_size, next(iter(weights.values())).device)
    rates = relative_rates(mixer, x, recipe.projection_rate, recipe.gate_rate, weights)
    return {name: share * rate for name, rate in rates.items()}


def learning_rates(
    student: HybridGDNForCausalLM, args: HybridDistillationArguments, step_tokens: int = 0
) -> dict[str, float]:
    """The peak rate of each trained parameter. Defaults are rounded to powers of two, to keep the groups few."""
    small, large = _STEP_SIZES
    growth = math.log(min(max(step_tokens, small), large) / small, large / small) if args.stage == "kl" else 0.0
    relative = {
        f"model.layers.{i}.linear_attn.{name}": rate
        for i in student.config.converted_layers
        for name, rate in _mixer_rates(
            student.model.layers[i], _MIXER_SHARE[args.stage] * _MIXER_GROWTH**growth
        ).items()
    }
    other = _OTHER_RATE * _OTHER_GROWTH**growth * narrowing(student.config.hidden_size)

    def default(name: str, parameter: Tensor) -> float:
        if ".lora_A." in name:
            return _LORA_A_RATE * _scale(parameter)
        if ".lora_B." not in name:
            return relative.get(_WRAPPERS.sub("", name)) or other * max(_scale(parameter), _SMALLEST_SCALE)
        path, rest = name.split(".lora_B.")
        module, adapter = student.get_submodule(path), rest.split(".")[0]
        # A step in B then moves the merged weight as far as a step of full training would.
        reach = module.scaling[adapter] * math.sqrt(module.r[adapter]) * _scale(module.lora_A[adapter].weight)
        return default(f"{path}.weight", module.base_layer.weight) / reach

    rates = {}
    for name, parameter in student.named_parameters():
        if parameter.requires_grad:
            mixer = student.config.is_new(name) and args.mixer_learning_rate is not None
            given = args.mixer_learning_rate if mixer else args.learning_rate
            rates[name] = 2.0 ** round(math.log2(default(name, parameter))) if given is None else given
    return rates


def parameter_groups(
    student: PreTrainedModel, rates: dict[str, float], decayed: set[str], weight_decay: float
) -> list[dict[str, Any]]:
    """The optimiser's groups. The first, whose rate Trainer logs, has the mixers' highest."""
    groups: dict[tuple[bool, float, float], list[torch.nn.Parameter]] = {}
    for name, parameter in student.named_parameters():
        if parameter.requires_grad:
            key = student.config.is_new(name), rates[name], weight_decay * (name in decayed)
            groups.setdefault(key, []).append(parameter)
    return [{"params": groups[key], "lr": key[1], "weight_decay": key[2]} for key in sorted(groups, reverse=True)]
