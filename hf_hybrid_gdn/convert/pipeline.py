"""The whole conversion, stage by stage."""

import copy
import dataclasses
import functools
import os
import warnings
from collections.abc import Collection, Mapping
from pathlib import Path

import torch
from transformers import PreTrainedModel, ProcessorMixin

from ..data.overlap import fingerprint, store_fingerprints
from ..data.sources import TextSource
from ..model import HybridGDNConfig, HybridGDNForCausalLM
from ..model.checkpoint.companions import find_processor
from ..model.checkpoint.files import Report
from ..model.checkpoint.stock import unpacked_format
from ..model.layers.mixer import Mixer
from ..model.options import check_choice
from ..teachers.loading import Source, is_finite, load_teacher
from ..teachers.origin import teacher_origin
from ..teachers.parity import check_parity
from ..teachers.quantised import is_quantised, plain_copy, quantised_like
from ..teachers.side_inputs import open_teacher
from ..teachers.wrapping import assemble, hybrid_config, placed
from ..training.ranks import Ranks, join, launched_together
from ..training.stepping import conversion_state, seeded
from ..training.workspace import Workspace
from ..utils.capacity import device_name, memory_capped, resolve_device, resolve_dtype
from ..utils.identity import identity, tokenizer_settings, weights_mark
from ..utils.loading import find_tokenizer, load_tokenizer
from ..utils.templates import Tokenizer
from ..utils.version import __version__
from .design import Design, design_for
from .job import TEXT, Job, Stopwatch
from .layerwise import ConvertedLayer
from .methods.base import Method
from .options import Options
from .room import check_room, memory_cap, other_gpus
from .stages import align_stage, alignment_is_final, picture_stage, polish_stage, sample_stage
from .text.calibration import Calibration, read_calibration

_NOTHING_CONVERTED = (
    "Nothing is converted, so the student is only a copy of its teacher. A number for `keep` or `keep_heads` "
    "is a share, and 1 means all. To keep layer 1 alone, give a list: keep=[1], or --keep 1, with the comma."
)
# fla's kernels take longer to tune themselves than a small conversion takes in all.
_BACKEND = "chunked"


def _working_device(source: Source, requested: str | int | torch.device | None) -> torch.device:
    if requested is None and isinstance(source, PreTrainedModel) and source.device.type == "cuda":
        return source.device
    device = resolve_device(requested)
    check_choice("device for a conversion", device.type, ("cpu", "cuda"))
    return device


def _tokenizer(options: Options, config: HybridGDNConfig) -> Tokenizer | None:
    if isinstance(options.tokenizer, str | os.PathLike):
        return load_tokenizer(options.tokenizer, token=options.token)
    return options.tokenizer or find_tokenizer(config.teacher_name_or_path, **options.hub)


def _processor(options: Options, config: HybridGDNConfig) -> ProcessorMixin | None:
    if config.vision_language_config is None:
        return None
    processor = find_processor(config.teacher_name_or_path, **options.hub)
    if processor is None:
        warnings.warn(
            "The teacher has no processor, so the student is calibrated without pictures. Save one beside the teacher.",
            stacklevel=4,
        )
    return processor


def _given_text(options: Options, design: Design, tokenizer: Tokenizer | None) -> Calibration | None:
    if options.calibration is None:
        return None
    generator = seeded(options.seed, TEXT)
    source = TextSource.of(options.calibration)
    source = dataclasses.replace(source, token=source.token or options.token)
    shortest = options.method.shortest_row
    text = read_calibration(source, tokenizer, design.teacher, design.recipe, generator, shortest, options.progress)
    return options.method.prepare_text(text, tokenizer, design.recipe, generator)


def _warn_of_divergence(layers: Mapping[int, ConvertedLayer], used: Collection[int]) -> None:
    if diverged := [index for index in used if layers[index].report["diverged"]]:
        warnings.warn(
            f"Layers {diverged} diverged, and fell back to their best held-out state. Give the recipe lower rates.",
            stacklevel=4,
        )


def _with_workspace(job: Job, method: Method, folder: str | os.PathLike, given: Calibration | None) -> Job:
    """The job with a workspace of its own in `folder`, named after all that its results depend on."""
    context = {
        "version": __version__,
        "device": job.teacher.device.type,
        "teacher": job.teacher.config.to_dict() | {"teacher_name_or_path": None},
        "method": [type(method).__name__, method.learns_shares],
        "tokenizer": tokenizer_settings(job.tokenizer),
        "stops": job.teacher.model.generation_config.eos_token_id,
    }
    name = identity(job.settings | context, job.teacher.weights, None if given is None else given.ids)
    return dataclasses.replace(job, workspace=Workspace(Path(folder) / name))


def _text_report(text: Calibration, given: Calibration | None) -> Report:
    return {
        "source": "teacher" if given is None else "both" if given.is_scant else "given",
        "tokens": text.ids[text.held_out :].numel(),
        "held_out_tokens": text.ids[: text.held_out].numel(),
        "sequence_length": text.length,
    }


def _delivered(
    student: HybridGDNForCausalLM, device: torch.device, dtype: torch.dtype, copy_tensors: bool
) -> HybridGDNForCausalLM:
    """The student, trainable, on `device` if it fits there."""
    checked = {
        parameter.data_ptr() for name, parameter in student.named_parameters() if not student.config.is_new(name)
    }
    try:
        delivered = placed(student, device, dtype, copy_tensors)
    except torch.OutOfMemoryError:
        warnings.warn(f"The student does not fit on {device}, so it is returned on the CPU.", stacklevel=4)
        delivered = placed(student, torch.device("cpu"), dtype, copy_tensors)
    # The teacher's own tensors were found finite when it was loaded.
    if not all(is_finite(tensor) for tensor in delivered.state_dict().values() if tensor.data_ptr() not in checked):
        raise FloatingPointError(f"The student's weights overflow {dtype}. Use dtype='bfloat16' or 'float32'.")
    return delivered.requires_grad_()


