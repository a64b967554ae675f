import base64
import dataclasses
import re
import shlex
from unittest import mock

import pytest
from huggingface_hub import ModelCard
from markdown_it import MarkdownIt
from transformers import AutoModelForCausalLM
from typer.testing import CliRunner

from hf_hybrid_gdn import HybridGDNForCausalLM, Recipe, evaluate
from hf_hybrid_gdn.cli import app
from hf_hybrid_gdn.convert import recipe as recipes
from hf_hybrid_gdn.data.overlap import fingerprint
from hf_hybrid_gdn.publish.hub import upload
from tests import tiny


@pytest.fixture
def student(teacher_folder):
    (teacher_folder / "README.md").write_text("---\nlicense: other\nlicense_name: tiny-1.0\n---\nA teacher.")
    return HybridGDNForCausalLM.from_teacher(
        teacher_folder, recipe=Recipe(steps=2, repeats=0.5), keep=0.5, progress=False
    )


def card(model, folder):
    model.save_pretrained(folder)
    return ModelCard.load(folder / "README.md")


def test_a_card_has_the_licence_layers_and_plots_but_no_path_or_invented_figure(student, tmp_path):
    found = card(student, tmp_path / "out")
    assert (found.data.license, found.data.license_name, found.data.base_model) == ("other", "tiny-1.0", None)
    assert "".join("A" if i in student.config.kept_layers else "G" for i in range(4)) in found.text
    assert "have not been evaluated" in found.text and str(tmp_path) not in found.content
    images = re.findall(r"!\[.*\]\((.*)\)", found.text)
    assert len(images) == 2 and all((tmp_path / "out" / name).read_bytes().startswith(b"\x89PNG") for name in images)
    assert "How it was made" not in card(tiny.hybrid(), tmp_path / "never converted").text


def test_figures_are_shown_until_the_weights_change(student, teacher_folder, tmp_path):
    result = evaluate(student, teacher_folder, tokens=512, trials=1, record=True, progress=False)
    row = f"| {result.teacher.perplexity:,.2f} | {result.model.perplexity:,.2f} |"
    assert row in card(student, tmp_path / "out").text
    loaded = AutoModelForCausalLM.from_pretrained(tmp_path / "out")
    assert row in card(loaded, tmp_path / "again").text
    loaded.model.layers[0].mlp.up_proj.weight.data += 0.01
    assert "have not been evaluated" in card(loaded, tmp_path / "again").text


def test_the_cards_call_and_command_make_the_student_again(student, teacher_folder, tmp_path):
    call = re.search(r"HybridGDNForCausalLM.from_teacher.*", card(student, tmp_path / "a").text)[0]
    tiny.close(eval(call.replace("TEACHER", str(teacher_folder))).state_dict(), student.state_dict(), 0)

    recipe = {"recipe": "paper", "keep": [2], "window": 6, "seed": 3, "init": "zero_gate"}
    other = HybridGDNForCausalLM.from_teacher(teacher_folder, **recipe)
    words = shlex.split(re.search(r"hybrid-gdn (convert .*)", card(other, tmp_path / "b").text)[1])
    names = {"TEACHER": str(teacher_folder), "out": str(tmp_path / "c")}
    assert CliRunner().invoke(app, [names.get(word, word) for word in words]).exit_code == 0
    tiny.close(AutoModelForCausalLM.from_pretrained(tmp_path / "c").state_dict(), other.state_dict(), 0)


@pytest.mark.thorough
def test_the_command_of_a_large_teachers_student_allows_for_its_shorter_recipe(teacher_folder, tmp_path, monkeypatch):
    monkeypatch.setattr(recipes, "_FULL_STEPS_UP_TO", 1000)
    changes = {"sequence_length": 48, "tokens": 96, "held_out_tokens": 48, "polish_length": 48, "ranking_steps": 1}
    standard = dataclasses.replace(recipes.RECIPES["standard_heads"], gate_steps=2, polish_steps=4, steps=4, **changes)
    monkeypatch.setitem(recipes.RECIPES, "standard_heads", standard)
    for name, recipe in (("shortened", "standard"), ("whole", standard)):
        made = HybridGDNForCausalLM.from_teacher(teacher_folder, keep_heads=0.25, window=8, recipe=recipe)
        assert (made.conversion_report["recipe"]["polish_steps"] == 4) == (name == "whole")
        words = shlex.split(re.search(r"hybrid-gdn (convert .*)", card(made, tmp_path / name).text)[1])
        names = {"TEACHER": str(teacher_folder), "out": str(tmp_path / name / "again")}
        with mock.patch("hf_hybrid_gdn.cli.convert.close"):
            assert CliRunner().invoke(app, [names.get(word, word) for word in words]).exit_code == 0
        tiny.close(AutoModelForCausalLM.from_pretrained(names["out"]).state_dict(), made.state_dict(), 0)


def test_an_edited_card_is_never_overwritten(student, tmp_path):
    edited = card(student, tmp_path / "out").content.replace("## Limits", "## My limits")
    (tmp_path / "out/README.md").write_text(edited)
    assert card(student, tmp_path / "out").content == edited


def test_text_from_elsewhere_stays_text(student, tmp_path):
    hostile = "x\n---\n```\n<script>alert(1)</script> [a](http://b.c) ![d](e) **f** _g_ | h"
    student.conversion_report |= {"device": hostile, "init": hostile}
    student.conversion_report["teacher"] = dict.fromkeys(("id", "commit", "license", "license_link"), hostile)
    found = card(student, tmp_path / "out")
    page = MarkdownIt().enable("table").render(found.text)
    assert not re.search(r"<(script|a|strong|em|hr)\b", page) and page.count("<img") == 2
    assert "&lt;script&gt;alert(1)&lt;/script&gt; [a](http://b.c) ![d](e) **f** _g_ | h" in page
    assert found.data.license is None and found.data.base_model is None


@pytest.mark.parametrize("released", [False, True])
def test_nothing_by_which_the_calibration_text_is_known_is_pushed(released, tmp_path):
    used, folder, pushed = tiny.tokens(2, 512), tmp_path / "student", tmp_path / "pushed"
    made = HybridGDNForCausalLM.from_teacher(tiny.teacher(), keep=[0], init="copy", calibration=used)
    if released:
        del made.conversion_report["calibration"]["fingerprints_name"]
        made.conversion_report["calibration"]["fingerprints"] = base64.b64encode(fingerprint(used)).decode()
    made.save_pretrained(folder)
    assert (base64.b64encode(fingerprint(used)).decode() in (folder / "conversion_report.json").read_text()) == released
    with pytest.raises(ValueError, match="calibrated on this text"):
        evaluate(folder, text=used, trials=0)

    with mock.patch("hf_hybrid_gdn.publish.hub.HfApi") as api:
        api().create_repo().repo_id = "me/student"
        upload(folder, "me/student")
    pushed.mkdir()
    for operation in api().create_commit.call_args.args[1]:
        with operation.as_file() as file:
            (pushed / operation.path_in_repo).write_bytes(file.read())
    assert evaluate(pushed, text=used, trials=0).overlapping_windows == 0
