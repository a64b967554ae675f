"""What the tests on a GPU share."""

import torch

from tests import tiny


def distance(actual, expected):
    return ((actual.double() - expected.double()).norm() / expected.double().norm()).item()


def half_hybrid(window, dtype=torch.bfloat16):
    return tiny.hybrid(window=window, hidden_size=48, head_dim=64, num_attention_heads=3, num_key_value_heads=1).to(
        "cuda", dtype
    )


def generation_error(model, exact, **options):
    """How far the logits of a left-padded generation are from the token loop's on the same tokens."""
    ids, mask = tiny.tokens(2, 70).cuda(), (torch.arange(140).view(2, -1) >= 9).long().cuda()
    output = model.generate(
        ids, attention_mask=mask, max_new_tokens=12, output_logits=True, return_dict_in_generate=True, **options
    )
    exact.config.recurrence_backend = "reference"
    rows = [exact(row[None, pads:]).logits[0, -13:-1] for row, pads in zip(output.sequences, (9, 0), strict=True)]
    return distance(torch.stack(output.logits, 1), torch.stack(rows))


def batch_with(layout):
    positions = torch.stack([torch.cat([torch.arange(n) for n in row]) for row in ([1, 2, 70, 57], [130])])
    given = {"packed": {"position_ids": positions}, "padded": {"attention_mask": torch.arange(260).view(2, -1) >= 9}}
    return tiny.tokens(2, 130).cuda(), {name: x.cuda() for name, x in given.get(layout, {}).items()}


def gradient_error(fused, exact, ids, inputs):
    """The largest distance from the token loop's gradients."""
    exact.config.recurrence_backend = "reference"
    for model in (fused, exact):
        loss = model(ids, use_cache=False, **inputs).logits[:, 9:].double().square().mean()
        # Scaled as in mixed precision, or the smaller gradients would underflow in fp16.
        (1024 * loss).backward()
    errors = {name: distance(p.grad, exact.get_parameter(name).grad) for name, p in fused.named_parameters()}
    return max(error for name, error in errors.items() if "decay" not in name)
