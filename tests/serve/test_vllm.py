"""vLLM's own engine, against Transformers. On a CPU its compiled operations are stood in for. See .ci/vllm."""

import contextlib
import copy
import importlib.util

import pytest
import torch

from hf_hybrid_gdn import HybridGDNForCausalLM
from tests import families
from tests.serve import engine
from tests.serve.engine import TOLERANCE, greedy, metric, prompts, running, saved_student, worst_error
from tests.serve.quantised import quantised_copy

if importlib.util.find_spec("vllm") is None:
    pytest.skip("needs vLLM", allow_module_level=True)
engine.prepare_this_process()
pytestmark = pytest.mark.filterwarnings("ignore:The calibration text")


@pytest.mark.parametrize(
    ("family", "kind", "memory_only"),
    [
        ("gemma2", "tokens", False),
        ("glm4", "tokens", False),
        ("mixtral", "tokens", True),
        ("qwen2_5_vl", "tokens", True),
        ("llama", "pure", False),
        *(pytest.param(family, "tokens", False, marks=pytest.mark.thorough) for family in families.TOKEN_WISE_ONLY),
    ],
)
def test_mixed_batches_and_a_prefix_hit_equal_transformers(family, kind, memory_only, tmp_path):
    student, folder = saved_student(tmp_path, family, kind, memory_only)
    # More requests than run at once, so that later ones take over used pages.
    requests = prompts(330, 1, 45, 20, 21, 130)
    # Pure layers keep the layout of vLLM's attention for CPUs, in which each page has a block to itself.
    layout = engine.as_on_a_gpu() if kind == "tokens" else contextlib.nullcontext()
    # vLLM's attention for GPUs takes sinks only in bf16.
    precision = {"dtype": "bfloat16"} if engine.ON_GPU and family == "gpt_oss" else {}
    with layout, running(folder, **precision) as llm:
        results = llm.generate(requests, [greedy(count) for count in (5, 30, 12, 3, 8, 9)])
        (again,) = llm.generate({"prompt_token_ids": [*requests[0]["prompt_token_ids"], 7, 8]}, greedy(9))
        assert family != "mixtral" or llm.apply_model(lambda model: model.num_moe_layers) == [4]
    # Only beside sliding layers must a prefix end with a page.
    slides = "sliding_attention" in student.config.layer_types
    assert again.num_cached_tokens > 0 if slides else again.num_cached_tokens == 320
    # Half precision moves these two further than this in Transformers too.
    is_sensitive = engine.ON_GPU and family in ("gpt_oss", "qwen3_5_text")
    assert worst_error(student, [*results, again]) < TOLERANCE * (2 if is_sensitive else 1)


def test_cancelled_and_preempted_requests_leave_no_trace_at_another_budget(tmp_path):
    _, folder = saved_student(tmp_path, "qwen3")
    budget = {"keep_tokens": 0.9, "cache_bits": 8, "window": 8}
    with running(folder, hf_overrides=budget, enable_prefix_caching=False) as llm:
        scheduler = llm.llm_engine.engine_core.engine_core.scheduler
        groups, pool = scheduler.kv_cache_config.kv_cache_groups, scheduler.kv_cache_manager.block_pool
        # This leaves room for two requests, of which only one can go on beyond its first page.
        pool.get_new_blocks(pool.get_num_free_blocks() - 2 * len(groups) - 1)
        page = min(group.block_size for group in groups)
        cancelled = llm.llm_engine.add_request("cancelled", prompts(90)[0], greedy(100))
        for _ in range(5):
            llm.llm_engine.step()
        llm.llm_engine.abort_request([cancelled, "cancelled"])
        assert not llm.llm_engine.has_unfinished_requests()
        results = llm.generate(prompts(page - 10, page - 15, 20), greedy(30))
        assert metric(llm, "vllm:num_preemptions") > 0
    assert worst_error(HybridGDNForCausalLM.from_pretrained(folder, **budget), results) < TOLERANCE


def test_several_of_the_teachers_adapters_share_a_batch(tmp_path):
    from vllm.lora.request import LoRARequest

    student, folder = saved_student(tmp_path, "qwen3", memory_only=True)
    paths, adapted = zip(*(engine.teachers_adapter(tmp_path, student, seed) for seed in (1, 2)), strict=True)
    adapters = [None, *(LoRARequest(path, number, path) for number, path in enumerate(paths, 1))]
    with running(folder, enable_lora=True, max_loras=2, max_lora_rank=8) as llm:
        results = llm.generate(prompts(60) * 3, greedy(8), lora_request=adapters)
    for model, result in zip((student, *adapted), results, strict=True):
        assert worst_error(model, [result]) < TOLERANCE
    assert worst_error(student, results[1:2]) > 2 * TOLERANCE


