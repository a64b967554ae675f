"""What vLLM settles before it reads a request: what is refused, and how many sequences fit."""

import importlib.util
import random
import shutil
from unittest import mock

import pytest
import torch
from transformers import AutoConfig

from hf_hybrid_gdn.convert.sizes import Sizes
from hf_hybrid_gdn.teachers.wrapping import hybrid_config
from tests import families, tiny
from tests.serve import engine
from tests.serve.quantised import quantised_copy

if importlib.util.find_spec("vllm") is None:
    pytest.skip("needs vLLM", allow_module_level=True)
engine.prepare_this_process()
pytestmark = pytest.mark.filterwarnings("ignore:The calibration text")
N_GRAMS = {"method": "ngram", "num_speculative_tokens": 2}


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    kinds = {"memory": ("gemma3_text", "tokens", True), "whole": ("glm4", "tokens"), "pure": ("llama", "pure")}
    kinds["hybrid"] = "lfm2", "tokens"
    made = {name: tmp_path_factory.mktemp(name) for name in kinds}
    for name, folder in made.items():
        engine.saved_student(folder, *kinds[name], intermediate_size=128)
    return made


def configured(folder, **options):
    from vllm import EngineArgs

    return EngineArgs(str(folder), **engine.OPTIONS | options).create_engine_config()


@pytest.mark.parametrize(
    ("student", "options", "reason"),
    [
        ("pure", {"tensor_parallel_size": 2}, "tensor parallelism.*without --keep"),
        ("pure", {"speculative_config": N_GRAMS}, "speculative decoding"),
        ("pure", {"enable_lora": True}, "--enable-lora"),
        ("pure", {"hf_overrides": {"window": 64}}, "only in a token-wise"),
        ("memory", {"kv_cache_dtype": "fp8"}, "a cache in fp8"),
        ("memory", {"load_format": "runai_streamer"}, "cannot read a teacher"),
        ("memory", {"hf_overrides": {"keep_tokens": 0.01}}, "`keep_tokens`"),
        ("memory", {"hf_overrides": {"cache_bits": 3}}, "`cache_bits`"),
        ("memory", {"block_size": 4096}, "--block-size"),
        ("whole", {"hf_overrides": {"teacher_name_or_path": "elsewhere"}}, "memory_only=True"),
        ("whole", {"speculative_config": N_GRAMS | {"num_speculative_tokens": 16}}, "fewer than its block of 16"),
        ("whole", {"tensor_parallel_size": 2, "enable_lora": True, "fully_sharded_loras": True}, "--fully-sharded"),
        ("whole", {"tensor_parallel_size": 2, "load_format": "sharded_state"}, "depends on the budget"),
        ("whole", {"kv_offloading_size": 1, "kv_offloading_backend": "lmcache"}, "connector"),
        ("whole", {"runner": "pooling"}, "pooling"),
        ("hybrid", {"tensor_parallel_size": 2}, "recurrent layers.*--data-parallel-size"),
        ("hybrid", {"speculative_config": N_GRAMS}, "cannot take a draft back"),
        ("hybrid", {"enable_lora": True}, "merge_and_unload"),
    ],
)
def test_what_cannot_work_is_refused_before_any_worker_starts(student, options, reason, folders):
    with pytest.raises(ValueError, match=reason):
        configured(folders[student] / "student", **options)


def test_the_models_own_precision_may_be_named_for_the_cache(folders):
    config = configured(folders["whole"] / "student", dtype="bfloat16", kv_cache_dtype="bfloat16")
    assert config.cache_config.cache_dtype == "bfloat16"


def test_only_a_copy_of_the_teacher_may_be_named(folders, tmp_path):
    def on(teacher):
        return configured(folders["memory"] / "student", hf_overrides={"teacher_name_or_path": str(teacher)})

    quantised_copy(folders["pure"] / "teacher", tmp_path / "other", "fp8")
    with pytest.raises(ValueError, match="its teacher_model_type is llama"):
        on(tmp_path / "other")
    alike = families.teacher("gemma3_text", **engine.SHAPE, intermediate_size=128)
    tiny.scramble(alike, 7).save_pretrained(tmp_path / "alike")
    with pytest.raises(ValueError, match="differ from those that this memory was trained on"):
        on(tmp_path / "alike")


def test_a_memory_on_a_teacher_in_mxfp4_is_told_what_to_do(folders):
    with pytest.raises(ValueError, match="memory_only=False"):
        configured(
            folders["memory"] / "student",
            hf_overrides={"teacher_quantization": {"quant_method": "mxfp4"}},
            dtype="bfloat16",
        )


