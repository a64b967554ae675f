"""Draws quality against cache size, from the rows of students and rivals on long documents.

python benchmarks/rivals_report.py results/documents.jsonl rivals.png
"""

import argparse
import statistics
from pathlib import Path

from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter
from rows import read_rows

# Each method's label, marker and colour. The teacher is the yardstick and has no point.
METHODS = {
    "tokens": ("the student", "*", "C3"),
    "fp8": ("fp8 cache", "P", "C0"),
    "grouped_4bit": ("4.5-bit cache", ">", "C1"),
    "grouped_2bit": ("2.5-bit cache", "<", "C2"),
    "kvzip": ("KVzip", "o", "C4"),
    "kvzip_4bit": ("KVzip in 4 bits", "X", "C5"),
}
PANELS = [("HuggingFaceTB/SmolLM3-3B", 32768), ("HuggingFaceTB/SmolLM2-135M-Instruct", 8192)]


def by_method(rows, teacher, length):
    own = [row for row in rows if (row["teacher"], row["length"]) == (teacher, length)]
    return {row.get("method") or row["run"]: row for row in own}


def draw(rows):
    figure, points = Figure(figsize=(8.5, 3.2), layout="constrained"), {}
    panels = figure.subplots(1, len(PANELS), sharey=True)
    for panel, (teacher, length) in zip(panels, PANELS, strict=True):
        found = by_method(rows, teacher, length)
        for name, (label, marker, colour) in METHODS.items():
            if row := found.get(name):
                share, kl = row["cache_bytes"] / found["teacher"]["cache_bytes"], statistics.mean(row["kl"])
                (points[label],) = panel.plot(share, kl, marker, color=colour, markersize=15 if marker == "*" else 7)
        panel.set(title=f"{teacher.split('/')[-1]} at {length // 1024}K", yscale="log")
        panel.set(xlabel="cache, of the teacher's", xlim=(0, 0.55))
        panel.xaxis.set_major_formatter(PercentFormatter(1, decimals=0))
    panels[0].set_ylabel("KL from the teacher (lower is better)")
    panels[0].yaxis.set_major_formatter("{x:g}")
    figure.legend(points.values(), points, loc="outside right center", frameon=False)
    return figure


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("rows", type=Path)
    parser.add_argument("picture", type=Path)
    arguments = parser.parse_args()
    draw(read_rows(arguments.rows)).savefig(arguments.picture, dpi=100)


if __name__ == "__main__":
    main()
