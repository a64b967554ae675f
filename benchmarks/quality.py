"""Converts a teacher in the ways that docs/results.md lists, scores each student, and appends a JSON line for it.

    python benchmarks/quality.py DATA teacher tokens --seeds 0 1 2 --out results.jsonl

DATA holds WikiText-2's wiki.test.raw and wiki.valid.raw, and tasks/lambada_openai.jsonl with rows of
{context, continuation}.
"""

import argparse
import copy
import functools
import itertools
import json
import statistics
from pathlib import Path
from unittest import mock

import torch
from protocol import CHAT_MEASURES, FACT_SEEDS, KL_MEASURES, LONGEST, LONGEST_RECALL, MEASURES, Protocol
from reading import Whole, load_documents, score
from rows import append_row
from shapes import DEVICE
from transformers import AutoModelForCausalLM, AutoTokenizer

from hf_hybrid_gdn import HybridGDNForCausalLM, Recipe
from hf_hybrid_gdn.convert import pipeline
from hf_hybrid_gdn.convert.options import INITS
from hf_hybrid_gdn.convert.sizes import Sizes
from hf_hybrid_gdn.model.layers.token_wise import TokenWiseMixer
from hf_hybrid_gdn.model.ops.backends import BACKENDS

WIKI = {"calibration": "wiki.valid.raw", "selection": "uniform"}
TOKENS = {"recipe": "standard"}
UNPOLISHED = {"recipe": Recipe.named("standard_heads", polish_steps=0)}
STANDARD, QUICK, PAPER = ({"recipe": name, "keep": 0.25} for name in ("standard", "quick", "paper"))
RUNS = {
    "teacher": {"keep": 1.0},
    "tokens": TOKENS,
    "tokens_quick": {"recipe": "quick"},
    "tokens_no_state": TOKENS,
    "tokens_no_gap": {"recipe": Recipe.named("standard_heads", polish_reach=0)},
    **{
        f"tokens_unpolished_{init}": UNPOLISHED | {"init": init}
        for init in ("copy", "taylor_only", "align_only", "taylor")
    },
    "fixed_heads": TOKENS | {"keep_heads": 1 / 8},
    "fixed_layers": STANDARD | {"window": 64},
    "standard": STANDARD,
    "standard_uniform": STANDARD | {"selection": "uniform"},
    "standard_wiki": STANDARD | WIKI,
    "quick": QUICK,
    **{f"quick_{policy}": QUICK | {"selection": policy} for policy in ("uniform", "ppl", "ga_s2")},
    **{f"quick_keep_{share}": QUICK | {"keep": share / 100} for share in (50, 75)},
    "quick_wiki_align_only": QUICK | WIKI | {"init": "align_only"},
    "quick_wiki": QUICK | WIKI,
    "quick_wiki_rescaled": QUICK | WIKI,
    **{f"paper_{init}": PAPER | {"init": init} | WIKI for init in INITS},
}
# It can only be taken from --students, where `hybrid-gdn distill` has put it.
MADE_ELSEWHERE = ("tokens_distilled",)
# What a token-wise student is loaded with.
BUDGETS = {
    "usual": {"keep_tokens": 1 / 4},
    **{f"one_in_{count}": {"keep_tokens": 1 / count} for count in (2, 8, 16)},
    # With heads of 128 at 64K, the whole cache is then a thirty-second of the teacher's.
    "stretch": {"keep_tokens": 0.087},
    "early_limit": {"keep_tokens": 1 / 4, "far_limit": 2048},
}


def state_bytes(config):
    """Of one key-value head, in fp32."""
    return 4 * config.head_dim**2


class Student(Whole):
    def __init__(self, model):
        super().__init__(model)
        self.sizes = Sizes.of(model.config, torch.bfloat16)

    def continued(self, cache, endings, start):
        cache.batch_repeat_interleave(len(endings))
        return self.model(endings, cache=cache, use_cache=True).logits

    def cache_bytes(self, cache):
        config = self.model.config
        states = state_bytes(config) * config.num_key_value_heads * len(config.converted_layers)
        return self.sizes.cache_bytes(cache.get_seq_length()) - states * config.window_only


def rescaled(teacher):
    """The same function with the attention's norm gain 8 times larger and its projections 8 times smaller."""
    teacher = copy.deepcopy(teacher).requires_grad_(False)
    for block in teacher.model.layers:
        block.input_layernorm.weight.mul_(8)
        for projection in (block.self_attn.q_proj, block.self_attn.k_proj, block.self_attn.v_proj):
            projection.weight.div_(8)
    return teacher


def without_state():
    """While this is entered, conversions train a student whose state has no weight."""
    return mock.patch.object(pipeline, "hybrid_config", functools.partial(pipeline.hybrid_config, window_only=True))


def share_text():
    """From now on, conversions with one seed are calibrated on the same text, whatever their recipes."""
    sample, texts = pipeline.sample_stage, {}

    def sample_once(job, method):
        if job.seed not in texts:
            texts[job.seed] = sample(job, method)
        return texts[job.seed]

    pipeline.sample_stage = sample_once


