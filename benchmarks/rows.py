"""The JSON Lines files that the benchmarks add to."""

import json


def append_row(path, row):
    with path.open("a", encoding="utf-8") as file:
        print(json.dumps(row), file=file)


def read_rows(path):
    return [json.loads(line) for line in path.read_text(encoding="utf-8").splitlines()]
