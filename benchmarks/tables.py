"""Writes the tables of the README and the docs from benchmarks/results/.

    python benchmarks/tables.py

Each stands between `<!-- table: NAME -->` and `<!-- end -->`, and NAME is a function here.
"""

import collections
import functools
import re
import statistics
from pathlib import Path

from rivals_report import BUDGETS, RECALL_TASKS, RIVALS, by_method, rates
from rows import read_rows
from scipy import stats

from hf_hybrid_gdn.experiments.noisy_recall.experiment import read_results
from hf_hybrid_gdn.experiments.noisy_recall.report import table_rows

ROOT = Path(__file__).parents[1]
RESULTS = ROOT / "benchmarks/results"
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
_MARKED = re.compile(r"(?P<start><!-- table: (?P<name>\w+) -->\n).*?(?=<!-- end -->)", re.DOTALL)
SMOLLM3, GRANITE = "HuggingFaceTB/SmolLM3-3B", "ibm-granite/granite-4.0-350m"
SMOLLM2, LARGE_SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolLM2-1.7B-Instruct"
# Each teacher's name in the tables, and the lengths of its documents in K.
TEACHERS = {SMOLLM3: ("3B", (8, 32, 64)), LARGE_SMOLLM2: ("1.7B", (8,)), GRANITE: ("granite", (32,))}

# Each column's title, the path to its figure in a row, and the figure's format.
PPL, PPL_4K = ("PPL", "ppl", ".2f"), ("PPL 4K", "ppl_4k", ".2f")
LAMBADA = ("LAMBADA", "lambada", ".1f")
CHAT_KL, CACHE = ("chat KL", "chat.kl", ".4f"), ("cache", "share", ".1%")
ON_DOCUMENTS = [("KL", "kl", ".4f"), ("recall, %", "recall", ""), ("copying, %", "copying", "")]


def rows(file, **wanted):
    found = read_rows(RESULTS / f"{file}.jsonl")
    return [row for row in found if all(row.get(key) == value for key, value in wanted.items())]


def figures(file, **wanted):
    """The matching rows as one, since a student's measures can come from several calls."""
    return functools.reduce(dict.__or__, rows(file, **wanted))


def cell(row, path, form):
    for key in path.split("."):
        row = (row or {}).get(key)
    return "" if row is None else format(row, form)


def markdown(header, lines):
    lines = ["| " + " | ".join(map(str, line)) + " |" for line in (header, *lines)]
    return "\n".join([lines[0], "|" + "---|" * len(header), *lines[1:], ""])


def table(labelled_rows, columns):
    """`labelled_rows` are pairs, since a label can repeat."""
    lines = [[label, *(cell(row, path, form) for _, path, form in columns)] for label, row in labelled_rows]
    return markdown(["", *(title for title, _, _ in columns)], lines)


def beside_teacher(row, teacher):
    """A row's figures over its documents. Rates have the 95% interval of their paired difference from the teacher's."""
    found = {"share": row["cache_bytes"] / teacher["cache_bytes"], "kl": statistics.mean(row["kl"])}
    for name, tasks in (("recall", RECALL_TASKS), ("copying", ("copy",))):
        own, theirs = rates(row, tasks), rates(teacher, tasks)
        differences = [ours - other for ours, other in zip(own, theirs, strict=True)]
        margin = stats.sem(differences) * stats.t.ppf(0.975, len(own) - 1)
        found[name] = f"{100 * statistics.mean(own):.0f}" + f" ± {100 * margin:.0f}" * (row is not teacher)
    return row | found


def on_documents(teacher, length):
    found = by_method(rows("documents"), teacher, length)
    return {name: beside_teacher(row, found["teacher"]) for name, row in found.items()}


def beside_rivals(teacher, length, student):
    found = on_documents(teacher, length)
    lines = {"teacher": found["teacher"]}
    lines |= {label: found[name] for name, (label, *_) in RIVALS.items() if name in found}
    lines["**the student**"] = found[student]
    return table(lines.items(), [CACHE, *ON_DOCUMENTS])


