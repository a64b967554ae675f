import importlib.metadata
import json
import os
import subprocess
import sys
import time
from unittest import mock

import pytest
from transformers import AutoModelForCausalLM, AutoTokenizer
from typer.testing import CliRunner

from hf_hybrid_gdn import Evaluation, HybridGDNForCausalLM
from hf_hybrid_gdn.cli import app
from hf_hybrid_gdn.convert.methods import pure
from hf_hybrid_gdn.utils.outputs import new_output
from tests import tiny
from tests.distill import runs


def run(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)


def test_convert_saves_a_whole_student_and_reports(teacher_folder, tmp_path, monkeypatch):
    monkeypatch.setattr(Evaluation, "warnings", ["Recall has collapsed"])
    out = tmp_path / "new" / "[bold]out"
    result = run("convert", teacher_folder, out, "--steps", 3, "--keep", "0,2", "--window", 8)
    assert result.exit_code == 0 and list(out.parent.iterdir()) == [out]
    assert all(part in result.stdout for part in (str(out), "teacher", "perplexity", "pass key", "Sample: The best"))
    assert result.stdout.index("Saved: At 512") < result.stdout.index("Lost: On the") < result.stdout.index("chat KL")
    card = (out / "README.md").read_text()
    assert card.index("- Saved:") < card.index("- Lost:") < card.index("- Warning: Recall") < card.index("## ")
    assert "Aligning layers" in result.stderr and "Warning: Recall has collapsed" in result.stderr
    student = AutoModelForCausalLM.from_pretrained(out)
    assert (student.config.kept_layers, student.config.window) == ([0, 2], 8)
    assert student.generation_config.temperature == 0.3 and student.conversion_report["recipe"]["steps"] == 3
    assert AutoTokenizer.from_pretrained(out).chat_template == tiny.tokenizer().chat_template


def test_the_heads_to_keep_can_be_listed(teacher_folder, tmp_path):
    result = run("convert", teacher_folder, tmp_path / "a", "--keep-heads", "1:0,2:1", "--window", 64, "--steps", 1)
    assert "layer:head: 1:0, 2:1" in result.stdout
    assert "--recipe quick --keep-heads 1:0,2:1, --window 64" in (tmp_path / "a/README.md").read_text()


def test_evaluate_writes_a_table_json_and_a_heat_map(teacher_folder, tmp_path):
    command = ("evaluate", teacher_folder, "--teacher", teacher_folder, "--trials", 2, "--tokens", 512)
    result = run(*command, "--json", tmp_path / "e.json", "--heat-map", tmp_path / "e.png")
    figures = json.loads((tmp_path / "e.json").read_text())
    assert figures["kl"] == 0 and figures["agreement"] == 1 and f"{figures['model']['perplexity']:.2f}" in result.stdout
    assert (tmp_path / "e.png").read_bytes().startswith(b"\x89PNG")
    assert json.loads(run(*command, "--json", "-").stdout) == figures
    assert "already exists" in run(*command, "--json", tmp_path / "e.json").stderr


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--keep", "most"], "--keep"),
        (["--keep", "8"], "share from 0 to 1"),
        (["--recipe", "fast"], "quick"),
        (["--calibration", "absent.txt"], "no file"),
        (["--text", "absent.txt"], "no file"),
    ],
)
def test_a_mistake_is_one_message_and_leaves_nothing(teacher_folder, tmp_path, options, message):
    result = run("convert", teacher_folder, tmp_path / "out", *options)
    assert result.exit_code == 1 and result.stderr.startswith("Error: ") and message in result.stderr
    assert list(tmp_path.iterdir()) == [teacher_folder]


def test_evaluate_answers_the_users_prompts(teacher_folder, tmp_path):
    (tmp_path / "mine.jsonl").write_text('{"prompt": "My own question"}\n')
    options = (
        "--prompts",
        tmp_path / "mine.jsonl",
        "--replies",
        tmp_path / "r.md",
        "--tasks",
        "records",
        "--trials",
        1,
    )
    figures = json.loads(run("evaluate", teacher_folder, "--teacher", teacher_folder, *options, "--json", "-").stdout)
    assert figures["chat"]["prompts"] == 1 and figures["recall_rates"][0]["task"] == "records"
    assert "My own question" in (tmp_path / "r.md").read_text()
    assert "already exists" in run("evaluate", teacher_folder, *options).stderr


