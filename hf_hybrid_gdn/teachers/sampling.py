"""Has a model write its own calibration text."""

import itertools
from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from transformers import DynamicCache, DynamicLayer, PreTrainedConfig, PreTrainedModel, StaticCache

from ..model import HybridGDNConfig
from ..model.cache.layer_types import FULL
from ..model.cuda_graphs.steps import StepReplay, can_replay
from ..model.ops.attention.reference import without_cudnn_attention
from ..utils.capacity import device_memory
from ..utils.templates import Tokenizer, opening_turns, prompt_ids

# Openings that lead a model into the main kinds of text. A random word fills the gap.
_OPENINGS = (
    "{Word}",
    "The {word}",
    "{Word} is a",
    "{Word} (born",
    "{Word}\n\nHistory\n\nIn",
    "The {Word} was",
    "News: {Word}",
    "Chapter 3: The {Word}\n\n",
    '"What about the {word}?" asked',
    '"I never saw the {word}," she said.',
    "He looked at the {word} and turned to",
    "import {word}\n",
)
_REQUESTS = (
    "Write a scene from a novel, with dialogue between named characters, that involves the word '{word}'.",
    "Write an encyclopedia article related to '{word}', with names, places and dates.",
    "Explain '{word}' with an example.",
    "Ask me a question about '{word}', then answer it step by step.",
)
_CODE_OPENINGS = (
    "import {word}\n\n\nclass ",
    "```python\ndef {word}_",
    "// {word}.js\nfunction ",
    "#include <{word}.h>\n\n",
)
_CHAT_EVERY = 5
_PROMPTS = 1024
_CPU_CACHE_BYTES, _GPU_CACHE_BYTES = 1_400_000_000, 12_000_000_000
_PROMPT_TOKENS_AT_ONCE = 4096


class _ReservedLayer(DynamicLayer):
    """Keys and values written into space reserved at the start.

    For thousands of rows, the dynamic cache's copy on every step and the static cache's mask each cost more than
    the model does.
    """

    def __init__(self, capacity: int) -> None:
        super().__init__()
        self.capacity = capacity

    def update(self, keys: Tensor, values: Tensor, *args: object, **kwargs: object) -> tuple[Tensor, Tensor]:
        start = self.get_seq_length()
        if not start:
            self.space = keys.new_empty(2, *keys.shape[:2], self.capacity, keys.shape[3])
        self.keys, self.values = self.space[:, :, :, : start + keys.shape[2]]
        self.keys[:, :, start:], self.values[:, :, start:], self.is_initialized = keys, values, True
        return self.keys, self.values


