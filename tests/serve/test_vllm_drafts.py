"""Speculative decoding, which only vLLM's runner for GPUs has. .ci/vllm runs that in Triton's interpreter."""

import importlib.util

import pytest

from hf_hybrid_gdn.model.layers import token_wise_call
from tests.serve import engine
from tests.serve.engine import TOLERANCE, greedy, metric, prompts, running, saved_student, worst_error

if importlib.util.find_spec("vllm") is None:
    pytest.skip("needs vLLM", allow_module_level=True)
engine.prepare_this_process()
pytestmark = pytest.mark.filterwarnings("ignore:The calibration text")
pytest.importorskip("triton")


def drafts(llm):
    """How many were accepted, and how many rejected."""
    accepted = metric(llm, "vllm:spec_decode_num_accepted_tokens")
    return accepted, metric(llm, "vllm:spec_decode_num_draft_tokens") - accepted


@pytest.mark.thorough
def test_a_prefix_that_ends_among_a_models_drafts_is_hit(tmp_path):
    student, folder = saved_student(tmp_path, num_hidden_layers=2)
    drafting = {"method": "draft_model", "model": str(tmp_path / "teacher"), "num_speculative_tokens": 3}
    # Close to the teacher, so that many of its drafts are accepted.
    budget = {"keep_tokens": 0.9}
    student.config.update(budget)
    with running(folder, speculative_config=drafting, hf_overrides=budget) as llm:
        block = llm.llm_engine.vllm_config.cache_config.mamba_block_size
        results = llm.generate(prompts(*range(block - 7, block - 3)), greedy(14))
        texts = [{"prompt_token_ids": [*each.prompt_token_ids, *each.outputs[0].token_ids]} for each in results]
        again = llm.generate(texts, greedy(2))
        assert min(drafts(llm)) > 4
    assert [each.num_cached_tokens for each in again] == [block] * 4
    assert worst_error(student, [*results, *again]) < TOLERANCE


def test_the_kernels_check_drafts_from_n_grams(tmp_path, monkeypatch):
    monkeypatch.setattr(token_wise_call, "may_fuse", lambda *_: True)
    student, folder = saved_student(tmp_path, num_hidden_layers=1, num_attention_heads=1, num_key_value_heads=1)
    # Every token has been seen before, so there are always drafts.
    vocabulary = list(range(student.config.vocab_size))
    with running(
        folder, speculative_config={"method": "ngram", "num_speculative_tokens": 2, "prompt_lookup_min": 1}
    ) as llm:
        results = llm.generate([{"prompt_token_ids": (vocabulary * 9)[:length]} for length in (142, 3)], greedy(5))
        assert drafts(llm)[1] > 0
        assert llm.apply_model(lambda model: model.model.layers[0].self_attn.attn.bound.weights is not None) == [True]
    assert worst_error(student, results) < TOLERANCE
