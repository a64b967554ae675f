"""The whole conversion, stage by stage."""

import copy
import dataclasses
import os
import warnings
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from transformers import AutoTokenizer, PreTrainedModel

from ..capacity import device_name, resolve_device, resolve_dtype
from ..data.overlap import fingerprint
from ..model import HybridGDNConfig, HybridGDNForCausalLM
from ..model.configuration_hybrid_gdn import check_choice
from ..teachers.loading import Source, find_tokenizer, is_finite, load_teacher, parts_left_out, teacher_config
from ..teachers.origin import teacher_origin
from ..teachers.parity import check_parity, wrappable_config
from ..teachers.teacher import Teacher
from ..teachers.wrapping import assemble, hybrid_config, placed
from ..training.ranks import Ranks, join, launched_together
from ..training.stepping import conversion_state, seeded
from ..training.workspace import Workspace, identity
from .calibration import Calibration, read_calibration
from .job import TEXT, Job, Stopwatch
from .options import Options, check_keep
from .select.layers import LayerChoice, highest, planned_layers
from .stages import align_stage, alignment_is_final, polish_stage, sample_stage, score_stage
from .start.layer import Mixer

# fla's kernels take longer to tune themselves than a small conversion takes in all.
_BACKEND = "chunked"


@dataclass(frozen=True)
class Converted:
    """The finished GDN layers, and their part of the report."""

    mixers: dict[int, Mixer] = field(default_factory=dict)
    report: dict[str, Any] = field(default_factory=dict)


def convert(teacher: Source, **options: Any) -> HybridGDNForCausalLM:
    """Another name for `HybridGDNForCausalLM.from_teacher`."""
    return HybridGDNForCausalLM.from_teacher(teacher, **options)


def _convert_layers(job: Job, text: Calibration, choice: LayerChoice, watch: Stopwatch) -> Converted:
    candidates = job.teacher.convertible
    final = alignment_is_final(job, text, len(candidates) - len(choice.kept))
    layers: dict[int, Any] = {}
    report: dict[str, Any] = {}
    if choice.needs_scores:
        if choice.policy != "ppl":
            with watch.stage("alignment"):
                layers, report["resumed_layers"] = align_stage(job, text, candidates, final)
        with watch.stage("selection"):
            scores = score_stage(job, text, layers, choice.policy)
        choice = LayerChoice(choice.policy, highest(scores, len(choice.kept)), scores)

    converted = [index for index in candidates if index not in choice.kept]
    if not layers:
        with watch.stage("alignment"):
            layers, report["resumed_layers"] = align_stage(job, text, converted, final)
    mixers = {index: layers[index].mixer for index in converted}
    if job.recipe.polish_steps:
        with watch.stage("polish"):
            mixers, report["polish"] = polish_stage(job, text, {index: layers[index] for index in converted})
    if diverged := [index for index in converted if layers[index].report["diverged"]]:
        warnings.warn(
            f"Layers {diverged} diverged or did not improve, and fell back to their best held-out state. "
            "Give the recipe more steps or lower rates.",
            stacklevel=4,
        )
    report["selection"] = dataclasses.asdict(choice)
    report["layers"] = [{"index": i, "kept": i in choice.kept, **layer.report} for i, layer in layers.items()]
    return Converted(mixers, report)


def _working_device(teacher: Source, options: Options) -> torch.device:
    on_gpu = isinstance(teacher, PreTrainedModel) and teacher.device.type == "cuda"
    device = resolve_device(teacher.device if on_gpu and options.device is None else options.device)  # type: ignore[union-attr]
    check_choice("device for a conversion", device.type, ("cpu", "cuda"))
    return device


def _with_workspace(job: Job, folder: str | os.PathLike, given: Calibration | None) -> Job:
    """The job with a workspace of its own in `folder`, named after all that its results depend on."""
    context = {
        "device": job.teacher.device.type,
        "teacher": job.teacher.config.to_dict() | {"teacher_name_or_path": None},
        "chat": getattr(job.tokenizer, "chat_template", None),
    }
    name = identity(job.settings | context, job.teacher.weights, None if given is None else given.plain)
    return dataclasses.replace(job, workspace=Workspace(Path(folder) / name))


def _text_report(text: Calibration, given: bool) -> dict[str, Any]:
    return {
        "source": "given" if given else "teacher",
        "tokens": text.plain[text.held_out :].numel(),
        "held_out_tokens": text.plain[: text.held_out].numel(),
        "sequence_length": text.plain.shape[1],
        "fingerprints": fingerprint(text.plain) if given else "",
    }


