import json

import pytest
import torch
from typer.testing import CliRunner

from hf_hybrid_gdn.cli import app
from hf_hybrid_gdn.experiments.noisy_recall import experiment
from hf_hybrid_gdn.experiments.noisy_recall.cells import Cell
from hf_hybrid_gdn.experiments.noisy_recall.report import table_rows
from hf_hybrid_gdn.experiments.noisy_recall.training import train_seeds

pytestmark = pytest.mark.slow

CPU = torch.device("cpu")
SMALL = ["--settings", "20/8", "--steps", "2", "--batch-size", "2", "--device", "cpu"]


def run(*arguments):
    return CliRunner().invoke(app, ["recall", *map(str, arguments)])


@pytest.mark.parametrize(("memory", "readout"), [("mlstm", "plain"), ("gdn", "orthogonal")])
def test_an_easy_setting_is_learnt(memory, readout):
    (result,) = train_seeds(Cell(24, 4, memory, readout, steps=80, batch_size=16), [0], CPU)
    assert result["accuracy"] > max(result["curve"][0][1], 95) and result["curve"][-1][0] == 80


def test_a_seed_gives_the_same_alone_and_in_company():
    cell, state = Cell(24, 16, "mlstm", "plain", steps=12, batch_size=8), torch.get_rng_state()
    together = train_seeds(cell, [0, 1], CPU)
    assert train_seeds(cell, [1], CPU) == together[1:] and together[0]["curve"] != together[1]["curve"]
    assert torch.get_rng_state().equal(state)


def test_the_table_pairs_seeds():
    scores = {"orthogonal": {0: 90, 1: 100, 2: 80, 3: 90}, "plain": {2: 20, 1: 30, 0: 10}}
    results = {
        Cell(96, 768, "mlstm", readout): {seed: {"accuracy": score} for seed, score in runs.items()}
        for readout, runs in scores.items()
    }
    results[Cell(96, 768, "mlstm", "orthogonal", steps=10)] = {0: {"accuracy": 3}}
    # Student's t is 4.303 for three values and 3.182 for four.
    assert table_rows(results) == [
        ("96 / 768", "mlstm", "plain", "20.0 ± 24.8", "0/3", "", "22.0 ± 14.4 (4/24)"),
        ("96 / 768", "mlstm", "orthogonal", "90.0 ± 13.0", "3/4", "+70.0 ± 24.8 (n=3)", "62.4 ± 18.4 (14/24)"),
        ("96 / 768, 10 steps", "mlstm", "orthogonal", "3.0", "0/1", "", ""),
    ]


def test_the_command_goes_on_after_a_cut_line(tmp_path):
    options = [*SMALL, "--memory", "mlstm,gdn", "--seeds", 2]
    whole = run(tmp_path / "whole", *options)
    assert whole.exit_code == 0 and (tmp_path / "whole/curves.png").read_bytes().startswith(b"\x89PNG")
    lines = (tmp_path / "whole/results.jsonl").read_text().splitlines()
    assert [json.loads(line)["seed"] for line in lines] == [0] * 4 + [1] * 4
    (tmp_path / "cut").mkdir()
    (tmp_path / "cut/results.jsonl").write_text("\n".join([*lines[:3], lines[3][:30]]))
    assert run(tmp_path / "cut", *options).stdout.split("Learning")[0] == whole.stdout.split("Learning")[0]
    assert (tmp_path / "cut/results.jsonl").read_text().splitlines() == [*lines[:3], lines[3][:30], *lines[3:]]


def test_one_command_runs_the_published_settings(tmp_path, monkeypatch):
    def record(cell, seeds, *_):
        return [{"seed": seed, "accuracy": 50, "curve": [(1, 50)]} for seed in seeds]

    monkeypatch.setattr(experiment, "train_seeds", record)
    assert run(tmp_path, "--settings", "published", "--together", 24).exit_code == 0
    results = experiment.read_results(tmp_path)
    assert len(results) == 10 and all(cell.published and len(runs) == 24 for cell, runs in results.items())
    assert [cell for cell in results if cell.learning_rate != 3e-3] == [Cell(80, 768, "mlstm", "plain", 2000, 64, 1e-2)]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--settings", "80"], "vocabulary/length"),
        (["--settings", "81/512"], "`vocab`"),
        (["--settings", "80/3"], "`length`"),
        (["--memory", "lstm"], "mlstm, gdn"),
        (["--steps", 0], "`steps`"),
        (["--seeds", 0], "no results yet"),
    ],
)
def test_bad_options_write_nothing(tmp_path, options, message):
    result = run(tmp_path / "out", *options)
    assert result.exit_code == 1 and message in result.stderr and not (tmp_path / "out").exists()


@pytest.mark.parametrize("name", ["curves.png", "results.jsonl"])
def test_other_files_are_left_alone(tmp_path, name):
    (tmp_path / name).write_text('{"mine": 1}\n')
    result = run(tmp_path, *SMALL)
    assert result.exit_code == 1 and "Choose another" in result.stderr
    assert [path.read_text() for path in tmp_path.iterdir()] == ['{"mine": 1}\n']
