"""Short prompts from recorded graphs, against the same kernels launched one by one."""

import copy
import gc
import weakref
from unittest import mock

import pytest
import torch
from peft import get_peft_model

from hf_hybrid_gdn import lora_config
from hf_hybrid_gdn.model.cuda_graphs import prompts
from tests import tiny
from tests.gpu import distance

pytestmark = pytest.mark.gpu


@pytest.fixture(autouse=True)
def however_full_the_card_is(monkeypatch):
    monkeypatch.setattr(prompts, "_FREE_SHARE", 0)


@pytest.fixture
def replayed(monkeypatch):
    """Counts the prompts that came from a graph."""
    spy = mock.create_autospec(prompts._Recording.copy_to, side_effect=prompts._Recording.copy_to)
    monkeypatch.setattr(prompts._Recording, "copy_to", spy)
    return spy


def student():
    return tiny.hybrid(keep_tokens=0.4, window=16, head_dim=16, hidden_size=64).to("cuda", torch.float16)


def error(model, length, **options):
    ids = tiny.tokens(1, length, length).cuda()
    output = model.generate(
        input_ids=ids, max_new_tokens=5, output_logits=True, return_dict_in_generate=True, **options
    )
    with torch.no_grad():
        expected = model(output.sequences).logits[:, length - 1 : -1]
    return distance(torch.stack(output.logits, 1), expected)


@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_one_graph_serves_every_length_of_its_block(cache, replayed):
    model = student()
    lengths = [40, 128, 2, 19, 200, 129, 77]
    assert max(error(model, length, cache_implementation=cache) for length in lengths) < 0.01
    # All but the first of each block.
    assert replayed.call_count == 5


def gets_another_budget(model):
    model.config.keep_tokens = 0.1


def gets_a_hook(model):
    model.model.layers[0].mlp.register_forward_hook(lambda module, args, output: 0 * output)


def gets_a_new_weight(model):
    model.lm_head.weight = torch.nn.Parameter(-model.lm_head.weight)


def is_trained(model):
    model.model.layers[0].linear_attn.state_bias.bias.data.add_(10)


@pytest.mark.parametrize("change", [gets_another_budget, gets_a_hook, gets_a_new_weight, is_trained])
def test_a_changed_model_is_not_answered_for_by_an_old_graph(change, replayed):
    model, ids = student().requires_grad_(False), tiny.tokens(1, 100, 100).cuda()
    assert max(error(model, 100) for _ in range(2)) < 0.01 and replayed.called
    before = model(ids).logits[:, -1]
    change(model)
    assert max(error(model, 100) for _ in range(3)) < 0.01 < distance(model(ids).logits[:, -1], before) / 2


def test_pads_adapters_and_disable_compile_go_to_the_model(replayed):
    model, ids = student(), tiny.tokens(1, 30).cuda()
    adapted = get_peft_model(copy.deepcopy(model), lora_config(r=2)).eval()
    for _ in range(3):
        model.generate(ids, attention_mask=(torch.arange(30)[None] > 2).long().cuda(), max_new_tokens=1)
        model.generate(ids, disable_compile=True, max_new_tokens=1)
        adapted.generate(input_ids=ids, max_new_tokens=1)
    assert not replayed.called


@pytest.mark.parametrize("fate", ["moved", "deleted"])
def test_the_graphs_go_with_the_model(fate):
    model, ids = student(), tiny.tokens(1, 30).cuda()
    for _ in range(2):
        model.generate(ids, max_new_tokens=1)
    recording = weakref.ref(prompts._GRAPHS[model].recorded[128][1])
    model = model.cpu() if fate == "moved" else None
    gc.collect()
    assert recording() is None