def rivals():
    return beside_rivals(SMOLLM3, 32768, "tokens")


def cpu_rivals():
    return beside_rivals(SMOLLM2, 8192, "tokens_quick")


def budgets():
    lines = []
    for teacher, (name, lengths) in TEACHERS.items():
        for length in lengths:
            found = on_documents(teacher, 1024 * length)
            labels = {"teacher": f"**{name}, {length}K**"} | BUDGETS | {"tokens_stretch": "0.087"}
            lines += [(label, found[run]) for run, label in labels.items() if run in found]
    return table(lines, [CACHE, *ON_DOCUMENTS])


def chats():
    columns = [("long PPL", "by_position.all", ".3f"), CHAT_KL, ("long answers' KL", "long_chat.kl", ".4f")]
    lines = []
    for teacher, (name, _) in TEACHERS.items():
        for run, label in ({"teacher": f"**{name}**"} | BUDGETS).items():
            lines.append((label, figures("quality_larger", teacher=teacher, run=run)))
    return table(lines, columns)


def stretch():
    teacher = figures("ideas", method="teacher")
    ideas = {
        "as_saved": "the default",
        "trained_shares": "shares as trained",
        "plain_sigmoid": "without the 1.1",
        "short_window": "`window=128`, and more tokens",
        "weaker_state": "`far_limit=2048`",
        "stronger_state": "`far_limit=8192`",
    }

    def for_granite(row):
        recall = 100 * statistics.mean(rates(row, RECALL_TASKS))
        return {"granite": {"kl": statistics.mean(row["kl"]), "recall": recall}}

    lines = {"teacher": beside_teacher(teacher, teacher)}
    for idea, label in ideas.items():
        lines[label] = beside_teacher(figures("ideas", teacher=SMOLLM3, idea=idea), teacher)
        lines[label] |= for_granite(figures("ideas", teacher=GRANITE, idea=idea))
    lines["converted with `polish_reach=0`"] = for_granite(figures("ideas_no_gap", teacher=GRANITE))
    granite = [("granite's KL", "granite.kl", ".4f"), ("its recall, %", "granite.recall", ".0f")]
    return table(lines.items(), [*ON_DOCUMENTS, *granite])


def conversions():
    found = {
        "SmolLM2-135M, on two CPU cores": figures("quality_cpu", run="tokens_quick"),
        "SmolLM2-135M": figures("quality_gpu", run="tokens"),
        "SmolLM3-3B, on a shared card": figures("quality_larger", teacher=SMOLLM3, run="tokens"),
        "Qwen3-8B's shape": figures("scale", recipe="standard_heads"),
    }
    found = {label: row | {"peak": row.get("device_gb")} for label, row in found.items()}
    for label, wanted in (("8B in 16 GB", {"max_memory": "16GB"}), ("32B in 79 GiB", {"shape": "32b"})):
        row = figures("large_teacher", **wanted)
        seconds = row["whole_seconds"] | {"total": sum(row["whole_seconds"].values())}
        found[label] = {"seconds": seconds, "peak": max(row["peak_gb"].values())}
    times = [(stage, f"seconds.{stage}", ",.0f") for stage in ("sampling", "survey", "alignment", "polish", "total")]
    return table(found.items(), [*times, ("peak, GB", "peak", ".1f")])


