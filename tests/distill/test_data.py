import itertools

import datasets
import pytest

from hf_hybrid_gdn.data.documents import tokenise
from hf_hybrid_gdn.distill.data import RowStream
from hf_hybrid_gdn.teachers.chats import REQUESTS
from tests import tiny
from tests.distill import runs
from tests.looked_up import looked_up

CHAT = [
    {"role": "user", "content": "Say yes"},
    {"role": "assistant", "content": "yes"},
    {"role": "user", "content": "More"},
    {"role": "assistant", "content": "<think>hm</think>Sure"},
]
TEXTS = [letter * size for letter, size in zip("abcde", (1, 9, 30, 2, 14), strict=True)]


def scored_text(tokenizer, chat):
    return tokenizer.decode([label for label in tokenise(chat, tokenizer)[1] if label != -100])


def test_only_the_assistants_tokens_are_scored():
    assert scored_text(tiny.tokenizer(), CHAT) == "yes<end><think>hm</think>Sure<end>"


def test_a_template_that_renders_the_last_turn_differently():
    tokenizer = tiny.tokenizer()
    last = "{% if loop.last and m.role == 'assistant' %}(now){% endif %}{{ m.content }}"
    tokenizer.chat_template = tokenizer.chat_template.replace("{{ m.content }}", last)
    assert scored_text(tokenizer, CHAT) == "yes<end>(now)<think>hm</think>Sure<end>"


def test_packed_text_scores_as_each_document_alone(tmp_path, method):
    model, tokenizer = runs.student(**method), tiny.tokenizer()
    alone = [{"input_ids": tokenizer(text + "<end>").input_ids} for text in TEXTS]
    found = runs.trainer(model, tmp_path, sequence_length=100).evaluate(TEXTS)["eval_kl"]
    assert found == pytest.approx(runs.kl_per_token(model, tiny.teacher(), alone).item(), rel=1e-4, abs=1e-6)


def test_a_chats_loss_is_on_the_assistant(tmp_path):
    model, ids = (
        runs.student(),
        tiny.tokenizer()("[user]Say yes<end>[assistant]yes<end>", return_tensors="pt").input_ids,
    )
    expected = runs.dense_loss(model(ids).logits[0, -5:-1], tiny.teacher()(ids).logits[0, -5:-1], ids[0, -4:]) / 4
    found = runs.trainer(model, tmp_path).evaluate([{"messages": CHAT[:2]}])["eval_kl"]
    assert found == pytest.approx(expected.item(), rel=1e-4)


def test_a_stream_is_read_again_and_again_without_losing_a_token():
    stream = datasets.Dataset.from_dict({"text": [*TEXTS, "ff"]}).to_iterable_dataset()
    rows = list(itertools.islice(RowStream(stream, tiny.tokenizer(), 8, 1000, 0.0, 0), 16))
    text = "".join(tiny.tokenizer().decode(row["input_ids"], skip_special_tokens=True) for row in rows)
    assert sorted(text) == sorted(2 * "".join([*TEXTS, "ff"])) and all(row["position_ids"][0] == 0 for row in rows)


def test_an_endless_stream_trains_for_its_budget(tmp_path):
    trainer = runs.trainer(runs.student(), tmp_path, itertools.cycle(TEXTS), tokens=500, sequence_length=32)
    assert trainer.train().global_step == 4 and trainer.state.num_input_tokens_seen == 512


def test_the_teacher_writes_its_share(tmp_path):
    trainer = runs.trainer(runs.student(), tmp_path, ["a" * 999], max_steps=2, sequence_length=32, teacher_share=0.25)
    trainer.train()
    assert trainer.train_dataset.written.ids.shape == (2, 32)
    rows = itertools.islice(trainer.train_dataset, 8)
    assert [len(row["input_ids"].unique()) > 2 for row in rows] == [False, False, False, True] * 2


def test_a_token_wise_student_is_taught_on_chats_and_look_ups_in_long_and_short_rows(tmp_path):
    teacher = tiny.teacher(num_hidden_layers=1, max_position_embeddings=2048)
    student = runs.student(window=5, teacher=teacher, keep_tokens=0.5)
    options = {"sequence_length": 2048, "per_device_train_batch_size": 3, "max_steps": 1}
    trainer = runs.trainer(student, tmp_path, None, teacher=teacher, **options)
    trainer.train()

    rows = list(itertools.islice(trainer.train_dataset, 12))
    positions = [row["position_ids"].tolist() for row in rows]
    assert positions == 8 * [list(range(2048))] + 4 * [2 * list(range(1024))]
    texts = tiny.tokenizer().batch_decode([row["input_ids"] for row in rows])
    assert looked_up(texts[0]) and looked_up(texts[1])
    assert any(request in text for request in REQUESTS for text in texts)


@pytest.mark.parametrize("length", [20, 1100])
def test_a_token_wise_students_rows_have_the_length_asked_for(tmp_path, length):
    teacher = tiny.teacher(num_hidden_layers=1, max_position_embeddings=2048)
    student = runs.student(window=5, teacher=teacher, keep_tokens=0.5)
    trainer = runs.trainer(student, tmp_path, None, teacher=teacher, sequence_length=length, max_steps=3)
    trainer.train()
    assert trainer.state.num_input_tokens_seen == 12 * length


def test_a_chat_that_the_template_refuses_is_a_plain_error():
    tokenizer = tiny.tokenizer()
    tokenizer.chat_template = "{{ raise_exception('Roles must alternate') }}"
    with pytest.raises(ValueError, match=r"'user', 'assistant'.*must alternate"):
        tokenise(CHAT, tokenizer)


def test_little_data_is_read_again_with_a_warning(tmp_path):
    with pytest.warns(UserWarning, match="about 16 tokens and this run reads 192"):
        runs.trainer(runs.student(), tmp_path, ["Fifteen letters"], max_steps=3, sequence_length=16).train()


def test_an_endless_stream_is_evaluated_on_its_start(tmp_path, monkeypatch):
    monkeypatch.setattr("hf_hybrid_gdn.distill.trainer._EVALUATED_TOKENS", 100)
    assert (
        len(runs.trainer(runs.student(), tmp_path, evaluation=itertools.cycle(TEXTS), sequence_length=20).eval_dataset)
        == 5
    )
