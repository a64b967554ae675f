"""The calibration text of a token-wise student."""

import dataclasses
import random
import re
from unittest import mock

import pytest
import torch

from hf_hybrid_gdn import HybridGDNForCausalLM, Recipe
from hf_hybrid_gdn.convert.methods import token_wise
from hf_hybrid_gdn.convert.text.long_rows import write_long_rows
from hf_hybrid_gdn.data import copies
from hf_hybrid_gdn.data.lookups import FORMS, Records
from hf_hybrid_gdn.evaluation.prompts import built_in_chats
from hf_hybrid_gdn.evaluation.tasks import TASKS, probes
from hf_hybrid_gdn.teachers.chats import REQUESTS
from hf_hybrid_gdn.teachers.teacher import Teacher
from tests import tiny
from tests.looked_up import looked_up

CPU = torch.device("cpu")
RECIPE = Recipe(steps=10, batch_size=2, sequence_length=48, tokens=1500, held_out_tokens=192)


def written(recipe):
    teacher = Teacher(tiny.teacher(num_hidden_layers=1, max_position_embeddings=1024), CPU)
    recipe = dataclasses.replace(recipe, sequence_length=1024, tokens=6144, held_out_tokens=1024)
    text = write_long_rows(teacher.model, tiny.tokenizer(), recipe, torch.Generator().manual_seed(0), False)
    return tiny.tokenizer().batch_decode(text.ids)


@pytest.mark.parametrize("name", ["quick_heads", "standard_heads"])
def test_the_teachers_text_has_chats_about_passages_and_look_ups(name):
    rows = written(Recipe.named(name, polish_steps=0, copy_share=0))
    chats = [row for row in rows if "[assistant]" in row and any(request in row for request in REQUESTS)]
    assert len(chats) >= 2 and all(looked_up(row) for row in rows)
    plain = written(Recipe.named(name, polish_steps=0, chat_share=0, lookups=0, copy_share=0))
    assert not any(looked_up(row) or any(request in row for request in REQUESTS) for row in plain)


def test_a_teacher_that_would_stop_at_once_is_made_to_go_on():
    model = tiny.teacher(num_hidden_layers=1)
    stops = model.generation_config.eos_token_id = [7, 11]
    eagerness = torch.zeros(model.config.vocab_size).index_fill(0, torch.tensor(stops), 8)
    teacher = Teacher(model, CPU)
    teacher.model.lm_head.register_forward_hook(lambda module, inputs, logits: logits + eagerness)
    recipe = dataclasses.replace(RECIPE, sequence_length=64)
    text = write_long_rows(teacher.model, None, recipe, torch.Generator().manual_seed(0), False)
    # With no tokenizer a sample opens with a random token, which may be one of them.
    assert torch.isin(text.ids, torch.tensor(stops)).float().mean() < 1 / 64


def test_calibration_shares_no_wording_with_the_evaluation():
    def runs(texts, size):
        words = [re.findall("[a-z]+", re.sub(r"\{\w+\}", "", text).lower()) for text in texts]
        return {tuple(each[i : i + size]) for each in words for i in range(len(each) - size + 1)}

    tokenizer = tiny.tokenizer()
    filler = torch.tensor(tokenizer("~").input_ids)
    tasks = [tokenizer.decode(next(probes(task, tokenizer, filler, 900, 1))[1].ids) for task in TASKS]
    chats = [message["content"] for chat in built_in_chats() for message in chat]
    assert not runs([*REQUESTS, *copies._COPY, *copies._EDIT], 4) & runs(chats, 4) and not runs(
        [*FORMS, *REQUESTS], 3
    ) & runs(tasks, 3)


@pytest.mark.parametrize("has_template", [True, False])
def test_prose_code_and_tables_are_copied_or_edited(has_template):
    tokenizer = tiny.tokenizer()
    tokenizer.chat_template = tokenizer.chat_template if has_template else None
    prose, code = (tokenizer(line * 60).input_ids for line in ("Some words here. ", "total += value\n"))
    maker = copies.Copies(Records(tokenizer, torch.tensor(prose), random.Random(0)), [prose], [code])
    seen = set()
    for _ in range(40):
        text = tokenizer.decode(maker.make(900)).removeprefix("[user]").replace("<end>[assistant]", "\n\n")
        span, request, answer = re.fullmatch(
            r"(.*?)\n\n((?:Type|Duplicate|Give|In) the [^\n]*)\n\n(.*)", text, re.S
        ).groups()
        edit = re.findall(r"'(\w+)'", request)
        assert len(span) >= 300 and len(answer) > 250 and (span.replace(*edit) if edit else span).startswith(answer)
        seen.add((re.search("passage|code|table", request)[0], bool(edit)))
    assert len(seen) == 6


def test_a_conversion_trains_on_that_text_and_plants_recall_in_given_text(monkeypatch):
    recipe = Recipe(steps=4, sequence_length=512, ranking_steps=1, gate_steps=0, copy_share=1, held_out_tokens=512)
    monkeypatch.setattr(token_wise, "survey_heads", spy := mock.Mock(wraps=token_wise.survey_heads))
    tokenizer = tiny.tokenizer()
    for calibration in (None, ["Some plain text. " * 400]):
        options = {"recipe": recipe, "tokenizer": tokenizer, "calibration": calibration, "progress": False}
        HybridGDNForCausalLM.from_teacher(tiny.teacher(num_hidden_layers=1), window=8, **options)
        rows = tokenizer.batch_decode(spy.call_args.args[1].ids)
        assert any(map(looked_up, rows)) and any(re.search("(Type|Duplicate|Give|In) the ", row) for row in rows)
