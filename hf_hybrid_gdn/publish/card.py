"""Writes a student's model card and its plots."""

import hashlib
import json
import re
from collections.abc import Sequence
from importlib import resources
from pathlib import Path

from huggingface_hub import ModelCard, ModelCardData

from ..convert.methods import method_of
from ..evaluation.record import recorded_evaluation
from ..model import HybridGDNForCausalLM
from ..model.checkpoint.atomic import staged
from ..model.checkpoint.files import Report
from ..utils.identity import weights_mark
from ..utils.markdown import text
from . import card_text
from .verdict import verdict

CARD_NAME = "README.md"
_TAGS = ["hybrid-gdn", "gated-deltanet", "linear-attention"]
_SEAL = "<!-- Written by hf-hybrid-gdn, and rewritten on saving unless it has been edited: {} -->\n"


def _sealed(content: str) -> str:
    return content + _SEAL.format(hashlib.sha256(content.encode()).hexdigest()[:12])


def is_ours(card: str) -> bool:
    """Whether this is a card as we wrote it, which may therefore be replaced."""
    return card == _sealed(card[: -len(_sealed(""))])


def read_card(path: str | Path) -> str:
    return Path(path).read_text(encoding="utf-8", errors="replace")


def for_repository(card: str, name: str, tags: Sequence[str]) -> str:
    """The card with more `tags` and, if it is one of ours, loading the model by `name`."""
    if ours := is_ours(card):
        card = re.sub(r'(?<=from_pretrained\(")[^"]*', name, card[: -len(_sealed(""))])
    if tags:
        parsed = ModelCard(card)
        parsed.data["tags"] = list(dict.fromkeys([*parsed.data.get("tags", []), *tags]))
        card = str(parsed)
    return _sealed(card) if ours else card


def _metadata(report: Report) -> ModelCardData:
    origin, name = report.get("teacher", {}), card_text.teacher_id(report)
    licence = {
        key: origin[key] for key in ("license", "license_name") if re.fullmatch(r"[\w.+-]+", origin.get(key, ""))
    }
    if re.fullmatch(r"https://[\w./%#?=&~+-]+", link := origin.get("license_link", "")):
        licence["license_link"] = link
    elif name and re.fullmatch(r"\w[\w.-]*", link):  # a file beside the teacher's weights
        licence["license_link"] = f"https://huggingface.co/{name}/blob/main/{link}"
    return ModelCardData(
        base_model=name, library_name="transformers", pipeline_tag="text-generation", tags=_TAGS, **licence
    )


def _draw(report: Report, folder: Path) -> dict[str, str]:
    if all(layer["kept"] for layer in report.get("layers", [])):
        return {}
    from .plots import as_png, plots_for

    plots = plots_for(report)
    figures = json.dumps({key: report[key] for key in ("layers", "selection", "shares", "passage") if key in report})
    for name, (plot, _) in plots.items():
        with staged(folder / name) as file:
            file.write_bytes(as_png(plot, figures))
    return {name: caption for name, (_, caption) in plots.items()}


def was_trained_further(model: HybridGDNForCausalLM) -> bool:
    report = model.conversion_report or {}
    if report.get("merged_adapter"):
        return True
    return report.get("weights") is not None and weights_mark(model) not in (None, report["weights"])


def write_card(model: HybridGDNForCausalLM, folder: Path, export_caveats: Sequence[str] | None = None) -> None:
    """Write the card in `folder`, unless someone else's is there. With `export_caveats`, it is an export's card."""
    path, config, report = folder / CARD_NAME, model.config, model.conversion_report or {}
    if path.exists() and not is_ours(read_card(path)):
        return
    evaluation = recorded_evaluation(model)
    card = ModelCard.from_template(
        _metadata(report),
        template_str=resources.files(__package__).joinpath("card.md.jinja").read_text(encoding="utf-8"),
        title=card_text.title(report),
        summary=card_text.summary(config, report),
        trained_further=was_trained_further(model),
        verdict=[(label, text(sentence)) for label, sentence in verdict(model, evaluation)],
        layer_map=method_of(config).layer_map(config),
        exported=export_caveats is not None,
        results=evaluation and card_text.results(evaluation),
        own_text=report.get("evaluation", {}).get("text") == "given",
        making="layers" in report and card_text.making(config, report, _draw(report, folder)),
        limits=card_text.limits(config, report, export_caveats or ()),
    )
    with staged(path) as file:
        file.write_text(_sealed(str(card)), encoding="utf-8")
