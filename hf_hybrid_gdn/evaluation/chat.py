"""How a model answers chats, beside its teacher."""

import json
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import PreTrainedModel

from ..model.checkpoint.files import Report
from ..model.ops.attention.reference import without_cudnn_attention
from ..teachers.sampling import stop_tokens
from ..training.divergence import Divergence
from ..utils.templates import Tokenizer
from .prompts import Prompt
from .rates import Rate

_LOOP_REPEATS, _LOOP_TOKENS = 3, 24
_TOKENS_AT_ONCE = {"cuda": 65536, "cpu": 8192}


@dataclass(frozen=True)
class Reply:
    """Both models' answers to one chat. `kl` is the mean over the teacher's answer."""

    chat: list[dict[str, Any]]
    model: str
    teacher: str | None
    kl: float | None


@dataclass(frozen=True)
class ChatScores:
    """The figures on a set of prompts.

    Attributes:
        source: "built-in" or "given".
        kl: KL(teacher || model) on the teacher's own answers, in nats per token.
        agreement: The share of those tokens at which both rank the same token first.
        model, teacher: In free generation, how many answers stop, loop, and are valid JSON where that is asked for.
        replies: The answers themselves. They are left out of the JSON, and so of reports and cards.
    """

    source: str
    prompts: int
    answer_tokens: int
    kl: float | None
    agreement: float | None
    model: dict[str, Rate]
    teacher: dict[str, Rate] | None
    replies: list[Reply] = field(default_factory=list, compare=False, repr=False)

    def to_dict(self) -> Report:
        teacher = self.teacher or {}
        return {name: getattr(self, name) for name in ("source", "prompts", "answer_tokens", "kl", "agreement")} | {
            "model": {habit: rate.to_dict(teacher.get(habit)) for habit, rate in self.model.items()},
            "teacher": {habit: rate.to_dict() for habit, rate in teacher.items()} or None,
        }

    @classmethod
    def from_dict(cls, figures: Report) -> "ChatScores":
        rates: dict[str, Any] = {
            name: {habit: Rate(rate["count"], rate["trials"]) for habit, rate in figures[name].items()}
            for name in ("model", "teacher")
            if figures[name]
        }
        return cls(**figures | rates)


def loops(answer: Sequence[int]) -> bool:
    """Whether it ends in one run of tokens said at least three times over, and 24 tokens long in all."""
    for period in range(1, len(answer) // _LOOP_REPEATS + 1):
        length = max(_LOOP_REPEATS * period, _LOOP_TOKENS)
        if length <= len(answer) and answer[-length:-period] == answer[-length + period :]:
            return True
    return False


def is_json(text: str) -> bool:
    """Whether the text, or its first fenced block, is a JSON object or array."""
    fenced = re.search(r"```\w*\s*(.*?)```", text, re.DOTALL)
    try:
        return isinstance(json.loads(fenced[1] if fenced else text), dict | list)
    except (ValueError, RecursionError):
        return False


@torch.no_grad()
def greedy_answers(
    model: PreTrainedModel,
    prompts: Sequence[Prompt],
    stops: list[int],
    most_tokens: int,
    context: int,
    progress: Callable[[int], object],
) -> list[list[int]]:
    """Each answer's tokens, with the one that stopped it, if one did."""
    answers: list[list[int]] = [[] for _ in prompts]
    waiting = sorted(range(len(prompts)), key=lambda i: -len(prompts[i].ids))
    while waiting:
        longest = len(prompts[waiting[0]].ids)
        budget = min(most_tokens, context - longest)
        at_once = _TOKENS_AT_ONCE.get(model.device.type, _TOKENS_AT_ONCE["cpu"]) // (longest + budget)
        # A prompt that nearly fills the context would cut the others' answers short.
        size = max(at_once, 1) if budget == most_tokens else 1
        batch, waiting = waiting[:size], waiting[size:]
        rows = [torch.tensor(prompts[i].ids) for i in batch]
        ids = pad_sequence(rows, batch_first=True, padding_side="left").to(model.device)
        mask = pad_sequence([torch.ones_like(row) for row in rows], batch_first=True, padding_side="left")
        with without_cudnn_attention():
            output = model.generate(
                input_ids=ids,
                attention_mask=mask.to(model.device),
                max_new_tokens=budget,
                do_sample=False,
                num_beams=1,
                num_return_sequences=1,
                eos_token_id=stops or None,
                pad_token_id=stops[0] if stops else 0,
                use_cache=True,
                return_dict_in_generate=False,
            )
        for i, answer in zip(batch, output[:, longest:].tolist(), strict=True):
            end = next((place + 1 for place, token in enumerate(answer) if token in stops), len(answer))
            answers[i] = answer[:end]
        progress(len(batch))
    return answers


def _answer_logits(model: PreTrainedModel, prompt: Prompt, answer: list[int]) -> Tensor:
    ids = torch.tensor([prompt.ids + answer[:-1]], device=model.device)
    return model(input_ids=ids, use_cache=False, logits_to_keep=len(answer)).logits[0, -len(answer) :]


@torch.no_grad()
def closeness(model: PreTrainedModel, teacher: PreTrainedModel, prompt: Prompt, answer: list[int]) -> tuple[float, int]:
    """On the teacher's `answer`: the summed KL, and at how many tokens the two agree."""
    own = _answer_logits(model, prompt, answer)
    other = _answer_logits(teacher, prompt, answer).to(own.device)
    _, kl, _ = Divergence().terms(own, other, None)
    return max(float(kl), 0.0), int((own.argmax(-1) == other.argmax(-1)).sum())


def _habits(prompts: Sequence[Prompt], answers: list[list[int]], texts: list[str], stops: list[int]) -> dict[str, Rate]:
    outcomes = {
        "stops": [answer[-1] in stops for answer in answers],
        "loops": [loops([token for token in answer if token not in stops]) for answer in answers],
        "valid_json": [is_json(text) for prompt, text in zip(prompts, texts, strict=True) if prompt.asks_for_json],
    }
    return {habit: Rate(sum(each), len(each)) for habit, each in outcomes.items() if each}


def chat_scores(
    models: Sequence[PreTrainedModel],
    answers: Sequence[list[list[int]]],
    tokenizer: Tokenizer,
    prompts: Sequence[Prompt],
    source: str,
    answer_tokens: int,
) -> ChatScores:
    """`models` is the model and, if there is one, its teacher, and `answers` are their `greedy_answers`."""
    stops = stop_tokens(models[-1], tokenizer)
    texts = [tokenizer.batch_decode(own, skip_special_tokens=True) for own in answers]
    habits = [_habits(prompts, *own, stops) for own in zip(answers, texts, strict=True)]
    if len(models) == 1:
        replies = [Reply(prompt.chat, text, None, None) for prompt, text in zip(prompts, texts[0], strict=True)]
        return ChatScores(source, len(prompts), answer_tokens, None, None, habits[0], None, replies)

    replies, total_kl, agreeing = [], 0.0, 0
    for prompt, answer, own_text, teacher_text in zip(prompts, answers[1], *texts, strict=True):
        kl, same = closeness(models[0], models[1], prompt, answer)
        replies.append(Reply(prompt.chat, own_text, teacher_text, kl / len(answer)))
        total_kl += kl
        agreeing += same
    tokens = sum(map(len, answers[1]))
    return ChatScores(
        source, len(prompts), answer_tokens, total_kl / tokens, agreeing / tokens, habits[0], habits[1], replies
    )
