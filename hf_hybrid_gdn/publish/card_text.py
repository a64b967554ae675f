"""The sections of a student's card. Every figure comes from its report."""

import dataclasses
import math
import shlex
from collections.abc import Sequence
from typing import Any

import torch

from ..convert.options import kept_count
from ..convert.recipe import RECIPES, Recipe
from ..convert.sizes import Sizes
from ..evaluate import Evaluation
from ..markdown import code, table, text
from ..teachers.origin import is_repo_id
from ..teachers.wrapping import convertible_layers, full_attention_layers

_DEFAULTS = {"init": "taylor", "selection": "kl", "window": None, "seed": 0, "readout": "plain"}


def teacher_id(report: dict[str, Any]) -> str | None:
    name = report.get("teacher", {}).get("id")
    return name if is_repo_id(name) else None


def title(report: dict[str, Any]) -> str:
    name = teacher_id(report)
    return f"{text(name.split('/')[-1])} as a Gated DeltaNet hybrid" if name else "A Gated DeltaNet hybrid"


def summary(config: Any, report: dict[str, Any]) -> str:
    name, count = teacher_id(report), config.num_hidden_layers
    if config.kept_heads is None:
        sentences = [
            f"Of this language model's {count} layers, {count - len(config.kept_layers)} are Gated DeltaNet (GDN), "
            "whose memory does not grow with the context."
        ]
        sentences += [f"Those also attend exactly to the last {config.window} tokens."] * bool(config.window)
    else:
        total = len(full_attention_layers(config)) * config.num_key_value_heads
        sentences = [
            f"Of this language model's {total} full-attention key-value heads, {len(config.kept_heads)} still see "
            f"every token. The others attend to the last {config.window} tokens, and hold the rest in a Gated "
            "DeltaNet (GDN) memory that does not grow with the context."
        ]
    if "layers" in report:
        source = f"[{text(name)}](https://huggingface.co/{name})" if name else "a Transformer"
        sentences.append(f"It was converted from {source} with hf-hybrid-gdn.")
    return " ".join(sentences)


def _head_map(config: Any) -> str:
    candidates = full_attention_layers(config)

    def letter(layer: int, head: int) -> str:
        return "A" if [layer, head] in config.kept_heads else "." if layer in candidates else "S"

    layers = range(config.num_hidden_layers)
    rows = ["".join(letter(layer, head) for layer in layers) for head in range(config.num_key_value_heads)]
    legend = "A is full attention, a dot is a window with a memory, and S is the teacher's own sliding attention"
    return f"A row for each key-value head and a column for each layer. {legend}:\n\n" + code("text", "\n".join(rows))


def layer_map(config: Any) -> str:
    if config.kept_heads is not None:
        return _head_map(config)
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


def _what_to_keep(config: Any, report: dict[str, Any]) -> dict[str, Any]:
    if config.kept_heads is None:
        return {"keep": _keep(report, max(len(convertible_layers(config)), 1))}
    if report["selection"]["policy"] == "list":
        return {"keep_heads": config.kept_heads}
    return {"keep_heads": f"{len(config.kept_heads)}/{len(full_attention_layers(config)) * config.num_key_value_heads}"}


def _flag(name: str, value: Any) -> list[str]:
    if isinstance(value, list):
        items = [":".join(map(str, item)) if isinstance(item, list) else item for item in value]
        value = "".join(f"{item}," for item in items) or "0"
    return [f"--{name.replace('_', '-')}", str(value)]


def _by_name(recipe: dict[str, Any], parameters: int) -> tuple[str, dict[str, int]] | None:
    """The recipe's name and, if the name alone would not give it, its steps. None if no flags give it."""
    steps = {"steps": recipe["steps"]}
    unpolished = {} if recipe["steps"] else {"polish_steps": 0}
    for name, each in RECIPES.items():
        if recipe == dataclasses.asdict(each.as_named_for(parameters)):
            return name, {}
        if recipe == dataclasses.asdict(each) | steps | unpolished:
            return name, steps
    return None


def _command(config: Any, report: dict[str, Any]) -> str:
    """What converts the teacher again: the command or, for a recipe of the user's own, the call."""
    chosen: dict[str, Any] = {name: report[name] for name in ("init", "window", "seed", "readout") if name in report}
    chosen |= {} if report["selection"]["policy"] == "list" else {"selection": report["selection"]["policy"]}
    options = _what_to_keep(config, report) | {k: v for k, v in chosen.items() if v != _DEFAULTS[k]}
    options |= {"calibration": "YOUR_TEXT"} if report.get("calibration", {}).get("source") == "given" else {}
    options |= {"revision": commit} if (commit := report.get("teacher", {}).get("commit")) else {}
    teacher = teacher_id(report) or "TEACHER"
    usual = dataclasses.asdict(Recipe())
    # A report from an earlier release lacks the newer fields.
    recipe = usual | report["recipe"]
    if (named := _by_name(recipe, Sizes.of_teacher(config, torch.float32).parameters)) is not None:
        name, steps = named
        flags = [part for key, value in ({"recipe": name} | options | steps).items() for part in _flag(key, value)]
        return code("sh", shlex.join(["hybrid-gdn", "convert", teacher, "out", *flags]))
    changes = ", ".join(f"{key}={recipe[key]!r}" for key in usual if recipe[key] != usual[key])
    arguments = "".join(f", {key}={value!r}" for key, value in options.items())
    return code("python", f"HybridGDNForCausalLM.from_teacher({teacher!r}, recipe=Recipe({changes}){arguments})")


def making(config: Any, report: dict[str, Any], plots: dict[str, str]) -> str:
    parts = [_command(config, report)]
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
        *["Its window cannot be exported. vLLM serves it once hf-hybrid-gdn is installed."] * bool(config.window),
        *["Its orthogonalised read is slow, and cannot be exported."] * (config.readout == "orthogonal"),
        *caveats,
    ]
    return [text(item) for item in items]
