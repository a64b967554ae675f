"""Padding and packing."""

import pytest
import torch
import torch.nn.functional as F
from transformers import DynamicCache
from transformers import modeling_flash_attention_utils as flash

from tests import tiny

LENGTHS = [1, 2, 70, 1, 13, 2]


@pytest.mark.parametrize("pads", [slice(0, 9), slice(31, 40), slice(2, 11)], ids=["left", "right", "middle"])
@pytest.mark.parametrize("rows", [1, 2])
@pytest.mark.parametrize("pad_id", [0, 17])
@torch.no_grad()
def test_pads_change_nothing_now_or_later(model, pads, rows, pad_id):
    ids, mask = tiny.tokens(rows, 50), torch.ones(rows, 50, dtype=torch.long)
    ids[0, pads], mask[0, pads] = pad_id, 0
    ids[0, 41], mask[0, 41] = pad_id, 0
    positions, cache, logits = (mask.cumsum(1) - 1).clamp_min(0), DynamicCache(config=model.config), []
    for start, end in [(0, 3), (3, 40), (40, 41), (41, 42), (42, 50)]:
        logits.append(model(ids[:, start:end], mask[:, :end], positions[:, start:end], cache).logits)
    for row, real, got in zip(ids, mask.bool(), torch.cat(logits, 1), strict=True):
        tiny.close(got[real], model(row[real][None]).logits[0])


@pytest.mark.parametrize("attention", ["eager", "sdpa"])
def test_left_padding_needs_no_position_ids(model, attention):
    model.set_attn_implementation(attention)
    ids = tiny.tokens(1, 30)
    padded = model(ids, (torch.arange(30) >= 7)[None]).logits
    tiny.close(padded[:, 7:], model(ids[:, 7:]).logits)


def test_a_row_of_pads_has_finite_gradients(model):
    ids = tiny.tokens(2, 12)
    model(ids, torch.tensor([[0], [1]]).expand(2, 12), labels=ids).loss.backward()
    assert all(parameter.grad.isfinite().all() for parameter in model.parameters())


@pytest.mark.parametrize("layers", ["GAG", "GS"])
@pytest.mark.parametrize("marker", ["position_ids", "cu_seq_lens_q", "with_mask"])
@pytest.mark.parametrize("backend", ["chunked", "reference"])
@pytest.mark.parametrize("use_cache", [False, True])
@torch.no_grad()
def test_packed_documents_do_not_leak(layers, marker, backend, use_cache, kind):
    model = tiny.hybrid(layers, **kind, recurrence_backend=backend)
    ids = tiny.tokens(1, sum(LENGTHS))
    positions = torch.cat([torch.arange(n) for n in LENGTHS])[None]
    options = {
        "position_ids": {"position_ids": positions},
        "cu_seq_lens_q": {"cu_seq_lens_q": torch.tensor([0, *LENGTHS]).cumsum(0).int()},
        "with_mask": {"position_ids": positions, "attention_mask": torch.ones_like(ids)},
    }[marker]
    alone = torch.cat([model(document).logits for document in ids.split(LENGTHS, 1)], 1)
    tiny.close(model(ids, use_cache=use_cache, **options).logits, alone)


@torch.no_grad()
def test_rows_can_be_packed_differently_and_padded(model):
    ids, rows = tiny.tokens(2, 40), [[15, 20], [3, 37]]
    positions, mask = torch.zeros_like(ids), torch.zeros_like(ids)
    for i, lengths in enumerate(rows):
        positions[i, : sum(lengths)], mask[i, : sum(lengths)] = torch.cat([torch.arange(n) for n in lengths]), 1
    logits = model(ids, mask, positions).logits
    for i, lengths in enumerate(rows):
        alone = [model(document[None]).logits[0] for document in ids[i, : sum(lengths)].split(lengths)]
        tiny.close(logits[i, : sum(lengths)], torch.cat(alone))


def test_what_a_recurrence_cannot_follow_is_refused(model):
    ids = tiny.tokens(1, 4)
    with pytest.raises(ValueError, match="2D padding mask"):
        model(ids, torch.ones(1, 1, 4, 4, dtype=torch.bool).tril())
    with pytest.raises(ValueError, match="Packed documents"):
        model(ids, position_ids=torch.tensor([[4, 5, 0, 1]]), cache=model(ids).cache)


@pytest.fixture
def flash_in_pytorch(monkeypatch):
    """Transformers' flash-attention path, with plain PyTorch in place of the CUDA kernels."""

    def dense(q, k, v, softmax_scale=None, causal=False):
        mask = torch.ones(q.shape[1], k.shape[1], dtype=torch.bool).tril(k.shape[1] - q.shape[1])
        q, k, v = (x.transpose(1, 2).float() for x in (q, k, v))
        return (
            F.scaled_dot_product_attention(q, k, v, mask, scale=softmax_scale, enable_gqa=True).transpose(1, 2).half()
        )

    def ragged(q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, softmax_scale=None, causal=False):
        parts = [
            x[None].split(bounds.diff().tolist(), 1)
            for x, bounds in [(q, cu_seqlens_q), (k, cu_seqlens_k), (v, cu_seqlens_k)]
        ]
        return torch.cat([dense(*part, softmax_scale)[0] for part in zip(*parts, strict=True)])

    kernels = (dense, ragged, None, flash._pad_input, flash._unpad_input)
    monkeypatch.setattr(flash, "_lazy_imports", lambda *args, **options: kernels)
    monkeypatch.setattr(flash, "_loaded_implementation", None)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"attention_mask": torch.arange(20) >= torch.tensor([[0], [6]])},
        {"position_ids": torch.stack([torch.arange(20) % 7, torch.arange(20) % 19])},
        {"cu_seq_lens_q": torch.tensor([0, 1, 20, 31, 40])},
    ],
    ids=["plain", "padded", "packed", "bounds"],
)
@torch.no_grad()
def test_flash_attention_is_told_of_pads_and_documents(flash_in_pytorch, model, options):
    ids, real = tiny.tokens(2, 20), options.get("attention_mask", ...)
    expected = model.half()(ids, **options).logits
    model.config._attn_implementation = "flash_attention_2"
    tiny.close(model(ids, **options).logits[real], expected[real], 0.05)
    assert flash._loaded_implementation == "flash_attention_2"
