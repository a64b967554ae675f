"""Checks that the wrapper, with nothing converted, is the teacher. This stands in place of a list of families."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from transformers import MODEL_MAPPING, PreTrainedConfig, PreTrainedModel

from ..model import HybridGDNConfig, HybridGDNForCausalLM
from ..model.cache.layer_types import FULL, RECURRENT, SLIDING, attention_types
from ..model.layers.adoption import family_of, output_projection
from ..model.ops.attention.reference import Heads, attention_weights, undo_rope
from ..model.wrapper.norms import use_stock_norms
from .loading import refusal
from .side_inputs import open_teacher
from .teacher import Block
from .wrapping import hybrid_config

_TOKENS = 12


def _tolerance(like: Tensor) -> float:
    """The largest difference, as a share of the values' spread. It allows for rounding, which on a GPU is to TF32."""
    if like.dtype.itemsize == 2:
        return 0.1
    return 0.03 if like.is_cuda else 1e-3


@contextlib.contextmanager
def _refusing(model_type: str, problem: str) -> Iterator[None]:
    """The family's code can fail in any way on an arrangement that it was not written for."""
    try:
        yield
    except torch.OutOfMemoryError:
        raise
    except (AttributeError, LookupError, RuntimeError, TypeError, ValueError) as error:
        raise refusal(model_type, f"{problem} ({type(error).__name__}: {error})") from error


def _attention_obstacle(attention: nn.Module) -> str | None:
    """What can be seen without weights of why a GDN layer cannot stand behind this module."""
    if not hasattr(family_of(attention), "eager_attention_forward"):
        return "its attention does not go through Transformers' AttentionInterface"
    if hasattr(attention, "kv_lora_rank"):
        return "it has latent attention, whose cache holds no head's keys and values, and is small already"
    return None


def wrappable_config(checkpoint: PreTrainedConfig, vision: dict[str, Any] | None = None) -> HybridGDNConfig:
    """The wrapper's configuration. What can be refused without reading the weights is refused here."""
    model_type, text_config = checkpoint.model_type, checkpoint.get_text_config()
    if type(text_config) not in MODEL_MAPPING:
        raise refusal(model_type, "Transformers has no class for its decoder alone")
    with _refusing(model_type, "its decoder cannot be built"), torch.device("meta"):
        kinds = attention_types(text_config)
        decoder = MODEL_MAPPING[type(text_config)](type(text_config).from_dict(text_config.to_dict()))
    if set(kinds) <= set(RECURRENT):
        raise refusal(model_type, "it has no attention, so its cache is bounded already")
    blocks = getattr(decoder, "layers", None) or [None] * len(kinds)
    attentions: list[Any] = [
        getattr(block, "self_attn", None) for block, kind in zip(blocks, kinds, strict=False) if kind in (FULL, SLIDING)
    ]
    if not all(isinstance(attention, nn.Module) for attention in attentions):
        raise refusal(model_type, "its decoder is not a list of `layers` that each have a `self_attn`")
    if obstacle := next(filter(None, map(_attention_obstacle, attentions)), None):
        raise refusal(model_type, obstacle)
    if others := set(kinds) - {FULL, SLIDING, *RECURRENT}:
        raise refusal(
            model_type, f"it has {min(others)} layers, which are neither full or sliding attention nor recurrent"
        )
    with _refusing(model_type, "its decoder cannot be wrapped"), torch.device("meta"):
        output_projection(attentions[0])
        config = hybrid_config(checkpoint, vision_language_config=vision)
        HybridGDNForCausalLM(config).model.cache_sizes(torch.float32)(1)
    return config


@contextlib.contextmanager
def evaluating(*models: nn.Module) -> Iterator[None]:
    """Switch dropout off, and put each module's mode back afterwards."""
    modes = [(module, module.training) for model in models for module in model.modules()]
    try:
        for model in models:
            model.eval()
        yield
    finally:
        for module, training in modes:
            module.train(training)