def run_conversion(model_class: type[HybridGDNForCausalLM], source: Source, options: Options) -> HybridGDNForCausalLM:
    """What `from_teacher` does. Whatever can be refused is refused before the work that it would waste."""
    together = options.distributed and launched_together()
    if together:
        join(options.device)
    device = _working_device(source, options.device)
    output_device = device if options.output_device is None else resolve_device(options.output_device)
    design = design_for(source, options, device.type)
    method, selection = options.method, design.selection
    if not selection.converted(design.teacher):
        warnings.warn(_NOTHING_CONVERTED, stacklevel=3)

    cap = memory_cap(options, device)
    stores = {} if together else other_gpus(options, device)

    is_named = isinstance(source, str | os.PathLike)
    ranks, watch = Ranks(together), Stopwatch()
    with watch.stage("total"), conversion_state(device), memory_capped(device, cap):
        with watch.stage("loading"):
            tokenizer = _tokenizer(options, design.teacher)
            if tokenizer is None:
                design = dataclasses.replace(design, recipe=method.without_tokenizer(design.recipe))
            processor = _processor(options, design.teacher)
            given = ranks.broadcast(_given_text(options, design, tokenizer))
            writes_text = given is None or given.is_scant
            if selection.converted(design.teacher):
                check_room(design, options, device, writes_text)
            stored = load_teacher(source, **options.hub)
            model = plain_copy(stored)
            origin = teacher_origin(source, options.hub) | ({"left_out": design.left_out} if design.left_out else {})
        with watch.stage("parity"):
            without_rope = check_parity(model)

        teacher = open_teacher(model, device, vision=design.teacher.vision_language_config)
        teacher.stores = stores
        configure = functools.partial(
            hybrid_config,
            teacher.source_config,
            readout=options.readout,
            vision_language_config=design.teacher.vision_language_config,
            layers_without_rope=without_rope or None,
        )
        job = Job(
            teacher=teacher,
            tokenizer=tokenizer,
            config=configure(
                teacher.convertible, recurrence_backend=_BACKEND, **method.config_fields(teacher.config, None, {})
            ),
            init=options.init,
            recipe=design.recipe,
            seed=options.seed,
            dtype=resolve_dtype(options.dtype) or model.dtype,
            ranks=ranks,
            workspace=Workspace(),
            show_progress=options.progress and ranks.rank == 0,
        )
        report: Report = job.settings | {"backend": _BACKEND, "ranks": ranks.size, "teacher": origin, "layers": []}
        mixers: dict[int, Mixer] = {}

        if selection.converted(job.config):
            if options.workspace is not None:
                job = _with_workspace(job, method, options.workspace, given)
            text = given
            if text is None or writes_text:
                with watch.stage("sampling"):
                    written = sample_stage(job, method)
                text = written if text is None else written.with_rows(text.ids)
            report["calibration"] = _text_report(text, given)
            if given is not None:
                entry = store_fingerprints(fingerprint(given.ids)) if ranks.rank == 0 else None
                report["calibration"] |= ranks.broadcast(entry)
            if processor is not None:
                with watch.stage("sampling"):
                    text, report["calibration"]["picture_tokens"] = picture_stage(job, text, processor)

            with watch.stage("survey"):
                job = dataclasses.replace(job, survey=method.survey(job, text))
            if selection.needs_scores and not selection.compares_mixers:
                with watch.stage("selection"):
                    selection = method.select(job, text, {}, selection)
            with watch.stage("alignment"):
                is_final = alignment_is_final(job, method)
                aligned = teacher.convertible if selection.compares_mixers else selection.converted(job.config)
                layers, report["resumed_layers"] = align_stage(job, method, text, aligned, is_final)
            if selection.compares_mixers:
                with watch.stage("selection"):
                    selection = method.select(job, text, {i: layer.mixer for i, layer in layers.items()}, selection)

            mixers = {i: method.selected_mixer(layers[i].mixer, selection) for i in selection.converted(job.config)}
            if job.recipe.polish_steps:
                with watch.stage("polish"):
                    mixers, report["polish"] = polish_stage(job, method, text, mixers, layers)
            _warn_of_divergence(layers, mixers)
            report["layers"] = [{"index": i, "kept": i not in mixers, **layer.report} for i, layer in layers.items()]
            del layers  # those that were not selected would hold their memory while the student is copied

        config = configure(
            mixers,
            dtype=job.dtype,
            far_limit=job.recipe.far_limit or None,
            teacher_revision=origin["commit"],
            teacher_quantization=unpacked_format(design.checkpoint),
            **method.config_fields(teacher.config, selection, mixers),
        )
        student = assemble(config, teacher.weights, mixers, model_class)
        if is_quantised(stored):
            student = quantised_like(stored, student, output_device, job.dtype)
        else:
            # A teacher that was loaded here, and that has only been read, can hand its tensors over.
            student = _delivered(student, output_device, job.dtype, copy_tensors=not is_named or device.type == "cpu")
        report |= method.findings(student, tokenizer)
    ranks.close()

    student.generation_config = copy.deepcopy(model.generation_config)
    student.teacher_tokenizer = tokenizer
    student.teacher_processor = processor
    student.conversion_report = report | {
        "selection": dataclasses.asdict(selection),
        "device": device_name(device),
        "seconds": watch.seconds,
        "weights": weights_mark(student),
    }
    return student
