"""No default gives a weaker student in silence."""

import dataclasses
import random

import numpy as np
import pytest
import torch
from tokenizers.processors import TemplateProcessing

from hf_hybrid_gdn import HybridGDNForCausalLM, Recipe, evaluate
from hf_hybrid_gdn.cli.flags import ConversionFlags, TextFlags
from hf_hybrid_gdn.convert import pipeline, room
from hf_hybrid_gdn.convert import recipe as recipes
from hf_hybrid_gdn.convert.design import design_for
from hf_hybrid_gdn.convert.options import Options
from hf_hybrid_gdn.convert.text.calibration import Calibration
from hf_hybrid_gdn.distill.data import packed_rows
from tests import tiny

SMALL = Recipe(steps=1, sequence_length=48, tokens=192, held_out_tokens=48, ranking_steps=1, gate_steps=1)
POLISHED = dataclasses.replace(SMALL, polish_steps=2, polish_length=96, polish_short_length=24)
TEXT = ["".join(random.Random(0).choices("abcdefgh \n", k=1500))]


def convert(**options):
    usual = {"recipe": SMALL, "tokenizer": tiny.tokenizer(), "progress": False}
    return HybridGDNForCausalLM.from_teacher(tiny.teacher(num_hidden_layers=2), **usual | options)


def recipe_used(recipe, **options):
    return design_for(tiny.teacher(), Options(recipe=recipe, **options), "cuda").recipe


@pytest.mark.parametrize("name", ["quick", "standard", "paper"])
def test_a_changed_recipe_differs_from_its_name_only_in_the_change(name, method, monkeypatch):
    monkeypatch.setattr(recipes, "_FULL_STEPS_UP_TO", 1000)
    by_name = recipe_used(name, **method)
    assert recipe_used(Recipe.named(name), **method) == by_name
    from_flags = ConversionFlags(recipe=name, steps=7).arguments(TextFlags(), "cuda")["recipe"]
    for changed in (Recipe.named(name, steps=7), dataclasses.replace(Recipe.named(name), steps=7), from_flags):
        assert recipe_used(changed, **method) == dataclasses.replace(by_name, steps=7)
    # Also where the value that is asked for happens to be the pure layers' own.
    assert recipe_used(Recipe.named(name, steps=300), **method).steps == 300


def test_with_no_tokenizer_the_report_says_what_the_text_held():
    with pytest.warns(UserWarning, match="no tokenizer"):
        used = convert(window=8, tokenizer=None).conversion_report["recipe"]
    assert (used["lookups"], used["chat_share"], used["copy_share"], used["repeats"]) == (0, 0, 0, 0.75)


@pytest.fixture
def with_bos():
    tokenizer = tiny.tokenizer()
    tokenizer.add_special_tokens({"bos_token": "<start>"})
    marks = [("<start>", tokenizer.bos_token_id)]
    tokenizer.backend_tokenizer.post_processor = TemplateProcessing(single="<start> $A", special_tokens=marks)
    return tokenizer


@pytest.mark.parametrize("calibration", [None, TEXT], ids=["written", "given"])
def test_every_calibration_row_opens_as_the_teachers_texts_do(calibration, method, with_bos, monkeypatch):
    drawn = {}

    def watch(name):
        draw = getattr(Calibration, name)
        monkeypatch.setattr(
            Calibration, name, lambda *given: drawn.setdefault(name, []).append(rows := draw(*given)) or rows
        )

    for name in ("planted", "long_rows", "short_rows", "recall_text"):
        watch(name)
    convert(calibration=calibration, tokenizer=with_bos, recipe=dataclasses.replace(POLISHED, repeats=1), **method)
    assert {"planted", "long_rows", "short_rows"} <= drawn.keys()
    assert {int(row[0]) for batches in drawn.values() for rows in batches for row in rows} == {with_bos.bos_token_id}


def test_a_document_that_is_cut_for_distillation_opens_again(with_bos):
    texts, bos = ["abcdefghij" * 3, "klm", "nopqrstuvw"], with_bos.bos_token_id
    rows = list(packed_rows(texts, with_bos, 8))
    ids, labels, positions = (
        torch.cat([row[name] for row in rows]) for name in ("input_ids", "labels", "position_ids")
    )
    assert {len(row["input_ids"]) for row in rows} == {8}
    assert (ids[positions == 0][:-1] == bos).all() and (positions[ids == bos] == 0).all()
    assert with_bos.decode(labels[labels >= 0], skip_special_tokens=True) == "".join(texts)


def test_a_polish_that_is_undone_says_so(tmp_path):
    with pytest.warns(UserWarning, match="polish .* was undone"):
        student = convert(keep=[0], recipe=dataclasses.replace(POLISHED, polish_rate=1000))
    student.save_pretrained(tmp_path)
    assert "was undone" in (tmp_path / "README.md").read_text()


def test_a_stage_that_cannot_fit_is_refused_before_any_weights_are_read(monkeypatch):
    monkeypatch.setattr(room, "device_memory", lambda device: 50_000)
    monkeypatch.setattr(pipeline, "load_teacher", None)
    with pytest.raises(ValueError, match=r"polish needs about .* `polish_steps`"):
        convert(window=8, recipe=POLISHED)


def test_a_seed_from_numpy_is_the_same_seed(tmp_path):
    student, expected = (convert(keep=[0], seed=seed) for seed in (np.int64(1), 1))
    student.save_pretrained(tmp_path)
    tiny.close(student.state_dict(), expected.state_dict(), 0)
    scores = [evaluate(student, tokens=64, trials=1, chats=0, seed=seed) for seed in (np.int64(1), 1)]
    assert scores[0] == scores[1]
    with pytest.raises(ValueError, match="`seed`"):
        convert(seed=1.5)


def test_a_short_text_is_mixed_into_the_teachers(monkeypatch, recwarn):
    tokenizer, seen, align = tiny.tokenizer(), [], pipeline.align_stage
    monkeypatch.setattr(pipeline, "align_stage", lambda *given: seen.append(given[2]) or align(*given))
    words = tokenizer.decode(tiny.tokens(1, 80)[0], skip_special_tokens=True)
    recipe = Recipe(steps=64, sequence_length=32, tokens=2048, held_out_tokens=32)
    student = convert(keep=[0], calibration=[words], tokenizer=tokenizer, recipe=recipe)

    (text,), own = seen, torch.tensor(tokenizer(words).input_ids[:32])
    assert text.ids[text.held_out :].numel() == 2048 and (text.ids[text.held_out :] == own).all(1).any()
    assert student.conversion_report["calibration"]["source"] == "both"
    assert not any("overfit" in str(each.message) for each in recwarn)