def stages():
    runs = {f"tokens_unpolished_{init}": f"`{init}`" for init in ("copy", "align_only", "taylor_only", "taylor")}
    runs |= {"tokens": "`taylor`, polished: the default", "tokens_no_gap": "with `polish_reach=0`"}
    runs = {f"{run}_early_limit": label for run, label in runs.items()} | {"tokens_no_state": "with no state"}
    documents, lines = on_documents(SMOLLM3, 32768), {}
    for run, label in runs.items():
        lines[label] = documents[run] | figures("quality_larger", teacher=SMOLLM3, run=run)
        for row in rows("ideas", run=run):
            lines[label]["validation"] = {name: statistics.mean(row[name]) for name in ("kl", "answer_loss")}
    on_validation = [("KL at 64K", "validation.kl", ".4f"), ("answers' loss", "validation.answer_loss", ".3f")]
    return table(lines.items(), [*ON_DOCUMENTS, CHAT_KL, *on_validation])


def compared(file, baseline, cases):
    """`cases` has each line's label, the rows that it is about, and their figure."""
    lines = []
    for label, wanted, figure in cases:
        theirs, ours = (figures(file, model=model, **wanted)[figure] for model in (baseline, "tokens"))
        gain = ours / theirs if figure in ("tokens_per_second", "batch") else theirs / ours
        shown = [f"{value:,}" if isinstance(value, int) else f"{value:.3g}" for value in (theirs, ours)]
        lines.append([label, *shown, f"{gain:.2f}"])
    return markdown(["", "teacher", "student", "times as good"], lines)


def speed():
    lengths = {"512": 512, "4K": 4096, "32K": 32768, "128K": 131072}
    cases = [(f"prompt of {name}, s", {"part": "prefill", "length": n}, "seconds") for name, n in lengths.items()]
    longest, fullest = {"part": "prefill", "length": 131072}, {"part": "throughput"}
    cases += [("its cache, GB", longest, "cache_gb"), ("its peak, GB", longest, "peak_gb")]
    for batch, name in ((1, "4K"), (1, "32K"), (8, "32K")):
        step = {"part": "decode", "batch": batch, "length": lengths[name]}
        cases.append((f"a token at {batch} x {name}, ms", step, "ms"))
    cases.append(("its slowest step, ms", step, "slowest_ms"))
    cases += [("largest batch at 32K", fullest, "batch"), ("its tokens a second", fullest, "tokens_per_second")]
    return compared("speed", "fast_teacher", cases)


def speed_cpu():
    cases = [("prompt of 8K, s", {"part": "prefill"}, "seconds")]
    cases += [(f"a token at {n // 1024}K, ms", {"part": "decode", "length": n}, "ms") for n in (2048, 8192)]
    return compared("speed_cpu", "teacher", cases)


def served(workload):
    """The rows of that workload, by the kind of cache."""
    found = {}
    for row in rows("serving", workload=workload):
        options = dict(zip(row["options"][::2], row["options"][1::2], strict=True))
        found["student" if row["model"] == "tokens" else options.get("--kv-cache-dtype", "bf16")] = row
    return found


def vllm_decoding():
    lines = []
    for length in (32768, 8192, 2048, 1024):
        found = served(str(length))
        rates = {name: row["tokens_per_second"] for name, row in found.items()}
        shown = [
            f"{rates[name]:,} ({found[name]['sequences']})" if name in found else ""
            for name in ("bf16", "fp8", "int4_per_token_head", "student")
        ]
        lines.append([f"{length // 1024}K", *shown, *(f"{rates['student'] / rates[x]:.2f}" for x in ("bf16", "fp8"))])
    return markdown(["", "bf16 cache", "fp8 cache", "4-bit cache", "student", "times bf16", "times fp8"], lines)


def vllm_requests():
    lines = []
    for workload in ("long prompts", "shared prefix", "mixed lengths"):
        found = [served(workload)[name] for name in ("bf16", "fp8", "student")]
        shown = [f"{row['median_ttft_ms'] / 1e3:.1f} s; {row['total_token_throughput']:,.0f}" for row in found]
        lines.append([workload, *shown])
    return markdown(["", "bf16 cache", "fp8 cache", "student"], lines)


