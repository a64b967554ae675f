"""`hybrid-gdn distill`."""

import math
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import torch
import typer

from ..data.sources import TextSource, source_files
from ..distill.teacher import recorded_teacher
from ..model import HybridGDNForCausalLM
from ..model.layers.hooks import Keywords
from ..publish.hub import check_destination
from ..utils.capacity import resolve_device
from ..utils.identity import file_digests, identity, tokenizer_settings
from ..utils.loading import find_tokenizer, load_student
from ..utils.outputs import check_free
from .common import Debug, Text, errors, reporting_errors
from .finish import close, is_first_rank, is_saved_already, resumable, save, saved_student
from .flags import PushFlags, TextFlags

if TYPE_CHECKING:
    from transformers import Trainer

_RATE = {"show_default": "follows each tensor's scale"}


def _gathered(trainer: "Trainer", name: str) -> HybridGDNForCausalLM | None:
    """The trained student, whole, on the first rank."""
    if not trainer.is_fsdp_enabled:
        return trainer.accelerator.unwrap_model(trainer.model, keep_fp32_wrapper=False, keep_torch_compile=False)
    weights = trainer.accelerator.get_state_dict(trainer.model)
    if not is_first_rank():
        return None
    student = load_student(name)
    student.load_state_dict(weights)
    student.config.update({name: getattr(trainer.student.config, name) for name in ("readout", "readout_fade")})
    student.conversion_report = trainer.student.conversion_report
    return student.to(trainer.args.device)


def _inputs(student: HybridGDNForCausalLM, teacher: str, source: TextSource | None) -> list[object]:
    """All that a run depends on beside its options and the student's weights. Files count by their contents."""
    teacher_files = sorted(path for kind in ("json", "safetensors") for path in Path(teacher).glob(f"*.{kind}"))
    tokenizer = tokenizer_settings(find_tokenizer(student.name_or_path))
    config = student.config.to_dict() | {"_name_or_path": None}
    return [teacher, source, config, tokenizer, file_digests([*teacher_files, *source_files(source)])]


