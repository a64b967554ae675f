"""Sampled text, planted repeats, pass keys and fingerprints."""

import re

import pytest
import torch

from hf_hybrid_gdn.data.overlap import fingerprint, overlaps
from hf_hybrid_gdn.data.passkeys import passkey_probe
from hf_hybrid_gdn.data.repeats import plant_spans, rename_tokens
from hf_hybrid_gdn.teachers import sampling
from tests import tiny


def seeded():
    return torch.Generator().manual_seed(0)


@pytest.mark.parametrize("options", [{"family": "llama"}, {"family": "mistral", "sliding_window": 6}])
@torch.no_grad()
def test_samples_follow_the_teachers_distribution(options):
    teacher = tiny.teacher(**options)
    teacher.lm_head.weight *= 3
    text = sampling.sample_text(teacher, None, 200, 30, seeded())
    predictions = torch.distributions.Categorical(logits=teacher(text).logits[:, :-1])
    surprise = -predictions.log_prob(text[:, 1:]).mean().item()
    assert surprise == pytest.approx(predictions.entropy().mean().item(), rel=0.03)


def test_samples_do_not_depend_on_the_batch_size(monkeypatch):
    expected = sampling.sample_text(tiny.teacher(), None, 7, 12, seeded())
    monkeypatch.setattr(sampling, "_CPU_CACHE_BYTES", 1)
    assert sampling.sample_text(tiny.teacher(), None, 7, 12, seeded()).equal(expected)


@pytest.mark.parametrize("template", [True, False])
def test_some_samples_are_chats_if_there_is_a_template(template):
    tokenizer = tiny.tokenizer()
    tokenizer.chat_template = tokenizer.chat_template if template else None
    texts = tokenizer.batch_decode(sampling.sample_text(tiny.teacher(), tokenizer, 10, 40, seeded()))
    assert sum(text.startswith("[user]") for text in texts) == (2 if template else 0)


def test_each_planted_span_comes_once_in_each_half_after_the_same_cue():
    rows = torch.arange(3 * 1024).view(3, 1024)
    for row in plant_spans(rows, [torch.arange(10**4, 10**6)], seeded()):
        starts = [t for t in range(1, 1024) if row[t] >= 10**4 > row[t - 1]]
        early, late = (
            {tuple(row[t - 6 : t + 4].tolist()) for t in starts if (t < 512) == half} for half in (True, False)
        )
        assert len(early) == 4 and early == late
    assert rows.max() < 10**4


def test_renaming_is_consistent_within_a_row():
    rows = tiny.tokens(5, 200)
    for old, new in zip(rows, rename_tokens(rows, seeded()), strict=True):
        pairs = set(zip(old.tolist(), new.tolist(), strict=True))
        assert len(pairs) == len(old.unique()) and 1 <= sum(a != b for a, b in pairs) <= 4


@pytest.mark.parametrize("keys", [1, 4])
@pytest.mark.parametrize("depth", [0.0, 0.5, 1.0])
def test_a_probe_hides_its_answer_at_its_depth(keys, depth):
    tokenizer = tiny.tokenizer()
    probe = passkey_probe(tokenizer, torch.tensor(tokenizer("abc ").input_ids), 2000, depth, keys, seeded())
    text, answer = tokenizer.decode(probe.ids), tokenizer.decode(probe.ids[-probe.answer_length :])
    facts = dict(re.findall(r"\nThe ([a-z ]+) is (\d{5})\. Remember", text))
    assert len(probe.ids) == 2000 and len(facts) == keys
    assert facts[re.search(r"What is the (.+)\?", text)[1]] == answer
    assert text.index(answer) / 2000 == pytest.approx(depth, abs=0.1)


def test_fingerprints_find_shared_passages_wherever_they_are_cut():
    used, other = tiny.tokens(1, 2048), tiny.tokens(2, 512, seed=1)
    other[1, 100:356] = used[0, 77:333]
    assert overlaps(other, fingerprint(used.view(8, 256))).tolist() == [False, True]
    assert not overlaps(other, b"").any()


def test_a_prompt_read_in_pieces_is_continued_as_one_read_token_by_token(monkeypatch):
    monkeypatch.setattr(sampling, "_PROMPT_TOKENS_AT_ONCE", 6)
    prompts = [tiny.tokens(1, 12)[0].tolist(), tiny.tokens(1, 9, seed=1)[0].tolist()]
    in_pieces = sampling.continue_text(tiny.teacher(), prompts, 20, seeded(), int)
    # Beside a prompt of one token, every token is a step.
    stepwise = sampling.continue_text(tiny.teacher(), [*prompts, [5]], 20, seeded(), int)
    assert in_pieces.equal(stepwise[:2]) and in_pieces[0, :12].tolist() == prompts[0]


def test_a_very_long_text_does_not_match_by_chance():
    used, other = tiny.tokens(1, 512), tiny.tokens(200, 512, seed=1)
    # As many as 200M tokens would leave.
    noise = 16 * torch.randint(2**27, (12_000_000,), generator=torch.Generator().manual_seed(0), dtype=torch.int32)
    found = overlaps(torch.cat([used, other]), noise.numpy().tobytes() + fingerprint(used))
    assert found.tolist() == [True] + [False] * 200
