"""`evaluate`: gathers the text, the probes and the prompts, and measures each model on them."""

import os
import sys
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from importlib import resources

import torch
from torch import Tensor
from tqdm.auto import tqdm
from transformers import AutoConfig, PreTrainedConfig, PreTrainedModel

from ..convert.methods import method_of
from ..data.overlap import overlaps
from ..data.sources import check_source, read_tokens, windows
from ..model import HybridGDNConfig
from ..model.options import check_choice
from ..teachers.loading import Source, load_language_model
from ..teachers.parity import evaluating
from ..utils.capacity import out_of_memory_advice, resolve_device, resolve_dtype
from ..utils.loading import config_fields, explaining_config, find_tokenizer
from ..utils.quantities import parse_lengths
from ..utils.templates import Tokenizer
from .chat import chat_scores
from .measures import cache_bytes, perplexity_by_position, recall_cells, text_scores
from .prompts import read_prompts
from .record import record_evaluation
from .results import USUAL_ADVICE, Evaluation, RecallCell, Scores
from .tasks import DEFAULT_TASKS, TASKS, probes

_WINDOW = 512
_READ_TOKENS = 400_000
_MOST_GIVEN_CHATS = 200
_LESS_MEMORY = "Use shorter `lengths` or prompts, or a smaller `dtype`, or evaluate each model on its own."


def _name(model: Source) -> str | os.PathLike:
    return model if isinstance(model, str | os.PathLike) else model.name_or_path


def _config(model: Source) -> PreTrainedConfig:
    if not isinstance(model, str | os.PathLike):
        return model.config.get_text_config()
    config_fields(model)
    with explaining_config(model):
        return AutoConfig.from_pretrained(model).get_text_config()


def _load(model: Source, device: torch.device, dtype: torch.dtype | None) -> PreTrainedModel:
    if not isinstance(model, str | os.PathLike):
        return model
    return load_language_model(model, dtype=dtype or (torch.float32 if device.type == "cpu" else "auto")).to(device)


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
    """The rows that the model was not calibrated on, and how many others there were."""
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


@dataclass(frozen=True)
class _LongContext:
    """The measurements at each of `lengths`, which both models get alike."""

    tokenizer: Tokenizer
    tasks: list[str]
    lengths: list[int]
    trials: int
    seed: int

    @property
    def cells(self) -> list[tuple[str, int]]:
        return [(task, length) for task in self.tasks for length in self.lengths if self.trials]

    def check(self, filler: Tensor) -> None:
        """Refuse probes that cannot be made."""
        if self.tokenizer is None and self.trials and self.tasks:
            raise ValueError("Recall probes need a tokenizer. Pass tokenizer=..., or trials=0 to go without them.")
        for task, length in self.cells:
            next(probes(task, self.tokenizer, filler, length, self.trials, self.seed))

    def recall(self, model: PreTrainedModel, filler: Tensor, name: str, progress: bool) -> list[RecallCell]:
        found = []
        for task, length in tqdm(self.cells, f"Probing the {name}'s recall", disable=not (progress and self.cells)):
            found += recall_cells(
                model, task, length, probes(task, self.tokenizer, filler, length, self.trials, self.seed)
            )
        return found


def evaluate(
    model: Source,
    teacher: Source | None = None,
    text: object = None,
    *,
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
        teacher: The same, for the model to compare with. It must have the same vocabulary.
        text: objectthing that `calibration` accepts. It is scored, and it is the filler of the recall probes.
            The default is a short sample that comes with the package.
        prompts: Your own prompts or chats, from any such source. The default is a set that comes with the package.
        tokenizer: By default the model's, or else the teacher's.
        tokens: The most tokens to score, in windows of 512, and again in rows of the longest length.
        lengths: Context lengths, as in 4096 or "32K". By default 1,024, and on a GPU 4,096 too.
        trials: Probes for each task and length. By default 100 on a GPU and 10 on a CPU.
        tasks: "all", or any of "passkey", "multikey", "multivalue", "multiquery", "variables", "common_words" and
            "records".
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
    tasks = _chosen_tasks(tasks)
    asked = None if lengths is None else parse_lengths(lengths)
    if tokens < 2 or answer_tokens < 1 or min(trials or 0, chats or 0) < 0:
        raise ValueError(
            "`tokens` must be at least 2, `answer_tokens` at least 1, and `trials` and `chats` not negative."
        )
    if text is not None:
        check_source(text)
    if record and not hasattr(model, "conversion_report"):
        raise TypeError("`record` keeps the figures in a student's report, so `model` must be a loaded student.")
    place, precision = resolve_device(device), resolve_dtype(dtype)

    # Everything that can be refused is checked before any weights are read.
    sources = [each for each in (model, teacher) if each is not None]
    configs = [_config(each) for each in sources]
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

    questions, skipped = read_prompts(prompts, tokenizer, chats, context) if chats else ([], None)
    notes = [f"Chat was skipped: {skipped}."] if skipped else []
    if prompts is not None and len(questions) == chats > 0:
        notes.append(f"At most {chats} prompts are answered. Raise `chats` for more.")
    rows = _text_windows(text, tokenizer, configs[0].vocab_size, context, max(tokens, longest), progress)
    long_context = _LongContext(tokenizer, tasks, asked, trials, seed)
    long_context.check(rows.flatten())

    with out_of_memory_advice("the evaluation", _LESS_MEMORY):
        models = [_load(each, place, precision) for each in sources]
        rows, overlapping = _held_out(models[0], rows)
        filler = rows.flatten()
        rows = rows[: max(tokens // rows.shape[1], 1), :tokens]
        long_rows = None
        if by_position and longest > rows.shape[1]:
            long_rows = windows(filler[None], min(longest, len(filler)))[: max(tokens // longest, 1)]
            if len(filler) < longest:
                notes.append(f"The text reaches only position {len(filler):,}. Give a longer `text` to see drift.")

        def scores(scored: PreTrainedModel, name: str, perplexity: float) -> Scores:
            recall = long_context.recall(scored, filler, name, progress)
            sizes = {length: cache_bytes(scored, filler[torch.arange(length) % len(filler)]) for length in asked}
            bands = [] if long_rows is None else perplexity_by_position(scored, long_rows)
            return Scores(perplexity, recall, sizes, bands)

        with evaluating(*models):
            figures = text_scores(models[0], rows, *models[1:])
            own = scores(models[0], "model", figures["perplexity"])
            other = None if teacher is None else scores(models[1], "teacher", figures["teacher_perplexity"])
            chat = None
            if questions:
                origin = "built-in" if prompts is None else "given"
                with tqdm(desc="Answering", total=len(models) * len(questions), disable=not progress) as bar:
                    chat = chat_scores(models, tokenizer, questions, origin, answer_tokens, context, bar.update)

    result = Evaluation(
        model=own,
        teacher=other,
        kl=figures.get("kl"),
        agreement=figures.get("agreement"),
        tokens=rows[:, 1:].numel(),
        overlapping_windows=overlapping,
        chat=chat,
        notes=notes,
        advice=_advice(configs[0]),
    )
    if record:
        record_evaluation(model, result, own_text=text is not None)
    return result
