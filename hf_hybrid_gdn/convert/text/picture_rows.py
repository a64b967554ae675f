"""Puts chats about drawn pictures into a vision-language teacher's calibration text.

Each token of a picture gets an id of its own beyond the vocabulary, and its embedding a row in a table. To every later
stage a picture is then text, at plain positions.
"""

import itertools
import random
from collections.abc import Callable
from contextlib import AbstractContextManager

import torch
from PIL.Image import Image
from torch import Tensor, nn
from transformers import BatchFeature, PreTrainedModel, ProcessorMixin

from ...data.pictures import draw_picture
from ...teachers.sampling import continue_text, stop_tokens
from ..recipe import Recipe
from .calibration import Calibration

_REQUESTS = (
    "Describe each of the pictures in turn.",
    "Read out the text in the first picture.",
    "What does the first picture show?",
    "Which colours and shapes appear?",
    "List the numbers and labels that you can see.",
    "How do the pictures differ?",
    "Transcribe everything that is written here.",
)
_EVERY_NTH_ROW = 3
# Encoding a picture costs far more than reading its tokens, so each is used in several chats.
_SHARE_OF_TOKENS, _MOST_TOKENS = 1 / 12, 32_768
_LONGEST_CHAT, _SHARE_OF_CHAT = 2048, 0.7
_ANSWER_TOKENS, _TEMPERATURE = 128, 0.6
Progress = Callable[[str, int], AbstractContextManager[Callable[[int], object]]]


class WithPictures(nn.Module):
    """The teacher's `embedding`, with the rows of `table` behind its own."""

    table: Tensor

    def __init__(self, embedding: nn.Embedding, table: Tensor) -> None:
        super().__init__()
        self.embedding = embedding
        self.register_buffer("table", table.to(embedding.weight.device))

    @property
    def weight(self) -> Tensor:
        return self.embedding.weight

    def forward(self, ids: Tensor) -> Tensor:
        rows = ids - len(self.weight)
        words = self.embedding(ids * (rows < 0))
        return words.where(rows[..., None] < 0, self.table[rows.clamp_min(0)].to(words.dtype))


def _prompt(processor: ProcessorMixin, count: int, request: str) -> str:
    content = [*[{"type": "image"}] * count, {"type": "text", "text": request}]
    return processor.apply_chat_template([{"role": "user", "content": content}], add_generation_prompt=True)


def _inputs(processor: ProcessorMixin, pictures: list[Image]) -> BatchFeature:
    prompt = _prompt(processor, len(pictures), _REQUESTS[0])
    return processor(text=[prompt], images=[pictures], add_special_tokens=False, return_tensors="pt")


def _closing(processor: ProcessorMixin, request: str) -> list[int]:
    """A prompt's tokens from the request on."""
    prompt = _prompt(processor, 1, request)
    return processor.tokenizer(prompt[prompt.rindex(request) :], add_special_tokens=False)["input_ids"]


def _album(model: PreTrainedModel, inputs: BatchFeature, first_id: int) -> tuple[list[int], Tensor]:
    """A prompt's ids, with new ones from `first_id` on for its pictures' tokens, and the embeddings of those."""
    given: list[Tensor] = []
    inputs = inputs.to(model.device, dtype=model.dtype)
    with model.model.register_forward_pre_hook(
        lambda _, __, call: given.append(call["inputs_embeds"]), with_kwargs=True
    ):
        model(**inputs, use_cache=False, logits_to_keep=1)
    ids, embeddings = inputs["input_ids"][0].clone(), given[0][0]
    is_picture = ids == model.vision.whole.config.image_token_id
    ids[is_picture] = first_id + torch.arange(int(is_picture.sum()), device=ids.device)
    return ids.tolist(), embeddings[is_picture].cpu()


@torch.no_grad()
def with_picture_chats(
    model: PreTrainedModel,
    processor: ProcessorMixin,
    text: Calibration,
    recipe: Recipe,
    generator: torch.Generator,
    progress: Progress,
) -> tuple[Tensor, Tensor]:
    """The text's rows, of which some now open with a chat, and the table. `model` is a copy, and is changed."""
    rng = random.Random(int(torch.randint(2**62, (), generator=generator)))
    words = processor.tokenizer.decode(text.ids[text.held_out :].flatten()[:8192], skip_special_tokens=True).split()
    words = [word for word in words if word.isascii() and word.isprintable()] or ["text"]
    length = min(text.length, _LONGEST_CHAT)
    answer_tokens = min(_ANSWER_TOKENS, length // 4)
    one_picture = _inputs(processor, [draw_picture(words, rng)])["input_ids"].shape[1]
    per_album = max(int(_SHARE_OF_CHAT * length) // one_picture, 1)
    albums = -(-min(int(_SHARE_OF_TOKENS * recipe.tokens), _MOST_TOKENS) // (per_album * one_picture))

    openings, tables = [], list[Tensor]()
    with progress("Looking at pictures", albums) as advance:
        for _ in range(albums):
            inputs = _inputs(processor, [draw_picture(words, rng) for _ in range(per_album)])
            album, table = _album(model, inputs, model.config.vocab_size + sum(map(len, tables)))
            openings.append(album[: -len(_closing(processor, _REQUESTS[0]))])
            tables.append(table)
            advance(1)

    table, ids = torch.cat(tables), text.ids.clone()
    model.set_input_embeddings(WithPictures(model.get_input_embeddings(), table))
    rows = ids[text.held_out :: _EVERY_NTH_ROW]
    prompts = [
        opening + _closing(processor, rng.choice(_REQUESTS)) for opening, _ in zip(itertools.cycle(openings), rows)
    ]
    # Where a picture leaves no room, the end of the prompt matters most.
    prompts = [prompt[answer_tokens - length :] for prompt in prompts]
    chat_length = max(map(len, prompts)) + answer_tokens
    with progress("Answering about pictures", len(prompts) * chat_length) as advance:
        chats = continue_text(model, prompts, chat_length, generator, advance, _TEMPERATURE)
    stops = torch.tensor(stop_tokens(model, processor.tokenizer))
    for row, prompt, chat in zip(rows, prompts, chats, strict=True):
        ends = torch.isin(chat[len(prompt) :], stops).nonzero()
        end = len(prompt) + int(ends[0]) + 1 if len(ends) else chat_length
        row[:end] = chat[:end]
    return ids, table