def test_an_adapter_in_the_students_folder_is_not_dropped_in_silence(folders, tmp_path):
    folder = shutil.copytree(folders["memory"] / "student", tmp_path / "student")
    (folder / "adapter_config.json").write_text("{}")
    with pytest.raises(ValueError, match="--lora-modules"):
        configured(folder)


@pytest.mark.parametrize("kind", ["window", "heads"])
def test_a_student_of_format_2_is_told_how_to_convert_anew(kind, tmp_path):
    tiny.hybrid(**tiny.STUDENTS[kind], teacher_name_or_path="team/teacher").save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="hybrid-gdn convert team/teacher FOLDER"):
        configured(tmp_path)


# The caches of real models, behind a narrow residual stream.
CACHES = {
    "Qwen3-8B": ("qwen3", 36, 8, 128, {}),
    "Qwen3.5-9B": ("qwen3_5_text", 32, 4, 256, {}),
    "Gemma 3 4B": ("gemma3_text", 34, 4, 256, {"sliding_window": 1024}),
    "OLMo 3 7B": ("olmo3", 32, 32, 128, {"sliding_window": 4096}),
}


def real_cache(name, keep_tokens):
    family, layers, heads, size, options = CACHES[name]
    shape = {"num_hidden_layers": layers, "num_attention_heads": heads, "num_key_value_heads": heads, "head_dim": size}
    shape |= {"hidden_size": heads, "intermediate_size": 8, "vocab_size": 64, "max_position_embeddings": 2**17}
    teacher, rng = AutoConfig.for_model(family, pad_token_id=None, **shape, **options), random.Random(0)
    full = [index for index, kind in enumerate(teacher.layer_types) if kind == "full_attention"]
    if keep_tokens is None:
        return hybrid_config(teacher, [index for index in full if index % 4])
    logits = [[rng.gauss(0, 2) for _ in range(heads * (index in full))] for index in range(layers)]
    return hybrid_config(teacher, full, share_logits=logits, keep_tokens=keep_tokens, cache_bits=4, window=256)


def planned_bytes(folder, lengths, **options):
    """What vLLM's planner sets aside for one sequence of each length. No cache is allocated."""
    from vllm.v1.engine import core

    def sizes(config, groups):
        block_bytes = max(group.page_size_bytes for group in groups)
        for length in lengths:
            config.model_config.max_model_len = length
            yield block_bytes * sum(group.max_allocated_blocks_per_request(config) for group in groups)

    options |= {"load_format": "dummy", "skip_tokenizer_init": True, "dtype": "bfloat16", "max_model_len": 2**17}
    stopping = mock.patch.object(core, "get_kv_cache_configs", side_effect=InterruptedError)
    with stopping as planner, pytest.raises(InterruptedError), engine.running(str(folder), **options):
        pass
    config, _, _, groups = planner.call_args.args
    return list(sizes(config, groups))


@pytest.mark.parametrize(
    ("name", "keep_tokens"),
    [
        ("Qwen3-8B", 1 / 4),
        ("Qwen3-8B", 1 / 16),
        ("Qwen3-8B", None),
        ("Gemma 3 4B", 1 / 4),
        ("OLMo 3 7B", 1 / 4),
        ("Qwen3.5-9B", 1 / 4),
    ],
)
def test_what_the_planner_fits_is_within_a_tenth_of_plan(name, keep_tokens, tmp_path):
    config, lengths = real_cache(name, keep_tokens), (2**15, 2**17)
    config.architectures = ["HybridGDNForCausalLM"]
    config.save_pretrained(tmp_path)
    # vLLM adds a step's tokens to every sliding window, and with prefix caching a second open page. `plan` does not.
    options = {"max_num_batched_tokens": 16, "enable_prefix_caching": False}
    with engine.as_on_a_gpu():
        found = planned_bytes(tmp_path, lengths, **options)
    expected = list(map(Sizes.of(config, torch.bfloat16).cache_bytes, lengths))
    assert found == pytest.approx(expected, rel=0.1)


def test_a_long_prompt_does_not_pad_the_short_ones_in_its_step():
    from hf_hybrid_gdn.serve.vllm.batch import prefill_groups

    lengths, contexts = {0: 10, 1: 900, 2: 20, 3: 30, 4: 5}, [10, 900, 20, 30, 4000]
    assert prefill_groups(lengths, contexts, most_tokens=2000, most_context=4096) == [[1, 3], [2, 0], [4]]
