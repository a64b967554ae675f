"""What every student must keep, for a student of every family."""

import copy
import functools
import pickle

import pytest
import torch
from peft import get_peft_model
from transformers import AutoModelForCausalLM, DynamicCache, StaticCache

from hf_hybrid_gdn import HybridGDNForCausalLM, lora_config
from tests import families, oracles, tiny

pytestmark = pytest.mark.slow

# Window and head-wise students are no longer made, so only what sets a family apart for them is tried.
FORMAT_2 = ["llama", "qwen2", "gemma2", "phi3", "smollm3", "glm4"]
CASES = [(family, "tokens") for family in families.FAMILIES | families.TOKEN_WISE_ONLY]
CASES += [(family, "pure") for family in families.FAMILIES]
CASES += [pytest.param(family, kind, marks=pytest.mark.thorough) for family in FORMAT_2 for kind in ("window", "heads")]
every_family = pytest.mark.parametrize(("family", "kind"), CASES, indirect=["kind"])


@functools.cache
def made_once(family, **kind):
    return families.of_kind(families.teacher(family), **kind)


@pytest.fixture
def student(family, kind):
    return copy.deepcopy(made_once(family, **kind))


@every_family
@torch.no_grad()
def test_logits_equal_the_oracles(family, student):
    ids, teacher = tiny.tokens(1, 24), families.teacher(family)
    expected = oracles.logits(teacher, student, ids)
    tiny.close(student(ids).logits, expected)
    assert (expected - teacher(ids).logits).abs().max() > 0.05


@every_family
@torch.no_grad()
def test_pieces_pads_and_packing_equal_plain_passes(family, student):
    ids = tiny.tokens(2, 30)
    expected = student(ids, use_cache=False).logits
    for cache in (DynamicCache(config=student.config), StaticCache(student.config, 40)):
        pieces = [student(piece, cache=cache).logits for piece in ids.split([1, 2, 14, 1, 12], 1)]
        tiny.close(torch.cat(pieces, 1), expected)

    positions = torch.arange(33).sub(3).clamp_min(0)[None]
    padded = student(torch.cat([ids[:, :3], ids], 1), (torch.arange(33) >= 3).expand(2, -1), positions)
    tiny.close(padded.logits[:, 3:], expected)
    packed = functools.partial(student, ids.view(1, -1), position_ids=torch.arange(60)[None] % 30)
    if family in families.HYBRIDS:
        with pytest.raises(ValueError, match="would mix packed documents"):
            packed()
    else:
        tiny.close(packed().logits.view_as(expected), expected)


@pytest.mark.parametrize("family", families.TOKEN_WISE_ONLY)
@torch.no_grad()
def test_the_memory_alone_loads_as_the_teacher_when_nothing_is_dropped(family, tmp_path):
    teacher, ids = families.teacher(family), tiny.tokens(2, 30)
    teacher.save_pretrained(tmp_path / "teacher")
    families.student(tmp_path / "teacher", **tiny.STUDENTS["tokens"]).save_pretrained(
        tmp_path / "out", memory_only=True
    )
    whole = AutoModelForCausalLM.from_pretrained(tmp_path / "out", keep_tokens=1, cache_bits=16)
    tiny.close(whole(ids).logits, teacher(ids).logits)


@every_family
def test_beams_and_drafts_equal_generation_without_a_cache(student):
    ids = tiny.tokens(1, 5).repeat(1, 2)
    generate = functools.partial(student.generate, ids, max_new_tokens=5, do_sample=False)
    assert generate(prompt_lookup_num_tokens=3).equal(generate(use_cache=False))
    assert generate(num_beams=2, cache_implementation="static").equal(generate(num_beams=2, use_cache=False))


@every_family
def test_every_weight_gets_the_same_gradient_with_checkpointing(student):
    def gradients():
        student.zero_grad()
        student(tiny.tokens(2, 20), labels=tiny.tokens(2, 20)).loss.backward()
        return {name: parameter.grad for name, parameter in student.named_parameters()}

    student.train()
    expected = gradients()
    student.gradient_checkpointing_enable()
    tiny.close(gradients(), expected, 1e-5)
    # A hard choice of tokens has no slope in their scores.
    trained = [name for name in expected if student.config.is_new(name) and "token_score" not in name]
    assert all(expected[name].any() for name in trained)


