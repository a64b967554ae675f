"""Converting head-wise: the start, the text, the choice of heads, and the whole call."""

import dataclasses
import functools
import json
import re
from unittest import mock

import pytest
import torch

from hf_hybrid_gdn import HybridGDNForCausalLM, Recipe, plan
from hf_hybrid_gdn.convert import stages
from hf_hybrid_gdn.convert.end_to_end import EndToEnd
from hf_hybrid_gdn.convert.methods import headwise
from hf_hybrid_gdn.convert.select import heads
from hf_hybrid_gdn.convert.start.memory import far_attention
from hf_hybrid_gdn.convert.text.long_rows import write_head_text
from hf_hybrid_gdn.data.lookups import FORMS
from hf_hybrid_gdn.evaluation.measures import text_scores
from hf_hybrid_gdn.evaluation.prompts import built_in_chats
from hf_hybrid_gdn.evaluation.tasks import TASKS, probes
from hf_hybrid_gdn.teachers.chats import REQUESTS
from hf_hybrid_gdn.teachers.teacher import Teacher
from tests import families, tiny
from tests.looked_up import looked_up

CPU = torch.device("cpu")
RECIPE = Recipe(steps=10, batch_size=2, sequence_length=48, tokens=1500, held_out_tokens=192, ranking_steps=3)
WHOLE = dataclasses.replace(RECIPE, gate_steps=6, polish_steps=12, polish_batch_size=2, polish_length=48)


def convert(teacher=None, **options):
    usual = {"keep_heads": 0.25, "window": 8, "recipe": RECIPE, "calibration": tiny.tokens(40, 48), "progress": False}
    return HybridGDNForCausalLM.from_teacher(teacher or tiny.teacher(), **usual | options)


def kl(student):
    return text_scores(student, tiny.tokens(8, 48, seed=9), tiny.teacher())["kl"]


def test_each_stage_brings_the_student_closer_and_the_teacher_stays_bit_for_bit():
    options = {"keep_heads": [(1, 0), (2, 1)]}
    copied, started = convert(init="copy", **options), convert(init="taylor_only", **options)
    aligned, polished = convert(**options), convert(recipe=WHOLE, **options)
    assert kl(polished) < kl(aligned) < min(kl(started), kl(copied))
    weights = tiny.teacher().state_dict()
    tiny.close({name: polished.state_dict()[name] for name in weights}, weights, 0)


@torch.no_grad()
def test_far_attention_equals_that_in_the_teachers_own_weights():
    teacher, ids = tiny.teacher("qwen3"), tiny.tokens(2, 300)
    teacher.set_attn_implementation("eager")
    weights = teacher(ids, output_attentions=True).attentions[0][:, :, 14:]
    age = torch.arange(14, 300)[:, None] - torch.arange(300) - 10
    beyond = weights * ((age >= 0) & (torch.arange(300) >= 4))
    share = beyond.sum(-1)

    block = Teacher(teacher, CPU).block(0)
    far = far_attention(block.tap(block.observe(teacher.model.embed_tokens(ids))[0]), window=10, sinks=4)
    tiny.close(far.share, share.transpose(1, 2))
    tiny.close(far.distance, (beyond * age).sum((0, 2, 3)) / share.sum((0, 2)))
    entropy = torch.special.entr(beyond / share[..., None]).sum(-1)
    tiny.close(far.entropy, (share * entropy).sum((0, 2)) / share.sum((0, 2)))


def test_the_start_follows_the_far_attention():
    teacher = tiny.teacher()
    # With no queries, attention is even: the far mass is the count of tokens that have left.
    teacher.model.layers[0].self_attn.q_proj.weight.data.zero_()
    student = convert(teacher, init="taylor_only", keep_heads=[(3, 0)])
    memory, report = student.model.layers[0].linear_attn, student.conversion_report["layers"][0]
    assert report["half_life"] == pytest.approx(report["distance"], rel=1e-3)
    tiny.close(memory.write_bias.bias.sigmoid(), torch.tensor(report["write_target"]))
    counts = torch.tensor([[3.0], [30.0]])
    tiny.close(memory.far_bias(torch.zeros(2, 4), counts), (counts.log() - 1).expand(2, 4), 0.05)


def test_gate_gradients_equal_finite_differences_and_the_scores_sum_to_the_kl():
    teacher, ids = tiny.teacher(), tiny.tokens(1, 40)
    donor = families.student(teacher, keep_heads=[], window=8).requires_grad_(False)
    memories = {index: block.linear_attn for index, block in enumerate(donor.model.layers)}
    student = heads.GatedStudent(EndToEnd(Teacher(teacher, CPU), recompute=True), memories)
    shut, half = torch.zeros(4, 2), torch.full((4, 2), 0.5)
    p, q = (torch.distributions.Categorical(logits=model(ids).logits) for model in (teacher, donor))
    assert student.kl(ids, shut).item() == pytest.approx(
        torch.distributions.kl_divergence(p, q).mean().item(), rel=1e-4
    )
    assert abs(student.kl(ids, shut + 1)) < 1e-6

    steps = 0.01 * torch.eye(8).view(8, 4, 2)
    differences = torch.stack([student.kl(ids, half + step) - student.kl(ids, half - step) for step in steps]) / 0.02
    tiny.close(student.gradient(ids, half).flatten(), differences, 3e-3)
    scores = heads.integrated_gradients(functools.partial(student.gradient, ids), (4, 2), 16)
    assert scores.sum().item() == pytest.approx(student.kl(ids, shut).item(), rel=0.02)


