"""`export`: writes a student as a stock architecture or a GGUF file, and checks what it wrote."""

import contextlib
import copy
import os
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TypeAlias, cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedModel

from ..model import HybridGDNConfig
from ..publish import card_text
from ..publish.card import was_trained_further, write_card
from ..teachers.wrapping import placed
from ..utils.capacity import resolve_dtype
from ..utils.loading import adapter_base, load_merged_student, student_config, student_tokenizer
from ..utils.outputs import check_free, new_output
from ..utils.templates import Tokenizer
from . import gguf_limits, qwen3_5

TOLERANCE = {torch.float32: 1e-3, torch.bfloat16: 5e-2, torch.float16: 5e-2, "q8_0": 0.15}
Precision: TypeAlias = torch.dtype | str
_GGUF_NAMES: dict[Precision, str] = {torch.float32: "f32", torch.float16: "f16", torch.bfloat16: "bf16", "q8_0": "q8_0"}
_NO_TOKENIZER = (
    "It has no tokenizer, because none was found with the student. Save the teacher's there, and export again."
)
_CHECKED_TOKENS = 200


@dataclass(frozen=True)
class Export:
    """What `export` wrote, and how close it is to the student.

    Attributes:
        dtype: The precision of its matrices: a dtype, or "q8_0".
        error: The RMS difference of the logits, as a share of their spread.
        kl: KL(student || export), in nats per token.
        caveats: What whoever serves it must know. They are also raised as warnings, and put on the card.

    Example:
        >>> result = export("pure", "stock")
        >>> result.error <= result.tolerance
        True
    """

    path: Path
    dtype: Precision
    error: float
    tolerance: float
    kl: float
    caveats: list[str]


@torch.no_grad()
def _fp32_logits(model: PreTrainedModel, read: Callable[[Tensor], Tensor] = Tensor.float) -> Tensor:
    """Computed in fp32 with one module widened at a time, so that only the stored weights' precision shows."""

    def widen(module: nn.Module, _: object) -> None:
        narrow[module] = [(parameter, parameter.data) for parameter in module.parameters()]
        for parameter, data in narrow[module]:
            parameter.data = read(data)

    def restore(module: nn.Module, *_: object) -> None:
        for parameter, data in narrow.pop(module):
            parameter.data = data

    narrow: dict[nn.Module, list[tuple[nn.Parameter, Tensor]]] = {}
    size = (1, min(_CHECKED_TOKENS, model.config.max_position_embeddings))
    ids = torch.randint(model.config.vocab_size, size, generator=torch.Generator().manual_seed(0))
    with contextlib.ExitStack() as hooks:
        for module in (model.model.embed_tokens, *model.model.layers, model.model.norm, model.lm_head):
            hooks.enter_context(module.register_forward_pre_hook(widen))
            hooks.enter_context(module.register_forward_hook(restore))
        return model.eval()(input_ids=ids, use_cache=False).logits[0]


def _distance(expected: Tensor, found: Tensor, dtype: Precision, tolerance: float) -> tuple[float, float]:
    """The `error` and the `kl` of `Export`. An error above the tolerance is raised."""
    error = (found - expected).square().mean().sqrt() / expected.var(-1).mean().sqrt().clamp_min(1e-12)
    if not error <= tolerance:
        advice = "Raise `tolerance`" if dtype == torch.float32 else "Export with dtype float32, or raise `tolerance`"
        raise ValueError(
            f"The export's logits differ from the student's by {error:.2g} of their spread, above the tolerance "
            f"of {tolerance:g}, so nothing was written. {advice}."
        )
    kl = F.kl_div(found.double().log_softmax(-1), expected.double().softmax(-1), reduction="batchmean")
    return float(error), float(kl)


def _on_cpu(model: PreTrainedModel, dtype: torch.dtype) -> PreTrainedModel:
    student = placed(model, torch.device("cpu"), dtype)
    student.config.recurrence_backend, student.config._attn_implementation = "auto", "sdpa"
    student.config.tie_word_embeddings = student.lm_head.weight is student.model.embed_tokens.weight
    return student


def _write_stock(student: PreTrainedModel, dtype: torch.dtype, folder: Path) -> None:
    config = AutoConfig.for_model("qwen3_5_text", **qwen3_5.stock_config(student.config, dtype))
    with torch.device("meta"):
        stock = AutoModelForCausalLM.from_config(config)
    stock.load_state_dict(qwen3_5.stock_weights(student.state_dict(), student.config), assign=True)
    if config.tie_word_embeddings:
        stock.lm_head.weight = stock.model.embed_tokens.weight
    stock.generation_config = copy.deepcopy(student.generation_config)
    stock.save_pretrained(folder, save_original_format=False)


