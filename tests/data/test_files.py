"""Files as users have them give the tokens of the clean file, or a message that says what to do."""

import csv
import gzip
import io
import json
import tracemalloc

import datasets
import pytest
import torch

from hf_hybrid_gdn import TextSource
from hf_hybrid_gdn.data import files, sources
from hf_hybrid_gdn.data.sources import check_source, read_documents, read_tokens
from tests import tiny

TEXTS = ['A café; "quoted", and\ttabbed.\nA second line.', "NA", "007", "日本語 🙂"]
CLEAN = "<end>".join(TEXTS)
CHAT = [{"role": "user", "content": "Hi, you"}, {"role": "assistant", "content": "Hello"}]


def read(source, limit=10**6, **options):
    tokenizer = tiny.tokenizer()
    return tokenizer.decode(read_tokens(TextSource(source, **options), tokenizer, tiny.VOCAB, limit)[0])


def table(rows, delimiter):
    csv.writer(text := io.StringIO(), delimiter=delimiter, lineterminator="\n").writerows(rows)
    return text.getvalue()


def layouts(column):
    cells = [TEXTS[0], None, " ", *TEXTS[1:]]
    rows = [{"id": i, column: cell} for i, cell in enumerate(cells)]
    grid = [[], ["id", column], *([i, cell] for i, cell in enumerate(cells)), [], ["", ""]]
    return {
        "lines.jsonl": "\n\n".join(json.dumps(row, ensure_ascii=False) for row in rows),
        "array.json": json.dumps(rows, indent=1),
        "strings.json": json.dumps(cells),
        "commas.CSV": table(grid, ","),
        "one_column.csv": table([row[1:] for row in grid], ","),
        "tabs.tsv": table(grid, "\t"),
    }


@pytest.mark.parametrize(("encoding", "named"), [("utf-8", None), ("utf-8-sig", None), ("utf-16", "utf-16")])
@pytest.mark.parametrize(
    ("column", "newline", "packed"), [("text", "\n", False), ("Text", "\r\n", True), ("content", "\r\n", False)]
)
def test_messy_files_give_the_clean_tokens(tmp_path, encoding, named, column, newline, packed):
    for name, content in (layouts(column) | {"plain.txt": CLEAN, "plain.md": CLEAN}).items():
        data, path = content.replace("\n", newline).encode(encoding), tmp_path / (name + ".gz" * packed)
        path.write_bytes(gzip.compress(data) if packed else data)
        assert read(path, encoding=named) == CLEAN, name


def test_parquet_folders_globs_and_lists(tmp_path):
    folder = tmp_path / "data [1]"
    (folder / ".git").mkdir(parents=True)
    (folder / "sub").mkdir()
    (folder / "a.txt").write_text(TEXTS[0], encoding="utf-8")
    (folder / ".git/notes.txt").write_text("Hidden.")
    (folder / "picture.png").write_bytes(b"\x89PNG")
    datasets.Dataset.from_dict({"Text": [None, *TEXTS[1:]]}).to_parquet(tmp_path / "b.parquet")
    paths = [folder / "a.txt", (tmp_path / "b.parquet").rename(folder / "sub/b.parquet")]
    for source in (folder, f"{tmp_path}/data*/**/*", paths, list(map(str, paths))):
        assert read(source) == CLEAN


def test_chats_in_every_format(tmp_path):
    (tmp_path / "a.jsonl").write_text(json.dumps({"messages": CHAT}))
    (tmp_path / "a.json").write_text(json.dumps({"messages": CHAT}, indent=1))
    (tmp_path / "a.csv").write_text(table([["id", "messages"], [1, json.dumps(CHAT)]], ","))
    datasets.Dataset.from_dict({"messages": [CHAT, None]}).to_parquet(tmp_path / "a.parquet")
    assert {read(path) for path in tmp_path.iterdir()} == {"[user]Hi, you<end>[assistant]Hello<end>"}


