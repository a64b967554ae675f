"""Has a teacher answer requests about passages that it wrote. The wording is not that of the prompts in `evaluate`."""

import random
from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from transformers import PreTrainedModel

from ..utils.templates import Tokenizer, opening_turns, prompt_ids
from .sampling import continue_text, stop_tokens

REQUESTS = (
    "Give the main points of the passage.",
    "Correct the grammar of the passage.",
    "Write a title and an abstract for the passage.",
    "Which people, places and numbers does it refer to?",
    "Repeat the passage word for word.",
    "Ask three questions about the passage and answer them.",
    "Put the key facts into JSON.",
    "Make the passage more formal.",
    "How does the passage begin? Copy out its opening lines.",
    "Condense the passage to a few lines.",
    "Paraphrase the passage for easier reading.",
    "Explain what the author is saying, citing the author's own words.",
    "Make a table of the facts in the passage.",
    "Give a TL;DR.",
)
# A passage reaches beyond the usual window, and leaves this share of the chat to the rest.
_SHORTEST_PASSAGE, _REST = 340, 0.3
# Answers are drawn as they are in use. At a temperature of 1 they wander off, and seldom quote the passage.
_TEMPERATURE = 0.6


def _prompt(tokenizer: Tokenizer, text: Tensor, start: int, length: int, rng: random.Random) -> list[int]:
    longest = round(length * (1 - _REST))
    size = rng.randint(min(_SHORTEST_PASSAGE, longest), longest)
    passage = tokenizer.decode(text[start : start + size], skip_special_tokens=True)
    request = rng.choice(REQUESTS)
    content = f"{passage}\n\n{request}" if rng.random() < 0.7 else f"{request}\n\n{passage}"
    return prompt_ids(tokenizer, [*(opening_turns(tokenizer) or []), {"role": "user", "content": content}])


def can_chat(tokenizer: Tokenizer) -> bool:
    return opening_turns(tokenizer) is not None


def sample_chats(
    model: PreTrainedModel,
    tokenizer: Tokenizer,
    samples: Tensor,
    starts: Sequence[int],
    length: int,
    generator: torch.Generator,
    progress: Callable[[int], object] = lambda tokens: None,
) -> list[list[int]]:
    """Chats of at most `length` tokens, about the passages that begin at the rows `starts` of `samples` [n, T]."""
    rng = random.Random(int(torch.randint(2**62, (), generator=generator)))
    prompts = [_prompt(tokenizer, samples.flatten(), row * samples.shape[1], length, rng) for row in starts]
    # Where the template leaves no room, the end of the prompt matters most.
    prompts = [prompt[-(length - length // 8) :] for prompt in prompts]
    rows = continue_text(model, prompts, length, generator, progress, _TEMPERATURE).tolist()
    stops = stop_tokens(model, tokenizer)
    return [
        row[: next((place + 1 for place in range(len(prompt), length) if row[place] in stops), length)]
        for prompt, row in zip(prompts, rows, strict=True)
    ]