def share_for_equal_bytes(config, length):
    """The `keep_tokens` at which a student with no state holds as many bytes after `length` tokens as with one."""
    entry_bytes = 2 * (config.head_dim * config.cache_bits // 8 + 2)
    closed_tokens = length - TokenWiseMixer.exact_tokens(config)
    return config.keep_tokens + state_bytes(config) / entry_bytes / closed_tokens


def budgets(name, config, names, longest):
    """The label of each row to be scored, and the changes to the student's configuration."""
    if name == "tokens_no_state":
        return {name: {"keep_tokens": share_for_equal_bytes(config, longest)}}
    if not config.has_learned_shares:
        return {name: {}}
    # One student takes each budget in turn, so none may inherit the limit of the one before.
    saved = {"far_limit": config.far_limit}
    return {f"{name}_{each}".removesuffix("_usual"): saved | BUDGETS[each] for each in names}


def converted(name, seed, teacher, arguments):
    """The student, from --students if an earlier call left it there."""
    folder = arguments.students and arguments.students / f"{name}-{seed}"
    if folder and folder.exists():
        return HybridGDNForCausalLM.from_pretrained(folder, dtype=teacher.dtype).to(teacher.device)
    if name in MADE_ELSEWHERE:
        raise SystemExit(f"{name} is not converted here. Save it as {name}-{seed}, in the folder --students.")
    options = {key: arguments.data / value if key == "calibration" else value for key, value in RUNS[name].items()}
    options |= {"seed": seed, "progress": False}
    if name == "tokens_no_state":
        with without_state():
            student = HybridGDNForCausalLM.from_teacher(teacher, **options)
    else:
        source = rescaled(teacher) if name.endswith("rescaled") else teacher
        student = HybridGDNForCausalLM.from_teacher(source, workspace=arguments.workspace, **options)
    if folder:
        student.save_pretrained(folder, memory_only=not student.mixer_class.replaces_attention)
    return student


def facts(student):
    """What the conversion chose and cost."""
    report, config = student.conversion_report, student.config
    row = {
        "kept": config.kept_heads or config.kept_layers,
        "keep_tokens": config.keep_tokens,
        "device": report["device"],
    }
    row |= {key: report["polish"][key] for key in ("kl_before", "kl_after") if key in report.get("polish", {})}
    if report["layers"]:
        for key in ("error_before", "error_after"):
            row[key] = round(statistics.mean(layer[key] for layer in report["layers"]), 5)
    if not report.get("resumed_layers"):
        row["seconds"] = {stage: round(seconds, 1) for stage, seconds in report["seconds"].items()}
    return row


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("runs", nargs="+", choices=[*RUNS, *MADE_ELSEWHERE])
    parser.add_argument("--teacher", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--seeds", nargs="+", type=int, default=[0])
    parser.add_argument("--dtype", choices=("float32", "bfloat16"), default="float32", help="of every model")
    parser.add_argument("--backend", choices=BACKENDS, default="auto", help="the students' `recurrence_backend`")
    usual = MEASURES + CHAT_MEASURES + KL_MEASURES
    parser.add_argument("--measures", nargs="*", choices=(*usual, *LONGEST_RECALL, "long_chat"), default=usual)
    parser.add_argument("--longest", type=int, default=LONGEST, help="the most tokens in the longest measures")
    parser.add_argument("--budgets", nargs="+", choices=BUDGETS, default=["usual"])
    parser.add_argument("--documents", nargs="+", type=Path, default=[], help="files from documents.py, a row for each")
    parser.add_argument("--share-text", action="store_true", help="later runs take the first one's calibration text")
    parser.add_argument("--trials", type=int, default=100, help="for each recall task, and for chat")
    parser.add_argument("--split", choices=("test", "valid"), default="test", help="tune on valid only")
    parser.add_argument("--workspace", type=Path, help="share text and aligned layers among runs; voids their times")
    parser.add_argument("--students", type=Path, help="keep each student in RUN-SEED here, or take it from there")
    parser.add_argument("--out", type=Path, required=True)
    arguments = parser.parse_args()
    if arguments.share_text:
        share_text()

    tokenizer = AutoTokenizer.from_pretrained(arguments.teacher)
    teacher = AutoModelForCausalLM.from_pretrained(arguments.teacher, dtype=arguments.dtype).to(DEVICE)
    text, lambada = arguments.data / f"wiki.{arguments.split}.raw", arguments.data / "tasks/lambada_openai.jsonl"
    protocol = Protocol(
        tokenizer, text, lambada, arguments.trials, teacher, FACT_SEEDS[arguments.split], arguments.longest
    )
    documents = [load_documents(path) for path in arguments.documents]
    for name, seed in itertools.product(arguments.runs, arguments.seeds):
        student = converted(name, seed, teacher, arguments)
        for label, changes in budgets(name, student.config, arguments.budgets, protocol.longest(student)).items():
            student.config.update(changes | {"recurrence_backend": arguments.backend})
            row = {"teacher": arguments.teacher, "run": label, "seed": seed, "split": arguments.split}
            for tensors, about in documents:
                append_row(arguments.out, row | score(Student(student), tensors, about)[0])
            if arguments.measures:
                row |= protocol.score(student, arguments.measures)
                row |= {"trials": arguments.trials, "dtype": arguments.dtype, "longest": protocol.longest(student)}
                row |= facts(student) | {"backend": student.last_backend}
                append_row(arguments.out, row)
                print(json.dumps(row), flush=True)
        torch.cuda.empty_cache()


if __name__ == "__main__":
    main()