@pytest.mark.parametrize("method", ["fp8", "gptq"])
def test_the_memory_alone_goes_on_a_quantised_copy_of_its_teacher(method, tmp_path):
    student, folder = saved_student(tmp_path, "qwen3", memory_only=True, intermediate_size=128)
    # Nothing is chosen or rounded, since these run in half precision, where close choices go either way.
    budget = {"keep_tokens": 1, "cache_bits": 16}
    student.config.update(budget)
    rounded = copy.deepcopy(student)
    rounded.load_state_dict(quantised_copy(tmp_path / "teacher", tmp_path / "copy", method), strict=False)
    overrides = budget | {"teacher_name_or_path": str(tmp_path / "copy")}
    with running(folder, hf_overrides=overrides, dtype="bfloat16" if method == "fp8" else "float16") as llm:
        results = llm.generate(prompts(70, 40), greedy(8))
        (memory,) = llm.apply_model(lambda model: model.model.layers[1].linear_attn.state_dict())
    assert worst_error(rounded, results) < worst_error(student, results) / 4
    expected = student.model.layers[1].linear_attn.state_dict()
    torch.testing.assert_close(memory, expected, check_dtype=False, check_device=False, atol=1e-3, rtol=1e-2)


def test_an_update_reaches_the_weights_of_a_memory_saved_alone(tmp_path):
    student, folder = saved_student(tmp_path, memory_only=True)
    names = "model.layers.1.self_attn.v_proj.weight", "model.layers.2.linear_attn.state_value.constant"
    update = [(name, student.get_parameter(name).data.neg_()) for name in names]
    with running(folder) as llm:
        llm.apply_model(lambda model: model.load_weights(update))
        assert worst_error(student, llm.generate(prompts(70), greedy(4))) < TOLERANCE


@pytest.mark.parametrize(("limit", "length"), [(None, 200), (512, 300)])
def test_longrope_has_the_factors_that_vllm_gives_its_teacher(limit, length, tmp_path):
    rope = {"rope_type": "longrope", "rope_theta": 1e4, "short_factor": [1.0] * 8, "long_factor": [9.0] * 8}
    student, folder = saved_student(tmp_path, "phi3", rope_parameters=rope, original_max_position_embeddings=256)
    with running(folder, max_model_len=limit) as llm:
        assert llm.model_config.max_model_len == (limit or 256)
        assert worst_error(student, llm.generate(prompts(length), greedy(4))) < TOLERANCE


def test_an_offloaded_prefix_comes_back(tmp_path):
    student, folder = saved_student(tmp_path)
    copies = contextlib.nullcontext() if engine.ON_GPU else importlib.import_module("stand_ins").offloading()
    with copies, running(folder, kv_offloading_size=0.01) as llm:
        llm.generate(prompts(450), greedy(4))
        llm.generate(prompts(3), greedy(4))  # a store ends a few steps later
        assert llm.reset_prefix_cache()
        llm.apply_model(
            lambda model: model.model.layers[0].self_attn.attn.open.pages.untyped_storage().fill_(255) and None
        )
        results = llm.generate(prompts(450), greedy(4))
        assert metric(llm, "vllm:external_prefix_cache_hits") > 0
    assert worst_error(student, results) < TOLERANCE


@pytest.mark.thorough
@pytest.mark.parametrize("family", ["qwen3_5_text", "gemma4_text", "gpt_oss"])
def test_unusual_teachers_are_traced_by_vllms_compiler(family, tmp_path, monkeypatch):
    # Its warm-up samples in ways that have no stand-in.
    monkeypatch.setattr("vllm.v1.worker.cpu.warmup.warmup_kernels", lambda *_, **__: None)
    student, folder = saved_student(tmp_path, family)
    compiling = {} if engine.ON_GPU else {"mode": 2, "backend": "eager", "custom_ops": ["none"]}
    with engine.as_on_a_gpu(), running(folder, enforce_eager=False, compilation_config=compiling) as llm:
        assert worst_error(student, llm.generate(prompts(70, 9), greedy(4))) < TOLERANCE
