"""The stages of a conversion: which rank computes each, and what the workspace keeps of it."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from ..data.repeats import span_alphabets
from ..teachers.wrapping import placed
from ..training.workspace import Result
from .align.layers import ConvertedLayer, convert_layers
from .align.polish import polish, polish_plan
from .budget import aligned_rows
from .calibration import Calibration, write_calibration
from .end_to_end import EndToEnd
from .head_text import write_head_text
from .job import PLANTING, POLISH, PROBES, TEXT, Job
from .select.heads import GatedStudent, HeadChoice, choose_heads
from .select.layers import score_layers
from .start.layer import Mixer, empty_mixer


def sample_stage(job: Job) -> Calibration:
    """Text that the teacher writes."""

    def compute() -> Result:
        arguments = job.tokenizer, job.recipe, job.random(TEXT), job.show_progress
        if job.headwise:
            text = write_head_text(job.teacher.place(job.teacher.model), *arguments)
        else:
            text = write_calibration(job.teacher, *arguments)
        return Result(text.tensors, text.held_out)

    tensors, held_out = job.workspace.once("text", compute, job.ranks)
    alphabets = span_alphabets(tensors["ids"], job.teacher.config.vocab_size, job.tokenizer)
    return Calibration(tensors["ids"], held_out, job.recipe.repeats, alphabets, tensors.get("short"))


def _empty_mixer(job: Job, index: int) -> Mixer:
    return empty_mixer(job.config, index, job.teacher.model.model.layers[index].self_attn)


def alignment_is_final(job: Job, text: Calibration, converted: int) -> bool:
    """Whether aligned layers can be held in the student's precision, which halves their memory: no polish follows."""
    if job.headwise or job.dtype != job.teacher.dtype:
        return False
    mixers = dict.fromkeys(range(converted), _empty_mixer(job, job.teacher.convertible[0]))
    return not job.recipe.polish_steps or polish_plan(job.teacher, mixers, text, job.recipe) == "skip"


def align_stage(
    job: Job, text: Calibration, indices: Sequence[int], final: bool
) -> tuple[dict[int, ConvertedLayer], list[int]]:
    """The layers `indices`, started and aligned, and those of them that this rank found in the workspace."""

    def restored(index: int, result: Result) -> ConvertedLayer:
        mixer = _empty_mixer(job, index)
        mixer.load_state_dict(result.tensors, assign=True)
        return ConvertedLayer(mixer, **result.facts)

    def held(layer: ConvertedLayer) -> Result:
        mixer = placed(layer.mixer, layer.mixer.norm.weight.device, job.dtype) if final else layer.mixer
        return ConvertedLayer(mixer, layer.report, layer.rates).result()

    own = job.ranks.share_of(indices)
    results = {}
    for index in own:
        if (stored := job.workspace.load(f"layer-{index}")) is not None:
            results[index] = held(restored(index, stored))
    resumed = list(results)

    count = aligned_rows(job.recipe, text.plain.shape[1], job.headwise)
    rows = text.planted(text.plain[: text.held_out + count], job.random(PLANTING))
    missing = [index for index in own if index not in results]
    steps = max(job.recipe.steps, 1)
    with job.progress("Aligning layers", len(own) * steps) as progress:
        progress(len(resumed) * steps)
        for index, layer in convert_layers(job, missing, rows, text.held_out, progress):
            job.workspace.save(f"layer-{index}", layer.result())
            results[index] = held(layer)
            del layer
    layers = {i: restored(i, job.ranks.broadcast(results.get(i), owner)) for owner, i in enumerate(indices)}
    return layers, resumed


def score_stage(job: Job, text: Calibration, layers: Mapping[int, ConvertedLayer], policy: str) -> list[float | None]:
    """What keeping each layer is worth. None for a layer that stays in any case."""
    context = job.teacher.config.max_position_embeddings

    def compute() -> Result:
        ids = text.recall_text(context, job.random(PROBES)) if policy == "kl" else text.probe_text(context)
        mixers = {index: layer.mixer for index, layer in layers.items()}
        with job.progress("Ranking layers", job.teacher.config.num_hidden_layers) as progress:
            return Result({}, score_layers(policy, job.teacher, mixers, ids, progress))

    return job.workspace.once(f"scores-{policy}", compute, job.ranks).facts


def head_stage(job: Job, text: Calibration, layers: Mapping[int, ConvertedLayer], count: int) -> HeadChoice:
    """The `count` heads to keep."""
    recipe, teacher = job.recipe, job.teacher

    def compute() -> Result:
        memories: dict[int, Any] = {
            i: placed(layer.mixer, teacher.device, torch.float32) for i, layer in layers.items()
        }
        one_row = dataclasses.replace(recipe, polish_batch_size=1, polish_length=text.plain.shape[1])
        recompute = polish_plan(teacher, memories, text, one_row) != "keep"
        student = GatedStudent(EndToEnd(teacher, recompute), memories)
        generator = job.random(PROBES)
        rows = text.long_rows(recipe.ranking_steps + recipe.gate_steps, 1, generator)
        held_out = text.planted(text.plain[: text.held_out], generator)
        with job.progress("Choosing heads", len(rows)) as progress:
            choice = choose_heads(student, rows, held_out, count, recipe.ranking_steps, generator, progress)
        return Result({}, dataclasses.asdict(choice))

    return HeadChoice(**job.workspace.once(f"heads-{count}", compute, job.ranks).facts)


def polish_stage(
    job: Job, text: Calibration, layers: Mapping[int, ConvertedLayer]
) -> tuple[dict[int, Mixer], dict[str, Any]]:
    """The polished layers, and the polish's part of the report."""
    mixers: dict[int, Any] = {index: layer.mixer for index, layer in layers.items()}
    report = None
    if job.ranks.rank == 0:
        rates = {index: layer.rates for index, layer in layers.items()}
        with job.progress("Polishing", job.recipe.polish_steps) as progress:
            mixers, report = polish(job.teacher, mixers, rates, text, job.recipe, job.random(POLISH), progress)
    if job.ranks.size > 1:
        mixers = {index: placed(mixer, torch.device("cpu"), torch.float32) for index, mixer in mixers.items()}
        for mixer in mixers.values():
            mixer.load_state_dict(job.ranks.broadcast(mixer.state_dict()), assign=True)
    return mixers, job.ranks.broadcast(report)
