import pytest
import torch

from hf_hybrid_gdn import HybridGDNForCausalLM, Recipe
from hf_hybrid_gdn.convert.methods import pure
from tests import tiny

RECIPE = Recipe(steps=4, batch_size=2, sequence_length=48, held_out_tokens=96, polish_steps=3, polish_length=96)


def convert(teacher=None, **options):
    return HybridGDNForCausalLM.from_teacher(
        teacher or tiny.teacher(), **{"keep": 0.25, "recipe": RECIPE, "progress": False} | options
    )


def test_a_stopped_conversion_goes_on_to_the_same_student(tmp_path, monkeypatch):
    expected, start_mixer, started = convert(), pure.PureLayers.start_mixer, []

    def stop_once(self, job, layer, generator):
        started.append(layer.index)
        if len(started) == 3:
            raise KeyboardInterrupt
        return start_mixer(self, job, layer, generator)

    monkeypatch.setattr(pure.PureLayers, "start_mixer", stop_once)
    with pytest.raises(KeyboardInterrupt):
        convert(workspace=tmp_path)
    monkeypatch.delattr(pure, "write_calibration")
    student = convert(workspace=tmp_path)
    assert started == [0, 1, 2, 2, 3] and student.conversion_report["resumed_layers"] == [0, 1]
    tiny.close(student.state_dict(), expected.state_dict(), 0)
    assert all(student.conversion_report[key] == expected.conversion_report[key] for key in ("layers", "selection"))


def test_layers_serve_another_choice_of_layers_and_a_damaged_one_is_redone(tmp_path):
    convert(workspace=tmp_path)
    damaged = next(tmp_path.glob("*/layer-2.safetensors"))
    damaged.write_bytes(damaged.read_bytes()[:-9])
    student = convert(workspace=tmp_path, keep=[0])
    assert student.conversion_report["resumed_layers"] == [1, 3]
    tiny.close(student.state_dict(), convert(keep=[0]).state_dict(), 0)


@pytest.mark.parametrize(
    "change",
    [{"seed": 1}, {"init": "align_only"}, {"window": 8}, {"calibration": tiny.tokens(20, 48, seed=1)}, {"teacher": 1}],
    ids=lambda change: next(iter(change)),
)
def test_other_settings_never_reuse_layers(tmp_path, change):
    options = {"workspace": tmp_path, "calibration": tiny.tokens(20, 48)}
    convert(**options)
    change = {"teacher": tiny.teacher(seed=1)} if "teacher" in change else change
    assert convert(**options | change).conversion_report["resumed_layers"] == []


def test_an_unusable_workspace_is_refused_first(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(OSError, match="Cannot write in"):
        convert("absent/teacher", workspace=tmp_path / "file", device=torch.device("cpu"))