@pytest.mark.parametrize(
    ("name", "content", "message", "answer", "text"),
    [
        ("a.csv", b"id,body\n1,Hello\n", r"\['id', 'body'\].*--column", {"column": "body"}, "Hello"),
        ("a.jsonl", b'{"text": "a", "Content": "b"}', "any of the columns.*--column", {"column": "content"}, "b"),
        ("a.txt", b"caf\xe9", "not UTF-8.*--encoding", {"encoding": "cp1252"}, "café"),
        ("a.txt", "café".encode("utf-16"), "not UTF-8.*--encoding", {"encoding": "utf-16"}, "café"),
        ("a.csv", b"id;text\n1;Hello\n", "'id;text'.*--delimiter", {"delimiter": ";"}, "Hello"),
        ("a.csv", b"id;text\n1;Hi, you\n", "more cells.*--delimiter", {"delimiter": ";"}, "Hi, you"),
        ("a.jsonl", b'{"body": "Hi", "by": [{"role": "editor"}]}', "--column", {"column": "body"}, "Hi"),
    ],
)
def test_an_ambiguity_names_the_option_that_settles_it(tmp_path, name, content, message, answer, text):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(ValueError, match=message):
        check_source(tmp_path / name)
    assert read(tmp_path / name, **answer) == text


BROKEN = {
    "cells": ("a.csv", b"id,text\n1,Hello, you\n", "row 1 of .*more cells"),
    "unclosed quote": ("a.csv", b'id,text\n1,"Hello\n2,you\n', "unclosed"),
    "stray quote": ("a.tsv", b'id\ttext\n1\tOne\n2\t"Hi," she said.\n', "row 2 of .*stray"),
    "title": ("a.csv", b"Reviews, May\nid,text\n1,Hello\n", "'Reviews', 'May'.*header in line 1"),
    "one name twice": ("a.csv", b"text,text\na,b\n", "two columns are called 'text'"),
    "one key twice": ("a.jsonl", b'{"text": "a", "text": "b"}', "two columns are called 'text'"),
    "Python's text": ("a.csv", b"""conversations\n"[{'from': 'human', 'value': 'hi'}]"\n""", "as a .jsonl file"),
    "cut": ("a.json", b'[{"text": "a"}, {"text": ', "not JSON"),
    "lines": ("a.json", b'{"text": "a"}\n{"text": "b"}', "a .jsonl file has a row on each line"),
    "array": ("a.jsonl", b'[\n{"text": "a"}\n]', "row 1 of .*A .json file is one array"),
    "wrapped": ("a.json", b'{"data": [{"text": "a"}]}', "'data'.*an array of rows"),
    "by column": ("a.json", b'{"text": ["a", "b"]}', "Give each document a row"),
    "later row": ("a.jsonl", b'{"text": "a"}\n\n{"body": "c"}', "row 3 of"),
    "nested": ("a.jsonl", b"[" * 100_000, "row 1 of .*nested"),
    "gzip": ("a.txt.gz", gzip.compress(b"Some text. " * 99)[:-12], "damaged"),
    "gzip unsaid": ("a.jsonl", gzip.compress(b'{"text": "packed"}'), "needs its suffix"),
    "binary": ("a.txt", bytes(100), "binary"),
    "parquet": ("a.parquet", b"PAR1 and no more", "damaged.*Parquet"),
}


