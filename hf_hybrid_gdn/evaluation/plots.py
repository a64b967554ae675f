"""Recall by length and depth, and quality against cache."""

from collections.abc import Mapping, Sequence
from typing import Any

from matplotlib.figure import Figure

from .rates import Rate
from .tasks import TASKS


def heat_map(recall: Mapping[str, Sequence[Any]]) -> Figure:
    """A panel for each task and model. `recall` maps each model's name to its cells."""
    cells = next(iter(recall.values()))
    tasks = list(dict.fromkeys(cell.task for cell in cells))
    lengths = sorted({cell.length for cell in cells})
    depths = sorted({cell.depth for cell in cells})
    size = ((1.6 + 0.8 * len(lengths)) * len(recall) + 1, 2.8 * len(tasks))
    figure = Figure(figsize=size, layout="constrained")
    for task, panels in zip(tasks, figure.subplots(len(tasks), len(recall), squeeze=False), strict=True):
        for (name, own), panel in zip(recall.items(), panels, strict=True):
            rates = {(cell.depth, cell.length): 100 * cell.correct / cell.trials for cell in own if cell.task == task}
            grid = [[rates[depth, length] for length in lengths] for depth in depths]
            image = panel.imshow(grid, vmin=0, vmax=100, cmap="viridis", aspect="auto")
            for (depth, length), rate in rates.items():
                place = lengths.index(length), depths.index(depth)
                panel.text(*place, f"{rate:.0f}", ha="center", va="center", color="black" if rate > 60 else "white")
            panel.set_xticks(range(len(lengths)), [f"{length:,}" for length in lengths])
            panel.set_yticks(range(len(depths)), [f"{depth:.0%}" for depth in depths])
            panel.set(title=f"{name}: {TASKS[task]}", xlabel="context, tokens", ylabel="depth of the key")
    figure.colorbar(image, ax=figure.axes, label="keys recalled, %")
    return figure


def quality_plot(
    curves: Mapping[str, Sequence[tuple[float, Rate]]], teacher: Mapping[str, tuple[float, Rate]]
) -> Figure:
    """Each measure's share right, with its interval, against the cache in MB. A star is the teacher."""
    figure = Figure(figsize=(8, 3.8), layout="constrained")
    panel = figure.subplots()
    for name, points in curves.items():
        sizes, rates = zip(*points, strict=True)
        errors = [[100 * abs(rate.interval[side] - rate.rate) for rate in rates] for side in (0, 1)]
        drawn = panel.errorbar(sizes, [100 * rate.rate for rate in rates], errors, marker="o", capsize=3, label=name)
        if name in teacher:
            panel.plot(teacher[name][0], 100 * teacher[name][1].rate, "*", markersize=13, color=drawn[0].get_color())
    panel.set(xlabel="cache of one sequence, MB", ylabel="right, %", ylim=(-4, 104))
    panel.set_xlim(left=0)
    figure.legend(loc="outside right upper", frameon=False)
    return figure
