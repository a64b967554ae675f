"""Has a model read a document once, and answer all its questions from copies of that cache."""

import copy
from collections.abc import Callable, Sequence

import torch
from transformers import Cache, PreTrainedModel

from ...model.ops.attention.reference import without_cudnn_attention
from ...utils.templates import Tokenizer, opening_turns
from ..cache_size import bytes_held
from .reading import Document

_CACHE_BYTES = {"cuda": 4_000_000_000, "cpu": 1_000_000_000}
_END_OF_THOUGHT = "</think>"


def _in_step(
    model: PreTrainedModel, cache: Cache | None, prompts: Sequence[list[int]], ends: Callable[[list[int], int], bool]
) -> list[list[int]]:
    """Greedy answers. A row whose prompt is over answers while the others still read, so there are no pads."""
    rows, position = [list(prompt) for prompt in prompts], 0
    going = [True] * len(rows)
    while any(going):
        end = max(min(map(len, prompts)), position + 1)
        ids = torch.tensor([row[position:end] if on else [0] for row, on in zip(rows, going, strict=True)])
        output = model(input_ids=ids.to(model.device), cache=cache, use_cache=True, logits_to_keep=1)
        cache, position = output.get("cache"), end
        for index, token in enumerate(output.logits[:, -1].argmax(-1).tolist()):
            if going[index] and len(rows[index]) == position:
                rows[index].append(token)
                going[index] = not ends(rows[index][len(prompts[index]) :], len(rows[index]))
    return [row[len(prompt) :] for row, prompt in zip(rows, prompts, strict=True)]


@torch.no_grad()
def answer_questions(
    model: PreTrainedModel,
    tokenizer: Tokenizer,
    document: Document,
    stops: Sequence[int],
    most_tokens: int,
    context: int,
    progress: Callable[[int], object],
) -> list[str]:
    is_chat = opening_turns(tokenizer) is not None

    def text(answer: list[int]) -> str:
        return tokenizer.decode([token for token in answer if token not in stops], skip_special_tokens=True).lstrip()

    def ends(answer: list[int], after_document: int) -> bool:
        is_full = len(answer) >= most_tokens or len(document.ids) + after_document >= context
        # A base model never stops, so its answer is one line.
        return is_full or answer[-1] in stops or (not is_chat and "\n" in text(answer))

    answers: list[str] = []
    with without_cudnn_attention():
        cache, at_once = None, len(document.questions)
        if document.ids:
            ids = torch.tensor([document.ids], device=model.device)
            cache = model(input_ids=ids, use_cache=True, logits_to_keep=1).get("cache")
            if cache is None:
                raise ValueError(f"{type(model).__name__} returns no cache, so it cannot be asked `questions`.")
            at_once = max(_CACHE_BYTES.get(model.device.type, _CACHE_BYTES["cpu"]) // bytes_held(cache), 1)
        for start in range(0, len(document.questions), at_once):
            batch, own = document.questions[start : start + at_once], copy.deepcopy(cache)
            if own is not None:
                own.reorder_cache(torch.zeros(len(batch), dtype=torch.long, device=model.device))
            answers += map(text, _in_step(model, own, [question.ids for question in batch], ends))
            progress(len(batch))
    return [
        (answer.rpartition(_END_OF_THOUGHT)[2] if is_chat else answer.partition("\n")[0]).strip() for answer in answers
    ]
