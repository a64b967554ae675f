"""A student and its teacher in vLLM.

    python benchmarks/serving.py load 8b tokens --out serving.jsonl
    python benchmarks/serving.py load 8b teacher --options '{"kv_cache_dtype": "fp8"}' --out serving.jsonl
    python benchmarks/serving.py agreement STUDENT --out serving.jsonl

`load` has random weights. It fills the cache with as many sequences of 32K and of 8K as vLLM says will fit, and then
runs 96 of 2K and of 1K. `agreement` compares a saved student's log-probabilities with those of Transformers in fp32.
"""

import argparse
import json
import os
import tempfile
import time
from importlib import resources
from pathlib import Path
from unittest import mock

import torch
import vllm
from peft import LoraConfig, get_peft_model
from rows import append_row
from shapes import DEVICE, SHAPES, config_of, saved_config
from transformers import AutoModelForCausalLM, AutoTokenizer
from vllm.lora.request import LoRARequest

from hf_hybrid_gdn.utils.capacity import device_name

LONG, SHORT = 32768, 2048
LENGTHS = LONG, LONG // 4, SHORT, SHORT // 2
MOST_SEQUENCES = 256
# As many as a teacher at the 8B shape can hold in 30 GB.
SHORT_SEQUENCES = 96
# Room for the timed steps, and for the first sequences to go on answering while the last prompts are read.
LONG_ANSWER, SHORT_ANSWER = 768, 160
# Every sequence of a student closes one block in so many.
TIMED_STEPS = 128


def greedy(count, **options):
    return vllm.SamplingParams(temperature=0, max_tokens=count, ignore_eos=True, detokenize=False, **options)


def decoding_rate(step):
    """`step` runs the engine once, and returns the count of all the tokens that it has written so far."""
    before, start = step(), time.perf_counter()
    for _ in range(TIMED_STEPS):
        after = step()
    seconds = time.perf_counter() - start
    # Fewer than all the sequences, if some were pre-empted or had finished.
    sequences = (after - before) / TIMED_STEPS
    return {"sequences_a_step": round(sequences, 1), "tokens_per_second": round((after - before) / seconds)}


def under_load(llm, sequences, length, vocabulary):
    """The rate at which all the sequences answer together, once their prompts are read."""
    engine, answered = llm.llm_engine, {}
    names = [f"{length}-{number}" for number in range(sequences)]
    answer = LONG_ANSWER if length > SHORT else SHORT_ANSWER
    for name in names:
        prompt = torch.randint(vocabulary, (length - answer,)).tolist()
        engine.add_request(name, {"prompt_token_ids": prompt}, greedy(answer))

    def step():
        answered.update({result.request_id: len(result.outputs[0].token_ids) for result in engine.step()})
        return sum(answered.values())

    while len(answered) < sequences:
        step()
    figures = decoding_rate(step)
    engine.abort_request(names)
    return {"length": length, "sequences": sequences} | figures


def sequences_that_fit(llm, length):
    """As vLLM's planner counts them."""
    config, cache = llm.llm_engine.vllm_config, llm.llm_engine.engine_core.engine_core.scheduler.kv_cache_config
    with mock.patch.object(config.model_config, "max_model_len", length):
        each = sum(group.max_allocated_blocks_per_request(config) for group in cache.kv_cache_groups)
    return (cache.num_blocks - 1) // each


def load(arguments):
    config, folder = config_of(arguments.shape), saved_config(arguments.shape, arguments.model)
    options = {"load_format": "dummy", "skip_tokenizer_init": True, "dtype": "bfloat16", "max_model_len": LONG}
    llm = vllm.LLM(folder, **options | {"max_num_seqs": MOST_SEQUENCES} | arguments.options)
    llm.generate([{"prompt_token_ids": [1] * length} for length in (1, 300, SHORT)], greedy(4), use_tqdm=False)

    for length in arguments.lengths:
        fitting = sequences_that_fit(llm, length)
        sequences = min(fitting, MOST_SEQUENCES if length > SHORT else SHORT_SEQUENCES)
        figures = under_load(llm, sequences, length, config.vocab_size)
        yield {"shape": arguments.shape, "model": arguments.model, "sequences_that_fit": fitting} | figures


