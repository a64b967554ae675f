"""What lets a large teacher through a small device changes nothing in the student."""

import dataclasses

import pytest
import torch
from accelerate.utils.memory import should_reduce_batch_size

from hf_hybrid_gdn import HybridGDNForCausalLM, Recipe
from hf_hybrid_gdn.convert import layerwise, pipeline, stages
from hf_hybrid_gdn.convert.methods import pure
from hf_hybrid_gdn.teachers import capture
from hf_hybrid_gdn.teachers.teacher import Teacher
from tests import tiny

pytestmark = pytest.mark.slow

RECIPE = Recipe(steps=6, batch_size=2, sequence_length=32, held_out_tokens=64)


def convert(**options):
    options = {"keep": 0.25, "recipe": RECIPE, "calibration": tiny.tokens(32, 32), "progress": False} | options
    return HybridGDNForCausalLM.from_teacher(tiny.teacher(), **options)


@pytest.mark.parametrize("recipe", [RECIPE, Recipe.named("paper", steps=6)], ids=["quick", "paper"])
def test_spilled_activations(monkeypatch, window, recipe):
    options = {"window": window, "recipe": recipe}
    expected = convert(**options).state_dict()
    monkeypatch.setattr(capture, "MOST_ON_DEVICE", 0)
    tiny.close(convert(**options).state_dict(), expected, 0)


def test_layers_on_threads(monkeypatch):
    expected = convert().state_dict()
    monkeypatch.setattr(layerwise, "_layers_at_once", lambda *_: 3)
    tiny.close(convert().state_dict(), expected, 0)


def test_threads_are_shared_evenly_and_given_back(monkeypatch):
    monkeypatch.setattr(layerwise, "_THREADED_WIDTH", 0)
    teacher = Teacher(tiny.teacher(), torch.device("cpu"))
    try:
        for threads, expected in ((1, 1), (7, 1), (16, 4), (2, 2)):
            torch.set_num_threads(threads)
            assert layerwise._layers_at_once(teacher, tiny.tokens(4, 8), RECIPE) == expected
        convert(keep=[0])
        assert torch.get_num_threads() == 2
    finally:
        torch.set_num_threads(1)


def test_captures_equal_the_teachers_own_activations(monkeypatch):
    monkeypatch.setattr(capture, "rows_per_pass", lambda *_: 2)
    model, ids, seen = tiny.teacher(), tiny.tokens(5, 9), []
    for block in model.model.layers:
        block.self_attn.register_forward_hook(
            lambda _, __, x, y: seen.append((x["hidden_states"], y[0])), with_kwargs=True
        )
    with torch.no_grad():
        model(ids)
    spaces = set()
    for layer in capture.capture_layers(Teacher(model, torch.device("cpu")), ids, 1, [0, 2, 3], at_once=1):
        tiny.close((layer.inputs, layer.outputs), seen[layer.index])
        spaces.add(layer.inputs.data_ptr())
    assert layer.index == 3 and len(spaces) == 1


@pytest.mark.parametrize("polish_steps", [0, 2])
def test_layers_are_held_in_half_precision_only_once_final(monkeypatch, polish_steps):
    start, assemble, held = Teacher.__init__, pipeline.assemble, set()

    def in_bf16(self, model, device, dtype=None, vision=None):
        start(self, model, device, dtype or torch.bfloat16, vision)

    def watched(config, weights, mixers, model_class):
        held.add(mixers[1].q_proj.weight.dtype)
        return assemble(config, weights, mixers, model_class)

    monkeypatch.setattr(Teacher, "__init__", in_bf16)
    monkeypatch.setattr(pipeline, "assemble", watched)
    options = {"dtype": "bfloat16", "recipe": dataclasses.replace(RECIPE, polish_steps=polish_steps, polish_length=32)}
    student = convert(**options)
    assert held == {torch.float32 if polish_steps else torch.bfloat16}
    monkeypatch.setattr(pipeline, "alignment_is_final", lambda *_: False)
    tiny.close(student.state_dict(), convert(**options).state_dict(), 0)


def no_room(*args, **options):
    raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB")


@pytest.mark.parametrize(
    ("step", "setting"),
    [
        ("write_calibration", "calibration"),
        ("convert_layers", "batch_size"),
        ("score_layers", "held_out_tokens"),
        ("polish", "polish_length"),
    ],
)
def test_running_out_of_memory_names_the_setting(monkeypatch, step, setting):
    monkeypatch.setattr(stages if hasattr(stages, step) else pure, step, no_room)
    with pytest.raises(torch.OutOfMemoryError, match=f"`{setting}`") as caught:
        convert(calibration=None, recipe=dataclasses.replace(RECIPE, polish_steps=1))
    assert should_reduce_batch_size(caught.value)


def test_running_out_of_host_memory_does_too(monkeypatch):
    monkeypatch.setattr(stages, "convert_layers", lambda *_: torch.empty(2**58))
    with pytest.raises(RuntimeError, match="`tokens`"):
        convert()


def test_a_student_that_does_not_fit_stays_on_the_cpu(monkeypatch):
    expected, placed = convert().state_dict(), pipeline.placed
    monkeypatch.setattr(pipeline, "placed", lambda m, d, *rest: no_room() if d.type == "meta" else placed(m, d, *rest))
    with pytest.warns(UserWarning, match="returned on the CPU"):
        tiny.close(convert(output_device="meta").state_dict(), expected, 0)
    with pytest.raises(ValueError, match="not available"):
        convert(output_device="nowhere")
