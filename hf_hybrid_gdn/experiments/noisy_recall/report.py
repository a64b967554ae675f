"""The experiment's table and learning curves."""

import statistics
from collections.abc import Sequence

from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from scipy import stats

from .cells import PUBLISHED_SEEDS, Cell
from .experiment import Results

SOLVED = 80
COLUMNS = ("V / L", "memory", "read", "accuracy", "solved", "over plain", "published")
_COLOURS = {"plain": "#777777", "orthogonal": "#d95f02"}


def mean_and_interval(values: Sequence[float], sign: str = "") -> str:
    """The mean and, of two or more values, the half-width of Student's 95% interval."""
    mean = f"{statistics.fmean(values):{sign}.1f}"
    return mean if len(values) < 2 else f"{mean} ± {stats.t.ppf(0.975, len(values) - 1) * stats.sem(values):.1f}"


def _setting(cell: Cell) -> tuple[int, int, str, str]:
    """What the two cells of a pair have in common."""
    return cell.vocab, cell.length, cell.memory, cell.changes


def _difference(cell: Cell, results: Results) -> str:
    """Over the seeds that both reads have finished."""
    plain = next((runs for c, runs in results.items() if c.readout == "plain" and _setting(c) == _setting(cell)), {})
    gains = [run["accuracy"] - plain[seed]["accuracy"] for seed, run in results[cell].items() if seed in plain]
    return f"{mean_and_interval(gains, '+')} (n={len(gains)})" if gains and cell.readout != "plain" else ""


def table_rows(results: Results) -> list[tuple[str, ...]]:
    """One row of `COLUMNS` for each cell."""
    rows: list[tuple[str, ...]] = []
    for cell in sorted(results, key=lambda cell: (_setting(cell), cell.readout != "plain")):
        scores = [run["accuracy"] for run in results[cell].values()]
        setting = f"{cell.vocab} / {cell.length}" + f", {cell.changes}" * bool(cell.changes)
        solved = f"{sum(score > SOLVED for score in scores)}/{len(scores)}"
        published = "{} ± {} ({}/{})".format(*cell.published, PUBLISHED_SEEDS) if cell.published else ""
        rows.append(
            (
                setting,
                cell.memory,
                cell.readout,
                mean_and_interval(scores),
                solved,
                _difference(cell, results),
                published,
            )
        )
    return rows


def learning_curves(results: Results) -> Figure:
    """One panel for each pair of cells, with a line for each seed."""
    settings = sorted({_setting(cell) for cell in results})
    columns = min(len(settings), 3)
    lines = -(-len(settings) // columns)
    figure = Figure(figsize=(3.6 * columns, 3 * lines), layout="constrained")
    for number, setting in enumerate(settings, 1):
        panel = figure.add_subplot(lines, columns, number)
        for cell in (cell for cell in results if _setting(cell) == setting):
            for run in results[cell].values():
                panel.plot(*zip(*run["curve"], strict=True), color=_COLOURS[cell.readout], alpha=0.7)
        title = "{} / {}, {}\n{}".format(*setting).strip()
        panel.set(title=title, xlabel="step", ylabel="recall, %", ylim=(-2, 102))
    keys = [Line2D([], [], color=colour, label=readout) for readout, colour in _COLOURS.items()]
    figure.legend(handles=keys, loc="outside lower center", ncols=len(keys), frameon=False)
    return figure
