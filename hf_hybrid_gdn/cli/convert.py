"""`hybrid-gdn convert`."""

from pathlib import Path
from typing import Annotated

import typer

from ..convert.options import Options
from ..convert.room import memory_cap
from ..data.sources import source_files
from ..model import HybridGDNForCausalLM
from ..publish.hub import check_destination
from ..utils.capacity import memory_capped, resolve_device
from ..utils.outputs import check_free
from .common import Debug, Device, Text, Token, reporting_errors
from .finish import close, is_first_rank, is_saved_already, resumable, save, saved_student
from .flags import ConversionFlags, PushFlags, Teacher, TextFlags


def _share_a_file(first: object, second: object) -> bool:
    return not set(map(Path.resolve, source_files(first))).isdisjoint(map(Path.resolve, source_files(second)))


def convert(
    context: typer.Context,
    teacher: Teacher,
    out: Annotated[Path, typer.Argument(help="A new or empty folder for the student.")],
    *,
    conversion: ConversionFlags,
    device: Device = None,
    text: Text = None,
    reading: TextFlags,
    upload: PushFlags,
    token: Token = None,
    debug: Debug = False,
) -> None:
    """Convert TEACHER, save the student in OUT, and compare the two. Run it again to go on after a stop."""
    with reporting_errors(debug):
        is_saved = is_saved_already(out, context)
        if not is_saved:
            check_free(out, folder=True)
        arguments = conversion.arguments(reading, resolve_device(device).type)
        scored = reading.source(text, token)
        if scored is not None and (text == conversion.calibration or _share_a_file(scored, arguments["calibration"])):
            raise ValueError("A student is not scored on its calibration text. Give --text other files, or none.")
        if upload.push:
            check_destination(upload.push, token, upload.overwrite)
        if not is_saved:
            with resumable(out) as workspace:
                student = HybridGDNForCausalLM.from_teacher(
                    teacher, device=device, token=token, workspace=workspace, **arguments
                )
                if is_first_rank():
                    save(student, out, context)
        if is_first_rank():
            place = resolve_device(device)
            with memory_capped(place, memory_cap(Options(max_memory=conversion.max_memory), place)):
                student = saved_student(out, place) if is_saved else student
                close(student, out, student.config.teacher_name_or_path or teacher, scored, upload, token)