def _difference(found: Tensor, expected: Tensor) -> float:
    found, expected = found.float().cpu(), expected.float().cpu()
    return float((found - expected).square().mean().sqrt() / expected.std().clamp_min(1e-12))


def _softmax(heads: Heads) -> Tensor:
    values = heads.value.repeat_interleave(heads.query.shape[1] // heads.value.shape[1], 1)
    return (attention_weights(heads, slice(None)).to(values.dtype) @ values).transpose(1, 2).contiguous()


def _attention_fault(block: Block, x: Tensor, expected: Tensor, config: HybridGDNConfig) -> str | None:
    """Why a GDN layer could not take this block's attention over, if it could not."""
    heads = block.tap(x)
    shapes = [tuple(states.shape[1::2]) for states in (heads.query, heads.key, heads.value)]
    key_shape = config.num_key_value_heads, config.head_dim
    if shapes != [(config.num_attention_heads, config.head_dim), key_shape, key_shape]:
        return f"the heads of layer {block.index} do not have the shape that its configuration states"
    found = block.attend_with(x, _softmax)
    if not _difference(found, expected) <= _tolerance(x):
        return f"the attention of layer {block.index} is not a plain causal softmax. It may have biases"
    return None


def _carries_rope(block: Block, x: Tensor) -> bool:
    """Whether undoing RoPE brings the block's keys nearer to those that it makes without any."""
    rope, attention = block.positions(x.shape[1])["position_embeddings"], block.module.self_attn
    if rope is None or not hasattr(family_of(attention), "apply_rotary_pos_emb"):
        return False
    heads, unrotated = block.tap(x), block.tap(x, rotated=False)
    undone = undo_rope(heads, rope)
    # Borrowed keys are the same in both taps, so there only the queries can tell.
    if heads.key.equal(unrotated.key):
        return _difference(undone.query, unrotated.query) < _difference(heads.query, unrotated.query)
    return _difference(undone.key, unrotated.key) < _difference(heads.key, unrotated.key)


@torch.no_grad()
def check_parity(model: PreTrainedModel) -> list[int]:
    """Run `model` and its wrapper on a few tokens, where the model is and in its precision, and refuse a difference.

    Returns the layers whose queries and keys carry no RoPE to undo, which the same pass finds.
    """
    model_type = model.config.model_type
    if getattr(model.get_output_embeddings(), "bias", None) is not None:
        raise refusal(model_type, "its language-modelling head has a bias")
    teacher = open_teacher(model, model.device, model.dtype)
    # In bf16, rounding at other points can alone move a deep model's logits by more than the tolerance.
    use_stock_norms(teacher.model)
    ids = torch.randint(teacher.config.vocab_size, (1, _TOKENS), generator=torch.Generator().manual_seed(0))
    with evaluating(model):
        expected = model(input_ids=ids.to(model.device), use_cache=False).logits
    if not expected.isfinite().all():
        raise refusal(model_type, f"its own logits are not finite in {model.dtype}. Load it in another precision")

    faults, without_rope = [], []
    with _refusing(model_type, "its blocks cannot be run one by one"):
        hidden_states = teacher.embed(ids)
        for index in range(teacher.config.num_hidden_layers):
            block = teacher.block(index)
            if [index] == teacher.convertible[:1]:  # the block must pass our arguments on to its attention
                block(hidden_states, mixer=lambda x, **_: x)
            if index not in teacher.convertible:
                hidden_states = block(hidden_states)
                continue
            x, attended, hidden_states = block.observe(hidden_states)
            faults.append(_attention_fault(block, x, attended, teacher.config))
            without_rope += [] if _carries_rope(block, x) else [index]
        difference = _difference(teacher.head()(hidden_states), expected)
    if not difference <= _tolerance(hidden_states):
        raise refusal(
            model_type,
            f"with nothing converted, the student's logits would differ from the teacher's by {difference:.2g} of "
            f"their spread. {type(model).__name__} computes something beyond its family's decoder, head and logit "
            "scale. If you have added hooks or changed its code, pass the unchanged model",
        )
    if fault := next(filter(None, faults), None):
        raise refusal(model_type, fault)
    return without_rope
