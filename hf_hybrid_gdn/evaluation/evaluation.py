"""`evaluate`: gathers the text, the probes and the prompts, and measures each model on them."""

import dataclasses
import os
import sys
import warnings
from collections.abc import Sequence
from importlib import resources
from typing import Any

import torch
from torch import Tensor
from transformers import AutoConfig, PreTrainedConfig, PreTrainedModel

from ..convert.methods import method_of
from ..data.overlap import overlaps, stored_fingerprints
from ..data.sources import check_source, opening_for, read_tokens, windows, with_opening
from ..model import HybridGDNConfig
from ..model.options import check_choice, parse_share
from ..teachers.loading import Source, load_language_model
from ..teachers.parity import evaluating
from ..teachers.sampling import stop_tokens
from ..utils.capacity import out_of_memory_advice, resolve_device, resolve_dtype
from ..utils.loading import config_fields, explaining_config, find_tokenizer
from ..utils.quantities import check_seed, parse_lengths
from ..utils.templates import Tokenizer
from .bench import Bench, Probing, Sitting
from .budgets import Budget, at_budget, read_budgets
from .gate import Evidence, judge
from .measures import text_scores
from .prompts import read_prompts
from .questions.reading import read_questions
from .rates import Paired
from .record import record_evaluation
from .results import USUAL_ADVICE, Evaluation
from .tasks import DEFAULT_TASKS, TASKS

_WINDOW = 512
_READ_TOKENS = 400_000
_MOST_GIVEN_CHATS = 200
# A KL that half precision alone can cause.
_ROUND_OFF = 2e-3
_LESS_MEMORY = "Use shorter `lengths` or prompts, or a smaller `dtype`, or evaluate each model on its own."


def _name(model: Source) -> str | os.PathLike:
    return model if isinstance(model, str | os.PathLike) else model.name_or_path


def _config(model: Source, hub: dict[str, object]) -> PreTrainedConfig:
    if not isinstance(model, str | os.PathLike):
        return model.config.get_text_config()
    config_fields(model, **hub)
    with explaining_config(model):
        return AutoConfig.from_pretrained(model, **hub).get_text_config()


def _load(model: Source, device: torch.device, dtype: torch.dtype | None, hub: dict[str, object]) -> PreTrainedModel:
    if not isinstance(model, str | os.PathLike):
        return model
    return load_language_model(model, hub, dtype=dtype or (torch.float32 if device.type == "cpu" else "auto")).to(
        device
    )


def _text_windows(
    text: object, tokenizer: Tokenizer, vocab_size: int, context: int, tokens: int, progress: bool
) -> Tensor:
    announce = progress and text is not None
    if text is None:
        text = [resources.files(__package__).joinpath("sample.txt").read_text(encoding="utf-8")]
    ids = read_tokens(text, tokenizer, vocab_size, max(tokens, _READ_TOKENS), announce=announce)
    if ids.shape[1] < 2:
        raise ValueError("The evaluation text is empty. Give at least a sentence.")
    return windows(ids, min(_WINDOW, context, ids.shape[1]))


def _held_out(model: PreTrainedModel, rows: Tensor) -> tuple[Tensor, int]:
    """The rows that the model was not trained on, and how many others there were."""
    report = getattr(model, "conversion_report", None) or {}
    seen = overlaps(rows, stored_fingerprints(report))
    if seen.all() or seen.float().mean() > 0.25:
        raise ValueError(
            f"The model was calibrated on this text, or distilled on it: {int(seen.sum())} of its {len(rows)} windows "
            "overlap. Evaluate on other text."
        )
    if seen.any():
        warnings.warn(f"Left out {int(seen.sum())} windows of text that the model was trained on.", stacklevel=3)
    return rows[~seen], int(seen.sum())


def _advice(config: PreTrainedConfig) -> str:
    is_student = config.model_type == HybridGDNConfig.model_type
    return (is_student and method_of(config).advice) or USUAL_ADVICE


def _chosen_tasks(tasks: Sequence[str]) -> list[str]:
    chosen = list(dict.fromkeys([tasks] if isinstance(tasks, str) else tasks))
    for task in chosen:
        check_choice("task", task, (*TASKS, "all"))
    return list(TASKS) if "all" in chosen else chosen


def _common_context(configs: Sequence[PreTrainedConfig]) -> int:
    """The longest text that all the models take. Refuses models that cannot be compared."""
    if configs[0].vocab_size != configs[-1].vocab_size:
        raise ValueError(
            f"The model has {configs[0].vocab_size} tokens and the teacher {configs[-1].vocab_size}, so they "
            "cannot be compared token by token. Evaluate each on its own."
        )
    return min(getattr(config, "max_position_embeddings", None) or sys.maxsize for config in configs)


def _share_of_loss(max_loss: float | str | None) -> float | None:
    share = parse_share(max_loss)
    if max_loss is not None and (share is None or not 0 < share < 1):
        raise ValueError(f"`max_loss` is a share between 0 and 1, such as 0.02 or 2%, not {max_loss!r}.")
    return share


