import pytest
import torch
from transformers import CompileConfig, DynamicCache, StaticCache

from tests import tiny

LAYOUTS = ["GAG", "AGG", "GG", "AA", "GSA", "SG"]


def in_pieces(model, ids, sizes, cache):
    return torch.cat([model(piece, cache=cache).logits for piece in ids.split(sizes, 1)], 1)


def first_state(cache):
    return cache.layers[0].pools.states if hasattr(cache.layers[0], "pools") else cache.get_recurrent_state(0)


def generate(model, ids, **options):
    return model.generate(ids, **{"max_new_tokens": 20, "do_sample": False} | options)


@pytest.mark.parametrize("layers", LAYOUTS)
@pytest.mark.parametrize("cache_type", ["dynamic", "static", "bare"])
@torch.no_grad()
def test_pieces_equal_one_pass(layers, cache_type, kind):
    model, ids = tiny.hybrid(layers, **kind), tiny.tokens(2, 130)
    cache = {
        "dynamic": DynamicCache(config=model.config),
        "static": StaticCache(model.config, 140),
        "bare": DynamicCache(),
    }[cache_type]
    tiny.close(in_pieces(model, ids, [1, 2, 61, 1, 65], cache), model(ids, use_cache=False).logits)
    assert cache.get_seq_length() == 130


@pytest.mark.parametrize("length", [1, 2, 63, 64, 65])
@pytest.mark.parametrize("use_cache", [False, True])
def test_every_length_is_a_prefix_of_a_longer_pass(model, length, use_cache):
    ids = tiny.tokens(1, 80)
    tiny.close(model(ids[:, :length], use_cache=use_cache).logits, model(ids).logits[:, :length])


@pytest.mark.parametrize(("layers", "beams"), [*((layers, 1) for layers in LAYOUTS), ("GSA", 3), ("GG", 3)])
def test_generation_is_the_same_with_every_cache(layers, beams, kind):
    model, ids = tiny.hybrid(layers, **kind), tiny.tokens(2, 9)
    mask = torch.ones_like(ids)
    mask[0, :4] = 0
    options = {"num_beams": beams, "attention_mask": mask}
    expected = generate(model, ids, use_cache=False, **options)
    for implementation in (None, "static", "static"):
        assert generate(model, ids, cache_implementation=implementation, **options).equal(expected)


def test_a_static_cache_is_clean_after_reset(model):
    cache = StaticCache(model.config, 64)
    for seed in (1, 2):
        ids = tiny.tokens(1, 12, seed)
        assert generate(model, ids, cache=cache).equal(generate(model, ids, use_cache=False))
        cache.reset()


def test_a_decode_step_compiles_without_graph_breaks(model):
    torch.compiler.reset()
    ids, config = tiny.tokens(2, 9), CompileConfig(fullgraph=True, backend="eager", mode=None)
    config._compile_all_devices = True
    assert generate(model, ids, cache_implementation="static", compile_config=config).equal(generate(model, ids))


def test_sampling_is_the_same_with_and_without_a_cache(model):
    def sample(use_cache):
        torch.manual_seed(0)
        return generate(model, tiny.tokens(2, 5), do_sample=True, num_return_sequences=2, use_cache=use_cache)

    assert sample(True).equal(sample(False))


def test_generation_continues_a_returned_cache(model):
    first = generate(model, tiny.tokens(1, 9), return_dict_in_generate=True)
    ids = torch.cat([first.sequences, tiny.tokens(1, 6, 1)], 1)
    assert generate(model, ids, cache=first.cache).equal(generate(model, ids))


@pytest.mark.parametrize(
    ("roles", "prompt"), [(("GAG", "AA"), 11), (("AA", "GAG"), 11), (("GAG", "GAG"), 1), (("GG", "AG"), 11)]
)
def test_assisted_decoding_equals_greedy(roles, prompt, kind):
    target, draft = (tiny.hybrid(layers, **kind) for layers in roles)
    # A draft that is nearly the target has some of its tokens accepted and some rejected.
    draft.lm_head.weight.data += 0.05 * torch.randn(260, 32, generator=torch.Generator().manual_seed(1))
    draft.generation_config.update(num_assistant_tokens=4, assistant_confidence_threshold=0.0)
    ids = tiny.tokens(1, prompt)
    assert generate(target, ids, assistant_model=draft).equal(generate(target, ids))


def test_prompt_lookup_equals_greedy(model):
    ids = torch.cat([torch.arange(1, tiny.VOCAB)[None], tiny.tokens(1, 5)], 1)
    assert generate(model, ids, prompt_lookup_num_tokens=4).equal(generate(model, ids))


