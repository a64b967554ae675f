"""Compares a saved model's log-probabilities in vLLM with those of Transformers in fp32.

    python benchmarks/agreement.py STUDENT --out agreement.jsonl
    python benchmarks/agreement.py STUDENT --options '{"enable_lora": true}' --out agreement.jsonl

With `enable_lora`, both are given the same random adapter.
"""

import argparse
import json
import os
import tempfile
from importlib import resources
from pathlib import Path

import torch
import vllm
from peft import LoraConfig, get_peft_model
from rows import append_row
from shapes import DEVICE
from transformers import AutoModelForCausalLM, AutoTokenizer
from vllm.lora.request import LoRARequest

from hf_hybrid_gdn.utils.capacity import device_name


def greedy(count, **options):
    return vllm.SamplingParams(temperature=0, max_tokens=count, ignore_eos=True, detokenize=False, **options)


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
    parser.add_argument("student")
    parser.add_argument("--tokens", type=int, default=64, help="of each answer")
    parser.add_argument("--options", type=json.loads, default={}, help="more arguments of vllm.LLM, as JSON")
    parser.add_argument("--out", type=Path, required=True)
    arguments = parser.parse_args()

    # A second process would have to import everything again.
    os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
    for figures in agreement(arguments):
        row = {"device": device_name(DEVICE), "options": arguments.options}
        append_row(arguments.out, row | {"vllm": vllm.__version__, "torch": str(torch.__version__)} | figures)


if __name__ == "__main__":
    main()