def distill(
    context: typer.Context,
    student: Annotated[str, typer.Argument(help="Hub id or folder of a student.")],
    out: Annotated[Path, typer.Argument(help="A new or empty folder for the trained student.")],
    data: Annotated[
        str | None, typer.Option(help="File, folder, glob or Hub dataset.", show_default="the teacher writes it")
    ] = None,
    tokens: Annotated[str | None, typer.Option(help="As in 500K or 20M.", show_default="20M; CPU: 100K")] = None,
    teacher: Annotated[str | None, typer.Option(help="Hub id or folder.", show_default="the student's")] = None,
    stage: Annotated[str, typer.Option(help="kl (predictions) or align (layer outputs).")] = "kl",
    teacher_share: Annotated[float, typer.Option(help="The share of rows that the teacher writes beside --data.")] = 0,
    sequence_length: Annotated[int | None, typer.Option(show_default="512; kl on a GPU: 4096")] = None,
    batch_size: Annotated[int, typer.Option(min=1, help="Rows per device and pass.")] = 4,
    gradient_accumulation_steps: Annotated[int, typer.Option(min=1, help="Passes per step.")] = 1,
    gradient_checkpointing: Annotated[bool, typer.Option(help="Save memory by recomputing activations.")] = False,
    mixers_only: Annotated[
        bool | None, typer.Option(help="Train only the new weights.", show_default="unless the layers are pure GDN")
    ] = None,
    learning_rate: Annotated[float | None, typer.Option(**_RATE)] = None,
    mixer_learning_rate: Annotated[float | None, typer.Option(**_RATE)] = None,
    kl_direction: Annotated[str, typer.Option(help="forward or reverse.")] = "forward",
    temperature: float = 1.0,
    cross_entropy_weight: Annotated[float, typer.Option(help="The share of the loss on the text's own tokens.")] = 0,
    save_steps: Annotated[float, typer.Option(min=1e-6, help="Steps between checkpoints, or their share.")] = 0.1,
    report_to: Annotated[str, typer.Option(help="One of Trainer's reporters: tensorboard, wandb, ...")] = "none",
    seed: int = 0,
    device: Annotated[str | None, typer.Option(help="cpu or cuda.", show_default="cuda if there is one")] = None,
    text: Text = None,
    *,
    reading: TextFlags,
    upload: PushFlags,
    fade_readout: Annotated[bool, typer.Option(help="Fade an orthogonal read out, ending as plain GDN.")] = False,
    teacher_tokens: Annotated[str, typer.Option(help="The most that the teacher writes.")] = "4M",
    debug: Debug = False,
) -> None:
    """Train STUDENT towards its teacher, and save it in OUT. Run it again to go on after a stop."""
    from transformers.integrations import get_available_reporting_integrations

    from ..distill.arguments import HybridDistillationArguments
    from ..distill.checkpoints import last_whole_checkpoint
    from ..distill.trainer import HybridDistillationTrainer

    with reporting_errors(debug):
        source, scored = reading.source(data), reading.source(text)
        if is_saved_already(out, context):
            if is_first_rank():
                saved = saved_student(out, resolve_device(device))
                close(saved, out, teacher or recorded_teacher(saved.config), scored, upload)
            return
        check_free(out, folder=True)
        if report_to not in (reporters := ["none", *get_available_reporting_integrations()]):
            raise ValueError(f"The reporter {report_to!r} is not installed. Choose one of: {', '.join(reporters)}.")
        if device not in (None, "cpu", "cuda"):
            raise ValueError(f"--device is cpu or cuda, not {device!r}. Pick a GPU with CUDA_VISIBLE_DEVICES.")
        on_cpu = resolve_device(device).type == "cpu"
        options: Keywords = {
            "tokens": tokens or ("100K" if on_cpu else "20M"),
            "stage": stage,
            "teacher_share": teacher_share,
            "sequence_length": sequence_length,
            "per_device_train_batch_size": batch_size,
            "gradient_accumulation_steps": gradient_accumulation_steps,
            "mixers_only": mixers_only,
            "learning_rate": learning_rate,
            "mixer_learning_rate": mixer_learning_rate,
            "kl_direction": kl_direction,
            "temperature": temperature,
            "cross_entropy_weight": cross_entropy_weight,
            "seed": seed,
            "use_cpu": on_cpu,
            "bf16": not on_cpu and torch.cuda.is_bf16_supported(False),
            "fade_readout": fade_readout,
            "teacher_tokens": teacher_tokens,
        }
        if upload.push:
            check_destination(upload.push, None, upload.overwrite)
        with resumable(out) as folder:
            args = HybridDistillationArguments(
                str(folder),
                gradient_checkpointing=gradient_checkpointing or None,
                save_steps=save_steps,
                save_total_limit=2,
                report_to=report_to,
                dataloader_pin_memory=not on_cpu,
                **options,
            )
            model = load_student(student, dtype=torch.float32 if on_cpu else "auto")
            teacher = teacher or recorded_teacher(model.config)
            weights_before = identity({}, model.state_dict())
            inputs = [weights_before, *_inputs(model, teacher, source)]
            run = identity(options | {"inputs": inputs, "ranks": args.world_size}, {})
            args.output_dir = str(folder / run)
            trainer = HybridDistillationTrainer(model, args, train_dataset=source, teacher=teacher)
            if save_steps < 1:  # on resuming, Trainer would take the share for a changed option
                args.save_steps = math.ceil(save_steps * args.max_steps)
            if not on_cpu and is_first_rank():
                errors.print("On a new machine the first step can take minutes, while fla tunes its kernels.")
            if (checkpoint := last_whole_checkpoint(args.output_dir)) is not None and is_first_rank():
                errors.print(f"Going on from {checkpoint}.")
            trainer.train(checkpoint)
            trained, tokenizer = _gathered(trainer, student), trainer.processing_class
            trainer.accelerator.wait_for_everyone()
            if trained is not None and not all(parameter.isfinite().all() for parameter in trained.parameters()):
                raise FloatingPointError("Training diverged. Lower --learning-rate.")
            del trainer, model
            if trained is None or not is_first_rank():
                return
            if identity({}, trained.state_dict()) == weights_before:
                raise ValueError("The run changed no weight. Raise --tokens or --learning-rate.")
            trained.teacher_tokenizer = tokenizer
            save(trained.eval(), out, context, logs=Path(args.output_dir) / "runs")
        close(trained, out, teacher, scored, upload)