def vllm_agreement():
    features = {
        "kv_offloading_size": "an offloaded prefix",
        "enable_lora": "a random LoRA adapter",
        "quantization": "fp8 weights",
        "tensor_parallel_size": "three tensor-parallel ranks, on a CPU",
    }
    lines = {}
    for row in rows("agreement"):
        label = next((label for option, label in features.items() if option in row["options"]), "the defaults")
        if drafting := row["options"].get("speculative_config"):
            label = {"ngram": "drafts from n-grams", "draft_model": "drafts from a model"}[drafting["method"]]
        label += ", for the teacher" * (row["model_type"] != "hybrid_gdn")
        lines[label] = row | {"same": f"{row['same_tokens']} of {row['tokens']}"}
    columns = [("same token", "same", ""), ("mean error", "mean_error", ".4f"), ("largest", "worst_error", ".3f")]
    return table(lines.items(), columns)


def pure():
    columns = [PPL, PPL_4K, LAMBADA, ("key at 4K", "key_4k", ".0f"), ("one of four keys at 1K", "multikey_1k", ".0f")]

    def mean(run):
        found = rows("quality_gpu", run=run, split=None)
        return {path: statistics.mean(row[path] for row in found if path in row) for _, path, _ in columns}

    distilled = figures("distillation", run="ours")
    lines = {"teacher": mean("teacher"), "`standard`": mean("standard")}
    lines |= {"before distillation": distilled["converted"], "after it": distilled}
    return table(lines.items(), columns)


def selection():
    runs = {"`kl`": "quick", "`uniform`": "quick_uniform", "`ga_s2`": "quick_ga_s2", "`ppl`": "quick_ppl"}
    runs |= {"`kl`, `keep=0.5`": "quick_keep_50", "`kl`, `keep=0.75`": "quick_keep_75"}
    lines = {label: figures("quality_cpu", run=run) for label, run in runs.items()}
    return table(lines.items(), [PPL, PPL_4K, ("key at 1K", "key_1k", ".0f")])


def phases():
    lines = []
    for init in ("copy", "zero_gate", "taylor_only", "align_only", "taylor"):
        found = [figures("quality_gpu", run=f"paper_{init}")]
        found += [figures("paper_larger", run=f"paper_{init}", teacher=teacher) for teacher in (LARGE_SMOLLM2, GRANITE)]
        lines.append([f"`{init}`", *(f"{row['ppl']:,.0f}" for row in found)])
    return markdown(["`init`", "SmolLM2-135M", "SmolLM2-1.7B", "granite-4.0-350m"], lines)


def noisy_recall():
    pairs = collections.defaultdict(list)
    for setting, memory, _, accuracy, solved, _, published in table_rows(read_results(RESULTS / "recall")):
        pairs[memory, setting].append((f"{accuracy} ({solved})", published))
    lines = [
        [setting, memory, plain, orthogonal, their_plain, their_orthogonal]
        for (memory, setting), [(plain, their_plain), (orthogonal, their_orthogonal)] in pairs.items()
    ]
    header = ["vocabulary / length", "memory", "plain", "orthogonal", "Tambde's plain", "Tambde's orthogonal"]
    return markdown(header, lines)


def census():
    groups = collections.defaultdict(list)
    for row in rows("census"):
        # The start of a reason is its kind. The rest is particular to the family.
        reason = re.split(r" \(| by \d", row.get("reason", ""))[0]
        reason = re.sub(r"has \w+ layers, which", "has layers that", reason)
        label = {"converts": "Converts", "untried": "Not tried: it could not be shrunk"}.get(row["outcome"])
        groups[label or f"{row['outcome'].capitalize()}: {reason}"].append(row["model_type"])
    return markdown(["", "`model_type`"], [[label, ", ".join(names)] for label, names in sorted(groups.items())])


def with_tables(page):
    return _MARKED.sub(lambda found: found["start"] + globals()[found["name"]](), page)


if __name__ == "__main__":
    for path in PAGES:
        path.write_text(with_tables(path.read_text(encoding="utf-8")), encoding="utf-8")
