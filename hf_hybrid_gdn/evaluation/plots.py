"""Recall by length and depth, as a heat map."""

from collections.abc import Mapping, Sequence
from typing import Any

from matplotlib.figure import Figure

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