def test_the_version_and_the_order_of_the_help():
    assert run("--version").stdout == f"hybrid-gdn {importlib.metadata.version('hf-hybrid-gdn')}\n"
    page = run("convert", "--help").stdout
    assert page.index("--keep") < page.index("--seed") < page.index("Ablations") < page.index("--init")


def test_debug_shows_the_traceback(teacher_folder, tmp_path):
    with pytest.raises(ValueError, match="Unknown recipe"):
        run("convert", teacher_folder, tmp_path / "out", "--recipe", "fast", "--debug")


def test_the_destination_is_checked_first(teacher_folder):
    assert "not an empty folder" in run("convert", "absent/teacher", teacher_folder).stderr
    assert "Cannot write" in run("convert", "absent/teacher", teacher_folder / "config.json" / "out").stderr


def test_a_failed_save_leaves_no_half_student(teacher_folder, tmp_path, monkeypatch):
    def fail(self, folder):
        self.config.save_pretrained(folder)
        raise OSError("No space left on device")

    monkeypatch.setattr(HybridGDNForCausalLM, "save_pretrained", fail)
    assert run("convert", teacher_folder, tmp_path / "out", "--keep", 1).exit_code == 1
    assert list(tmp_path.iterdir()) == [teacher_folder]


def test_a_destination_taken_meanwhile_loses_neither_side(tmp_path):
    with pytest.raises(OSError, match="result is kept in") as error, new_output(tmp_path / "out", folder=False) as file:
        file.write_text("ours")
        (tmp_path / "out").write_text("theirs")
    (kept,) = tmp_path.glob("out.kept-*/out")
    assert str(kept) in str(error.value)
    assert (kept.read_text(), (tmp_path / "out").read_text()) == ("ours", "theirs")


def test_the_reading_options_reach_the_files(teacher_folder, tmp_path):
    (tmp_path / "a.csv").write_text("id:body\n" + "1:Un café, s'il vous plaît.\n" * 30, encoding="cp1252")
    command = ("convert", teacher_folder, tmp_path / "out", "--steps", 1, "--calibration", tmp_path / "a.csv")
    assert "--encoding" in run(*command).stderr
    assert run(*command, "--encoding", "cp1252", "--delimiter", ":", "--column", "body").exit_code == 0


def test_a_stopped_conversion_goes_on_when_run_again(teacher_folder, tmp_path, monkeypatch):
    command = ("convert", teacher_folder, tmp_path / "out", "--keep", 0.25, "--steps", 2)
    with monkeypatch.context() as patch:
        patch.setattr(pure, "score_layers", mock.Mock(side_effect=KeyboardInterrupt))
        assert "Run the same command again" in run(*command).stderr and not (tmp_path / "out").exists()
    assert run(*command).exit_code == 0 and sorted(tmp_path.iterdir()) == [tmp_path / "out", teacher_folder]
    assert AutoModelForCausalLM.from_pretrained(tmp_path / "out").conversion_report["resumed_layers"] == [0, 1, 2, 3]


@pytest.mark.thorough
def test_a_distillation_in_mixed_precision_ends_with_its_evaluation(teacher_folder, tmp_path, monkeypatch):
    """As on a GPU, where the command trains in bf16."""
    runs.student(teacher_folder, keep_tokens=0.4, window=5).save_pretrained(tmp_path / "student")
    monkeypatch.setenv("ACCELERATE_MIXED_PRECISION", "bf16")
    result = run("distill", tmp_path / "student", tmp_path / "out", "--tokens", 256, "--sequence-length", 32)
    assert result.exit_code == 0 and "chat KL" in result.stdout


def test_a_resumed_distillation_raises_no_false_alarm(tmp_path, monkeypatch):
    tiny.teacher(tie_word_embeddings=True).save_pretrained(tmp_path / "teacher")
    tiny.tokenizer().save_pretrained(tmp_path / "teacher")
    run("convert", tmp_path / "teacher", tmp_path / "student", "--keep", 0.25, "--steps", 1)
    command = ("distill", tmp_path / "student", tmp_path / "out", "--tokens", "2K", "--sequence-length", 32)
    with mock.patch("hf_hybrid_gdn.cli.distill.save", side_effect=KeyboardInterrupt):
        run(*command)

    # Trainer would report the tied head as missing, and the share `--save-steps` as a changed option.
    logged = mock.Mock()
    monkeypatch.setattr("transformers.trainer.logger.warning", logged)
    monkeypatch.setattr("transformers.trainer_utils.logger.warning_once", logged)
    assert "Going on from" in run(*command).stderr
    assert "missing keys" not in str(logged.call_args_list) and "save_steps" not in str(logged.call_args_list)


