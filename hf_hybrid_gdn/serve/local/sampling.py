"""A request's settings as arguments of `generate`, with the meanings that OpenAI gives them."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers import GenerationConfig, LogitsProcessor, LogitsProcessorList

from .requests import FieldError, Request, WithChoices

_USUAL_LIMIT = 1024
# Below this, dividing by it can overflow the logits.
_LOWEST_TEMPERATURE = 1e-4


@dataclass
class Penalties(LogitsProcessor):
    """OpenAI's penalties are subtracted, and count the answer alone. Transformers' own divides, and counts all."""

    prompt_length: int
    frequency: float
    presence: float
    bias: dict[int, float]

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        answer = input_ids[:, self.prompt_length :]
        counts = torch.zeros_like(scores).scatter_add(1, answer, torch.ones_like(answer, dtype=scores.dtype))
        scores = scores - self.frequency * counts - self.presence * (counts > 0)
        scores[:, list(self.bias)] += scores.new_tensor(list(self.bias.values()))
        return scores


def _sampling(request: Request, defaults: GenerationConfig) -> dict[str, Any]:
    if request.temperature is None and request.top_p is None:
        return {}
    if request.temperature is not None and request.temperature < _LOWEST_TEMPERATURE:
        return {"do_sample": False}
    # Left to itself, `generate` would sample among the top 50.
    return {"do_sample": True, "temperature": request.temperature, "top_p": request.top_p, "top_k": defaults.top_k or 0}


def generation_arguments(
    request: Request, defaults: GenerationConfig, prompt_length: int, context: int, vocab_size: int
) -> dict[str, Any]:
    field, limit = request.token_limit
    room = context - prompt_length
    if limit is not None and limit > room:
        raise FieldError(field, f"The prompt leaves room for {room:,} tokens in the model's context of {context:,}.")
    arguments = _sampling(request, defaults) | {
        "max_new_tokens": limit or min(max(defaults.max_new_tokens or 0, _USUAL_LIMIT), room),
        "seed": request.seed,
        "num_beams": 1,
        "num_return_sequences": 1,
    }
    if isinstance(request, WithChoices):
        if max(request.logit_bias, default=0) >= vocab_size:
            raise FieldError("logit_bias", f"The model's token ids go up to {vocab_size - 1}.")
        penalties = Penalties(prompt_length, request.frequency_penalty, request.presence_penalty, request.logit_bias)
        arguments["logits_processor"] = LogitsProcessorList([penalties])
    return arguments