def with_adapter(student, folder):
    """Saves a random adapter in `folder`, and returns the student with it merged in."""
    torch.manual_seed(0)
    adapted = get_peft_model(student, LoraConfig(r=8, target_modules=["q_proj", "k_proj", "v_proj", "down_proj"]))
    for name, weight in adapted.named_parameters():
        if "lora_B" in name:
            weight.normal_(0, 0.02)
    adapted.save_pretrained(folder)
    return adapted.merge_and_unload()


@torch.no_grad()
def agreement(arguments):
    text = resources.files("hf_hybrid_gdn.evaluation").joinpath("sample.txt").read_text("utf-8")
    ids = AutoTokenizer.from_pretrained(arguments.student)(text).input_ids
    prompts = [ids[:length] for length in (5, 250, 700, len(ids))]
    llm = vllm.LLM(arguments.student, **{"dtype": "float16", "max_model_len": 4096} | arguments.options)
    budget = arguments.options.get("hf_overrides", {})
    student = AutoModelForCausalLM.from_pretrained(arguments.student, dtype=torch.float32, **budget).to(DEVICE)
    adapter, folder = None, tempfile.TemporaryDirectory()
    if arguments.options.get("enable_lora"):
        student, adapter = with_adapter(student, folder.name), LoRARequest("random", 1, folder.name)
    for _ in range(2):  # the second time from the prefix cache
        requests = [{"prompt_token_ids": each} for each in prompts]
        results = llm.generate(requests, greedy(arguments.tokens, logprobs=0), lora_request=adapter, use_tqdm=False)
        if "kv_offloading_size" in arguments.options:  # then only the host has the prefixes
            llm.reset_prefix_cache()
        errors, matches = [], []
        for prompt, result in zip(prompts, results, strict=True):
            answer = list(result.outputs[0].token_ids)
            logits = student(torch.tensor([prompt + answer]).to(DEVICE), use_cache=False).logits[
                0, len(prompt) - 1 : -1
            ]
            for token, found, expected in zip(answer, result.outputs[0].logprobs, logits.log_softmax(-1), strict=True):
                errors.append(abs(found[token].logprob - expected[token].item()))
                matches.append(token == expected.argmax().item())
        yield {
            "model_type": student.config.model_type,
            "cached_tokens": sum(result.num_cached_tokens for result in results),
            "tokens": len(errors),
            "same_tokens": sum(matches),
            "mean_error": round(sum(errors) / len(errors), 4),
            "worst_error": round(max(errors), 4),
        }


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    commands = parser.add_subparsers(dest="part", required=True)
    loading, agreeing = commands.add_parser("load"), commands.add_parser("agreement")
    loading.add_argument("shape", choices=SHAPES)
    loading.add_argument("model", choices=("teacher", "tokens", "student"))
    loading.add_argument("--lengths", nargs="+", type=int, choices=LENGTHS, default=LENGTHS)
    agreeing.add_argument("student")
    agreeing.add_argument("--tokens", type=int, default=64, help="of each answer")
    for command in (loading, agreeing):
        command.add_argument("--options", type=json.loads, default={}, help="more arguments of vllm.LLM, as JSON")
        command.add_argument("--out", type=Path, required=True)
    arguments = parser.parse_args()

    # In this process, so that a step can be timed.
    os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
    for figures in {"load": load, "agreement": agreement}[arguments.part](arguments):
        row = {"part": arguments.part, "device": device_name(DEVICE), "options": arguments.options}
        append_row(arguments.out, row | {"vllm": vllm.__version__, "torch": str(torch.__version__)} | figures)


if __name__ == "__main__":
    main()