def _recorded_teacher(config: PreTrainedConfig) -> str | None:
    return config.teacher_name_or_path if config.model_type == HybridGDNConfig.model_type else None


def _evidence(config: PreTrainedConfig, result: Evaluation, own: Sitting, teacher: Sitting) -> Evidence:
    """The user's questions if there are any, and otherwise all the probes."""
    paired, teacher_right = Paired.of(own.trials, teacher.trials), sum(teacher.trials)
    if (questions := result.questions) is not None and questions.paired and questions.teacher:
        paired, teacher_right = questions.paired, questions.teacher.count
    # A fine-tuned student drops nothing either, but then its answers differ.
    is_whole = result.keep_tokens == 1 and config.cache_bits == 16 and not paired.lost
    return Evidence(result.keep_tokens, paired, teacher_right, is_whole and (result.kl or 0) < _ROUND_OFF)


def _measure(
    models: Sequence[PreTrainedModel], budgets: Sequence[Budget], bench: Bench, rows: Tensor, **fixed: Any
) -> tuple[list[Evaluation], list[Evidence]]:
    """The model at each budget, beside any teacher. `fixed` are the fields that all the results share."""
    model, config = models[0], models[0].config
    teacher = bench.sit(models[1], "teacher") if len(models) > 1 else None
    results, evidence = [], []
    for budget in budgets:
        with at_budget(config, budget):
            own = bench.sit(model, f"model at {budget['keep_tokens']:g}" if len(budgets) > 1 else "model")
            figures = text_scores(model, rows, *models[1:])
            result = Evaluation(
                model=own.scores(figures["perplexity"]),
                teacher=None if teacher is None else teacher.scores(figures["teacher_perplexity"]),
                kl=figures.get("kl"),
                agreement=figures.get("agreement"),
                tokens=rows[:, 1:].numel(),
                chat=bench.chat(models, [own] if teacher is None else [own, teacher]),
                questions=bench.questions(model, own, teacher),
                keep_tokens=getattr(config, "keep_tokens", None),
                **fixed,
            )
            results.append(result)
            evidence += [] if teacher is None else [_evidence(config, result, own, teacher)]
    return results, evidence


