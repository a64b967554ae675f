"""Ratios and a picture from the rows that speed.py wrote.

    python benchmarks/speed_report.py speed.jsonl --plot speed.png

Each ratio is against the faster of the two teachers in that cell.
"""

import argparse
from pathlib import Path

from matplotlib.figure import Figure
from rows import read_rows

BASELINES = ("teacher", "fast_teacher")
LABELS = {
    "tokens": "student",
    "tokens_one_in_8": "keep_tokens=1/8",
    "heads": "head-wise",
    "student": "pure",
    "window": "window=64",
}
COSTS = {"prefill": "seconds", "decode": "ms", "throughput": "tokens_per_second"}


def cell_of(row):
    batch = None if row["part"] == "throughput" else row.get("batch", 1)
    mode = "plain" if row.get("mode") == "dynamic" else row.get("mode")  # a teacher's plain cache is dynamic
    return row["device"], row["shape"], row["part"], mode, batch, row["length"]


def cost(row):
    value = row[COSTS[row["part"]]]
    return 1 / value if row["part"] == "throughput" else value


def best_baselines(rows):
    """The faster teacher's row for each cell."""
    ranked = sorted((row for row in rows if row["model"] in BASELINES), key=cost, reverse=True)
    return {cell_of(row): row for row in ranked}


def print_ratios(rows):
    baselines = best_baselines(rows)
    for row in rows:
        baseline = baselines.get(cell_of(row))
        if row["model"] not in BASELINES and baseline:
            unit = COSTS[row["part"]]
            cell = " ".join(str(field) for field in cell_of(row)[1:] if field is not None)
            cell += f", chunks of {row['chunk']}" if "chunk" in row else ""
            cell += ", dynamic cache" if row.get("mode") == "dynamic" else ""
            figures = f"{row[unit]} {unit}, {baseline['model']} {baseline[unit]}"
            print(f"{row['model']}, {cell}: {figures}, {cost(baseline) / cost(row):.2f} times as fast")


def plot(rows, path):
    rows = [row for row in rows if row["shape"] == rows[0]["shape"] and "chunk" not in row]
    lines = {"faster teacher": list(best_baselines(rows).values())}
    lines |= {label: [row for row in rows if row["model"] == name] for name, label in LABELS.items()}
    figure = Figure(figsize=(10, 3.6), layout="constrained")
    panels = {("prefill", None): "seconds", ("decode", "static"): "ms a token, static cache"}
    for panel, ((part, mode), unit) in zip(figure.subplots(1, 2), panels.items(), strict=True):
        for colour, (label, own) in enumerate(lines.items()):
            points = sorted((row["length"], cost(row)) for row in own if cell_of(row)[2:5] == (part, mode, 1))
            if points:
                panel.plot(*zip(*points, strict=True), "o-", color=f"C{colour}", label=label)
        panel.set(title=f"{rows[0]['shape']}: {part}, batch 1", xscale="log", xlabel="context, tokens", ylabel=unit)
        panel.set_ylim(bottom=0)
        panel.legend(frameon=False)
    figure.savefig(path, dpi=100)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("rows", type=Path)
    parser.add_argument("--plot", type=Path, help="draws the first shape")
    arguments = parser.parse_args()
    rows = [row for row in read_rows(arguments.rows) if row.get("part") in COSTS and "error" not in row]
    print_ratios(rows)
    if arguments.plot:
        plot(rows, arguments.plot)


if __name__ == "__main__":
    main()