@every_family
def test_lora_reaches_every_layer_and_the_merge_survives_saving(student, tmp_path):
    ids, plain = tiny.tokens(1, 20), student(tiny.tokens(1, 20)).logits
    adapted = get_peft_model(student, lora_config(r=2, mlp=True)).eval()
    for index in student.config.converted_layers + student.config.kept_layers:
        block = student.model.layers[index]
        assert any("lora_B" in name for name, _ in block.named_parameters() if "_attn." in name)
    for name, parameter in adapted.named_parameters():
        if "lora_B" in name:
            parameter.data.normal_(std=0.1, generator=torch.Generator().manual_seed(0))
    expected = adapted(ids).logits
    assert (expected - plain).abs().max() > 0.01

    merged = adapted.merge_and_unload()
    merged.conversion_report = None
    merged.save_pretrained(tmp_path)
    loaded, info = AutoModelForCausalLM.from_pretrained(tmp_path, output_loading_info=True)
    assert not any(info.values())
    tiny.close(loaded.state_dict(), merged.state_dict(), 0)
    tiny.close(loaded(ids).logits, expected)


@pytest.mark.parametrize("family", ["mixtral", "qwen3_moe"])
def test_the_experts_auxiliary_loss_is_the_teachers(family):
    teacher, ids = families.teacher(family), tiny.tokens(2, 20)
    wrapped = HybridGDNForCausalLM.from_teacher(teacher, keep=1.0)
    ours, theirs = (model(ids, labels=ids, output_router_logits=True) for model in (wrapped, teacher))
    tiny.close((ours.loss, ours.aux_loss), (theirs.loss, theirs.aux_loss))
    assert ours.loss > wrapped(ids, labels=ids).loss + 0.1


def test_long_rope_reads_the_text_again_as_phi_3_does():
    rope = {"rope_type": "longrope", "rope_theta": 1e4, "short_factor": [1.0] * 4, "long_factor": [9.0] * 4}
    teacher = tiny.teacher("phi3", rope_parameters=rope, original_max_position_embeddings=12)
    options = {"max_new_tokens": 8, "do_sample": False, "output_logits": True, "return_dict_in_generate": True}
    wrapped = HybridGDNForCausalLM.from_teacher(teacher, keep=1.0)
    tiny.close(*(model.generate(tiny.tokens(1, 9), **options).logits for model in (wrapped, teacher)))


@torch.no_grad()
def test_across_long_ropes_first_length_every_cache_holds_and_drafts_are_refused(method):
    rope = {"rope_type": "longrope", "rope_theta": 1e4, "short_factor": [1.0] * 4, "long_factor": [9.0] * 4}
    teacher = tiny.teacher("phi3", rope_parameters=rope, original_max_position_embeddings=24)
    model, ids = families.student(teacher, **method), torch.arange(1, 5).repeat(1, 5)
    greedy = {"max_new_tokens": 8, "do_sample": False}
    expected = model.generate(ids, use_cache=False, **greedy)
    for cache in (StaticCache(model.config, 40), DynamicCache(config=model.config)):
        assert model.generate(ids, cache=cache, **greedy).equal(expected)
        tiny.close(model(expected[:, -1:], cache=cache).logits, model(expected).logits[:, -1:])
    assert teacher.generate(ids, assistant_model=model, **greedy).shape == expected.shape
    with pytest.raises(ValueError, match="LongRoPE"):
        model.generate(ids, prompt_lookup_num_tokens=4, **greedy)
    beyond = ids.repeat(1, 2)
    assert model.generate(beyond, prompt_lookup_num_tokens=4, **greedy).equal(model.generate(beyond, **greedy))


@pytest.mark.parametrize("family", ["gemma3_text"])
def test_copies_run_on_their_own_weights(student):
    ids = tiny.tokens(1, 20)
    expected = student(ids).logits
    copies = [copy.deepcopy(student), pickle.loads(pickle.dumps(student))]
    for parameter in student.parameters():
        parameter.data.zero_()
    for each in copies:
        tiny.close(each(ids).logits, expected, 0)


def test_a_data_parallel_replica_runs_its_own_children():
    decoder, ids = tiny.hybrid().model, tiny.tokens(1, 9)
    replica = decoder._replicate_for_data_parallel()
    replica._modules["norm"] = torch.nn.Identity()
    tiny.close(decoder.norm(replica(ids).last_hidden_state), decoder(ids).last_hidden_state, 0)
    assert not replica(ids).last_hidden_state.allclose(decoder(ids).last_hidden_state)
