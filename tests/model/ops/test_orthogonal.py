import pytest
import torch
from transformers import DynamicCache, StaticCache

from hf_hybrid_gdn import HybridGDNForCausalLM
from hf_hybrid_gdn.model.ops.gated_delta_rule.chunked import chunked_gated_delta_rule
from hf_hybrid_gdn.model.ops.gated_delta_rule.reference import reference_gated_delta_rule
from hf_hybrid_gdn.model.ops.orthogonal_read import reference as orthogonal
from hf_hybrid_gdn.model.ops.orthogonal_read.reference import newton_schulz, orthogonal_read
from tests import tiny


@pytest.fixture
def model(window):
    return tiny.hybrid(window=window, readout="orthogonal")


def test_newton_schulz_moves_the_singular_values_alone():
    state = torch.randn(3, 6, 6, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    u, values, v = torch.linalg.svd(state)
    values = values / values.norm(dim=-1, keepdim=True)
    for _ in range(5):
        values = 1.5 * values - 0.5 * values**3
    tiny.close(newton_schulz(state), u @ torch.diag_embed(values) @ v, 1e-12)


@pytest.mark.parametrize("case", tiny.READ_CASES)
def test_the_pytorch_form_equals_the_loop_in_fp64(monkeypatch, case):
    monkeypatch.setitem(orthogonal._ENTRIES_AT_ONCE, "cpu", 1)
    assert max(tiny.read_errors(lambda *x: orthogonal_read(*x, "pytorch"), case, 9, 8)) < 1e-4


def test_the_pytorch_form_keeps_no_matrix_of_a_position():
    def kept(form):
        sizes = []
        with torch.autograd.graph.saved_tensors_hooks(lambda x: sizes.append(x.numel()) or x, lambda x: x):
            orthogonal_read(*(x.requires_grad_() for x in tiny.read_inputs("usual", 64, 16)), form)
        return sum(sizes)

    assert kept("pytorch") < 3 * 64 * 16 * 16 < kept("reference")


@pytest.mark.parametrize("share", [1.0, 0.3])
@pytest.mark.parametrize("length", [1, 65, 130])
def test_chunked_gdn_equals_the_loop_and_reading_leaves_the_state(length, share):
    inputs = [x.double() for x in tiny.recurrence_inputs(length)]
    chunked, loop = (
        tiny.with_gradients(lambda *x, form=form: form(*x, orthogonal=share), inputs)
        for form in (chunked_gated_delta_rule, reference_gated_delta_rule)
    )
    tiny.close(chunked, loop, 1e-9)
    plain = chunked_gated_delta_rule(*inputs)
    assert chunked[1].equal(plain[1]) and not chunked[0].allclose(plain[0], atol=1e-3)


@torch.no_grad()
@pytest.mark.parametrize("static", [False, True])
def test_a_cache_changes_nothing(model, static):
    ids = tiny.tokens(2, 130)
    cache = StaticCache(config=model.config, max_cache_len=140) if static else DynamicCache(config=model.config)
    pieces = [model(piece, cache=cache).logits for piece in ids.split([1, 2, 61, 1, 65], 1)]
    tiny.close(torch.cat(pieces, 1), model(ids).logits)


@pytest.mark.parametrize("options", [{}, {"prompt_lookup_num_tokens": 3}])
def test_generation_equals_that_without_a_cache(model, options):
    ids = tiny.tokens(1, 5).repeat(1, 3)
    assert model.generate(ids, max_new_tokens=9, **options).equal(
        model.generate(ids, max_new_tokens=9, use_cache=False)
    )


def test_pads_and_other_documents_do_not_leak(model):
    ids, lengths = tiny.tokens(1, 80), [1, 2, 70, 7]
    padded = model(ids, (torch.arange(80) >= 9)[None]).logits
    tiny.close(padded[:, 9:], model(ids[:, 9:]).logits)
    packed = model(ids, position_ids=torch.cat([torch.arange(n) for n in lengths])[None]).logits
    tiny.close(packed, torch.cat([model(part).logits for part in ids.split(lengths, 1)], 1))
    (padded.sum() + packed.sum()).backward()
    assert all(parameter.grad.isfinite().all() for parameter in model.parameters())


@torch.no_grad()
def test_the_fade_runs_from_one_read_to_the_other(model, window, tmp_path):
    ids = tiny.tokens(1, 30)

    def logits(fade):
        model.config.readout_fade = fade
        return model(ids).logits

    plain, turned = tiny.hybrid(window=window)(ids).logits, logits(0)
    assert logits(1).equal(plain) and not turned.allclose(plain, atol=0.01)
    tiny.close((logits(1e-6), logits(1 - 1e-6)), (turned, plain))
    halfway = logits(0.5)
    model.save_pretrained(tmp_path)
    assert HybridGDNForCausalLM.from_pretrained(tmp_path)(ids).logits.equal(halfway)


def test_bad_options_are_refused():
    with pytest.raises(ValueError, match="plain, orthogonal"):
        tiny.hybrid(readout="svd")
    with pytest.raises(ValueError, match="share from 0 to 1"):
        tiny.hybrid(readout_fade=2)
    with pytest.raises(ValueError, match="needs Triton"):
        orthogonal_read(*tiny.read_inputs("usual", 2, 8), "triton")
