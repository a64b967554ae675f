"""How `convert` and `distill` keep unfinished work, and what they do with a finished student."""

import contextlib
import os
import shlex
import shutil
from collections.abc import Iterator
from pathlib import Path

import torch
import typer

from ..data.sources import TextSource, source_files
from ..evaluation import Evaluation
from ..model import HybridGDNForCausalLM
from ..publish.hub import check_destination, upload
from ..utils.identity import identity
from ..utils.loading import load_merged_student
from ..utils.outputs import new_output
from .common import console, errors
from .comparison import present
from .flags import PushFlags

_TRIAL_TOKENS = 384
_RECEIPT_NAME = "saved"
_CLOSING_OPTIONS = ("out", "text", "push", "private", "overwrite", "token", "debug")


def is_first_rank() -> bool:
    return int(os.environ.get("RANK", 0)) == 0


def _unfinished(out: Path) -> Path:
    out = out.resolve()
    return out.with_name(f".{out.name}.unfinished")


@contextlib.contextmanager
def resumable(out: Path) -> Iterator[Path]:
    """The folder for unfinished work on `out`. `save` empties it, and `close` removes it."""
    folder = _unfinished(out)
    try:
        yield folder
    except BaseException as error:
        if not any(folder.rglob("*.safetensors")):
            if is_first_rank():
                shutil.rmtree(folder, ignore_errors=True)
        elif isinstance(error, FloatingPointError | ValueError):  # the same command would fail in the same way
            errors.print(f"No student was saved. The work before that is in {folder}.")
        else:
            errors.print(f"The work so far is kept in {folder}. Run the same command again to go on from there.")
        raise


def _receipt(command: typer.Context, folder: Path) -> str:
    """Says that `command` wrote the student in `folder`. Where the student is then pushed makes no difference."""
    options = {name: value for name, value in command.params.items() if name not in _CLOSING_OPTIONS}
    texts = [path for name in ("calibration", "data") for path in source_files(options.get(name))]
    models = [path for name in ("teacher", "student") if options.get(name) for path in Path(options[name]).glob("*.*")]
    files = [*texts, *sorted(filter(Path.is_file, models)), folder / "config.json"]
    return identity(options | {"files": [(path.stat().st_size, path.stat().st_mtime_ns) for path in files]}, {})


def is_saved_already(out: Path, command: typer.Context) -> bool:
    """Whether this very command saved the student in `out`, and was stopped before it had evaluated and pushed it."""
    receipt = _unfinished(out) / _RECEIPT_NAME
    if receipt.exists() and (out / "config.json").exists():
        return receipt.read_text(encoding="utf-8") == _receipt(command, out)
    return False


def saved_student(out: Path, device: torch.device) -> HybridGDNForCausalLM:
    errors.print(f"Going on from the student in {out}.")
    return load_merged_student(out, recurrence_backend="chunked").to(device)


@torch.no_grad()
def _check_predicts(student: HybridGDNForCausalLM) -> None:
    ids = torch.randint(student.config.vocab_size, (1, _TRIAL_TOKENS), generator=torch.Generator().manual_seed(0))
    ids = ids[:, : student.config.max_position_embeddings].to(student.device)
    if not student(ids, labels=ids, use_cache=False).loss.exp().isfinite():
        raise FloatingPointError("The student's perplexity is not finite: training diverged. Lower its learning rate.")


def save(student: HybridGDNForCausalLM, out: Path, command: typer.Context, logs: Path | None = None) -> None:
    """Move from the unfinished work to the student in `out`. `command` is the options that made it."""
    # fla's kernels would take longer to tune themselves than the closing evaluation takes in all.
    student.config.recurrence_backend = "chunked"
    _check_predicts(student)
    unfinished = _unfinished(out)
    with new_output(out, folder=True) as folder:
        student.save_pretrained(folder)
        if logs is not None and logs.is_dir():
            shutil.copytree(logs, folder / logs.name)
        unfinished.mkdir(exist_ok=True)
        (unfinished / _RECEIPT_NAME).write_text(_receipt(command, folder), encoding="utf-8")
    for work in filter(Path.is_dir, unfinished.iterdir()):
        shutil.rmtree(work, ignore_errors=True)


def push_folder(folder: Path, repo: str, token: str | None, private: bool, overwrite: bool) -> None:
    repo = check_destination(repo, token, overwrite)
    upload(folder, repo, token=token, private=private or None, overwrite=overwrite)
    console.print(f"Pushed to {repo}.")


def _objection_to_pushing(student: HybridGDNForCausalLM) -> str | None:
    if not student.config.converted_layers:
        return "The student has no GDN layer."
    recorded = (student.conversion_report or {}).get("evaluation")
    return recorded and next(Evaluation.from_dict(recorded["result"]).recall_losses(), None)


def close(
    student: HybridGDNForCausalLM,
    out: Path,
    teacher: str,
    text: TextSource | None,
    flags: PushFlags,
    token: str | None = None,
) -> None:
    """What is left once the student is saved: its evaluation and, if it was asked for, the upload."""
    present(student, out, teacher, text, token)
    if flags.push:
        switches = ["--private"] * flags.private + ["--overwrite"] * flags.overwrite
        by_hand = shlex.join(["hybrid-gdn", "push", str(out), flags.push, *switches])
        if (objection := _objection_to_pushing(student)) is not None:
            raise ValueError(f"{objection} So it was not pushed. To push it anyway: {by_hand}")
        try:
            push_folder(out, flags.push, token, flags.private, flags.overwrite)
        except (OSError, ValueError) as error:
            raise OSError(f"{error}\nThe student is whole in {out}. To try again: {by_hand}") from error
    shutil.rmtree(_unfinished(out), ignore_errors=True)
