"""How much the teacher's predictions depend on each attention head's output."""

import functools

import torch
from torch import Tensor

from ...model.ops.attention.reference import Heads
from ...model.ops.rotation import Rope
from ...training.divergence import LOGITS_AT_ONCE
from ..end_to_end import EndToEnd, behind_attention


def _label_gradient(model: EndToEnd, hidden_states: Tensor, generator: torch.Generator) -> Tensor:
    """The gradient in `hidden_states` [N, C] of the loss on tokens that are drawn from the teacher's own prediction."""
    draws = torch.rand(len(hidden_states), 1, generator=generator).to(hidden_states.device)
    size = max(LOGITS_AT_ONCE[hidden_states.device.type] // model.teacher.config.vocab_size, 1)
    gradients = []
    for rows, draw in zip(hidden_states.detach().split(size), draws.split(size), strict=True):
        logits = model.head(rows.requires_grad_())
        probabilities = logits.detach().softmax(-1, dtype=torch.float32)
        cumulative = probabilities.cumsum(-1)
        labels = (cumulative < draw * cumulative[:, -1:]).sum(-1, keepdim=True)
        slope = probabilities - (torch.arange(logits.shape[-1], device=logits.device) == labels).float()
        gradients += torch.autograd.grad(logits, rows, slope.to(logits.dtype))
    return torch.cat(gradients)


@torch.enable_grad()
def fisher_information(model: EndToEnd, rows: Tensor, skipped: int, generator: torch.Generator) -> dict[int, Tensor]:
    """For each convertible layer, F [H, D, D]: an error e in a head's output costs a token about e F e / 2 nats of KL.

    The first `skipped` tokens of each of the `rows` [n, T] are not counted. One backward pass a row serves all heads.
    """
    config, device = model.teacher.config, model.teacher.device
    shape = config.num_attention_heads, config.head_dim, config.head_dim
    moments = {index: torch.zeros(shape, device=device) for index in model.teacher.convertible}

    def watched_softmax(index: int, heads: Heads, x: Tensor, rope: Rope) -> Tensor:
        def note(gradient: Tensor) -> None:
            by_head = gradient[0, skipped:].float().transpose(0, 1)
            moments[index] += by_head.mT @ by_head

        assert heads.softmax is not None
        context = heads.softmax(heads.query, heads.key, heads.value)
        context.register_hook(note)
        return context

    stand_ins = {i: behind_attention(model.blocks[i], functools.partial(watched_softmax, i)) for i in moments}
    for ids in rows.to(device).split(1):
        hidden_states = model.run(model.blocks, model.teacher.embed(ids).requires_grad_(), stand_ins)[0]
        hidden_states.backward(_label_gradient(model, hidden_states, generator))
    return {index: moment / rows[:, skipped:].numel() for index, moment in moments.items()}
