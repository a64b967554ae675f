"""The README's snippets, as they stand, with a tiny teacher in place of the real one."""

import re
import shlex
from pathlib import Path

import pytest
from transformers import AutoModelForCausalLM
from typer.testing import CliRunner

from hf_hybrid_gdn import Recipe
from hf_hybrid_gdn.cli import app
from hf_hybrid_gdn.convert.recipe import RECIPES
from hf_hybrid_gdn.serve import local
from tests import tiny

README = (Path(__file__).parents[1] / "README.md").read_text(encoding="utf-8")


def snippets(language):
    return re.findall(rf"```{language}\n(.*?)```", README, re.DOTALL)


@pytest.fixture(autouse=True)
def tiny_teacher_under_the_real_name(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    folder = tmp_path / "HuggingFaceTB/SmolLM2-135M-Instruct"
    tiny.teacher(max_position_embeddings=512, num_key_value_heads=2).save_pretrained(folder)
    tiny.tokenizer().save_pretrained(folder)
    for name in ("quick_heads", "standard_heads"):
        monkeypatch.setitem(RECIPES, name, Recipe(steps=2, sequence_length=512, held_out_tokens=512, ranking_steps=2))


def test_the_commands(monkeypatch):
    served = []
    monkeypatch.setattr(local, "serve", lambda student, *_: served.append(student))
    commands = re.findall(r"hybrid-gdn (.*)", "".join(snippets("sh")))
    converted, _, planned = (CliRunner().invoke(app, shlex.split(each), catch_exceptions=False) for each in commands)
    assert (converted.exit_code, planned.exit_code, served) == (0, 0, ["out"])
    assert "Saved:" in converted.stdout and "Lost:" in converted.stdout
    assert "cache" in planned.stdout
    assert AutoModelForCausalLM.from_pretrained("out").config.keep_tokens == 0.25


def test_the_python(capsys):
    (code,) = snippets("python")
    exec(code, {})
    assert "'generated_text': 'The best way to learn a language is" in capsys.readouterr().out.replace('"', "'")
    assert AutoModelForCausalLM.from_pretrained("student").config.keep_tokens == 0.25
