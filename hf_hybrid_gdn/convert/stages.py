"""The stages of a conversion: which rank computes each, and what the workspace keeps of it."""

import dataclasses
import functools
from collections.abc import Mapping, Sequence

import torch
from transformers import PreTrainedModel, ProcessorMixin

from ..model.checkpoint.files import Report
from ..model.layers.mixer import Mixer
from ..teachers.wrapping import placed
from ..training.workspace import Result
from ..utils.capacity import device_memory
from .align.polish import polish
from .budget import sampling_bytes
from .job import PICTURES, PLANTING, POLISH, RELAXATION, TEXT, Job
from .layerwise import ConvertedLayer, convert_layers
from .methods.base import Method
from .text.calibration import Calibration
from .text.picture_rows import WithPictures, with_picture_chats


def _writer(job: Job) -> PreTrainedModel:
    """Every token costs a streamed teacher a trip, so then all the room goes to writing many rows at once."""
    teacher, available = job.teacher, device_memory(job.teacher.device)
    needed = teacher.bytes + sampling_bytes(teacher.config, job.recipe, teacher.dtype.itemsize)
    return teacher.on_device(0 if needed <= available else available).model


def sample_stage(job: Job, method: Method) -> Calibration:
    """Text that the teacher writes."""

    def compute() -> Result:
        model = _writer(job)
        text = method.write_text(model, job.tokenizer, job.recipe, job.random(TEXT), job.show_progress)
        return Result(text.tensors, text.held_out)

    tensors, held_out = job.workspace.once("text", compute, job.ranks)
    return Calibration.written(tensors, held_out, job.recipe, job.teacher.config.vocab_size, job.tokenizer)


def picture_stage(job: Job, text: Calibration, processor: ProcessorMixin) -> tuple[Calibration, int]:
    """The text with chats about pictures in it, and the count of those pictures' tokens, which the teacher is given."""

    def compute() -> Result:
        model = _writer(job)
        ids, table = with_picture_chats(model, processor, text, job.recipe, job.random(PICTURES), job.progress)
        return Result({"ids": ids, "table": table})

    tensors = job.workspace.once("pictures", compute, job.ranks).tensors
    model = job.teacher.model
    model.set_input_embeddings(WithPictures(model.get_input_embeddings(), tensors["table"]))
    return dataclasses.replace(text, ids=tensors["ids"]), len(tensors["table"])


def alignment_is_final(job: Job, method: Method) -> bool:
    """Whether aligned layers can be held in the student's precision, which halves their memory: no polish follows."""
    return not (method.needs_whole_teacher or job.recipe.polish_steps) and job.dtype == job.teacher.dtype


def align_stage(
    job: Job, method: Method, text: Calibration, indices: Sequence[int], final: bool
) -> tuple[dict[int, ConvertedLayer], list[int]]:
    """The layers `indices`, started and aligned, and those of them that this rank found in the workspace."""

    def restored(index: int, result: Result) -> ConvertedLayer:
        mixer = method.empty_mixer(job, index)
        mixer.load_state_dict(result.tensors, assign=True)
        return ConvertedLayer(mixer, **result.facts)

    def held(layer: ConvertedLayer) -> Result:
        mixer = placed(layer.mixer, torch.device("cpu"), job.dtype) if final else layer.mixer
        return ConvertedLayer(mixer, layer.report, layer.rates).result()

    own = job.ranks.share_of(indices)
    results = {}
    for index in own:
        if (stored := job.workspace.load(f"layer-{index}")) is not None:
            results[index] = held(restored(index, stored))
    resumed = list(results)

    count = method.aligned_rows(job.recipe, text.length)
    rows = text.planted(text.ids[: text.held_out + count], job.random(PLANTING))
    missing = [index for index in own if index not in results]
    steps = max(job.recipe.steps, 1)
    with job.progress("Aligning layers", len(own) * steps) as progress:
        progress(len(resumed) * steps)
        for index, layer in convert_layers(job, method, missing, rows, text.held_out, progress):
            job.workspace.save(f"layer-{index}", layer.result())
            results[index] = held(layer)
            del layer
    layers = {i: restored(i, job.ranks.broadcast(results.get(i), owner)) for owner, i in enumerate(indices)}
    return layers, resumed


def polish_stage(
    job: Job, method: Method, text: Calibration, mixers: dict[int, Mixer], layers: Mapping[int, ConvertedLayer]
) -> tuple[dict[int, Mixer], Report]:
    """`mixers`, polished at a share of the rates at which their `layers` were aligned, and the report."""
    report = None
    if job.ranks.rank == 0:
        relax = functools.partial(method.relaxation, job, generator=job.random(RELAXATION), is_polish=True)
        rates = {index: layer.rates for index, layer in layers.items()}
        with job.progress("Polishing", job.recipe.polish_steps) as progress:
            mixers, report = polish(job.teacher, mixers, rates, text, job.recipe, job.random(POLISH), progress, relax)
    if job.ranks.size > 1:
        mixers = {index: placed(mixer, torch.device("cpu"), torch.float32) for index, mixer in mixers.items()}
        for mixer in mixers.values():
            mixer.load_state_dict(job.ranks.broadcast(mixer.state_dict()), assign=True)
    return mixers, job.ranks.broadcast(report)
