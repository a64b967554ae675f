"""vLLM's own engine, against Transformers. On a CPU its compiled operations are stood in for. See .ci/vllm."""

import importlib.util
from unittest import mock

import pytest

from tests import tiny
from tests.serve import engine
from tests.serve.engine import TOLERANCE, greedy, prompts, running, saved_student, worst_error

if importlib.util.find_spec("vllm") is None:
    pytest.skip("needs vLLM", allow_module_level=True)
engine.prepare_this_process()
pytestmark = pytest.mark.filterwarnings("ignore:The calibration text")


def metric(llm, name):
    return sum(each.value for each in llm.get_metrics() if each.name == name)


@pytest.mark.parametrize(
    ("family", "kind", "memory_only"),
    [
        ("qwen3", "heads", True),
        ("granitemoehybrid", "heads", False),
        ("gemma3_text", "heads", False),
        ("qwen2", "window", False),
        ("llama", "pure", False),
    ],
)
def test_mixed_batches_and_a_prefix_hit_equal_transformers(family, kind, memory_only, tmp_path):
    student, folder = saved_student(tmp_path, family, kind, memory_only)
    # More requests than run at once, so that later ones take over used pages.
    requests = prompts(330, 1, 45, 20, 21, 130)
    with running(folder) as llm:
        results = llm.generate(requests, [greedy(count) for count in (5, 30, 12, 3, 8, 9)])
        (again,) = llm.generate({"prompt_token_ids": [*requests[0]["prompt_token_ids"], 7, 8]}, greedy(9))
    assert again.num_cached_tokens > 0
    assert worst_error(student, [*results, again]) < TOLERANCE


@pytest.mark.gpu
def test_a_large_batch_equals_transformers(tmp_path):
    from hf_hybrid_gdn.model.ops.sliding import step_kernel

    student, folder = saved_student(tmp_path)
    spying = mock.patch.object(step_kernel, "batched_step", wraps=step_kernel.batched_step)
    with spying as batched_step, running(folder, max_num_seqs=40) as llm:
        results = llm.generate(prompts(*range(1, 38)), greedy(30))
    assert batched_step.called
    assert worst_error(student, results) < TOLERANCE


def test_cancelled_and_preempted_requests_leave_no_trace(tmp_path):
    student, folder = saved_student(tmp_path)
    options = {"enable_prefix_caching": False, "max_model_len": 256, "num_gpu_blocks_override": 10}
    with running(folder, **options) as llm:
        cancelled = llm.llm_engine.add_request("cancelled", prompts(90)[0], greedy(100))
        for _ in range(5):
            llm.llm_engine.step()
        llm.llm_engine.abort_request([cancelled, "cancelled"])
        assert not llm.llm_engine.has_unfinished_requests()
        # All three fit while they are short, and outgrow the cache together.
        results = llm.generate(prompts(30, 40, 50), greedy(150))
        assert metric(llm, "vllm:num_preemptions") > 0
    assert worst_error(student, results) < TOLERANCE


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"tensor_parallel_size": 2}, "tensor parallelism.*--pipeline-parallel-size"),
        ({"speculative_config": {"method": "ngram", "num_speculative_tokens": 2}}, "speculative decoding"),
        ({"enable_lora": True}, "Merge the adapter"),
        ({"kv_cache_dtype": "fp8"}, "not quantised"),
    ],
)
def test_what_cannot_work_is_refused_before_any_worker_starts(options, reason, tmp_path):
    from vllm import EngineArgs

    _, folder = saved_student(tmp_path)
    with pytest.raises(ValueError, match=reason):
        EngineArgs(folder, **engine.OPTIONS | options).create_engine_config()


def test_a_token_wise_student_is_refused_by_name(tmp_path):
    from vllm import EngineArgs

    tiny.hybrid(**tiny.STUDENTS["tokens"]).save_pretrained(tmp_path)
    tiny.tokenizer().save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="Serve it with `hybrid-gdn serve`"):
        EngineArgs(str(tmp_path), **engine.OPTIONS).create_engine_config()
