"""The whole conversion, stage by stage."""

import copy
import dataclasses
import os
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from transformers import AutoTokenizer, PreTrainedModel

from ..capacity import device_name
from ..data.overlap import fingerprint
from ..data.sources import check_source
from ..model import HybridGDNForCausalLM
from ..model.configuration_hybrid_gdn import READOUTS, check_choice
from ..outputs import check_writable
from . import options
from .calibration import read_calibration
from .layers import seeded
from .origin import teacher_origin
from .ranks import Ranks, join, launched_together
from .recipe import Recipe
from .select import evenly_spaced, highest
from .stages import TEXT, Stages
from .stepping import conversion_state
from .teacher import Teacher, assemble, find_tokenizer, hybrid_config, load_teacher, placed, teacher_config
from .workspace import Workspace, identity


def _delivered(
    student: HybridGDNForCausalLM, device: torch.device, dtype: torch.dtype, copy_tensors: bool
) -> HybridGDNForCausalLM:
    try:
        return placed(student, device, dtype, copy_tensors)
    except torch.OutOfMemoryError:
        warnings.warn(f"The student does not fit on {device}, so it is returned on the CPU.", stacklevel=4)
    return placed(student, torch.device("cpu"), dtype, copy_tensors)


def convert(
    teacher: str | os.PathLike | PreTrainedModel,
    *,
    init: str = "taylor",
    keep: float | Sequence[int] = 0.25,
    selection: str = "kl",
    calibration: Any = None,
    tokenizer: Any = None,
    recipe: str | Recipe = "auto",
    window: int | None = None,
    seed: int = 0,
    device: str | int | torch.device | None = None,
    dtype: str | torch.dtype | None = None,
    revision: str | None = None,
    token: str | bool | None = None,
    progress: bool = True,
    workspace: str | os.PathLike | None = None,
    distributed: bool = True,
    output_device: str | int | torch.device | None = None,
    readout: str = "plain",
) -> HybridGDNForCausalLM:
    """Turn a Llama, Mistral, Qwen2 or Qwen3 model into a hybrid.

    Args:
        teacher: A Hub id, a folder, or a loaded model, which is left unchanged.
        init: "taylor", or an ablation: "taylor_only", "align_only", "zero_gate", "small_gate" or "copy".
        keep: The share of layers that stay softmax, rounded up, or a list of their indices.
        selection: How those layers are chosen: "kl", "uniform", "ppl" or "ga_s2". Not used if `keep` is a list.
        calibration: A file or folder, a Hub dataset id, a Dataset, a list of strings, or a [n, T] tensor of
            token ids. By default the teacher writes its own text.
        tokenizer: A tokenizer or its name. By default the teacher's.
        recipe: "quick", "standard", "paper" or a `Recipe`. "auto" is "standard" on CUDA and "quick" elsewhere.
        window: If set, converted layers also attend exactly to this many recent tokens and to the first four.
        seed: The same seed gives the same student on the same hardware and libraries.
        device: Where to work. By default CUDA if there is one.
        dtype: The student's precision. By default the teacher's, or fp32 on a CPU for a teacher given by name.
        revision: The teacher's branch, tag or commit on the Hub.
        token: A Hub token, for a private or gated teacher. By default the one you are logged in with.
        progress: Whether to show progress bars.
        workspace: A folder in which to keep the text and each finished layer, for a later call to go on from.
        distributed: Under `torchrun`, divide the layers among the ranks, all of which must make this call.
        output_device: Where the student ends up. By default `device` or, if it does not fit there, the CPU.
        readout: "plain", or "orthogonal" to read the GDN layers' states through Newton-Schulz steps.
    """
    check_choice("init", init, options.INITS)
    check_choice("selection", selection, options.SELECTIONS)
    check_choice("readout", readout, READOUTS)
    options.check_window(window)
    if calibration is not None:
        check_source(calibration)
    keep, dtype, named = options.check_keep(keep), options.resolve_dtype(dtype), isinstance(teacher, str | os.PathLike)
    if workspace is not None:
        check_writable(Path(workspace))
    if together := distributed and launched_together():
        join(device)
    if device is None and isinstance(teacher, PreTrainedModel) and teacher.device.type == "cuda":
        device = teacher.device
    device = options.resolve_device(device)
    check_choice("device for a conversion", device.type, ("cpu", "cuda"))
    output_device = device if output_device is None else options.resolve_device(output_device)
    recipe = options.resolve_recipe(recipe, device)
    if init not in options.ALIGNED_INITS or not recipe.steps:
        recipe = dataclasses.replace(recipe, steps=0, polish_steps=0)
    if window is not None:  # the recurrence learns only from tokens that have left the window
        recipe = dataclasses.replace(recipe, sequence_length=max(recipe.sequence_length, 2 * window))
    hub = {"revision": revision, "token": token}
    source_config = teacher_config(teacher, **hub)
    layers = source_config.num_hidden_layers
    count = options.kept_count(keep, layers)
    kept, scores = keep if isinstance(keep, list) else evenly_spaced(layers, count), None
    policy = "list" if isinstance(keep, list) else selection

    run, text = Stages(init, recipe, window, seed, Ranks(together), progress, readout), None
    with run.timed("total"), conversion_state(device):
        with run.timed("loading"):
            if isinstance(tokenizer, str | os.PathLike):
                tokenizer = AutoTokenizer.from_pretrained(tokenizer, token=token)
            tokenizer = tokenizer or find_tokenizer(source_config.name_or_path, **hub)
            if calibration is not None:
                text = read_calibration(calibration, tokenizer, source_config, recipe, seeded(seed, TEXT))
            model, origin = load_teacher(teacher, **hub), teacher_origin(teacher, hub)
            source = Teacher(model, device)
        dtype = dtype or (torch.float32 if named and device.type == "cpu" else model.dtype)
        if count < layers:
            text = run.ranks.broadcast(text)
            if workspace is not None:
                shape = source.config.to_dict() | {"teacher_name_or_path": None}
                context = {"device": device.type, "teacher": shape, "chat": getattr(tokenizer, "chat_template", None)}
                name = identity(run.settings | context, source.weights, None if text is None else text.plain)
                run.workspace = Workspace(Path(workspace) / name)
            text = text or run.sample(source, tokenizer)
            run.report["calibration"] = {
                "source": "teacher" if calibration is None else "given",
                "tokens": text.plain[text.held_out :].numel(),
                "held_out_tokens": text.plain[: text.held_out].numel(),
                "sequence_length": text.plain.shape[1],
                "fingerprints": "" if calibration is None else fingerprint(text.plain),
            }
            run.round_early_if_final(source, text, layers - count, dtype)
            if count and policy not in ("list", "uniform"):
                scores = run.rank(source, text, policy)
                kept = highest(scores, count)
            run.fit(source, text, kept)

        config = hybrid_config(
            source.source_config, kept, window=window, readout=readout, dtype=dtype, teacher_revision=origin["commit"]
        )
        student = assemble(config, source.weights, {i: layer.mixer for i, layer in run.layers.items()})
        # A teacher that was loaded here, and that has only been read, can hand its tensors over.
        student = _delivered(student, output_device, dtype, not named or device.type == "cpu").requires_grad_()
    run.ranks.close()
    if not all(torch.stack(parameter.detach().aminmax()).isfinite().all() for parameter in student.parameters()):
        raise FloatingPointError(f"The student's weights overflow {dtype}. Use dtype='bfloat16' or 'float32'.")

    student.generation_config = copy.deepcopy(model.generation_config)
    student.teacher_tokenizer = tokenizer
    student.conversion_report = run.report | {
        "teacher": origin,
        "device": device_name(device),
        "selection": {"policy": policy, "kept": kept, "scores": scores},
        "layers": [{"index": i, "kept": i in kept, **layer.report} for i, layer in run.layers.items()],
    }
    return student