def test_of_two_heads_that_do_one_job_the_gates_keep_one():
    def gradient(gates):
        z = gates.flatten().clone().requires_grad_()
        loss = 3 * (1 - z[0]) * (1 - z[1]) + (1 - z[2]) + 0.01 * (1 - z[3:]).sum()
        return torch.autograd.grad(loss, z)[0].view_as(gates)

    scores = heads.integrated_gradients(gradient, (5, 2), 8)
    assert heads.top(scores, 2).flatten()[:3].tolist() == [1, 1, 0]
    gates = heads.learned_gates(gradient, scores, 2, 200, torch.Generator().manual_seed(0))
    chosen = heads.top(gates, 2).flatten()
    assert chosen[2] == 1 and chosen[:2].sum() == 1 and gates.sum().item() == pytest.approx(2, abs=1e-3)


@pytest.mark.parametrize("seed", [0, 1, 2])
def test_the_heads_that_matter_are_kept_and_shown(seed, tmp_path):
    teacher = tiny.teacher()
    for index, block in enumerate(teacher.model.layers):
        for head in range(2):
            if (index, head) not in ((0, 1), (2, 0)):
                block.self_attn.o_proj.weight.data[:, 16 * head : 16 * (head + 1)] *= 0.02
    student = convert(teacher, recipe=WHOLE, seed=seed, keep_heads="30%")
    selection = json.loads(json.dumps(student.conversion_report, allow_nan=False))["selection"]
    assert student.config.kept_heads == selection["kept_heads"] == [[0, 1], [2, 0]]
    assert torch.tensor(selection["head_scores"]).flatten().topk(2).indices.sort().values.tolist() == [1, 4]
    if seed == 0:
        student.save_pretrained(tmp_path)
        card = (tmp_path / "README.md").read_text()
        assert "..A.\nA..." in card and "(heads.png)" in card and "keep_heads='2/8'" in card


def test_the_passes_of_the_choice_do_not_grow_with_the_heads(monkeypatch):
    passes = []
    for shape in ({}, {"num_key_value_heads": 4, "num_hidden_layers": 6}):
        with mock.patch.object(EndToEnd, "kl", autospec=True, side_effect=EndToEnd.kl) as spy:
            convert(tiny.teacher(**shape), init="taylor_only")
        passes.append(spy.call_count)
    assert passes == [3, 3]


def written(recipe):
    teacher = Teacher(tiny.teacher(num_hidden_layers=1, max_position_embeddings=1024), CPU)
    recipe = dataclasses.replace(recipe, sequence_length=1024, tokens=6144, held_out_tokens=1024)
    text = write_head_text(teacher.model, tiny.tokenizer(), recipe, torch.Generator().manual_seed(0), False)
    return tiny.tokenizer().batch_decode(text.ids)


@pytest.mark.parametrize("name", ["quick_heads", "standard_heads"])
def test_the_teachers_text_has_chats_about_passages_and_look_ups(name):
    rows = written(Recipe.named(name, polish_steps=0))
    chats = [row for row in rows if "[assistant]" in row and any(request in row for request in REQUESTS)]
    assert len(chats) >= 2 and all(looked_up(row) for row in rows)
    plain = written(Recipe.named(name, polish_steps=0, chat_share=0, lookups=0))
    assert not any(looked_up(row) or any(request in row for request in REQUESTS) for row in plain)


def test_a_teacher_that_would_stop_at_once_is_made_to_go_on():
    model = tiny.teacher(num_hidden_layers=1)
    stops = model.generation_config.eos_token_id = [7, 11]
    eagerness = torch.zeros(model.config.vocab_size).index_fill(0, torch.tensor(stops), 8)
    teacher = Teacher(model, CPU)
    teacher.model.lm_head.register_forward_hook(lambda module, inputs, logits: logits + eagerness)
    recipe = dataclasses.replace(RECIPE, sequence_length=64)
    text = write_head_text(teacher.model, None, recipe, torch.Generator().manual_seed(0), False)
    # With no tokenizer a sample opens with a random token, which may be one of them.
    assert torch.isin(text.ids, torch.tensor(stops)).float().mean() < 1 / 64


