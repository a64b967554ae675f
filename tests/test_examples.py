"""The example in each public docstring, with a tiny teacher under the real one's name."""

import doctest
import inspect
import shutil

import pytest
import torch

import hf_hybrid_gdn
from hf_hybrid_gdn.convert.options import Options
from hf_hybrid_gdn.convert.recipe import RECIPES
from tests import families, tiny

TEACHER = "HuggingFaceTB/SmolLM2-135M-Instruct"
PUBLIC = {name: getattr(hf_hybrid_gdn, name) for name in hf_hybrid_gdn.__all__ if name != "__version__"}


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("examples")
    tiny.teacher(max_position_embeddings=8192, num_hidden_layers=4).save_pretrained(folder / TEACHER)
    tiny.tokenizer().save_pretrained(folder / TEACHER)
    families.student(folder / TEACHER, keep_tokens=0.5, window=8).save_pretrained(folder / "student")
    families.student(folder / TEACHER).save_pretrained(folder / "pure")
    return folder


@pytest.mark.parametrize("name", PUBLIC)
def test_a_public_name_has_an_example_that_runs(name, saved, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(saved, tmp_path / "copy"))
    monkeypatch.setitem(RECIPES, "quick_heads", hf_hybrid_gdn.Recipe(steps=1, tokens=1024, ranking_steps=1))
    examples = doctest.DocTestFinder().find(PUBLIC[name], name, globs=PUBLIC | {"torch": torch})
    assert examples[0].name == name and examples[0].examples
    runner = doctest.DocTestRunner(optionflags=doctest.ELLIPSIS)
    assert not any(runner.run(each).failed for each in examples)


def test_plan_has_the_options_and_the_defaults_of_from_teacher():
    arguments = inspect.signature(hf_hybrid_gdn.HybridGDNForCausalLM.from_teacher).parameters
    defaults = {name: each.default for name, each in inspect.signature(Options).parameters.items()}
    assert defaults == {name: each.default for name, each in arguments.items() if name != "teacher"}
