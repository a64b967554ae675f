"""The whole conversion, stage by stage."""

import copy
import dataclasses
import os
import warnings
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from transformers import PreTrainedModel

from ..capacity import device_name, resolve_device, resolve_dtype
from ..data.overlap import fingerprint
from ..data.sources import TextSource
from ..identity import identity, tokenizer_settings, weights_mark
from ..loading import find_tokenizer, load_tokenizer
from ..model import HybridGDNConfig, HybridGDNForCausalLM
from ..model.configuration_hybrid_gdn import check_choice
from ..model.headwise import HeadwiseMemory
from ..teachers.loading import Source, is_finite, load_teacher, parts_left_out, teacher_config
from ..teachers.origin import teacher_origin
from ..teachers.parity import check_parity, wrappable_config
from ..teachers.teacher import Teacher
from ..teachers.wrapping import assemble, hybrid_config, placed
from ..training.ranks import Ranks, join, launched_together
from ..training.stepping import conversion_state, seeded
from ..training.workspace import Workspace
from .align.layers import ConvertedLayer
from .calibration import Calibration, read_calibration
from .design import Design, design_for
from .head_text import add_lookups
from .job import TEXT, Job, Stopwatch
from .options import Options
from .recipe import Recipe
from .select.heads import HeadChoice
from .select.layers import LayerChoice, highest
from .sizes import Sizes
from .stages import align_stage, alignment_is_final, head_stage, polish_stage, sample_stage, score_stage
from .start.layer import Mixer
from .start.memory import without_heads

# fla's kernels take longer to tune themselves than a small conversion takes in all.
_BACKEND = "chunked"


@dataclass(frozen=True)
class Converted:
    """The final design, its finished GDN layers, and their part of the report."""

    design: Design
    mixers: dict[int, Mixer] = field(default_factory=dict)
    report: dict[str, Any] = field(default_factory=lambda: {"layers": []})


def convert(teacher: Source, **options: Any) -> HybridGDNForCausalLM:
    """Another name for `HybridGDNForCausalLM.from_teacher`."""
    return HybridGDNForCausalLM.from_teacher(teacher, **options)


def _select(job: Job, text: Calibration, design: Design, layers: dict[int, ConvertedLayer]) -> Design:
    choice = design.choice
    if isinstance(choice, HeadChoice):
        return dataclasses.replace(design, choice=head_stage(job, text, layers, len(choice.kept_heads)))
    scores = score_stage(job, text, layers, choice.policy)
    return dataclasses.replace(design, choice=LayerChoice(choice.policy, highest(scores, len(choice.kept)), scores))


def _as_used(design: Design, index: int, layer: ConvertedLayer) -> ConvertedLayer:
    """A memory is aligned for all of its layer's heads, and then loses the part for those that are kept."""
    if isinstance(design.choice, HeadChoice) and isinstance(layer.mixer, HeadwiseMemory):
        return dataclasses.replace(layer, mixer=without_heads(layer.mixer, design.choice.in_layer(index)))
    return layer


def _train(job: Job, text: Calibration, design: Design, watch: Stopwatch) -> Converted:
    final = alignment_is_final(job, text, len(design.converted))
    layers: dict[int, ConvertedLayer] = {}
    report: dict[str, Any] = {}
    if design.choice.needs_scores:
        if design.choice.policy != "ppl":
            with watch.stage("alignment"):
                layers, report["resumed_layers"] = align_stage(job, text, design.candidates, final)
        with watch.stage("selection"):
            design = _select(job, text, design, layers)
    if not layers:
        with watch.stage("alignment"):
            layers, report["resumed_layers"] = align_stage(job, text, design.converted, final)

    used = {index: _as_used(design, index, layers[index]) for index in design.converted}
    mixers = {index: layer.mixer for index, layer in used.items()}
    if job.recipe.polish_steps:
        with watch.stage("polish"):
            mixers, report["polish"] = polish_stage(job, text, used)
    if diverged := [index for index, layer in used.items() if layer.report["diverged"]]:
        warnings.warn(
            f"Layers {diverged} diverged or did not improve, and fell back to their best held-out state. "
            "Give the recipe more steps or lower rates.",
            stacklevel=4,
        )
    report["layers"] = [{"index": index, "kept": index not in used, **layer.report} for index, layer in layers.items()]
    return Converted(design, mixers, report)


def _selection_report(design: Design) -> dict[str, Any]:
    whole_layers = [index for index in design.candidates if index not in design.converted]
    return {"kept": whole_layers, "scores": None} | dataclasses.asdict(design.choice)


