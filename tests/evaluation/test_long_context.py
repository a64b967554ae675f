import collections
import re
import weakref

import pytest
import torch

from hf_hybrid_gdn import evaluate
from hf_hybrid_gdn.data.passkeys import Probe
from hf_hybrid_gdn.evaluation import measures
from hf_hybrid_gdn.evaluation.rates import Rate
from hf_hybrid_gdn.evaluation.results import Evaluation, PositionBand, RecallCell, Scores
from hf_hybrid_gdn.evaluation.tasks import TASKS, probes
from tests import tiny

TOKENIZER = tiny.tokenizer()
FILLER = torch.tensor(TOKENIZER("~" * 50).input_ids)


def solve(task, text):
    """The scored part of the answer, worked out from the facts in the text alone."""
    if task in ("passkey", "multikey"):
        name = re.search(r"What is the (.+)\?", text)[1]
        return re.search(rf"(\d+) is the {name}", text)[1]
    if task == "multivalue":
        stated = set(re.findall(r"One of the serial numbers of the \w+ is (\d+)", text))
        (missing,) = stated - set(re.findall(r"\d+", re.search(r" are (.*) and", text)[1]))
        return missing
    if task == "multiquery":
        numbers = dict(re.findall(r"The serial number of the (\w+) is (\d+)", text))
        return "".join(numbers[owner] for owner in re.findall(r"above, the serial number of the (\w+)", text))
    if task == "variables":
        values = {}
        for name, source in re.findall(r"Let (\w+) = (\w+)", text):
            values[name] = source if source.isdigit() else values[source]
        return values[re.search(r"stored in (\w+)", text)[1]]
    if task == "common_words":
        common = {word for word, _ in collections.Counter(re.findall(r"A vote for (\w+)", text)).most_common(3)}
        (missing,) = common - set(re.search(r"votes are (\w+), (\w+)", text).groups())
        return missing
    if task == "copy":
        kind, start = re.search(r"verbatim:\n<(\w+)>\n(.{1,3}\S)", text, re.DOTALL).groups()
        return re.search(rf"<{kind}>\n(.*)\n</{kind}>", text, re.DOTALL)[1].removeprefix(start).removeprefix(" ")
    if task == "turns":
        prices = dict(re.findall(r"\nThe (\w+) costs (\d+)", text))
        return "".join(prices[item] for item in re.findall(r"(?:does|And) the (\w+)", text))
    *table, (name, _) = re.findall(r"Locker (\w+): (\d+)", text)
    assert len(dict(table)) == 16
    return dict(table)[name]


@pytest.mark.parametrize("task", TASKS)
def test_every_probe_has_its_length_and_the_one_answer_that_its_facts_give(task):
    answers = set()
    for _, probe in probes(task, TOKENIZER, FILLER, 900, 20):
        scored = [probe.ids[place] for place in range(-probe.answer_length, 0) if place not in probe.given]
        answers.add(answer := TOKENIZER.decode(scored))
        assert len(probe.ids) == 900 and answer == solve(task, TOKENIZER.decode(probe.ids))
    assert len(answers) > 10


def test_the_words_between_answers_are_not_scored():
    model = tiny.teacher()
    start = torch.cat([model.generate(tiny.tokens(1, 9), max_new_tokens=2), torch.tensor([[7]])], 1)
    ids = model.generate(start, max_new_tokens=2)[0]
    assert measures.answers_exactly(model, [Probe(ids, 5, (-3,)), Probe(ids, 5)]) == [True, False]


def test_only_one_batch_of_probes_is_held():
    alive, most = weakref.WeakSet(), []

    def watched():
        for depth, probe in probes("passkey", TOKENIZER, FILLER, 500, 30):
            alive.add(probe)
            most.append(len(alive))
            yield depth, probe

    cells = measures.recall_cells("passkey", 500, measures.probe_outcomes(tiny.hybrid("G"), 500, watched()))
    assert [cell.trials for cell in cells] == [6] * 5 and max(most) <= 4


@torch.no_grad()
def test_perplexity_by_position_equals_one_pass_and_never_holds_a_rows_logits(window):
    model, ids, widths = tiny.hybrid(window=window, max_position_embeddings=2048), tiny.tokens(1, 3072), []
    losses = torch.stack(
        [
            torch.nn.functional.cross_entropy(model(row[None]).logits[0, :-1], row[1:], reduction="none")
            for row in ids.view(2, -1)
        ]
    )
    model.lm_head.register_forward_hook(lambda _, x, logits: widths.append(logits.shape[1]))
    bands = evaluate(model, text=ids, lengths=["1.5K"], trials=0).model.by_position
    assert [(band.start, band.end) for band in bands] == [(0, 256), (256, 512), (512, 1024), (1024, 1536)]
    expected = [losses[:, max(band.start - 1, 0) : band.end - 1].mean().exp().item() for band in bands]
    assert [band.perplexity for band in bands] == pytest.approx(expected, rel=1e-4) and max(widths) <= 512


def test_a_text_too_short_to_show_drift_is_said_to_be():
    result = evaluate(
        tiny.hybrid(max_position_embeddings=4096), text=tiny.tokens(1, 1100), lengths=["4K"], trials=0, chats=0
    )
    assert result.model.by_position[-1].end == 1024 and "only position 1,024" in result.notes[0]


def test_rates_have_wilsons_interval_and_the_teachers_share():
    def scores(correct, last_perplexity=10.0):
        bands = [PositionBand(0, 256, 10.0), PositionBand(256, 512, last_perplexity)]
        return Scores(10.0, [RecallCell("records", 2048, 0.5, correct, 100)], {}, bands)

    result = Evaluation(scores(29), scores(57), 0.1, 0.9, 512, 0)
    (figures,) = result.to_dict()["recall_rates"]
    assert figures["model"]["interval"] == pytest.approx([0.2101, 0.3854], abs=1e-4)
    assert figures["model"]["share_of_teacher"] == pytest.approx(29 / 57)
    assert ["one of 16 records at 2,048 tokens, 100 trials", "57% (47 to 66)", "29% (21 to 39)", "51%"] in result.rows()
    assert "fallen badly at 2,048 tokens" in result.warnings[0]
    assert not Evaluation(scores(51), scores(57), 0.1, 0.9, 512, 0).warnings and not Rate(1, 4).is_far_below(Rate(2, 4))
    assert "drifts: from position 256" in Evaluation(scores(57, 14.0), scores(57), 0.1, 0.9, 512, 0).warnings[0]


def test_the_figures_of_the_first_release_are_still_read():
    scores = {"perplexity": 9.0, "recall": [], "cache_bytes": {"1024": 7}}
    old = {"model": scores, "teacher": None, "kl": None, "agreement": None, "tokens": 9, "overlapping_windows": 0}
    assert Evaluation.from_dict(old | {"warnings": []}).rows()[-1] == ["cache at 1,024 tokens", "0.0 MB"]
