"""The user's own questions, several budgets, the gate and the page."""

import html.parser
import json
import random
import re

import pytest
import torch
from transformers import AutoModelForCausalLM
from typer.testing import CliRunner

from hf_hybrid_gdn import Evaluation, evaluate
from hf_hybrid_gdn.cli import app
from hf_hybrid_gdn.evaluation.gate import Evidence, judge
from hf_hybrid_gdn.evaluation.questions.marking import holds
from hf_hybrid_gdn.evaluation.questions.outcomes import marked_answers
from hf_hybrid_gdn.evaluation.questions.reading import Document, Question
from hf_hybrid_gdn.evaluation.rates import Paired
from tests import families, tiny

TOKENIZER = tiny.tokenizer()
QUICK = {"tokenizer": TOKENIZER, "tokens": 64, "trials": 0, "chats": 0, "lengths": [64], "answer_tokens": 6}
QUICK |= {"progress": False}
DOCUMENTS = ["abcdefghijklmnopqrstuvwxyz " * 3, "The <script>alert(1)</script> & more. " * 2]
ROWS = [{"context": DOCUMENTS[i % 2], "question": "<b>Why</b>" + "?" * i} for i in range(6)]


def speaking_teacher(family="llama"):
    """Its answers are letters."""
    teacher = families.teacher(family)
    letters = TOKENIZER.convert_tokens_to_ids(list("abcdefghijklmnopqrstuvwxyz"))
    teacher.lm_head.weight.data[[token for token in range(tiny.VOCAB) if token not in letters]] = 0
    return teacher


def answer(model, row):
    chat = [{"role": "user", "content": f"{row['context']}\n\n{row['question']}"}]
    ids = TOKENIZER.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")["input_ids"]
    return TOKENIZER.decode(
        model.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=6)[0, ids.shape[1] :]
    )


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("questions")
    teacher = speaking_teacher()
    teacher.save_pretrained(folder / "teacher")
    TOKENIZER.save_pretrained(folder / "teacher")
    families.student(folder / "teacher", **tiny.STUDENTS["tokens"]).save_pretrained(folder / "student")
    (folder / "mine.json").write_text(json.dumps([row | {"answer": answer(teacher, row)} for row in ROWS]))
    return folder


@pytest.mark.parametrize("family", ["llama", "ministral", "qwen3_5_text"])
def test_the_answers_are_those_of_each_whole_prompt_and_a_document_is_read_once(family):
    teacher, lengths = speaking_teacher(family), []
    student = families.student(teacher, **tiny.STUDENTS["tokens"])
    with student.register_forward_pre_hook(
        lambda _, __, call: lengths.append(call["input_ids"].shape[1]), with_kwargs=True
    ):
        result = evaluate(student, teacher, tiny.tokens(1, 20), questions=ROWS, **QUICK | {"lengths": []})
    expected = [(answer(student, row), answer(teacher, row)) for row in ROWS]
    assert [(each.student.text, each.teacher.text) for each in result.questions.outcomes] == expected
    assert sum(length > 70 for length in lengths) == len(DOCUMENTS)
    figures = result.to_dict()["questions"]
    assert (figures["scored_by"], figures["teacher"]) == ("agreement", 1)
    assert figures["student"] == sum(own == other for own, other in expected) / 6 < 1


def test_lost_gained_and_invented_answers_are_counted():
    teacher = speaking_teacher()
    student = families.student(teacher, **tiny.STUDENTS["tokens"])
    differing = [row for row in ROWS if answer(student, row) != answer(teacher, row)][:3]
    rows = [
        row | {"Answer": answer(right, row)} for row, right in zip(differing, (teacher, teacher, student), strict=True)
    ]
    result = evaluate(student, teacher, questions=rows, **QUICK)
    figures = json.loads(json.dumps(result.to_dict()))
    assert [figures["questions"][name] for name in ("lost", "gained", "invented", "teacher_invented")] == [2, 1, 2, 1]
    assert figures["questions"]["difference"] == pytest.approx(-1 / 3)
    assert Evaluation.from_dict(figures) == result and rows[0]["Answer"] not in json.dumps(figures)


@pytest.mark.parametrize(
    ("text", "expected", "is_right"),
    [
        ("It cost 1,200 euros.", "1200", True),
        ("In PARIS, I think", "Paris.", True),
        ("It is a red door", "the red door", True),
        ("首都は東京です", "東京", True),
        ("Rooms 3-5", "5", True),
        ("It is 3.5", "3", False),
        ("It is -3", "3", False),
        ("The code is 48210", "4821", False),
        ("Nothing is known", "no", False),
    ],
)
def test_an_answer_is_right_if_it_holds_the_expected_words(text, expected, is_right):
    assert holds(text, expected) == is_right


def test_the_paired_interval_covers_the_true_difference():
    rng, covered = random.Random(0), 0
    for _ in range(1000):
        trials = rng.choices([(False, True), (True, False), (True, True)], [0.06, 0.01, 0.93], k=100)
        low, high = Paired.of(*zip(*trials, strict=True)).interval
        covered += low <= -0.05 <= high
    assert 935 < covered < 995