@pytest.mark.parametrize(("name", "content", "message"), BROKEN.values(), ids=BROKEN)
def test_a_broken_file_says_why(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(ValueError, match=message):
        read(tmp_path / name)


@pytest.mark.parametrize(
    ("name", "content", "texts"),
    [
        ("a.tsv", b'id\ttext\n1\t"def f():\n\treturn"\n', ["def f():\n\treturn"]),
        ("a.csv", b"id, text,,\n1,Bye,,\n", ["Bye"]),
        ("a.jsonl", b'{"text": "cut \\ud83d"}', ["cut \ufffd"]),
        ("a.json", b'[{"from": "ann", "text": "One"}, {"from": "bob", "text": "Two"}]', ["One", "Two"]),
        ("a.json", json.dumps(CHAT).encode(), ["[user]Hi, you", "[assistant]Hello", ""]),
    ],
    ids=["code", "unnamed columns", "half an emoji", "rows with a sender", "one chat"],
)
def test_files_as_people_save_them(tmp_path, name, content, texts):
    (tmp_path / name).write_bytes(content)
    assert read(tmp_path / name) == "<end>".join(texts)


def test_data_that_is_named_like_a_description_is_read(tmp_path):
    for name in ("license.txt", "state.txt"):
        (tmp_path / name).write_text(name)
    (tmp_path / "cover.png").write_bytes(b"x")
    assert read(tmp_path) == "license.txt<end>state.txt"
    (tmp_path / "state.json").write_text('["A speech."]')
    assert read(f"{tmp_path}/*.json") == "A speech."


def test_a_long_record_is_read_and_only_in_part_tokenised(tmp_path):
    book, lengths = "The mill stopped. " * 600_000, []
    (tmp_path / "a.jsonl").write_text(json.dumps({"text": book}))

    def tokenizer(text, **_):
        lengths.append(len(text))
        return {"input_ids": [1] * 100}

    for source in (tmp_path / "a.jsonl", [book]):
        assert read_tokens(source, tokenizer, tiny.VOCAB, 100).shape == (1, 100)
    assert len(lengths) == 2 and max(lengths) <= files.LONGEST_TEXT


def test_a_datasets_folder_is_never_taken_for_its_readme(tmp_path):
    (tmp_path / "README.md").write_text("A card.")
    (tmp_path / "train.xlsx").write_bytes(b"PK" * 99)
    with pytest.raises(FileNotFoundError, match=r"Not read: train\.xlsx"):
        read(tmp_path)
    (tmp_path / "test.jsonl").write_text('"The data."')
    with pytest.warns(UserWarning, match=r"Not read: train\.xlsx"):
        assert read(tmp_path) == "The data."


def test_paths_are_never_taken_for_text(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "books").mkdir()
    (tmp_path / "books/a.txt").write_text("A book.")
    (tmp_path / "b.txt").write_text("A file.")
    assert read(["b.txt", "books"]) == "A file.<end>A book."
    with pytest.raises(FileNotFoundError, match="boks"):
        read(["b.txt", "boks"])
    with pytest.raises(ValueError, match="empty string"):
        read("")


@pytest.mark.parametrize("source", ["data/train", "data/*.txt", "data", ["notes.txt"], "~/absent/x", "a/b.jsonl.gz"])
def test_what_looks_like_a_missing_path_is_an_error(tmp_path, monkeypatch, source):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "data").mkdir()
    with pytest.raises(FileNotFoundError):
        check_source(source)


@pytest.mark.parametrize(("name", "start"), [("a.jsonl", '{"text": "'), ("a.csv", 'text\n"')])
def test_a_huge_record_is_refused_without_reading_it(tmp_path, name, start):
    with (tmp_path / name).open("w") as file:
        file.write(start + "x" * 40_000_000)
        file.truncate(10**10)
    with pytest.raises(ValueError, match="longer than 16,000,000 characters"):
        check_source(tmp_path / name)


@pytest.mark.parametrize("name", ["a.txt", "a.txt.gz", "a.jsonl", "a.jsonl.gz", "a.csv", "a.parquet"])
def test_a_large_file_is_sampled_evenly_in_bounded_memory(tmp_path, monkeypatch, name):
    monkeypatch.setattr(files, "LONGEST_TEXT", 100_000)
    monkeypatch.setattr(sources, "_PIECE", 1024)
    rows, path = [f"{quarter}é" * 250 for quarter in "0123" for _ in range(5000)], tmp_path / name
    if name == "a.parquet":
        datasets.Dataset.from_dict({"text": rows}).to_parquet(path, batch_size=100)
    else:
        content = {
            ".txt": "".join(rows),
            ".jsonl": "\n".join(json.dumps({"text": row}, ensure_ascii=False) for row in rows),
            ".csv": "\n".join(["text", *rows]),
        }[files.suffix(path)].encode()
        path.write_bytes(gzip.compress(content) if name.endswith(".gz") else content)

    def sample(seed):
        def tokenizer(text, **_):
            return {"input_ids": [int(c) for c in text if c != "é"]}

        return [
            i for ids, _ in read_documents(path, tokenizer, 30_000, torch.Generator().manual_seed(seed)) for i in ids
        ]

    first = sample(0)
    tracemalloc.start()
    again, peak = sample(0), tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 4_000_000 and again == first != sample(1)
    assert 30_000 < len(first) < 100_000 and all(
        0.12 < first.count(quarter) / len(first) < 0.38 for quarter in range(4)
    )