def _export_stock(
    model: PreTrainedModel, tokenizer: Tokenizer, out: Path, dtype: torch.dtype, tolerance: float
) -> Export:
    student = _on_cpu(model, dtype)
    caveats = qwen3_5.caveats(model.config) + [_NO_TOKENIZER] * (tokenizer is None)
    with new_output(out, folder=True) as folder, torch.random.fork_rng([]):
        _write_stock(student, dtype, folder)
        stock, info = AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True)
        if any(info.values()):
            raise ValueError(f"This Transformers does not load the export whole, so nothing was written: {info}")
        error, kl = _distance(_fp32_logits(student), _fp32_logits(stock), dtype, tolerance)
        if tokenizer is not None:
            tokenizer.save_pretrained(folder)
        write_card(model, folder, caveats)
    return Export(out, dtype, error, tolerance, kl, caveats)


def _export_gguf(model: PreTrainedModel, tokenizer: Tokenizer, out: Path, dtype: Precision, tolerance: float) -> Export:
    """No engine is at hand to read the file, so what is checked is the rounding of its weights."""
    # Only here, so that the rest of the package works without `gguf`.
    from . import gguf_file
    from .gguf_vocabulary import vocabulary_of

    vocabulary = None if tokenizer is None else vocabulary_of(tokenizer, model.config.vocab_size)
    student, precision = _on_cpu(model, model.dtype), _GGUF_NAMES[dtype]
    rounded = _fp32_logits(student, lambda weight: gguf_file.as_stored(weight, precision))
    error, kl = _distance(_fp32_logits(student), rounded, dtype, tolerance)
    description = card_text.summary(model.config, model.conversion_report or {})
    description += " Its weights were trained further after that." * was_trained_further(model)
    with new_output(out, folder=False) as path:
        gguf_file.write_gguf(student, vocabulary, precision, path, description)
    caveats = gguf_limits.caveats(model.config) + [_NO_TOKENIZER] * (tokenizer is None)
    return Export(out, dtype, error, tolerance, kl, caveats)


def _precision(dtype: str | torch.dtype | None, as_gguf: bool) -> Precision | None:
    named = {name: precision for precision, name in _GGUF_NAMES.items()}.get(str(dtype).lower())
    if named == "q8_0" and not as_gguf:
        raise ValueError("Only a GGUF file can hold q8_0. Give the output a name that ends in .gguf.")
    try:
        return named or resolve_dtype(dtype)
    except ValueError as error:
        raise ValueError(f"{error} A .gguf file can also hold q8_0, and llama-quantize makes the others.") from None


def _check_expressible(config: HybridGDNConfig, dtype: Precision, as_gguf: bool) -> None:
    if reason := gguf_limits.obstacle(config) if as_gguf else qwen3_5.obstacle(config, cast(torch.dtype, dtype)):
        raise ValueError(f"This student cannot be exported: {reason}.")


def export(
    model: str | os.PathLike | PreTrainedModel,
    out: str | os.PathLike,
    *,
    dtype: str | torch.dtype | None = None,
    tolerance: float | None = None,
) -> Export:
    """Write a pure student in a form that runs with no code of ours: `qwen3_5_text`, or GGUF for llama.cpp.

    Args:
        model: A Hub id or folder, of a student or of an adapter, which is merged. Or a loaded student, left unchanged.
        out: A new or empty folder, or a new file whose name ends in .gguf. It appears only if the export agrees with
            the student.
        dtype: The precision to store. By default the student's. GGUF takes "f32", "f16", "bf16" and "q8_0".
        tolerance: The largest `Export.error` to accept. By default 0.001 in fp32, 0.05 in half and 0.15 in q8_0.

    Example:
        >>> export("pure", "student.gguf", dtype="q8_0").kl < 0.01
        True
    """
    out = Path(out).expanduser()
    as_gguf = out.suffix.lower() == ".gguf"
    chosen = _precision(dtype, as_gguf)
    check_free(out, folder=not as_gguf)
    if tolerance is not None and not tolerance >= 0:
        raise ValueError(f"`tolerance` must be 0 or more, not {tolerance}.")
    if isinstance(model, str | os.PathLike):
        config = student_config(adapter_base(model) or model)
        _check_expressible(config, chosen or config.dtype, as_gguf)
        model = load_merged_student(model)
    if not isinstance(model, PreTrainedModel) or model.config.model_type != HybridGDNConfig.model_type:
        raise TypeError(f"Cannot export {type(model).__name__}: pass a student. With peft, merge_and_unload() first.")
    if any(p.is_meta or "lora_" in name or not p.is_floating_point() for name, p in model.named_parameters()):
        raise ValueError("Cannot export a student that is offloaded, quantised or has adapters. Pass its saved folder.")
    precision = chosen or resolve_dtype(model.dtype) or torch.float32
    _check_expressible(model.config, precision, as_gguf)

    tokenizer = student_tokenizer(model)
    write: Callable[..., Export] = _export_gguf if as_gguf else _export_stock
    result = write(model, tokenizer, out, precision, TOLERANCE[precision] if tolerance is None else tolerance)
    for caveat in result.caveats:
        warnings.warn(caveat, stacklevel=2)
    return result