@pytest.mark.parametrize(
    ("lost", "trials", "teacher_right", "chosen", "reason"),
    [
        ((0, 2, 40), 1000, 900, 0.25, "Passed"),
        ((40, 0, 0), 1000, 900, None, "-4.0 points"),
        ((0, 0, 0), 30, 30, None, "too few to tell.*137"),
        ((0, 0, 0), 1000, 3, None, "teacher itself"),
    ],
)
def test_the_gate_names_the_smallest_budget_that_is_supported(lost, trials, teacher_right, chosen, reason):
    budgets = zip((0.5, 0.25, 0.125), lost, strict=True)
    gate = judge([Evidence(share, Paired(count, 0, trials), teacher_right, False) for share, count in budgets], 0.02)
    assert (gate.passed, gate.keep_tokens) == (chosen is not None, chosen)
    assert re.search(reason, gate.reason)


def test_several_budgets_equal_separate_loads_and_the_teacher_answers_once(folder):
    teacher, calls = speaking_teacher(), []
    student = AutoModelForCausalLM.from_pretrained(folder / "student")
    teacher.register_forward_pre_hook(lambda _, __, call: calls.append(call.get("cache")), with_kwargs=True)
    options = QUICK | {"questions": folder / "mine.json"}
    together = evaluate(student, teacher, keep_tokens="1/8,1", **options)
    steps = sum(cache is not None for cache in calls)
    assert student.config.keep_tokens == 0.4 and together.rows()[0] == [
        "",
        "teacher",
        "keep_tokens=1",
        "keep_tokens=0.125",
    ]
    for found in together.budgets:
        alone = AutoModelForCausalLM.from_pretrained(folder / "student", keep_tokens=found.keep_tokens)
        assert evaluate(alone, teacher, **options) == found
    assert sum(cache is not None for cache in calls) == 3 * steps


def run(folder, *words):
    usual = ["--questions", folder / "mine.json", "--tokens", 64, "--trials", 0, "--chats", 0, "--answer-tokens", 6]
    return CliRunner().invoke(app, list(map(str, ["evaluate", folder / "student", *usual, *words])))


def test_the_gate_fails_a_bad_student_and_passes_the_teacher(folder, tmp_path):
    bad = run(folder, "--keep-tokens", "1/4,1/16", "--max-loss", "2%", "--report", tmp_path / "page.html")
    assert bad.exit_code == 3 and "Failed" in bad.stdout
    exact = run(folder, "--keep-tokens", "1", "--cache-bits", 16, "--max-loss", "2%", "--json", "-")
    figures = json.loads(exact.stdout)
    assert exact.exit_code == 0 and figures["gate"]["keep_tokens"] == figures["questions"]["student"] == 1

    tags, texts, parser = [], [], html.parser.HTMLParser()
    parser.handle_starttag, parser.handle_data = (
        lambda tag, attributes: tags.append((tag, dict(attributes))),
        texts.append,
    )
    parser.feed((tmp_path / "page.html").read_text())
    assert not {"script", "b", "link", "a"} & {tag for tag, _ in tags} and "<b>Why</b>" in "".join(texts)
    assert [attributes["src"][:10] for _, attributes in tags if "src" in attributes] == ["data:image"]


def test_a_lost_answers_passage_shows_what_the_cache_holds():
    teacher = speaking_teacher()
    student = families.student(teacher, **tiny.STUDENTS["tokens"])
    document = Document("", "x" * 100 + " needle " + "y" * 100, [])
    document.ids, document.questions = TOKENIZER(document.shown)["input_ids"], [Question(1, "?", ["Needle"], [])]
    ((outcome),) = marked_answers(student, TOKENIZER, document, ["no"], ["a needle"])
    tokens, shares = zip(*outcome.passage, strict=True)
    assert "".join(tokens) == document.shown[41:161]
    assert torch.tensor(shares[4:-1]).mean() == pytest.approx(0.4, abs=0.03)


@pytest.mark.parametrize(
    ("second", "message"),
    [
        ({"context": "A", "answer": "C"}, "row 2 of .*none is called question"),
        ({"context": "A", "question": "B", "answer": " "}, "answer in row 2 of .* is empty"),
        ({"context": "A", "question": "B"}, "row 2 of .*only one has an answer"),
        ({"context": None, "question": "B", "answer": "C"}, "context in row 2 of .* is empty"),
        ({"context": "A" * 600, "question": "B", "answer": "C"}, "row 2 of .* tokens, and the model takes 512"),
        ({"context": "A" * 10**6, "question": "B", "answer": "C"}, "row 2 of .*1,000,001 characters"),
    ],
)
def test_a_bad_row_is_named_before_any_weights_are_read(second, message, tmp_path):
    tiny.teacher().config.save_pretrained(tmp_path)
    with pytest.raises(ValueError, match=message):
        evaluate(tmp_path, questions=[{"context": "A", "question": "B", "answer": 7}, second], **QUICK)