def _prompts(
    tokenizer: Tokenizer, config: HybridGDNConfig, generator: torch.Generator, code_every: int
) -> list[list[int]]:
    """Varied openings, some of them chat turns; single random tokens if there is no tokenizer."""
    ids = torch.randint(config.vocab_size, (8 * _PROMPTS, 1), generator=generator)
    if tokenizer is None:
        return ids[:_PROMPTS].tolist()
    pieces = (piece.strip() for piece in tokenizer.batch_decode(ids % len(tokenizer)))
    words = [piece for piece in pieces if piece.isalpha() and len(piece) > 3][:_PROMPTS] or ["text"]
    openings, requests, prompts = itertools.cycle(_OPENINGS), itertools.cycle(_REQUESTS), []
    first_turns = opening_turns(tokenizer)
    for i, word in zip(range(_PROMPTS), itertools.cycle(words)):
        if code_every and (i + 1) % code_every == 0:
            opening = _CODE_OPENINGS[i // code_every % len(_CODE_OPENINGS)]
            prompts.append(tokenizer(opening.format(word=word.lower()))["input_ids"])
        elif first_turns is not None and i % _CHAT_EVERY == 0:
            chat = [*first_turns, {"role": "user", "content": next(requests).format(word=word)}]
            prompts.append(prompt_ids(tokenizer, chat))
        else:
            prompts.append(tokenizer(next(openings).format(word=word, Word=word.capitalize()))["input_ids"])
    return prompts


def row_cache_bytes(config: PreTrainedConfig, length: int, itemsize: int) -> int:
    """The keys and values that writing one row of `length` tokens holds."""
    return 2 * config.num_hidden_layers * config.num_key_value_heads * config.head_dim * length * itemsize


def _batch_size(model: PreTrainedModel, length: int) -> int:
    config, device = model.config, model.device
    per_row = row_cache_bytes(config, length, model.dtype.itemsize) + 16 * config.vocab_size
    if device.type != "cuda":
        return max(_CPU_CACHE_BYTES // per_row, 1)
    weights = sum(parameter.nbytes for parameter in model.parameters() if not parameter.is_meta)
    return max(min(int(device_memory(device) - weights) // 3, _GPU_CACHE_BYTES) // per_row, 1)


def _decoder(model: PreTrainedModel, length: int) -> Callable[[Tensor, int], Tensor]:
    """A function from tokens [B, T] and their first position to the next token's logits [B, V], with its own cache."""
    options = {"use_cache": True, "logits_to_keep": 1}
    if model.config.model_type == "hybrid_gdn" and can_replay(model):
        static, replay = StaticCache(config=model.config, max_cache_len=length), StepReplay(model)
        positions = torch.arange(length, device=model.device)

        def from_static(ids: Tensor, start: int) -> Tensor:
            mask = positions <= positions[start : start + ids.shape[1], None]
            return replay(cache=static, input_ids=ids, attention_mask={FULL: mask[None, None]}, **options).logits[:, 0]

        return from_static
    cache = DynamicCache(config=model.config)
    cache.layers = [_ReservedLayer(length) if type(layer) is DynamicLayer else layer for layer in cache.layers]
    return lambda ids, start: model(ids, cache=cache, **options).logits[:, 0]


def stop_tokens(model: PreTrainedModel, tokenizer: Tokenizer) -> list[int]:
    """The tokens that end an answer."""
    stated = model.generation_config.eos_token_id
    tokens = [*(stated if isinstance(stated, list) else [stated]), getattr(tokenizer, "eos_token_id", None)]
    return sorted({token for token in tokens if token is not None})


def sample_text(
    model: PreTrainedModel,
    tokenizer: Tokenizer,
    rows: int,
    length: int,
    generator: torch.Generator,
    progress: Callable[[int], object] = lambda tokens: None,
    temperature: float = 1.0,
    banned: Sequence[int] = (),
    code_every: int = 0,
) -> Tensor:
    """[rows, length] token ids, sampled from `model` after varied prompts. Every `code_every`th row opens as code."""
    openings = itertools.islice(itertools.cycle(_prompts(tokenizer, model.config, generator, code_every)), rows)
    prompts = [opening[: length // 2] for opening in openings]
    return continue_text(model, prompts, length, generator, progress, temperature, banned)


@torch.no_grad()
def continue_text(
    model: PreTrainedModel,
    prompts: list[list[int]],
    length: int,
    generator: torch.Generator,
    progress: Callable[[int], object],
    temperature: float = 1.0,
    banned: Sequence[int] = (),
) -> Tensor:
    """Each prompt, continued by sampling up to `length` tokens, none of which is `banned`.

    The random numbers come from `generator` alone and are drawn beforehand, so they do not depend on the batch size.
    """
    rows = len(prompts)
    text = torch.full((rows, length), -1)
    for row, prompt in zip(text, prompts, strict=True):
        row[: len(prompt)] = torch.tensor(prompt)
    draws = torch.rand(rows, length, generator=generator)
    batches = -(-rows // _batch_size(model, length))
    is_banned = torch.isin(torch.arange(model.config.vocab_size), torch.tensor(banned)).to(model.device)

    done = []
    with without_cudnn_attention():
        for batch, draw in zip(
            text.to(model.device).chunk(batches), draws.to(model.device).chunk(batches), strict=True
        ):
            decode = _decoder(model, length)
            # What is prompt in every row is read in pieces, but for its last token.
            known = int((batch >= 0).all(0).sum()) - 1
            piece = max(_PROMPT_TOKENS_AT_ONCE // len(batch), 1)
            for start in range(0, known, piece):
                decode(batch[:, start : min(start + piece, known)], start)
            progress(known * len(batch))
            for t in range(known + 1, length):
                logits = decode(batch[:, t - 1 : t], t - 1)
                if banned:
                    logits = logits.masked_fill(is_banned, -torch.inf)
                logits = logits if temperature == 1 else logits.float() / temperature
                cumulative = logits.softmax(-1, dtype=torch.float32).cumsum(-1)
                sampled = torch.searchsorted(cumulative, draw[:, t, None] * cumulative[:, -1:])[:, 0]
                batch[:, t] = torch.where(batch[:, t] < 0, sampled.clamp_max(logits.shape[-1] - 1), batch[:, t])
                progress(len(batch))
            progress(len(batch))
            done.append(batch.cpu())
            del decode  # its cache, before the next one is made
    return torch.cat(done)