def evaluate(
    model: Source,
    teacher: Source | None = None,
    text: object = None,
    *,
    questions: object = None,
    keep_tokens: float | str | Sequence[float | str] | None = None,
    cache_bits: int | None = None,
    window: int | None = None,
    max_loss: float | str | None = None,
    prompts: object = None,
    tokenizer: Tokenizer | None = None,
    tokens: int = 16384,
    lengths: Sequence[int | str] | None = None,
    trials: int | None = None,
    tasks: Sequence[str] = DEFAULT_TASKS,
    chats: int | None = None,
    answer_tokens: int = 192,
    by_position: bool = True,
    seed: int = 0,
    device: str | torch.device | None = None,
    dtype: str | torch.dtype | None = None,
    record: bool = False,
    progress: bool = True,
) -> Evaluation:
    """Measure a causal language model, and its teacher beside it.

    Args:
        model: A Hub id, a folder, or a loaded model, which stays where and as it is.
        teacher: The same, for the model to compare with. It must have the same vocabulary. With `questions`,
            `keep_tokens` or `max_loss`, it is by default the one that a student records.
        text: Anything that `calibration` accepts. It is scored, and it is the filler of the recall probes.
            The default is a short sample that comes with the package.
        questions: Rows with a `context`, a `question` and perhaps an `answer`, from any such source.
        keep_tokens: One share or several, as in "1/2,1/4,1/8", at which to score a token-wise student.
        cache_bits, window: Others than the student's own, for every share.
        max_loss: The most that the share right may fall below the teacher's, as in 0.02 or "2%". The result's `gate`
            then names the smallest budget that the evidence supports.
        prompts: Your own prompts or chats, from any such source. The default is a set that comes with the package.
        tokenizer: By default the model's, or else the teacher's.
        tokens: The most tokens to score, in windows of 512, and again in rows of the longest length.
        lengths: Context lengths, as in 4096 or "32K". By default 1,024, and on a GPU 4,096 too.
        trials: Probes for each task and length. By default 100 on a GPU and 10 on a CPU.
        tasks: "all", or any of "passkey", "multikey", "multivalue", "multiquery", "variables", "common_words",
            "records", "copy" and "turns".
        chats: The most prompts to answer; 0 skips chat. By default 200 of yours, or all of ours (8 on a CPU).
        answer_tokens: The longest answer.
        by_position: Whether to measure perplexity by position, up to the longest length.
        seed: Fixes the keys and their filler.
        device: Where to put models that are given by name.
        dtype: Their precision. By default fp32 on a CPU, and elsewhere as saved.
        record: Keep the figures in a loaded student's report, so that its card shows them.
        progress: Whether to show progress bars.

    Example:
        >>> result = evaluate("student", teacher="HuggingFaceTB/SmolLM2-135M-Instruct", prompts=["Hello!"], trials=0)
        >>> result.to_dict()["chat"]["prompts"]
        1
    """
    tasks, seed = _chosen_tasks(tasks), check_seed(seed)
    asked = None if lengths is None else parse_lengths(lengths)
    if tokens < 2 or answer_tokens < 1 or min(trials or 0, chats or 0) < 0:
        raise ValueError(
            "`tokens` must be at least 2, `answer_tokens` at least 1, and `trials` and `chats` not negative."
        )
    if text is not None:
        check_source(text)
    if record and not hasattr(model, "conversion_report"):
        raise TypeError("`record` keeps the figures in a student's report, so `model` must be a loaded student.")
    loss_allowed = _share_of_loss(max_loss)
    place, precision = resolve_device(device), resolve_dtype(dtype)

    # Everything that can be refused is checked before any weights are read.
    configs = [_config(model, {})]
    budgets = read_budgets(configs[0], keep_tokens, cache_bits, window)
    if record and budgets[0]:
        raise ValueError("`record` keeps the figures of a student as it is. Load it with that budget instead.")
    if teacher is None and any(option is not None for option in (questions, keep_tokens, max_loss)):
        teacher = _recorded_teacher(configs[0])
    sources = [each for each in (model, teacher) if each is not None]
    is_own_teacher = teacher is not None and teacher == _recorded_teacher(configs[0])
    hubs = [{}, {"revision": configs[0].teacher_revision} if is_own_teacher else {}]
    configs += [] if teacher is None else [_config(teacher, hubs[1])]
    context = _common_context(configs)
    tokenizer = tokenizer or getattr(model, "teacher_tokenizer", None)
    tokenizer = tokenizer or find_tokenizer(_name(sources[0])) or find_tokenizer(_name(sources[-1]))
    on_cpu = getattr(model, "device", place).type == "cpu"
    if asked is None:
        asked = sorted({min(length, context) for length in ((1024,) if on_cpu else (1024, 4096))})
    longest = max(asked, default=0)
    if longest > context:
        raise ValueError(f"The model's context is {context} tokens. Keep `lengths` within it.")
    trials = (10 if on_cpu else 100) if trials is None else trials
    if chats is None:
        chats = 8 if on_cpu and prompts is None else _MOST_GIVEN_CHATS

    documents = [] if questions is None else read_questions(questions, tokenizer, context)
    if teacher is None and documents and not documents[0].questions[0].expected:
        raise ValueError("The questions have no answers, and there is no teacher to agree with. Give either.")
    if loss_allowed is not None and (teacher is None or not (documents or (trials and tasks and asked))):
        raise ValueError("`max_loss` needs a teacher, and `questions` or `trials` to compare the two on.")
    chosen, skipped = read_prompts(prompts, tokenizer, chats, context) if chats else ([], None)
    notes = [f"Chat was skipped: {skipped}."] if skipped else []
    if prompts is not None and len(chosen) == chats > 0:
        notes.append(f"At most {chats} prompts are answered. Raise `chats` for more.")
    rows = _text_windows(text, tokenizer, configs[0].vocab_size, context, max(tokens, longest), progress)
    probing = Probing(tokenizer, tasks, asked, trials, seed)
    probing.check(rows.flatten())

    with out_of_memory_advice("the evaluation", _LESS_MEMORY):
        models = [_load(each, place, precision, own_hub) for each, own_hub in zip(sources, hubs, strict=False)]
        rows, overlapping = _held_out(models[0], rows)
        filler = rows.flatten()
        # Many models are lost in a row that does not open as their texts do.
        opening = opening_for(text, tokenizer)
        rows = with_opening(rows[: max(tokens // rows.shape[1], 1), :tokens], opening)
        long_rows = None
        if by_position and longest > rows.shape[1]:
            long_rows = windows(filler[None], min(longest, len(filler)))[: max(tokens // longest, 1)]
            long_rows = with_opening(long_rows, opening)
            if len(filler) < longest:
                notes.append(f"The text reaches only position {len(filler):,}. Give a longer `text` to see drift.")
        bench = Bench(
            probing=probing,
            filler=filler,
            long_rows=long_rows,
            prompts=chosen,
            prompt_source="built-in" if prompts is None else "given",
            documents=documents,
            stops=stop_tokens(models[-1], tokenizer),
            answer_tokens=answer_tokens,
            context=context,
            progress=progress,
        )
        with evaluating(*models):
            fixed = {"overlapping_windows": overlapping, "notes": notes, "advice": _advice(configs[0])}
            results, evidence = _measure(models, budgets, bench, rows, **fixed)

    gate = None if loss_allowed is None else judge(evidence, loss_allowed)
    result = dataclasses.replace(results[0], budgets=results if keep_tokens is not None else [], gate=gate)
    if record:
        record_evaluation(model, result, own_text=text is not None)
    return result
