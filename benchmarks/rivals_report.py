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
RECALL_TASKS = ("keys", "serials", "records")


def by_method(rows, teacher, length):
    own = [row for row in rows if (row["teacher"], row["length"]) == (teacher, length)]
    return {row.get("method") or row["run"]: row for row in own}


def rates(row, tasks):
    """The share right in each document."""
    each = ["".join(marks) for marks in zip(*(row[task] for task in tasks), strict=True)]
    return [marks.count("1") / len(marks) for marks in each]


def draw_panel(axes, found, by_document):
    """Each method's mean of `by_document(row)`, against its cache."""
    whole = found["teacher"]["cache_bytes"]
    points = {name: (row["cache_bytes"] / whole, statistics.mean(by_document(row))) for name, row in found.items()}
    sizes, figures = zip(*(points[run] for run in BUDGETS), strict=True)
    label = f"the student, keeping {', '.join(reversed(BUDGETS.values()))}"
    axes.plot(sizes, figures, "*-", color="C3", markersize=13, label=label)
    for name, (label, marker, colour) in RIVALS.items():
        axes.plot(*points[name], marker, color=colour, markersize=7, label=label)
    axes.set(xlabel="cache, of the teacher's", xlim=(0, 0.55))
    axes.xaxis.set_major_formatter(PercentFormatter(1, decimals=0))


def draw(rows):
    """Recall stands beside the KL, since a press can continue a text well and still have lost its facts."""
    found = by_method(rows, TEACHER, LENGTH)
    figure = Figure(figsize=(8.5, 3.8), layout="constrained")
    figure.suptitle(f"{TEACHER.split('/')[-1]} at {LENGTH // 1024}K")
    kl_axes, recall_axes = figure.subplots(1, 2)

    draw_panel(kl_axes, found, lambda row: row["kl"])
    kl_axes.set(ylabel="KL from the teacher (lower is better)", yscale="log")
    kl_axes.yaxis.set_major_formatter("{x:g}")

    draw_panel(recall_axes, found, lambda row: rates(row, RECALL_TASKS))
    recall_axes.set(ylabel="recall (higher is better)")
    recall_axes.yaxis.set_major_formatter(PercentFormatter(1, decimals=0))

    figure.legend(handles=kl_axes.lines, loc="outside lower center", ncols=4, frameon=False, fontsize="small")
    return figure


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("rows", type=Path)
    parser.add_argument("picture", type=Path)
    arguments = parser.parse_args()
    draw(read_rows(arguments.rows)).savefig(arguments.picture, dpi=100)


if __name__ == "__main__":
    main()
