import dataclasses
import json
import re

import matplotlib.image
import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from hf_hybrid_gdn import HybridGDNForCausalLM, evaluate
from hf_hybrid_gdn.data.passkeys import Probe
from hf_hybrid_gdn.evaluation.measures import answers_exactly
from tests import tiny

TOKENIZER = tiny.tokenizer()


def reader(reach):
    """A model that copies the key that it is asked for, if that is among the last `reach` tokens."""

    def answer(module, args, kwargs, output):
        for row, logits in zip(kwargs["input_ids"], output.logits, strict=True):
            text = TOKENIZER.decode(row[-reach:])
            if (name := re.search(r"What is the (.+)\?", text)) and (
                key := re.search(rf"(\d{{5}}) is the {name[1]}", text)
            ):
                logits[range(-5, 0), TOKENIZER(key[1]).input_ids] = 100.0

    model = tiny.teacher(num_hidden_layers=1)
    model.register_forward_hook(answer, with_kwargs=True)
    return model


def test_text_figures_equal_direct_calculations(model):
    teacher, ids = tiny.teacher(), tiny.tokens(3, 200)
    result = evaluate(model.train(), teacher, ids, trials=0)
    assert model.training and result.tokens == 3 * 199
    ours, theirs = model(ids, labels=ids), teacher(ids, labels=ids)
    q, p = (torch.distributions.Categorical(logits=output.logits[:, :-1]) for output in (ours, theirs))
    assert result.model.perplexity == pytest.approx(ours.loss.exp().item(), rel=1e-4)
    assert result.teacher.perplexity == pytest.approx(theirs.loss.exp().item(), rel=1e-4)
    assert result.kl == pytest.approx(torch.distributions.kl_divergence(p, q).mean().item(), rel=1e-4)
    assert result.agreement == pytest.approx((p.mode == q.mode).float().mean().item())


def test_cache_bytes():
    result = evaluate(tiny.hybrid("GAGG"), tiny.teacher(), tiny.tokens(1, 50), trials=0, lengths=[100, 300])
    per_token, state = 2 * 2 * 8 * 4, (4 * 8 * 8 + 96 * 4) * 4
    assert result.teacher.cache_bytes == {n: 4 * n * per_token for n in (100, 300)}
    assert result.model.cache_bytes == {n: n * per_token + 3 * state for n in (100, 300)}


def test_exact_answers_are_those_of_greedy_decoding(model):
    right = [model.generate(tiny.tokens(1, n), max_new_tokens=k)[0] for n, k in [(9, 3), (20, 1), (14, 5)]]
    wrong = right[2].clone()
    wrong[-5] = (wrong[-5] + 1) % tiny.VOCAB
    probes = [Probe(ids, k) for ids, k in zip([*right, wrong], [3, 1, 5, 5], strict=True)]
    assert answers_exactly(model, probes) == [True, True, True, False]


def test_recall_shows_how_far_back_a_model_sees(tmp_path):
    result = evaluate(reader(reach=200), reader(reach=512), tokenizer=TOKENIZER, lengths=[512], trials=10, tokens=100)
    assert result.teacher.recall_rate("passkey", 512) == result.teacher.recall_rate("multikey", 512) == 1
    found = {cell.depth: cell.correct for cell in result.model.recall if cell.task == "passkey"}
    assert found == {0.1: 0, 0.3: 0, 0.5: 0, 0.7: 1, 0.9: 2}
    assert "collapsed at 512 tokens" in json.loads(json.dumps(result.to_dict()))["warnings"][0]
    assert not dataclasses.replace(result, model=result.teacher).warnings
    result.save_heat_map(tmp_path / "recall.png")
    assert matplotlib.image.imread(tmp_path / "recall.png").std() > 0.1


def test_any_causal_model_can_be_evaluated():
    config = AutoConfig.for_model("gpt2", vocab_size=260, n_embd=16, n_layer=1, n_head=2, n_positions=400)
    result = evaluate(AutoModelForCausalLM.from_config(config), tokenizer=TOKENIZER, trials=2)
    assert result.teacher is None and result.model.cache_bytes == {400: 400 * 2 * 16 * 4}
    assert result.model.perplexity == pytest.approx(260, rel=0.2)


def test_calibration_text_is_never_scored(tmp_path):
    used, fresh = tiny.tokens(2, 512), tiny.tokens(7, 512, seed=1)
    HybridGDNForCausalLM.from_teacher(tiny.teacher(), init="copy", calibration=used).save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="calibrated on this text"):
        evaluate(tmp_path, text=used, trials=0)
    with pytest.warns(UserWarning, match="Left out 1 windows"):
        mixed = evaluate(tmp_path, text=torch.cat([used[:1], fresh]), trials=0)
    assert mixed.overlapping_windows == 1 and mixed.model == evaluate(tmp_path, text=fresh, trials=0).model


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"teacher": tiny.teacher(vocab_size=300)}, "token by token"),
        ({"lengths": [4096]}, "context is 512"),
        ({"lengths": [20]}, "needs at least"),
        ({"text": [" "]}, "empty"),
        ({"tasks": ["needle"]}, "passkey, multikey"),
        ({"tokenizer": None}, "tokenizer"),
    ],
)
def test_bad_requests_say_why(options, message):
    with pytest.raises(ValueError, match=message):
        evaluate(tiny.hybrid(), **{"tokenizer": TOKENIZER} | options)
