"""`evaluate`: gathers the text and the probes, and measures each model on them."""

import os
import warnings
from collections.abc import Sequence
from importlib import resources
from typing import Any

import torch
from torch import Tensor
from tqdm.auto import tqdm
from transformers import PreTrainedModel

from ..capacity import resolve_device, resolve_dtype
from ..data.overlap import overlaps
from ..data.passkeys import Probe, passkey_probe
from ..data.sources import check_source, read_tokens, windows
from ..model.configuration_hybrid_gdn import check_choice
from ..teachers.loading import find_tokenizer, load_language_model
from ..teachers.parity import evaluating
from .measures import answers_exactly, cache_bytes, text_scores
from .record import record_evaluation
from .results import TASKS, Evaluation, RecallCell, Scores

_DEPTHS = 5
_WINDOW = 512
_READ_TOKENS = 400_000
ProbeCells = dict[tuple[str, int, float], list[Probe]]


def recall_probes(
    tokenizer: Any, filler: Tensor, tasks: Sequence[str], lengths: Sequence[int], trials: int, seed: int = 0
) -> ProbeCells:
    """For each task and length, `trials` probes at evenly spaced depths, grouped by (task, length, depth band)."""
    cells: ProbeCells = {}
    for task in tasks:
        for length in lengths:
            generator = torch.Generator().manual_seed(seed)
            for depth in ((trial + 0.5) / trials for trial in range(trials)):
                probe = passkey_probe(tokenizer, filler, length, depth, TASKS[task], generator)
                cells.setdefault((task, length, (int(depth * _DEPTHS) + 0.5) / _DEPTHS), []).append(probe)
    return cells


def _held_out_text(model: PreTrainedModel, text: Any, tokenizer: Any, context: int, tokens: int) -> tuple[Tensor, int]:
    """Windows of the text that the model was not calibrated on, and how many others there were."""
    if text is None:
        text = [resources.files(__package__).joinpath("sample.txt").read_text(encoding="utf-8")]
    ids = read_tokens(text, tokenizer, model.config.get_text_config().vocab_size, max(tokens, _READ_TOKENS))
    if ids.shape[1] < 2:
        raise ValueError("The evaluation text is empty. Give at least a sentence.")
    rows = windows(ids, min(_WINDOW, context, ids.shape[1]))
    report = getattr(model, "conversion_report", None) or {}
    seen = overlaps(rows, report.get("calibration", {}).get("fingerprints", ""))
    if seen.all() or seen.float().mean() > 0.25:
        raise ValueError(
            f"The model was calibrated on this text: {int(seen.sum())} of its {len(rows)} windows overlap. "
            "Evaluate on other text."
        )
    if seen.any():
        warnings.warn(f"Left out {int(seen.sum())} windows of text that the model was calibrated on.", stacklevel=3)
    return rows[~seen], int(seen.sum())


def _load(model: str | os.PathLike | PreTrainedModel, device: Any, dtype: Any) -> PreTrainedModel:
    if not isinstance(model, str | os.PathLike):
        return model
    device = resolve_device(device)
    dtype = resolve_dtype(dtype) or (torch.float32 if device.type == "cpu" else "auto")
    return load_language_model(model, dtype=dtype).to(device)


