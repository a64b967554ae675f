"""The comparison of a student with its teacher with which `convert` and `distill` close."""

import math
import shlex
from pathlib import Path

import psutil
import torch
from transformers import PreTrainedModel

from ..convert.budget import USABLE_MEMORY
from ..convert.methods import method_of
from ..data.sources import TextSource
from ..distill.teacher import hub_options
from ..evaluation import Evaluation, evaluate
from ..model import HybridGDNForCausalLM
from ..model.layers.hooks import Keywords
from ..publish.verdict import verdict
from ..teachers.loading import load_language_model
from ..teachers.quantised import is_quantised
from ..teachers.wrapping import assemble, hybrid_config, placed
from ..utils.capacity import device_memory, out_of_memory_advice
from ..utils.templates import Tokenizer
from .common import console, errors

_PROMPT = "The best way to learn a new language is"
# On a CPU, as much as a small teacher gets through in about a minute.
_CPU_EFFORT: Keywords = {"tokens": 512, "trials": 2, "chats": 2, "answer_tokens": 48, "by_position": False}
_GPU_EFFORT: Keywords = {"tokens": 4096, "trials": 25, "answer_tokens": 128}
# A student can match its teacher at the length that it was trained on, and lose much of its recall far beyond.
_GPU_LENGTHS = (4096, 32768)
_SHORTEST_FOR_RECORDS = 512


def _continuation(student: HybridGDNForCausalLM, tokenizer: Tokenizer) -> str:
    inputs = tokenizer(_PROMPT, return_tensors="pt", return_token_type_ids=False).to(student.device)
    output = student.generate(
        **inputs,
        max_new_tokens=40,
        do_sample=False,
        num_return_sequences=1,
        return_dict_in_generate=False,
        pad_token_id=tokenizer.eos_token_id,
    )
    return tokenizer.decode(output[0], skip_special_tokens=True)


def _tasks(student: HybridGDNForCausalLM) -> list[str]:
    has_room = student.config.max_position_embeddings >= _SHORTEST_FOR_RECORDS
    return ["passkey", "records", "copy"] if has_room else ["passkey"]


def evaluate_far(student: HybridGDNForCausalLM, teacher: PreTrainedModel, text: TextSource | None) -> Evaluation:
    """The evaluation that a GPU can afford. Where its memory does not allow the longer probes, they are left out."""
    lengths = sorted({min(length, student.config.max_position_embeddings) for length in _GPU_LENGTHS})
    # Asking for three keys at once shows a loss that a single key hides.
    tasks = _tasks(student) + (["multiquery"] if len(lengths) > 1 else [])
    options = {"tasks": tasks, "record": True, **_GPU_EFFORT}
    try:
        return evaluate(student, teacher, text, lengths=lengths, **options)
    except torch.OutOfMemoryError:
        if len(lengths) == 1:
            raise
    errors.print(f"Warning: there is no room to probe recall at {lengths[-1]:,} tokens.", style="yellow")
    return evaluate(student, teacher, text, lengths=lengths[:1], **options)


def _teacher_beside(student: HybridGDNForCausalLM, name: str, token: str | None) -> PreTrainedModel:
    """Read anew where there is room. Otherwise it shares the weights of a student that holds them unchanged."""
    config, device = student.config, student.device
    room = psutil.virtual_memory().total if device.type == "cpu" else device_memory(device)
    is_intact = method_of(config).leaves_teacher_intact and "distillation" not in (student.conversion_report or {})
    if is_intact and not is_quantised(student) and 2 * student.get_memory_footprint() > USABLE_MEMORY * room:
        teacher = assemble(hybrid_config(config.teacher_config), student.state_dict(), {})
        teacher.generation_config = student.generation_config
        return placed(teacher, device, student.dtype)
    hub = {"token": token, **hub_options(name, config)}
    return load_language_model(name, hub, dtype=student.dtype, device_map={"": device})


def _as_it_runs(student: HybridGDNForCausalLM) -> HybridGDNForCausalLM:
    """Most CPUs are slow in half precision. The weights' values stay the same, so the figures are the student's."""
    has_room = 4 * student.num_parameters() < USABLE_MEMORY * psutil.virtual_memory().available
    if student.device.type == "cpu" and has_room and not is_quantised(student):
        return placed(student, student.device, torch.float32)
    return student


def _compare(
    student: HybridGDNForCausalLM, out: Path, teacher: str, text: TextSource | None, token: str | None
) -> None:
    running = _as_it_runs(student)
    model = _teacher_beside(running, teacher, token)
    if student.device.type == "cpu":
        result = evaluate(running, model, text, tasks=_tasks(student), record=True, **_CPU_EFFORT)
    else:
        if not student.mixer_class.tunes_kernels:
            student.config.recurrence_backend = "auto"
        result = evaluate_far(student, model, text)
    student.conversion_report = running.conversion_report
    student.save_report(out)
    if not math.isfinite(result.model.perplexity):
        raise FloatingPointError(f"The student in {out} is broken: its perplexity is {result.model.perplexity}.")
    for label, sentence in verdict(student, result):
        if label == "Warning":
            errors.print(f"{label}: {sentence}", style="yellow")
        else:
            console.print(f"{label}: {sentence}")
    console.print(result, soft_wrap=False)
    console.print(f"Sample: {_continuation(running, student.teacher_tokenizer)}")


def present(student: HybridGDNForCausalLM, out: Path, teacher: str, text: TextSource | None, token: str | None) -> None:
    """Compare the saved student with its teacher, and put the figures on its card."""
    console.print(f"The student is in {out}. {method_of(student.config).closing_remark(student.config)}")
    if student.teacher_tokenizer is None:
        errors.print("Warning: the teacher has no tokenizer, so nothing was evaluated. Pass --tokenizer.")
    else:
        advice = f"The student is whole in {out}. To score it alone: hybrid-gdn evaluate {shlex.quote(str(out))}"
        with out_of_memory_advice("the teacher beside the student", advice):
            _compare(student, out.resolve(), teacher, text, token)