def _delivered(student: HybridGDNForCausalLM, device: torch.device, dtype: torch.dtype, copy_tensors: bool) -> Any:
    """The student, trainable, on `device` if it fits there."""
    checked = {parameter.data_ptr() for name, parameter in student.named_parameters() if ".linear_attn." not in name}
    try:
        delivered = placed(student, device, dtype, copy_tensors)
    except torch.OutOfMemoryError:
        warnings.warn(f"The student does not fit on {device}, so it is returned on the CPU.", stacklevel=4)
        delivered = placed(student, torch.device("cpu"), dtype, copy_tensors)
    # The teacher's own tensors were found finite when it was loaded.
    if not all(is_finite(parameter) for parameter in delivered.parameters() if parameter.data_ptr() not in checked):
        raise FloatingPointError(f"The student's weights overflow {dtype}. Use dtype='bfloat16' or 'float32'.")
    return delivered.requires_grad_()


def _tokenizer(options: Options, config: HybridGDNConfig) -> Any:
    if isinstance(options.tokenizer, str | os.PathLike):
        return AutoTokenizer.from_pretrained(options.tokenizer, token=options.token)
    return options.tokenizer or find_tokenizer(config.teacher_name_or_path or "", **options.hub)


def run_conversion(model_class: type[HybridGDNForCausalLM], teacher: Source, options: Options) -> HybridGDNForCausalLM:
    """What `from_teacher` does. Whatever can be refused is refused before the work that it would waste."""
    dtype = resolve_dtype(options.dtype)
    together = options.distributed and launched_together()
    if together:
        join(options.device)
    device = _working_device(teacher, options)
    output_device = device if options.output_device is None else resolve_device(options.output_device)
    recipe = options.budget(device)
    checkpoint = teacher_config(teacher, **options.hub)
    wrapped = wrappable_config(checkpoint)
    choice = planned_layers(wrapped, check_keep(options.keep), options.selection)
    left_out = parts_left_out(checkpoint)

    named = isinstance(teacher, str | os.PathLike)
    ranks, watch = Ranks(together), Stopwatch()
    with watch.stage("total"), conversion_state(device):
        with watch.stage("loading"):
            tokenizer = _tokenizer(options, wrapped)
            given = None
            if options.calibration is not None:
                given = read_calibration(options.calibration, tokenizer, wrapped, recipe, seeded(options.seed, TEXT))
            model = load_teacher(teacher, **options.hub)
            origin = teacher_origin(teacher, options.hub) | ({"left_out": left_out} if left_out else {})
        with watch.stage("parity"):
            without_rope = check_parity(model)

        source = Teacher(model, device)
        design = {"window": options.window, "readout": options.readout, "layers_without_rope": without_rope or None}
        job = Job(
            teacher=source,
            tokenizer=tokenizer,
            config=hybrid_config(source.source_config, source.convertible, recurrence_backend=_BACKEND, **design),
            init=options.init,
            recipe=recipe,
            seed=options.seed,
            dtype=dtype or (torch.float32 if named and device.type == "cpu" else model.dtype),
            ranks=ranks,
            workspace=Workspace(),
            show_progress=options.progress and ranks.rank == 0,
        )
        report = job.settings | {"backend": _BACKEND, "ranks": ranks.size}
        converted = Converted(report={"selection": dataclasses.asdict(choice), "layers": []})
        if set(source.convertible) - set(choice.kept):
            text = given = ranks.broadcast(given)
            if options.workspace is not None:
                job = _with_workspace(job, options.workspace, given)
            if text is None:
                with watch.stage("sampling"):
                    text = sample_stage(job)
            report["calibration"] = _text_report(text, given is not None)
            converted = _convert_layers(job, text, choice, watch)

        config = hybrid_config(
            source.source_config, converted.mixers, dtype=job.dtype, teacher_revision=origin["commit"], **design
        )
        student = assemble(config, source.weights, converted.mixers, model_class)
        # A teacher that was loaded here, and that has only been read, can hand its tensors over.
        student = _delivered(student, output_device, job.dtype, copy_tensors=not named or device.type == "cpu")
    ranks.close()

    student.generation_config = copy.deepcopy(model.generation_config)
    student.teacher_tokenizer = tokenizer
    context = {"teacher": origin, "device": device_name(device), "seconds": watch.seconds}
    student.conversion_report = report | converted.report | context
    return student
