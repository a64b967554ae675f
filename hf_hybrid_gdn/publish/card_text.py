"""The sections of a student's card. Every figure comes from its report."""

import dataclasses
import itertools
import shlex
from collections.abc import Sequence

import torch

from ..convert.methods import method_of
from ..convert.methods.base import Method
from ..convert.recipe import RECIPES, Recipe
from ..convert.sizes import Sizes
from ..evaluation import Evaluation
from ..model import HybridGDNConfig
from ..model.checkpoint.files import Report
from ..teachers.origin import is_repo_id
from ..utils.markdown import code, table, text

_DEFAULTS = {"init": "taylor", "selection": "kl", "window": None, "seed": 0, "readout": "plain"}

_SOURCES = {
    "teacher": "written by the teacher",
    "given": "of text that its maker chose",
    "both": "written by the teacher, around a short text that its maker chose",
}


def teacher_id(report: Report) -> str | None:
    name = report.get("teacher", {}).get("id")
    return name if is_repo_id(name) else None


def title(report: Report) -> str:
    name = teacher_id(report)
    return f"{text(name.split('/')[-1])} as a Gated DeltaNet hybrid" if name else "A Gated DeltaNet hybrid"


def summary(config: HybridGDNConfig, report: Report) -> str:
    name = teacher_id(report)
    sentences = [method_of(config).summary(config)]
    if "layers" in report:
        source = f"[{text(name)}](https://huggingface.co/{name})" if name else "a Transformer"
        sentences.append(f"It was converted from {source} with hf-hybrid-gdn.")
    return " ".join(sentences)


def results(evaluation: Evaluation) -> str:
    header, *rows = evaluation.rows()
    return "\n\n".join([table(header, rows), *map(text, evaluation.notes)])


def _flag(name: str, value: object) -> list[str]:
    if isinstance(value, list):
        items = [":".join(map(str, item)) if isinstance(item, list) else item for item in value]
        value = "".join(f"{item}," for item in items) or "0"
    return [f"--{name.replace('_', '-')}", str(value)]


def _by_name(recipe: Report, method: Method, parameters: int) -> tuple[str, dict[str, int]] | None:
    """The recipe's name, and those of its steps that the name alone would not give. None if no flags give it."""
    for given, name in itertools.product(([], ["steps"], ["polish_steps"], ["steps", "polish_steps"]), RECIPES):
        flags = {field: recipe[field] for field in given}
        candidate = Recipe.named(name, **flags).for_teacher(method.recipes, parameters)
        if not candidate.steps:
            candidate = dataclasses.replace(candidate, polish_steps=0)
        if recipe == dataclasses.asdict(method.fitted_recipe(candidate)):
            return name, flags
    return None


def _command(config: HybridGDNConfig, report: Report) -> str:
    """What converts the teacher again: the command or, for a recipe of the user's own, the call."""
    chosen: Report = {name: report[name] for name in ("init", "seed", "readout") if name in report} | {
        "window": config.window
    }
    chosen |= {} if report["selection"]["policy"] == "list" else {"selection": report["selection"]["policy"]}
    options = method_of(config).options_to_repeat(config, report) | {
        k: v for k, v in chosen.items() if v != _DEFAULTS[k]
    }
    options |= {"calibration": "YOUR_TEXT"} if report.get("calibration", {}).get("source") in ("given", "both") else {}
    options |= {"revision": commit} if (commit := report.get("teacher", {}).get("commit")) else {}
    teacher = teacher_id(report) or "TEACHER"
    usual = dataclasses.asdict(Recipe())
    # A report from an earlier release lacks the newer fields.
    recipe = usual | report["recipe"]
    parameters = Sizes.of_teacher(config, torch.float32).parameters
    if (named := _by_name(recipe, method_of(config), parameters)) is not None:
        name, steps = named
        flags = [part for key, value in ({"recipe": name} | options | steps).items() for part in _flag(key, value)]
        return code("sh", shlex.join(["hybrid-gdn", "convert", teacher, "out", *flags]))
    changes = ", ".join(f"{key}={recipe[key]!r}" for key in usual if recipe[key] != usual[key])
    arguments = "".join(f", {key}={value!r}" for key, value in options.items())
    return code("python", f"HybridGDNForCausalLM.from_teacher({teacher!r}, recipe=Recipe({changes}){arguments})")


def making(config: HybridGDNConfig, report: Report, plots: dict[str, str]) -> str:
    parts = [_command(config, report)]
    if calibration := report.get("calibration"):
        source = _SOURCES[calibration["source"]]
        parts.append(text(f"It was calibrated on {calibration['tokens']:,} tokens {source}, on {report['device']}."))
    if (polish := report.get("polish", {})).get("reverted"):
        parts.append(f"The polish did not lower the held-out KL of {polish['kl_before']:.3f}, and was undone.")
    elif "kl_after" in polish:
        parts.append(f"The polish took the held-out KL from {polish['kl_before']:.3f} to {polish['kl_after']:.3f}.")
    if runs := report.get("distillation"):
        rows = [(run["stage"], f"{run['steps']:,}", f"{run['tokens']:,}") for run in runs]
        parts += ["It was then distilled. The plots show it before that.", table(("stage", "steps", "tokens"), rows)]
    return "\n\n".join(parts + [f"{caption}:\n\n![{caption}]({name})" for name, caption in plots.items()])


def limits(config: HybridGDNConfig, report: Report, caveats: Sequence[str]) -> list[str]:
    licence = report.get("teacher", {}).get("license")
    left_out = ", ".join(report.get("teacher", {}).get("left_out", []))
    items = [
        "A student only approximates its teacher. Recall over long contexts can be lost while perplexity looks fine.",
        "It inherits its teacher's faults. Whether safety training survives conversion has not been measured.",
        f"The teacher's licence applies{f': {licence}' if licence else ', and was not found on its card'}.",
        *[f"It takes text alone: the rest of its teacher ({left_out}) was left out."] * bool(left_out),
        *method_of(config).limits,
        *["Its orthogonalised read is slow, and cannot be exported."] * (config.readout == "orthogonal"),
        *caveats,
    ]
    return [text(item) for item in items]
