"""The plots on a card, drawn from the conversion report."""

import functools
import io
import json
import math
from collections.abc import Callable

from matplotlib.cm import ScalarMappable
from matplotlib.colors import Normalize
from matplotlib.figure import Figure
from matplotlib.font_manager import FontProperties
from matplotlib.patches import Rectangle

from ..model.checkpoint.files import Report

_KEPT, _CONVERTED, _BEFORE = "#d95f02", "#1f78b4", "#aaaaaa"
_KEPT_COLOURS = "Oranges"
_COLUMNS = 100


def layer_plot(report: Report) -> Figure:
    layers, scores = report["layers"], report["selection"]["scores"]
    figure = Figure(figsize=(7, 4.6 if scores else 2.8), layout="constrained")
    panels = figure.subplots(2 if scores else 1, sharex=True, squeeze=False)[:, 0]
    indices = [layer["index"] for layer in layers]
    for key, colour, label in (("error_before", _BEFORE, "at the start"), ("error_after", _CONVERTED, "aligned")):
        panels[0].plot(indices, [max(layer[key], 1e-9) for layer in layers], "o", color=colour, label=label)
    panels[0].set(yscale="log", ylabel="relative error")
    panels[0].legend(loc="lower right", bbox_to_anchor=(1, 1), ncols=2, frameon=False)
    if scores:
        for kept, colour, label in ((True, _KEPT, "kept"), (False, _CONVERTED, "converted")):
            chosen = [
                i for i, score in enumerate(scores) if score is not None and (i in report["selection"]["kept"]) == kept
            ]
            panels[1].bar(chosen, [scores[i] for i in chosen], color=colour, label=label)
        panels[1].set(ylabel="score, nats per token")
        panels[1].legend(loc="lower right", bbox_to_anchor=(1, 1), ncols=2, frameon=False)
    panels[-1].set(xlabel="layer")
    panels[-1].locator_params("x", integer=True)
    return figure


def head_plot(report: Report) -> Figure:
    scores = report["selection"]["head_scores"]
    heads = len(next(filter(None, scores)))
    # Scores span orders of magnitude, and a head that is better off with the memory has a negative one.
    floor = max(max(max(layer) for layer in scores if layer), 1e-9) / 1000
    grid = [[max(layer[head], floor) if layer else math.nan for layer in scores] for head in range(heads)]
    figure = Figure(figsize=(7, min(1.4 + 0.2 * heads, 6)), layout="constrained")
    panel = figure.subplots()
    image = panel.imshow(grid, norm="log", vmin=floor, vmax=1000 * floor, cmap="Blues", aspect="auto")
    panel.plot(*zip(*report["selection"]["kept_heads"], strict=True), "o", color=_KEPT, markersize=5)
    panel.set(xlabel="layer", ylabel="key-value head")
    panel.locator_params(integer=True)
    figure.colorbar(image, label="nats per token")
    return figure


def share_plot(report: Report) -> Figure:
    shares = report["shares"]
    heads = max(map(len, shares))
    grid = [[layer[head] if layer else math.nan for layer in shares] for head in range(heads)]
    figure = Figure(figsize=(7, min(1.4 + 0.2 * heads, 6)), layout="constrained")
    panel = figure.subplots()
    image = panel.imshow(grid, vmin=0, vmax=1, cmap=_KEPT_COLOURS, aspect="auto")
    panel.set(xlabel="layer", ylabel="key-value head")
    panel.locator_params(integer=True)
    figure.colorbar(image, label="share of tokens kept")
    return figure


def passage_plot(report: Report) -> Figure:
    """In a fixed-width font, so that each token's box can be placed by counting characters."""
    passage = report["passage"]
    colours = ScalarMappable(Normalize(0, 1), _KEPT_COLOURS)
    placed, line, column = [], 0, 0
    for token, kept in zip(passage["tokens"], passage["kept"], strict=True):
        shown = "".join(character if character.isprintable() else "¶" for character in token)
        if column + len(shown) > _COLUMNS or (token.startswith(" ") and column > _COLUMNS - 12):
            line, column = line + 1, 0
        placed.append((column, line, shown, kept))
        line, column = (line + 1, 0) if token.endswith("\n") and column else (line, column + len(shown))

    figure = Figure(figsize=(8, 0.9 + 0.22 * (line + 1)))
    panel = figure.add_axes((0.02, 0.7 / figure.get_figheight(), 0.96, 1 - 0.8 / figure.get_figheight()))
    panel.set(xlim=(0, _COLUMNS), ylim=(line + 1, 0))
    panel.set_axis_off()
    # A character of this font is 0.602 of its size wide.
    font = FontProperties(family="DejaVu Sans Mono", size=8 * 0.96 * 72 / _COLUMNS / 0.602)
    for column, line, shown, kept in placed:
        panel.add_patch(Rectangle((column, line + 0.05), len(shown), 0.9, color=colours.to_rgba(kept), linewidth=0))
        ink = "white" if kept > 0.7 else "black"
        panel.text(column, line + 0.72, shown, color=ink, font=font, parse_math=False)
    legend = figure.add_axes((0.3, 0.45 / figure.get_figheight(), 0.4, 0.1 / figure.get_figheight()))
    figure.colorbar(colours, legend, orientation="horizontal", label="share of the heads that keep the token")
    return figure


def half_life_plot(report: Report) -> Figure:
    heads = [
        (before, after, layer["index"])
        for layer in report["layers"]
        if not layer["kept"]
        for before, after in zip(layer["half_life"], layer["half_life_after"], strict=True)
    ]
    before, after, index = zip(*heads, strict=True)
    figure = Figure(figsize=(5, 4), layout="constrained")
    panel = figure.subplots()
    figure.colorbar(panel.scatter(before, after, c=index, s=14), label="layer")
    ends = [min(before + after), max(before + after)]
    panel.plot(ends, ends, color=_BEFORE, zorder=0)
    panel.set(xscale="log", yscale="log", xlabel="half-life at the start, tokens", ylabel="after alignment")
    return figure


@functools.lru_cache(maxsize=32)
def as_png(plot: Callable[[Report], Figure], report_json: str) -> bytes:
    """Drawing is slow, and each checkpoint of a training run has the same plots."""
    image = io.BytesIO()
    plot(json.loads(report_json)).savefig(image, format="png", dpi=100, metadata={"Software": None})
    return image.getvalue()


def plots_for(report: Report) -> dict[str, tuple[Callable[[Report], Figure], str]]:
    """By file name, each plot that the report has the figures for, and its caption."""
    plots: dict[str, tuple[Callable[[Report], Figure], str]] = {}
    if report["selection"].get("head_scores"):
        plots["heads.png"] = head_plot, "What keeping each head is worth, with a dot on those that were kept"
    if report.get("passage", {}).get("tokens"):
        budget = f"keep_tokens={report['passage']['keep_tokens']:g}"
        plots["passage.png"] = passage_plot, f"Which tokens of a passage stay in the cache, at {budget}"
    if "shares" in report:
        plots["shares.png"] = share_plot, "The share of its old tokens that each head keeps, as it was converted"
    return plots | {
        "layers.png": (layer_plot, "Each layer's held-out error and, where layers were ranked, its score"),
        "half_lives.png": (half_life_plot, "Each GDN head's half-life before and after alignment"),
    }
