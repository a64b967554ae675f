"""The sections of a student's card. Every figure comes from its report."""

import dataclasses
import math
import shlex
from collections.abc import Sequence
from typing import Any

from ..convert.options import kept_count
from ..convert.recipe import RECIPES, Recipe
from ..evaluate import Evaluation
from ..markdown import code, table, text
from ..teachers.origin import is_repo_id
from ..teachers.wrapping import convertible_layers

_DEFAULTS = {"init": "taylor", "selection": "kl", "window": None, "seed": 0, "readout": "plain"}


def teacher_id(report: dict[str, Any]) -> str | None:
    name = report.get("teacher", {}).get("id")
    return name if is_repo_id(name) else None


def title(report: dict[str, Any]) -> str:
    name = teacher_id(report)
    return f"{text(name.split('/')[-1])} as a Gated DeltaNet hybrid" if name else "A Gated DeltaNet hybrid"


def summary(config: Any, report: dict[str, Any]) -> str:
    name, count = teacher_id(report), config.num_hidden_layers
    sentences = [
        f"Of this language model's {count} layers, {count - len(config.kept_layers)} are Gated DeltaNet (GDN), whose "
        "memory does not grow with the context."
    ]
    if config.window:
        sentences.append(f"Those also attend exactly to the last {config.window} tokens.")
    if "layers" in report:
        source = f"[{text(name)}](https://huggingface.co/{name})" if name else "a Transformer"
        sentences.append(f"It was converted from {source} with hf-hybrid-gdn.")
    return " ".join(sentences)


def layer_map(config: Any) -> str:
    letters = "".join("A" if i in config.kept_layers else "G" for i in range(config.num_hidden_layers))
    return f"Layers from first to last, with A for attention and G for GDN:\n\n{code('text', letters)}"


def results(evaluation: Evaluation) -> str:
    header, *rows = evaluation.rows()
    return "\n\n".join([table(header, rows), *map(text, evaluation.notes)])


def _keep(report: dict[str, Any], layers: int) -> float | list[int]:
    """A `keep` that gives the same number of layers, of the `layers` that could be converted."""
    kept = report["selection"]["kept"]
    if report["selection"]["policy"] == "list":
        return kept
    shares = (math.floor(len(kept) / layers * scale + 1e-9) / scale for scale in (4, 20, 100, 10_000))
    return next(share for share in shares if kept_count(share, layers) == len(kept))


def _command(report: dict[str, Any], layers: int) -> str:
    """What converts the teacher again: the command or, for a recipe of the user's own, the call."""
    chosen: dict[str, Any] = {name: report[name] for name in ("init", "window", "seed", "readout") if name in report}
    chosen |= {} if report["selection"]["policy"] == "list" else {"selection": report["selection"]["policy"]}
    options = {"keep": _keep(report, layers)} | {k: v for k, v in chosen.items() if v != _DEFAULTS[k]}
    options |= {"calibration": "YOUR_TEXT"} if report.get("calibration", {}).get("source") == "given" else {}
    options |= {"revision": commit} if (commit := report.get("teacher", {}).get("commit")) else {}
    teacher, recipe = teacher_id(report) or "TEACHER", report["recipe"]
    steps = {"steps": recipe["steps"]} | ({} if recipe["steps"] else {"polish_steps": 0})
    if name := next((name for name, each in RECIPES.items() if dataclasses.asdict(each) | steps == recipe), None):
        options |= {} if recipe["steps"] == RECIPES[name].steps else {"steps": recipe["steps"]}
        if isinstance(options["keep"], list):
            options["keep"] = "".join(f"{i}," for i in options["keep"]) or "0"
        flags = [part for key, value in ({"recipe": name} | options).items() for part in (f"--{key}", str(value))]
        return code("sh", shlex.join(["hybrid-gdn", "convert", teacher, "out", *flags]))
    usual = dataclasses.asdict(Recipe())
    changes = ", ".join(f"{key}={recipe[key]!r}" for key in usual if recipe.get(key, usual[key]) != usual[key])
    arguments = "".join(f", {key}={value!r}" for key, value in options.items())
    return code("python", f"HybridGDNForCausalLM.from_teacher({teacher!r}, recipe=Recipe({changes}){arguments})")


def making(config: Any, report: dict[str, Any], plots: dict[str, str]) -> str:
    parts = [_command(report, max(len(convertible_layers(config)), 1))]
    if calibration := report.get("calibration"):
        source = "written by the teacher" if calibration["source"] == "teacher" else "of text that its maker chose"
        parts.append(text(f"It was calibrated on {calibration['tokens']:,} tokens {source}, on {report['device']}."))
    if "kl_after" in (polish := report.get("polish", {})):
        parts.append(f"The polish took the held-out KL from {polish['kl_before']:.3f} to {polish['kl_after']:.3f}.")
    if runs := report.get("distillation"):
        rows = [(run["stage"], f"{run['steps']:,}", f"{run['tokens']:,}") for run in runs]
        parts += ["It was then distilled. The plots show it before that.", table(("stage", "steps", "tokens"), rows)]
    return "\n\n".join(parts + [f"{caption}:\n\n![{caption}]({name})" for name, caption in plots.items()])


def limits(config: Any, report: dict[str, Any], caveats: Sequence[str]) -> list[str]:
    licence = report.get("teacher", {}).get("license")
    left_out = ", ".join(report.get("teacher", {}).get("left_out", []))
    items = [
        "A student only approximates its teacher. Recall over long contexts can be lost while perplexity looks fine.",
        "It inherits its teacher's faults. Whether safety training survives conversion has not been measured.",
        f"The teacher's licence applies{f': {licence}' if licence else ', and was not found on its card'}.",
        *[f"It takes text alone: the rest of its teacher ({left_out}) was left out."] * bool(left_out),
        *["Its window has no equivalent in serving engines, so it runs only in Transformers."] * bool(config.window),
        *["Its orthogonalised read is slow, and runs only in Transformers."] * (config.readout == "orthogonal"),
        *caveats,
    ]
    return [text(item) for item in items]
