"""An evaluation as one HTML page that loads nothing."""

import base64
import io
from importlib import resources
from typing import Any

from jinja2 import Environment

from .plots import quality_plot
from .rates import Rate
from .tasks import TASKS


def _points(result: Any, side: str) -> dict[str, tuple[float, Rate]]:
    """For the "model" or the "teacher": each measure beside the cache, both at the longest length."""
    scores = getattr(result, side)
    if scores is None or not scores.cache_bytes:
        return {}
    length = max(scores.cache_bytes)
    rates = {TASKS[task]: scores.recalled(task, length) for task, probed in result.probed() if probed == length}
    if result.questions is not None:
        rates = {"your questions": result.questions.student if side == "model" else result.questions.teacher} | rates
    return {name: (scores.cache_bytes[length] / 1e6, rate) for name, rate in rates.items()}


def _picture(budgets: list[Any]) -> str | None:
    points = [_points(each, "model") for each in budgets]
    if not points[0]:
        return None
    figure = quality_plot({name: [each[name] for each in points] for name in points[0]}, _points(budgets[0], "teacher"))
    figure.savefig(image := io.BytesIO(), format="png", dpi=160)
    return base64.b64encode(image.getvalue()).decode()


def report_page(result: Any) -> str:
    """`result` is an `Evaluation`."""
    budgets = result.budgets or [result]
    source = resources.files(__package__).joinpath("page.html.jinja").read_text(encoding="utf-8")
    template = Environment(autoescape=True, trim_blocks=True).from_string(source)
    return template.render(result=result, budgets=budgets, rows=result.rows(), picture=_picture(budgets))
