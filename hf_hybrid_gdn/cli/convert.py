"""`hybrid-gdn convert`."""

from pathlib import Path
from typing import Annotated, Any

import typer

from ..capacity import resolve_device
from ..model import HybridGDNForCausalLM
from ..outputs import check_free
from ..publish.hub import check_destination
from . import common
from . import conversion_options as shared
from .common import plain_errors, text_source
from .finish import close, is_first_rank, is_saved_already, resumable, save, saved_student


def convert(
    teacher: shared.Teacher,
    out: Annotated[Path, typer.Argument(help="A new or empty folder for the student.")],
    keep_heads: shared.KeepHeads = None,
    keep: shared.Keep = None,
    window: shared.Window = None,
    calibration: shared.Calibration = None,
    recipe: shared.RecipeName = "auto",
    device: common.Device = None,
    dtype: common.Dtype = None,
    text: common.Text = None,
    steps: shared.Steps = None,
    seed: shared.Seed = 0,
    tokenizer: shared.Tokenizer = None,
    column: common.Column = None,
    encoding: common.Encoding = None,
    delimiter: common.Delimiter = None,
    revision: shared.Revision = None,
    push: common.Push = None,
    private: common.Private = False,
    overwrite: common.Overwrite = False,
    token: common.Token = None,
    init: shared.Init = "taylor",
    selection: shared.Selection = "kl",
    readout: shared.Readout = "plain",
    debug: common.Debug = False,
) -> None:
    """Convert TEACHER, save the student in OUT, and compare the two. Run it again to go on after a stop."""
    command = dict(locals())
    with plain_errors(debug):
        is_saved = is_saved_already(out, command)
        if not is_saved:
            check_free(out, folder=True)
        on_cpu = resolve_device(device).type == "cpu"
        options: dict[str, Any] = {
            "keep_heads": shared.keep_heads_value(keep_heads),
            "keep": shared.keep_value(keep),
            "window": window,
            "calibration": text_source(calibration, column, encoding, delimiter),
            "recipe": shared.recipe_value(recipe, steps, on_cpu, headwise=keep_heads is not None),
            "device": device,
            "dtype": dtype,
            "seed": seed,
            "tokenizer": tokenizer,
            "revision": revision,
            "token": token,
            "init": init,
            "selection": selection,
            "readout": readout,
        }
        scored = text_source(text, column, encoding, delimiter, token)
        if push:
            check_destination(push, token, overwrite)
        if not is_saved:
            with resumable(out) as workspace:
                student = HybridGDNForCausalLM.from_teacher(teacher, workspace=workspace, **options)
                if is_first_rank():
                    save(student, out, command)
        if is_first_rank():
            student = saved_student(out, resolve_device(device)) if is_saved else student
            close(student, out, student.config.teacher_name_or_path or teacher, scored, command)