@pytest.mark.thorough
def test_a_killed_distillation_goes_on_to_the_same_student(teacher_folder, tmp_path):
    run("convert", teacher_folder, tmp_path / "student", "--window", 8, "--steps", 1)
    (tmp_path / "text.txt").write_text("".join(f"Line {i} of the text. " for i in range(500)))
    options = ("--data", tmp_path / "text.txt", "--tokens", "2K", "--sequence-length", 32, "--save-steps", 4)
    result = run("distill", tmp_path / "student", tmp_path / "whole", *options)
    assert "'kl'" in result.stdout and "train_tokens_per_second" in result.stdout and "perplexity" in result.stdout
    assert {p.name for p in (tmp_path / "whole").iterdir()} == {p.name for p in (tmp_path / "student").iterdir()}

    command = ("distill", tmp_path / "student", tmp_path / "out", *options)
    arguments = [sys.executable, "-m", "hf_hybrid_gdn.cli", *map(str, command)]
    with subprocess.Popen(arguments, env=os.environ | {"OMP_NUM_THREADS": "1"}) as process:
        while process.poll() is None and not list(tmp_path.glob(".out.unfinished/*/checkpoint-8")):
            time.sleep(0.005)
        process.kill()
    assert "Going on from" in run(*command).stderr and not list(tmp_path.glob(".*"))
    resumed, whole = (AutoModelForCausalLM.from_pretrained(tmp_path / name) for name in ("out", "whole"))
    tiny.close(resumed.state_dict(), whole.state_dict(), 0)
    assert [(run["steps"], run["tokens"]) for run in resumed.conversion_report["distillation"]] == [(16, 2048)]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["distill", "TEACHER", "OUT"], "not a student"),
        (["distill", "absent/student", "OUT", "--tokens", "many"], "20M"),
        (["distill", "absent/student", "OUT", "--teacher-tokens", "many"], "20M"),
        (["distill", "absent/student", "OUT", "--stage", "logits"], "kl, align"),
        (["distill", "absent/student", "OUT", "--data", "absent.jsonl"], "no file"),
        (["distill", "absent/student", "OUT", "--report-to", "pigeon"], "not installed"),
        (["convert", "absent/teacher", "OUT", "--init", "best"], "taylor, taylor_only"),
        (["convert", "./absent", "OUT"], "no folder"),
        (["evaluate", "./absent"], "no folder"),
        (["export", "./absent", "OUT"], "no folder"),
    ],
)
def test_every_command_checks_its_options_before_any_download(teacher_folder, tmp_path, arguments, message):
    result = run(*({"TEACHER": teacher_folder, "OUT": tmp_path / "out"}.get(word, word) for word in arguments))
    assert result.exit_code == 1 and result.stderr.startswith("Error: ") and message in result.stderr
    assert list(tmp_path.iterdir()) == [teacher_folder]


def test_damaged_weights_are_a_message(teacher_folder, tmp_path):
    (teacher_folder / "model.safetensors").write_bytes(b"Half a download")
    assert "damaged" in run("convert", teacher_folder, tmp_path / "out").stderr


def test_a_diverged_student_is_not_saved(teacher_folder, tmp_path):
    run("convert", teacher_folder, tmp_path / "student", "--steps", 1)
    options = ("--tokens", 400, "--sequence-length", 32, "--learning-rate", 1e30)
    result = run("distill", tmp_path / "student", tmp_path / "out", *options)
    assert "diverged" in result.stderr and not (tmp_path / "out").exists()


@pytest.mark.parametrize("command", ["convert otu new", "evaluate otu", "distill otu new", "export otu new"])
def test_a_mistyped_folder_is_not_blamed_on_the_network_alone(command, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    result = CliRunner().invoke(app, command.split())
    assert result.exit_code == 1 and "There is no folder otu" in result.stderr
    assert not list(tmp_path.iterdir())
