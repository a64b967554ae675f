"""Starts vLLM on a tiny student, and says how far its results are from Transformers'."""

import contextlib
import copy
import os
import random
import sys
from pathlib import Path
from unittest import mock

import torch
from peft import LoraConfig, PeftModel, get_peft_model
from transformers import AutoModelForCausalLM

from tests import families, tiny

ON_GPU = torch.cuda.is_available()
TOLERANCE = 0.06 if ON_GPU else 1e-3
STAND_INS = str(Path(__file__).parent / "cpu_engine")
ENVIRONMENT = {"VLLM_NO_USAGE_STATS": "1", "VLLM_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo"}
if not ON_GPU:
    ENVIRONMENT |= {"VLLM_TARGET_DEVICE": "cpu", "VLLM_CPU_OMP_THREADS_BIND": "nobind"}
    # With any value, ranks may share a NUMA node. With 1, vLLM would also insist on binding their threads.
    ENVIRONMENT["VLLM_CPU_SIM_MULTI_NUMA"] = "0"
    ENVIRONMENT["PYTHONPATH"] = os.pathsep.join(filter(None, [STAND_INS, os.getenv("PYTHONPATH")]))
# vLLM's attention takes no smaller head.
SHAPE = {"head_dim": 32, "hidden_size": 256, "num_attention_heads": 8, "num_key_value_heads": 4}
KINDS = {"tokens": {"keep_tokens": 0.4, "window": 16}, "pure": {}}
# In half precision close choices go either way. benchmarks/agreement.py drops and rounds tokens, with real weights.
if ON_GPU:
    KINDS["tokens"] |= {"keep_tokens": 1, "cache_bits": 16}
OPTIONS = {
    "dtype": "float16" if ON_GPU else "float32",
    "max_model_len": 512,
    "max_num_seqs": 4,
    # Prompts are cut into chunks, which share their steps with other requests' decoding.
    "max_num_batched_tokens": 200,
    "kv_cache_memory_bytes": 2**27,
    "gpu_memory_utilization": 0.05,
    "enforce_eager": not ON_GPU,
}
if not ON_GPU:
    OPTIONS["compilation_config"] = {"custom_ops": ["none"]}


def prepare_this_process():
    """To be called before vLLM is imported."""
    os.environ.update(ENVIRONMENT | {"VLLM_ENABLE_V1_MULTIPROCESSING": "0"})
    if not ON_GPU:
        sys.path.append(STAND_INS)


def saved_student(folder, family="llama", kind="tokens", memory_only=False, **teacher_options):
    families.teacher(family, **SHAPE | teacher_options).save_pretrained(folder / "teacher")
    tiny.tokenizer().save_pretrained(folder / "teacher")
    student = families.student(folder / "teacher", device="cpu", calibration=tiny.tokens(4, 64), **KINDS[kind])
    if kind == "tokens":
        rng = random.Random(0)
        student.config.share_logits = [[rng.gauss(0, 2) for _ in layer] for layer in student.config.share_logits]
    student.save_pretrained(folder / "student", memory_only=memory_only)
    return student, str(folder / "student")


@contextlib.contextmanager
def running(folder, **options):
    from vllm import LLM
    from vllm.distributed import cleanup_dist_env_and_memory

    # vLLM compiles small helpers even in eager mode, which takes longer than these tests.
    stance = "force_eager" if (OPTIONS | options)["enforce_eager"] else "default"
    with torch.compiler.set_stance(stance), contextlib.ExitStack() as stack:
        stack.callback(cleanup_dist_env_and_memory)
        llm = LLM(folder, disable_log_stats=False, **OPTIONS | options)
        stack.callback(llm.llm_engine.engine_core.shutdown)
        yield llm


@contextlib.contextmanager
def as_on_a_gpu():
    """Let vLLM's attention share its blocks with other pages. Its kernel for CPUs cannot, but the stand-in can."""
    from vllm.v1.attention.backends.cpu_attn import CPUAttentionBackend
    from vllm.v1.kv_cache_layout import KVCacheLayout

    from hf_hybrid_gdn.serve.vllm import caches

    with (
        mock.patch.object(CPUAttentionBackend, "supported_kv_cache_layouts", lambda: (KVCacheLayout.BLHNC,)),
        mock.patch.object(caches, "current_platform", mock.Mock(is_cpu=lambda: False)),
    ):
        yield


def greedy(count, **options):
    from vllm import SamplingParams

    return SamplingParams(temperature=0, max_tokens=count, ignore_eos=True, logprobs=0, detokenize=False, **options)


def prompts(*lengths):
    return [{"prompt_token_ids": tiny.tokens(1, length, seed)[0].tolist()} for seed, length in enumerate(lengths)]


@torch.no_grad()
def logprob_error(student, prompt, answer, logprobs):
    """The largest difference between the `logprobs` of the tokens `answer` and those from one pass in Transformers."""
    logits = student(torch.tensor([[*prompt, *answer]]), use_cache=False).logits[0, len(prompt) - 1 : -1]
    expected = logits.log_softmax(-1)[range(len(answer)), answer]
    return (torch.tensor(logprobs) - expected).abs().max().item()


def worst_error(student, results):
    errors = []
    for result in results:
        answer = list(result.outputs[0].token_ids)
        logprobs = [each[token].logprob for each, token in zip(result.outputs[0].logprobs, answer, strict=True)]
        errors.append(logprob_error(student, result.prompt_token_ids, answer, logprobs))
    return torch.tensor(errors).max().item()


def metric(llm, name):
    return sum(each.value for each in llm.get_metrics() if each.name == name)


def teachers_adapter(folder, student, seed):
    """Saves an adapter of the teacher in `folder`. Returns its folder, and `student` with it merged in."""
    teacher, saved = AutoModelForCausalLM.from_pretrained(folder / "teacher"), folder / f"adapter-{seed}"
    adapted = get_peft_model(teacher, LoraConfig(r=4, target_modules="all-linear"))
    generator = torch.Generator().manual_seed(seed)
    for name, weight in adapted.named_parameters():
        if "lora_" in name:
            weight.data.normal_(0, 0.05, generator=generator)
    adapted.save_pretrained(saved)
    return str(saved), PeftModel.from_pretrained(copy.deepcopy(student), saved).merge_and_unload()
