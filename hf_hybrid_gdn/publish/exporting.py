"""`export`: writes a student as a stock architecture, and checks what it wrote."""

import copy
import os
import warnings
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedModel

from ..capacity import resolve_dtype
from ..loading import load_student, student_config
from ..model import HybridGDNConfig
from ..outputs import check_free, staged
from ..teachers.loading import find_tokenizer
from ..teachers.wrapping import placed
from . import qwen3_5
from .card import write_card

TOLERANCE = {torch.float32: 1e-3, torch.bfloat16: 5e-2, torch.float16: 5e-2}
_CHECKED_TOKENS = 200


@dataclass(frozen=True)
class Export:
    """What `export` wrote, and how close it is to the student.

    Attributes:
        error: The RMS difference of the logits, as a share of their spread.
        kl: KL(student || export), in nats per token.
        caveats: What whoever serves it must know. They are also raised as warnings, and put on the card.
    """

    path: Path
    dtype: torch.dtype
    error: float
    tolerance: float
    kl: float
    caveats: list[str]


@torch.no_grad()
def _fp32_logits(model: Any, ids: Tensor) -> Tensor:
    """Computed in fp32 with one module widened at a time, so that only the stored weights' precision shows."""

    def widen(module: nn.Module, _: Any) -> None:
        narrow[module] = [(parameter, parameter.data) for parameter in module.parameters()]
        for parameter, data in narrow[module]:
            parameter.data = data.float()

    def restore(module: nn.Module, *_: Any) -> None:
        for parameter, data in narrow.pop(module):
            parameter.data = data

    narrow: dict[nn.Module, list[tuple[nn.Parameter, Tensor]]] = {}
    for module in (model.model.embed_tokens, *model.model.layers, model.model.norm, model.lm_head):
        module.register_forward_pre_hook(widen)
        module.register_forward_hook(restore)
    return model.eval()(input_ids=ids, use_cache=False).logits[0]


def _compare(student: Any, folder: Path) -> tuple[float, float]:
    stock, info = AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True)
    if any(info.values()):
        raise ValueError(f"This version of Transformers does not load the export whole, so nothing was written: {info}")
    size = (1, min(_CHECKED_TOKENS, student.config.max_position_embeddings))
    ids = torch.randint(student.config.vocab_size, size, generator=torch.Generator().manual_seed(0))
    expected, found = _fp32_logits(student, ids), _fp32_logits(stock, ids)
    error = (found - expected).square().mean().sqrt() / expected.var(-1).mean().sqrt().clamp_min(1e-12)
    kl = F.kl_div(found.double().log_softmax(-1), expected.double().softmax(-1), reduction="batchmean")
    return float(error), float(kl)


def _write(student: Any, dtype: torch.dtype, folder: Path) -> None:
    config = AutoConfig.for_model("qwen3_5_text", **qwen3_5.stock_config(student.config, dtype))
    with torch.device("meta"):
        stock = AutoModelForCausalLM.from_config(config)
    stock.load_state_dict(qwen3_5.stock_weights(student.state_dict(), student.config), assign=True)
    if config.tie_word_embeddings:
        stock.lm_head.weight = stock.model.embed_tokens.weight
    stock.generation_config = copy.deepcopy(student.generation_config)
    stock.save_pretrained(folder, save_original_format=False)


def export(
    model: str | os.PathLike | PreTrainedModel,
    out: str | os.PathLike,
    *,
    dtype: str | torch.dtype | None = None,
    tolerance: float | None = None,
) -> Export:
    """Write a student as `qwen3_5_text`, which loads with no code of ours.

    Args:
        model: A Hub id, a folder, or a loaded student, which is left unchanged.
        out: A new or empty folder. It appears only if the export, read back, agrees with the student.
        dtype: The precision to store. By default the student's.
        tolerance: The largest `Export.error` to accept. By default 0.001 in fp32 and 0.05 otherwise.
    """
    out, chosen = Path(out).expanduser(), resolve_dtype(dtype)
    check_free(out, folder=True)
    if tolerance is not None and not tolerance >= 0:
        raise ValueError(f"`tolerance` must be 0 or more, not {tolerance}.")
    if isinstance(model, str | os.PathLike):
        config = student_config(model)
        qwen3_5.check_expressible(config, chosen or config.dtype)
        model = load_student(model)
    if not isinstance(model, PreTrainedModel) or model.config.model_type != HybridGDNConfig.model_type:
        raise TypeError(f"Cannot export {type(model).__name__}: pass a student. With peft, merge_and_unload() first.")
    if any(p.is_meta or "lora_" in name or not p.is_floating_point() for name, p in model.named_parameters()):
        raise ValueError("Cannot export a student that is offloaded, quantised or has adapters. Pass its saved folder.")
    dtype = chosen or resolve_dtype(model.dtype) or torch.float32
    qwen3_5.check_expressible(model.config, dtype)
    tolerance, caveats = TOLERANCE[dtype] if tolerance is None else tolerance, qwen3_5.caveats(model.config)

    student = placed(model, torch.device("cpu"), dtype)
    student.config.recurrence_backend, student.config._attn_implementation = "auto", "sdpa"
    student.config.tie_word_embeddings = student.lm_head.weight is student.model.embed_tokens.weight
    with staged(out, folder=True) as folder, torch.random.fork_rng([]):
        _write(student, dtype, folder)
        error, kl = _compare(student, folder)
        if not error <= tolerance:
            advice = (
                "Raise `tolerance`" if dtype == torch.float32 else "Export with dtype float32, or raise `tolerance`"
            )
            raise ValueError(
                f"The export's logits differ from the student's by {error:.2g} of their spread, above the tolerance "
                f"of {tolerance:g}, so nothing was written. {advice}."
            )
        if (tokenizer := model.teacher_tokenizer or find_tokenizer(model.name_or_path)) is not None:
            tokenizer.save_pretrained(folder)
        write_card(model, folder, caveats)
    for caveat in caveats:
        warnings.warn(caveat, stacklevel=2)
    return Export(out, dtype, error, tolerance, kl, caveats)