@pytest.mark.parametrize("kept", [2, 7, 30])
@torch.no_grad()
def test_cropping_forgets_rejected_tokens(model, kept):
    ids, cache = tiny.tokens(1, 50), DynamicCache(config=model.config)
    cache.activate_past_recording(recurrent_states_to_keep=4)
    model(torch.cat([ids[:, :kept], tiny.tokens(1, 3, 1)], 1), cache=cache)
    cache.crop(-3)
    tiny.close(model(ids[:, kept:], cache=cache).logits, model(ids).logits[:, kept:])


def test_caches_that_cannot_work_are_refused(model):
    with pytest.raises(ValueError, match="offloaded"):
        generate(model, tiny.tokens(1, 5), cache_implementation="offloaded")
    with pytest.raises(ValueError, match=r"DynamicCache\(config=model.config\)"):
        model(tiny.tokens(1, 5), cache=DynamicCache(config=tiny.teacher().config))


@pytest.mark.filterwarnings("ignore:.*past_key_values")
def test_the_old_name_of_the_cache_argument_works(model):
    ids = tiny.tokens(1, 12)
    cache = model(ids[:, :8]).cache
    tiny.close(model(ids[:, 8:], past_key_values=cache).logits, model(ids).logits[:, 8:])


@pytest.mark.parametrize("mode", ["cache", "pieces", "checkpointing"])
def test_gradients_do_not_depend_on_the_cache_or_checkpointing(model, mode):
    ids = tiny.tokens(2, 70)

    def gradients(logits):
        model.zero_grad()
        logits.square().mean().backward()
        return {name: parameter.grad.clone() for name, parameter in model.named_parameters()}

    expected = gradients(model.train()(ids, use_cache=False).logits)
    # A hard choice of tokens has no slope.
    assert all(gradient.any() for name, gradient in expected.items() if "token_score" not in name)
    if mode == "checkpointing":
        model.gradient_checkpointing_enable()
    if mode == "pieces":
        logits = in_pieces(model, ids, [30, 1, 39], DynamicCache(config=model.config))
    else:
        logits = model(ids, use_cache=True).logits
    tiny.close(gradients(logits), expected, 1e-5)


@torch.no_grad()
def test_a_thousand_bf16_steps_stay_near_one_prefill(kind):
    model, ids = tiny.hybrid("G", **kind).bfloat16(), tiny.tokens(1, 1000)
    model.model.layers[0].linear_attn.decay_bias.dt_bias.fill_(-7)
    if "keep_tokens" in kind:  # every token is written, so that no near tie decides what the state holds
        model.config.keep_tokens = 1 / 16
    cache = DynamicCache(config=model.config)
    stepped, prefill = in_pieces(model, ids, 1, cache).float(), model(ids)
    state, exact = (first_state(each) for each in (cache, model.double()(ids).cache))
    assert state.dtype == torch.float32
    # What is written to the state is rounded, but the errors must not add up from step to step.
    assert (state - exact).norm() < torch.finfo(torch.bfloat16).eps * exact.norm()
    assert (stepped - prefill.logits).norm() < 0.02 * stepped.norm()


@pytest.mark.parametrize("layers", ["GAG", "GG", "SG"])
@torch.no_grad()
def test_a_length_that_was_read_does_not_change(layers, kind):
    model, ids = tiny.hybrid(layers, **kind), tiny.tokens(1, 30)
    cache = DynamicCache(config=model.config)
    empty = cache.get_seq_length()
    model(ids[:, :20], cache=cache)
    cache.activate_past_recording(recurrent_states_to_keep=8)
    mark = cache.get_seq_length()
    model(ids[:, 20:24], cache=cache)
    cache.crop(mark - cache.get_seq_length())
    assert (empty, mark) == (0, 20) and isinstance(mark, int)
    tiny.close(model(ids[:, 20:], cache=cache).logits, model(ids).logits[:, 20:])


@pytest.mark.parametrize("layers", ["GAG", "GG", "SG"])
@pytest.mark.parametrize("implementation", [None, "static"])
def test_a_padded_prompt_in_chunks_of_any_size_equals_one_pass(layers, implementation, kind):
    model, ids = tiny.hybrid(layers, **kind), tiny.tokens(3, 14)
    mask = torch.ones_like(ids)
    mask[0, :5] = mask[1, 6:8] = 0
    options = {"attention_mask": mask, "max_new_tokens": 2, "output_logits": True, "return_dict_in_generate": True}
    expected = generate(model, ids, **options).logits
    for size in (1, 3, 13):
        found = generate(model, ids, cache_implementation=implementation, prefill_chunk_size=size, **options)
        tiny.close(found.logits, expected)
