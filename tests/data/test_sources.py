import json

import datasets
import pytest
import torch

from hf_hybrid_gdn import HybridGDNForCausalLM, Recipe, TextSource
from hf_hybrid_gdn.convert.text.calibration import read_calibration
from hf_hybrid_gdn.data.sources import read_tokens
from tests import tiny

TEXTS = ["First, a café. " * 5, "Then a second text. " * 5]
ROWS = [{"text": text} for text in TEXTS]


def read(source, limit=10**6):
    tokenizer = tiny.tokenizer()
    return tokenizer.decode(read_tokens(source, tokenizer, tiny.VOCAB, limit)[0])


@pytest.fixture
def sources(tmp_path):
    dataset = datasets.Dataset.from_list(ROWS)
    (tmp_path / "folder").mkdir()
    (tmp_path / "folder/a.txt").write_text(TEXTS[0], encoding="utf-8-sig")
    (tmp_path / "folder/b.md").write_text(TEXTS[1], encoding="utf-8")
    (tmp_path / "rows.jsonl").write_text("\n\n".join(map(json.dumps, [*ROWS, {"text": None}])))
    (tmp_path / "rows.json").write_text(json.dumps(ROWS))
    dataset.to_csv(tmp_path / "rows.csv")
    dataset.to_parquet(tmp_path / "rows.parquet")
    return {
        **{name: str(tmp_path / name) for name in ("folder", "rows.jsonl", "rows.json", "rows.csv", "rows.parquet")},
        "list": TEXTS,
        "dataset": dataset.rename_column("text", "Content"),
        "splits": datasets.DatasetDict(test=dataset.select([0]), train=dataset),
        "stream": dataset.to_iterable_dataset(),
        "tokenised": dataset.map(lambda row: tiny.tokenizer()(row["text"], padding="max_length", max_length=200)),
    }


def test_every_kind_of_source_gives_the_same_tokens(sources):
    assert {name: read(source) for name, source in sources.items()} == dict.fromkeys(sources, "<end>".join(TEXTS))


def test_a_hub_id_is_streamed(monkeypatch):
    calls, splits = [], {"train": datasets.Dataset.from_list(ROWS).to_iterable_dataset()}
    monkeypatch.setattr(datasets, "load_dataset", lambda *args, **options: calls.append((args, options)) or splits)
    assert read(TextSource("owner/some-texts_v1.0", token="mine")) == "<end>".join(TEXTS)
    assert calls == [(("owner/some-texts_v1.0",), {"streaming": True, "token": "mine"})]


def test_chats_are_rendered_by_the_template():
    assert read([{"messages": [{"role": "user", "content": "Hi"}]}]) == "[user]Hi<end>"


def test_an_endless_source_is_read_only_as_far_as_needed():
    assert read(iter(lambda: "abc", None), limit=10) == "abc<end>abc<end>abc"


@pytest.mark.parametrize("name", ["notes.txt", "data/notes.txt", "./a/b", "Some text to calibrate on. " * 99])
def test_a_string_is_never_taken_for_text(name):
    with pytest.raises(FileNotFoundError, match="put it in a list"):
        read(name)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", b'{"text": "a"}\n{oops', "row 2"),
        ("a.jsonl", b'{"body": "a"}', r"columns \['body'\]"),
        ("a.txt", b"caf\xe9", "UTF-8"),
        ("a.docx", b"", r"\.jsonl"),
    ],
)
def test_unreadable_files_say_why(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(ValueError, match=message):
        read(tmp_path / name)


@pytest.mark.parametrize(
    ("calibration", "tokenizer", "message"),
    [
        (TEXTS, None, "tokenizer="),
        (["Short."], tiny.tokenizer(), "has 6 tokens. At least 32"),
        ([], tiny.tokenizer(), "has 0 tokens"),
        (torch.full((2, 40), 260), None, "260 entries"),
    ],
)
def test_unusable_calibration_says_why(calibration, tokenizer, message):
    with pytest.raises(ValueError, match=message):
        HybridGDNForCausalLM.from_teacher(tiny.teacher(), calibration=calibration, tokenizer=tokenizer)


def test_a_few_token_ids_are_used_alone_with_a_warning():
    with pytest.warns(UserWarning, match="may overfit"):
        student = HybridGDNForCausalLM.from_teacher(
            tiny.teacher(), keep=0.25, calibration=tiny.tokens(2, 90), recipe=Recipe(steps=10)
        )
    assert student.conversion_report["calibration"]["tokens"] == 90


def test_held_out_rows_are_never_trained_on():
    ids, generator = torch.arange(260).view(13, 20), torch.Generator().manual_seed(0)
    recipe = Recipe(steps=4, sequence_length=20, repeats=0)
    text = read_calibration(TextSource(ids), None, tiny.teacher().config, recipe, generator)
    held_out = text.ids[: text.held_out]
    assert held_out.numel() and not torch.isin(text.long_rows(30, 2, generator), held_out).any()