def evaluate(
    model: str | os.PathLike | PreTrainedModel,
    teacher: str | os.PathLike | PreTrainedModel | None = None,
    text: Any = None,
    *,
    tokenizer: Any = None,
    tokens: int = 16384,
    lengths: Sequence[int] | None = None,
    trials: int | None = None,
    tasks: Sequence[str] = tuple(TASKS),
    seed: int = 0,
    device: str | torch.device | None = None,
    dtype: str | torch.dtype | None = None,
    record: bool = False,
    progress: bool = True,
) -> Evaluation:
    """Measure a causal language model, and its teacher beside it.

    Args:
        model: A Hub id, a folder, or a loaded model, which stays where and as it is.
        teacher: The same, for the model to compare with. It must have the same vocabulary.
        text: Anything that `calibration` accepts. It is scored, and it is the filler of the recall probes.
            The default is a short sample that comes with the package.
        tokenizer: By default the model's, or else the teacher's.
        tokens: The most tokens to score, in windows of 512.
        lengths: Context lengths for recall and cache size. By default 1,024, and on a GPU 4,096 too.
        trials: Probes for each task and length. By default 100 on a GPU and 10 on a CPU.
        tasks: Any of "passkey" and "multikey".
        seed: Fixes the keys and their filler.
        device: Where to put models that are given by name.
        dtype: Their precision. By default fp32 on a CPU, and elsewhere as saved.
        record: Keep the figures in a loaded student's report, so that its card shows them.
        progress: Whether to show progress bars.
    """
    for task in tasks:
        check_choice("task", task, tuple(TASKS))
    if tokens < 2 or (trials or 0) < 0 or min(lengths or [1]) < 1:
        raise ValueError("`tokens` must be at least 2, `lengths` at least 1, and `trials` not negative.")
    if text is not None:
        check_source(text)
    if record and not hasattr(model, "conversion_report"):
        raise TypeError("`record` keeps the figures in a student's report, so `model` must be a loaded student.")
    models = [_load(each, device, dtype) for each in (model, teacher) if each is not None]
    configs = [each.config.get_text_config() for each in models]
    if configs[0].vocab_size != configs[-1].vocab_size:
        raise ValueError(
            f"The model has {configs[0].vocab_size} tokens and the teacher {configs[-1].vocab_size}, so they "
            "cannot be compared token by token. Evaluate each on its own."
        )
    tokenizer = tokenizer or getattr(models[0], "teacher_tokenizer", None)
    tokenizer = tokenizer or find_tokenizer(models[0].name_or_path) or find_tokenizer(models[-1].name_or_path)

    on_cpu = models[0].device.type == "cpu"
    context = min(getattr(config, "max_position_embeddings", None) or 2**62 for config in configs)
    if lengths is None:
        lengths = [min(length, context) for length in ((1024,) if on_cpu else (1024, 4096))]
    if max(lengths, default=0) > context:
        raise ValueError(f"The model's context is {context} tokens. Keep `lengths` within it.")
    lengths, trials = sorted(set(lengths)), (10 if on_cpu else 100) if trials is None else trials
    rows, overlapping = _held_out_text(models[0], text, tokenizer, context, tokens)
    if tokenizer is None and trials and tasks:
        raise ValueError("Recall probes need a tokenizer. Pass tokenizer=..., or trials=0 to go without them.")
    filler, rows = rows.flatten(), rows[: max(tokens // rows.shape[1], 1), :tokens]
    cells = recall_probes(tokenizer, filler, tasks, lengths, trials, seed)

    with evaluating(*models):
        figures, scores = text_scores(models[0], rows, *models[1:]), []
        for each, name, prefix in zip(models, ("model", "teacher"), ("", "teacher_"), strict=False):
            recall = [
                RecallCell(task, length, depth, correct=sum(answers_exactly(each, probes)), trials=len(probes))
                for (task, length, depth), probes in tqdm(
                    cells.items(), f"Probing the {name}'s recall", disable=not (progress and cells)
                )
            ]
            sizes = {length: cache_bytes(each, filler[torch.arange(length) % len(filler)]) for length in lengths}
            scores.append(Scores(figures[f"{prefix}perplexity"], recall, sizes))
    result = Evaluation(
        model=scores[0],
        teacher=scores[1] if teacher is not None else None,
        kl=figures.get("kl"),
        agreement=figures.get("agreement"),
        tokens=rows[:, 1:].numel(),
        overlapping_windows=overlapping,
    )
    if record:
        record_evaluation(model, result, own_text=text is not None)
    return result
