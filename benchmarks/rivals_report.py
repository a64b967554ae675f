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
    "student": ("student", "*"),
    "student_one_in_2": ("student at keep_tokens=1/2", "*"),
    "student_one_in_8": ("student at keep_tokens=1/8", "*"),
    "fp8": ("fp8 cache", "P"),
    "quanto_4bit_by_channel": ("Transformers' 4-bit cache", "^"),
    "grouped_4bit": ("4.5-bit cache", ">"),
    "grouped_2bit": ("2.5-bit cache", "<"),
    "quanto_2bit_by_channel": ("Transformers' 2-bit cache", "v"),
    "kvzip": ("KVzip", "o"),
    "kvzip_4bit": ("KVzip in 4 bits", "X"),
    "streaming": ("StreamingLLM", "s"),
    "expected_attention": ("Expected Attention", "D"),
}


def draw(rows):
    teacher = rows["teacher"]
    figure = Figure(figsize=(7.5, 3.4), layout="constrained")
    panel = figure.subplots()
    for name, (label, marker) in METHODS.items():
        if row := rows.get(name):
            share = row["cache_bytes"] / teacher["cache_bytes"]
            panel.plot(share, row["kl"], marker, markersize=15 if marker == "*" else 7, label=label)
    panel.set(title=f"{teacher['teacher'].split('/')[-1]} at {teacher['length']:,} tokens", yscale="log")
    panel.set(xlabel="cache, of the teacher's", ylabel="KL from the teacher (lower is better)")
    panel.set_xlim(left=0)
    panel.xaxis.set_major_formatter(PercentFormatter(1, decimals=0))
    panel.yaxis.set_major_formatter(ScalarFormatter())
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
