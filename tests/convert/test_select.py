import copy
from unittest import mock

import pytest
import torch

from hf_hybrid_gdn import HybridGDNForCausalLM, Recipe
from hf_hybrid_gdn.convert.methods import pure
from hf_hybrid_gdn.convert.methods.pure import kept_count
from hf_hybrid_gdn.convert.select.layers import score_layers
from hf_hybrid_gdn.convert.select.selection import evenly_spaced
from hf_hybrid_gdn.teachers.teacher import Teacher
from hf_hybrid_gdn.teachers.wrapping import assemble, hybrid_config
from tests import tiny

RECIPE = Recipe(steps=4, sequence_length=64, batch_size=4)


def test_a_share_is_rounded_up():
    assert [kept_count(share, 30) for share in (0.0, 0.01, 0.1, 0.25, 1.0)] == [0, 1, 3, 8, 30]
    assert kept_count(0.28, 25) == 7  # the product is 7.000000000000001


def test_uniform_layers():
    assert evenly_spaced(30, 8) == [0, 4, 8, 12, 16, 20, 24, 28]
    assert evenly_spaced(8, 6) == [0, 1, 2, 4, 5, 6]
    for layers in range(1, 40):
        for count in range(layers + 1):
            chosen = evenly_spaced(layers, count)
            assert len(set(chosen) & set(range(layers))) == len(chosen) == count


@pytest.mark.parametrize("policy", ["kl", "ppl", "ga_s2"])
@torch.no_grad()
def test_scores_equal_those_of_whole_models_built_one_by_one(policy, window):
    teacher, ids = (
        tiny.teacher("qwen2", use_sliding_window=True, sliding_window=9, max_window_layers=2),
        tiny.tokens(2, 40),
    )
    donor = tiny.hybrid("GGGG", window=window, family="qwen2")
    mixers = {i: block.linear_attn for i, block in enumerate(donor.model.layers[:2])}

    def kl(kept):
        used = {i: mixer for i, mixer in mixers.items() if i not in kept}
        model = assemble(hybrid_config(teacher.config, used, window=window), teacher.state_dict(), used)
        p, q = (torch.distributions.Categorical(logits=m(ids).logits) for m in (teacher, model))
        return torch.distributions.kl_divergence(p, q).mean().item()

    def loss_without(index):
        model = copy.deepcopy(teacher)
        model.model.layers[index].self_attn.o_proj.weight.zero_()
        return (model(ids, labels=ids).loss - teacher(ids, labels=ids).loss).item()

    oracle = {
        "kl": lambda i: kl([j for j in range(4) if j != i]),
        "ppl": loss_without,
        "ga_s2": lambda i: kl([]) - kl([i]),
    }
    scores = score_layers(policy, Teacher(teacher, torch.device("cpu")), mixers, ids, lambda _: None)
    assert scores == pytest.approx([oracle[policy](i) for i in (0, 1)] + [None, None], abs=1e-4)


@pytest.mark.parametrize("options", [{}, {"selection": "ppl"}, {"selection": "ga_s2"}])
def test_the_one_layer_that_matters_is_kept(options):
    teacher = tiny.teacher()
    for index in (0, 1, 3):
        teacher.model.layers[index].self_attn.o_proj.weight.data *= 1e-3
    student = HybridGDNForCausalLM.from_teacher(teacher, keep=0.25, recipe=RECIPE, **options)
    selection = student.conversion_report["selection"]
    assert student.config.kept_layers == selection["kept"] == [2]
    assert selection["policy"] == options.get("selection", "kl") and len(selection["scores"]) == 4

    listed = HybridGDNForCausalLM.from_teacher(teacher, recipe=RECIPE, keep=[2])
    tiny.close(student.state_dict(), listed.state_dict(), 0)


def test_layers_are_ranked_on_text_that_only_recall_predicts(monkeypatch):
    def recalled(rows):
        """How many tokens of each row's second half end a run of five that stood in its first half."""
        halves = [[set(map(tuple, half.unfold(0, 5, 1).tolist())) for half in row.chunk(2)] for row in rows]
        return [len(first & second) for first, second in halves]

    spy = mock.Mock(wraps=pure.score_layers)
    monkeypatch.setattr(pure, "score_layers", spy)
    text = tiny.tokens(40, 64)
    HybridGDNForCausalLM.from_teacher(tiny.teacher(), keep=0.25, recipe=RECIPE, calibration=text)
    probes = spy.call_args.args[3]
    assert probes.shape[1] == 512 and min(recalled(probes)) >= 20 and not any(recalled(text.view(-1, 512)))