def _given_text(options: Options, design: Design, config: HybridGDNConfig, tokenizer: Any, recipe: Recipe) -> Any:
    if options.calibration is None:
        return None
    generator = seeded(options.seed, TEXT)
    source = TextSource.of(options.calibration)
    source = dataclasses.replace(source, token=source.token or options.token)
    text = read_calibration(source, tokenizer, config, recipe, generator, design.shortest_row, options.progress)
    if options.keep_heads is not None:
        return add_lookups(text, tokenizer, recipe, generator)
    if recipe.steps and text.plain.shape[1] <= (options.window or 0) + config.window_sinks and options.window:
        warnings.warn(
            f"The calibration rows have {text.plain.shape[1]} tokens, and none leaves the window of {options.window}, "
            "so the GDN state cannot be trained. Give longer rows, or a shorter `window`.",
            stacklevel=4,
        )
    return text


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
        "headwise": job.headwise,
        "tokenizer": tokenizer_settings(job.tokenizer),
        "stops": job.teacher.model.generation_config.eos_token_id,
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
        return load_tokenizer(options.tokenizer, token=options.token)
    return options.tokenizer or find_tokenizer(config.teacher_name_or_path or "", **options.hub)


def run_conversion(model_class: type[HybridGDNForCausalLM], teacher: Source, options: Options) -> HybridGDNForCausalLM:
    """What `from_teacher` does. Whatever can be refused is refused before the work that it would waste."""
    dtype = resolve_dtype(options.dtype)
    together = options.distributed and launched_together()
    if together:
        join(options.device)
    device = _working_device(teacher, options)
    output_device = device if options.output_device is None else resolve_device(options.output_device)
    checkpoint = teacher_config(teacher, **options.hub)
    wrapped = wrappable_config(checkpoint)
    design = design_for(wrapped, options)
    recipe = options.budget(device, Sizes.of(wrapped, torch.float32).parameters)
    left_out = parts_left_out(checkpoint)
    if not design.converted:
        warnings.warn(
            "Nothing is converted, so the student is only a copy of its teacher. A number for `keep` or `keep_heads` "
            "is a share, and 1 means all. To keep layer 1 alone, give a list: keep=[1], or --keep 1, with the comma.",
            stacklevel=3,
        )

    named = isinstance(teacher, str | os.PathLike)
    ranks, watch = Ranks(together), Stopwatch()
    with watch.stage("total"), conversion_state(device):
        with watch.stage("loading"):
            tokenizer = _tokenizer(options, wrapped)
            given = _given_text(options, design, wrapped, tokenizer, recipe)
            model = load_teacher(teacher, **options.hub)
            origin = teacher_origin(teacher, options.hub) | ({"left_out": left_out} if left_out else {})
        with watch.stage("parity"):
            without_rope = check_parity(model)

        source = Teacher(model, device)
        fields = {
            "window": options.window_size,
            "readout": options.readout,
            "layers_without_rope": without_rope or None,
            "far_limit": recipe.far_limit or None,
        }
        # While they are aligned, memories serve every head.
        no_heads: list[list[int]] | None = None if options.keep_heads is None else []
        job = Job(
            teacher=source,
            tokenizer=tokenizer,
            config=hybrid_config(
                source.source_config, design.candidates, no_heads, recurrence_backend=_BACKEND, **fields
            ),
            init=options.init,
            recipe=recipe,
            seed=options.seed,
            dtype=dtype or (torch.float32 if named and device.type == "cpu" else model.dtype),
            ranks=ranks,
            workspace=Workspace(),
            show_progress=options.progress and ranks.rank == 0,
        )
        report = job.settings | {"backend": _BACKEND, "ranks": ranks.size}
        converted = Converted(design)
        if design.converted:
            text = given = ranks.broadcast(given)
            if options.workspace is not None:
                job = _with_workspace(job, options.workspace, given)
            if text is None:
                with watch.stage("sampling"):
                    text = sample_stage(job)
            report["calibration"] = _text_report(text, given is not None)
            converted = _train(job, text, design, watch)

        config = converted.design.config(
            source.source_config, dtype=job.dtype, teacher_revision=origin["commit"], **fields
        )
        student = assemble(config, source.weights, converted.mixers, model_class)
        # A teacher that was loaded here, and that has only been read, can hand its tensors over.
        student = _delivered(student, output_device, job.dtype, copy_tensors=not named or device.type == "cpu")
    ranks.close()

    student.generation_config = copy.deepcopy(model.generation_config)
    student.teacher_tokenizer = tokenizer
    report["selection"] = _selection_report(converted.design)
    context: dict[str, Any] = {"teacher": origin, "device": device_name(device), "seconds": watch.seconds}
    context["weights"] = weights_mark(student)
    student.conversion_report = report | converted.report | context
    return student
