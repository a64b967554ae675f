"""How `convert` and `distill` keep unfinished work, and what they do with a finished student."""

import contextlib
import os
import shlex
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ..capacity import out_of_memory_advice
from ..data.sources import TextSource
from ..distill.teacher import hub_options
from ..evaluate import evaluate
from ..outputs import staged
from ..publish.hub import check_destination, upload
from ..publish.verdict import verdict
from ..teachers.loading import load_language_model
from .common import console, errors

_PROMPT = "The best way to learn a new language is"
# On a CPU, as much as a small teacher gets through in about a minute.
_CPU_EFFORT: dict[str, Any] = {"tokens": 512, "trials": 2, "chats": 2, "answer_tokens": 48, "by_position": False}
_GPU_EFFORT: dict[str, Any] = {"tokens": 4096, "trials": 50, "answer_tokens": 128}
_SHORTEST_FOR_RECORDS = 512


def is_first_rank() -> bool:
    return int(os.environ.get("RANK", 0)) == 0


def _unfinished(out: Path) -> Path:
    out = out.resolve()
    return out.with_name(f".{out.name}.unfinished")


@contextlib.contextmanager
def resumable(out: Path) -> Iterator[Path]:
    """The folder for unfinished work on `out`. `finish` removes it."""
    folder = _unfinished(out)
    try:
        yield folder
    except BaseException:
        if any(folder.rglob("*.safetensors")):
            errors.print(f"The work so far is kept in {folder}. Run the same command again to go on from there.")
        elif is_first_rank():
            shutil.rmtree(folder, ignore_errors=True)
        raise


def _continuation(student: Any) -> str:
    tokenizer = student.teacher_tokenizer
    inputs = tokenizer(_PROMPT, return_tensors="pt", return_token_type_ids=False).to(student.device)
    output = student.generate(**inputs, max_new_tokens=40, do_sample=False, pad_token_id=tokenizer.eos_token_id)
    return "".join(c for c in tokenizer.decode(output[0], skip_special_tokens=True) if c.isprintable() or c == "\n")


def _compare(student: Any, out: Path, teacher: str, text: TextSource | None, token: str | None) -> None:
    hub = {"token": token, **hub_options(teacher, student.config)}
    model = load_language_model(teacher, hub, dtype=student.dtype).to(student.device)
    # fla's kernels would take longer to tune themselves than this takes in all.
    student.config.recurrence_backend = "chunked"
    effort = _CPU_EFFORT if student.device.type == "cpu" else _GPU_EFFORT
    roomy = student.config.max_position_embeddings >= _SHORTEST_FOR_RECORDS
    tasks = ["passkey", "records"] if roomy else ["passkey"]
    result = evaluate(student, model, text, tasks=tasks, record=True, **effort)
    student.save_report(out)
    for label, sentence in verdict(student, result):
        if label == "Warning":
            errors.print(f"{label}: {sentence}", style="yellow")
        else:
            console.print(f"{label}: {sentence}")
    console.print(result, soft_wrap=False)
    console.print(f"Sample: {_continuation(student)}")


def finish(
    student: Any, out: Path, teacher: str, text: TextSource | None, token: str | None = None, logs: Path | None = None
) -> None:
    """Save the student, then compare it with its teacher and put the figures on its card."""
    target = out.resolve()
    with staged(target, folder=True) as folder:
        student.save_pretrained(folder)
        if logs is not None and logs.is_dir():
            shutil.copytree(logs, folder / logs.name)
    shutil.rmtree(_unfinished(target), ignore_errors=True)
    config = student.config
    if config.kept_heads is None:
        console.print(f"The student is in {out}. Softmax layers: {config.kept_layers}.")
        console.print("A head-wise student stays closer to its teacher with a smaller cache: --keep-heads 1/8.")
    else:
        heads = ", ".join(f"{layer}:{head}" for layer, head in config.kept_heads) or "none"
        console.print(f"The student is in {out}. Kept heads, as layer:head: {heads}.")
    if student.teacher_tokenizer is None:
        errors.print("Warning: the teacher has no tokenizer, so nothing was evaluated. Pass --tokenizer.")
    else:
        advice = f"The student is whole in {out}. To score it alone: hybrid-gdn evaluate {shlex.quote(str(out))}"
        with out_of_memory_advice("the teacher beside the student", advice):
            _compare(student, target, teacher, text, token)


def push_folder(folder: Path, repo: str, token: str | None, private: bool, overwrite: bool) -> None:
    repo = check_destination(repo, token, overwrite)
    upload(folder, repo, token=token, private=private or None, overwrite=overwrite)
    console.print(f"Pushed to {repo}.")


def push_saved(out: Path, repo: str, token: str | None, private: bool, overwrite: bool) -> None:
    try:
        push_folder(out, repo, token, private, overwrite)
    except (OSError, ValueError) as error:
        command = shlex.join(
            ["hybrid-gdn", "push", str(out), repo, *["--private"] * private, *["--overwrite"] * overwrite]
        )
        raise OSError(f"{error}\nThe student is whole in {out}. To try again: {command}") from error
