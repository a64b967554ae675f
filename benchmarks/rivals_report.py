"""Draws quality against cache size, from the rows of students and rivals on long documents.

python benchmarks/rivals_report.py results/documents.jsonl rivals.png
"""

import argparse
import statistics
from pathlib import Path

from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter
from rows import read_rows

# Each rival's label, marker and colour. The teacher is the yardstick and has no point.
RIVALS = {
    "fp8": ("fp8 cache", "P", "C0"),
    "grouped_4bit": ("4.5-bit cache", ">", "C1"),
    "grouped_2bit": ("2.5-bit cache", "<", "C2"),
    "kvzip": ("KVzip", "o", "C4"),
    "kvzip_4bit": ("KVzip in 4 bits", "X", "C5"),
    "ada_snapkv": ("SnapKV", "s", "C7"),
    "ada_snapkv_4bit": ("SnapKV in 4 bits", "D", "C9"),
}
BUDGETS = {"tokens_one_in_2": "1/2", "tokens": "1/4", "tokens_one_in_8": "1/8", "tokens_one_in_16": "1/16"}
TEACHER, LENGTH = "HuggingFaceTB/SmolLM3-3B", 32768


def by_method(rows, teacher, length):
    own = [row for row in rows if (row["teacher"], row["length"]) == (teacher, length)]
    return {row.get("method") or row["run"]: row for row in own}


def draw(rows):
    found = by_method(rows, TEACHER, LENGTH)
    whole = found["teacher"]["cache_bytes"]
    points = {name: (row["cache_bytes"] / whole, statistics.mean(row["kl"])) for name, row in found.items()}
    figure = Figure(figsize=(7, 3.2), layout="constrained")
    axes = figure.subplots()
    sizes, divergences = zip(*(points[run] for run in BUDGETS), strict=True)
    axes.plot(sizes, divergences, "*-", color="C3", markersize=13, label="the student, by keep_tokens")
    for run, label in BUDGETS.items():
        axes.annotate(label, points[run], xytext=(7, 3), textcoords="offset points", color="C3")
    for name, (label, marker, colour) in RIVALS.items():
        axes.plot(*points[name], marker, color=colour, markersize=7, label=label)
    axes.set(title=f"{TEACHER.split('/')[-1]} at {LENGTH // 1024}K", yscale="log", xlim=(0, 0.55))
    axes.set(xlabel="cache, of the teacher's", ylabel="KL from the teacher (lower is better)")
    axes.xaxis.set_major_formatter(PercentFormatter(1, decimals=0))
    axes.yaxis.set_major_formatter("{x:g}")
    axes.legend(frameon=False)
    return figure


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("rows", type=Path)
    parser.add_argument("picture", type=Path)
    arguments = parser.parse_args()
    draw(read_rows(arguments.rows)).savefig(arguments.picture, dpi=100)


if __name__ == "__main__":
    main()