def test_a_conversion_trains_on_that_text_and_plants_look_ups_in_given_text(monkeypatch):
    tokenizer, recipe = tiny.tokenizer(), Recipe(steps=1, sequence_length=512, ranking_steps=4, repeats=0, chat_share=1)
    monkeypatch.setattr(headwise, "choose_heads", spy := mock.Mock(wraps=headwise.choose_heads))
    for calibration in (None, ["Some plain text. " * 400]):
        convert(tiny.teacher(num_hidden_layers=2), recipe=recipe, tokenizer=tokenizer, calibration=calibration)
        rows = tokenizer.batch_decode(spy.call_args.args[1])
        assert all(map(looked_up, rows)) and any("[assistant]" in row for row in rows) == (calibration is None)


def test_calibration_shares_no_wording_with_the_evaluation():
    def runs(texts, size):
        words = [re.findall("[a-z]+", re.sub(r"\{\w+\}", "", text).lower()) for text in texts]
        return {tuple(each[i : i + size]) for each in words for i in range(len(each) - size + 1)}

    tokenizer = tiny.tokenizer()
    filler = torch.tensor(tokenizer("~").input_ids)
    tasks = [tokenizer.decode(next(probes(task, tokenizer, filler, 900, 1))[1].ids) for task in TASKS]
    chats = [message["content"] for chat in built_in_chats() for message in chat]
    assert not runs(REQUESTS, 4) & runs(chats, 4) and not runs([*FORMS, *REQUESTS], 3) & runs(tasks, 3)


def test_a_workspace_serves_a_stopped_run_and_another_budget(tmp_path, monkeypatch):
    options = {"recipe": WHOLE, "calibration": None}
    expected = convert(**options)
    with mock.patch.object(stages, "polish", side_effect=KeyboardInterrupt), pytest.raises(KeyboardInterrupt):
        convert(workspace=tmp_path, **options)
    monkeypatch.delattr(headwise, "write_head_text")
    assert convert(workspace=tmp_path, keep_heads=0.5, **options).conversion_report["resumed_layers"] == [0, 1, 2, 3]
    monkeypatch.delattr(headwise, "choose_heads")
    tiny.close(convert(workspace=tmp_path, **options).state_dict(), expected.state_dict(), 0)


def test_the_recipes_far_limit_is_saved(tmp_path):
    convert(recipe=dataclasses.replace(RECIPE, far_limit=7)).save_pretrained(tmp_path)
    assert HybridGDNForCausalLM.from_pretrained(tmp_path).config.far_limit == 7


def test_a_large_teacher_takes_fewer_steps():
    standard = Recipe.named("standard_heads")
    assert standard.for_size(135_000_000) == standard
    assert standard.for_size(4_000_000_000).polish_steps == standard.polish_steps / 2


def test_all_heads_or_none():
    ids = tiny.tokens(1, 40)
    tiny.close(convert(keep_heads=1)(ids).logits, tiny.teacher()(ids).logits, 0)
    with pytest.warns(UserWarning, match=r"keeps 0 of the teacher's 8 heads \(0\.0%\).*keeps 1"):
        assert convert(keep_heads=0.1).config.layer_types == ["linear_attention"] * 4


def test_layers_that_slide_are_not_counted():
    student = convert(families.teacher("gemma3_text"), keep_heads=0.5, init="copy")
    assert len(student.config.kept_heads) == 3 and student.config.layer_types[0] == "sliding_attention"


def test_rows_always_reach_beyond_the_window():
    for calibration in (tiny.tokens(40, 16), None):
        report = convert(
            window=None, calibration=calibration, recipe=Recipe(steps=2, ranking_steps=1)
        ).conversion_report
        assert report["window"] == 256 and report["calibration"]["sequence_length"] >= 264
    with pytest.raises(ValueError, match="takes two rows of 264"):
        convert(window=None, calibration=tiny.tokens(8, 32))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"keep_heads": 1.5}, "share from 0 to 1"),
        ({"keep_heads": "some"}, "share from 0 to 1"),
        ({"keep_heads": [1, 2]}, "pairs"),
        ({"keep_heads": [(1, 0), (1, 0)]}, "each head once"),
        ({"keep_heads": [(1, 2)]}, "head 2 of layer 1"),
        ({"keep_heads": [(-1, 0)]}, "head 0 of layer -1"),
        ({"keep": 0.25}, "only one of the two"),
        ({"selection": "ppl"}, "kl, uniform"),
        ({"window": 510}, "nothing to hold"),
        ({"config": {"sliding_window": 9}}, "no full-attention layer"),
    ],
)
def test_bad_options_are_refused_before_weights_are_read(tmp_path, options, message):
    options = {"keep_heads": 0.25} | options
    tiny.teacher("mistral", **options.pop("config", {"sliding_window": None})).config.save_pretrained(tmp_path)
    for call in (convert, plan):
        with pytest.raises(ValueError, match=message):
            call(tmp_path, **options)
