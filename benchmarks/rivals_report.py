"""Draws quality against cache size, from the rows that rivals.py wrote for one teacher and length.

python benchmarks/rivals_report.py rivals.jsonl rivals.png
"""

import argparse
from pathlib import Path

from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter, ScalarFormatter
from rows import read_rows

# Each method's label and marker. The teacher is the yardstick and has no point.
METHODS = {
    "student": ("head-wise student", "*"),
    "no_memory": ("its heads, no memory", "x"),
    "kvzip": ("KVzip", "o"),
    "streaming": ("StreamingLLM", "s"),
    "expected_attention": ("Expected Attention", "D"),
    "quanto_4bit_by_channel": ("4-bit cache", "^"),
    "quanto_2bit_by_channel": ("2-bit cache", "v"),
}


def recall(row):
    outcomes = "".join(row["recall"].values())
    return outcomes.count("1") / len(outcomes)


def draw(rows):
    teacher = rows["teacher"]
    figure = Figure(figsize=(10, 3.6), layout="constrained")
    figure.suptitle(f"{teacher['teacher']} at {teacher['length']:,} tokens")
    found, divergence = figure.subplots(1, 2, sharex=True)
    found.axhline(recall(teacher), color="grey", linestyle=":", label="teacher, whole cache")
    for name, (label, marker) in METHODS.items():
        row = rows[name]
        share = row["cache_bytes"] / teacher["cache_bytes"]
        size = 15 if name == "student" else 7
        found.plot(share, recall(row), marker, markersize=size, label=label)
        divergence.plot(share, row["kl"], marker, markersize=size)

    found.set(title="Facts found (higher is better)", ylim=(0, 1))
    found.yaxis.set_major_formatter(PercentFormatter(1))
    divergence.set(title="KL from the teacher (lower is better)", yscale="log")
    divergence.yaxis.set_major_formatter(ScalarFormatter())
    for panel in (found, divergence):
        panel.set(xlabel="cache, of the teacher's")
        panel.xaxis.set_major_formatter(PercentFormatter(1, decimals=0))
    found.set_xlim(left=0)
    figure.legend(loc="outside right center", frameon=False)
    return figure


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("rows", type=Path)
    parser.add_argument("picture", type=Path)
    arguments = parser.parse_args()
    rows = {row["method"]: row for row in read_rows(arguments.rows)}
    draw(rows).savefig(arguments.picture, dpi=100)


if __name__ == "__main__":
    main()
