"""A broken result is never a success, a failure names its cause, and the same command then finishes the job."""

import json
import multiprocessing
import os
import shutil
import signal
import subprocess
import sys
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file, save_file

from hf_hybrid_gdn import Evaluation, HybridDistillationTrainer
from hf_hybrid_gdn.cli import comparison, finish
from hf_hybrid_gdn.model.checkpoint.atomic import staged
from hf_hybrid_gdn.utils.outputs import check_free, new_output
from tests.cli.test_cli import run
from tests.distill import runs

pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.fixture
def student(teacher_folder, tmp_path):
    runs.student(teacher=teacher_folder).save_pretrained(tmp_path / "student")
    return tmp_path / "student"


@pytest.fixture
def distill(student, tmp_path):
    (tmp_path / "text.txt").write_text("".join(f"Line {number} of the text. " for number in range(300)))
    sizes = ("--tokens", 256, "--batch-size", 1, "--sequence-length", 16, "--save-steps", 4)
    return "distill", student, tmp_path / "out", "--data", tmp_path / "text.txt", *sizes


@pytest.fixture(autouse=True)
def short_evaluation(monkeypatch):
    monkeypatch.setattr(comparison, "_CPU_EFFORT", {"tokens": 64, "trials": 0, "chats": 0, "by_position": False})


def failure(*command):
    result = run(*command)
    assert result.exit_code == 1
    return result.stderr


def stopped(command, target, name):
    """Runs the command until it has called the function `name`."""
    function = getattr(target, name)

    def interrupted(*args, **kwargs):
        function(*args, **kwargs)
        raise KeyboardInterrupt

    with mock.patch.object(target, name, interrupted):
        assert run(*command).exit_code


@pytest.mark.parametrize("command", ["export", "distill", "evaluate"])
def test_a_student_with_missing_tensors_is_refused(student, tmp_path, command):
    weights = {name: x.clone() for name, x in load_file(student / "model.safetensors").items() if "a_proj" not in name}
    save_file(weights, student / "model.safetensors", {"format": "pt"})
    assert "lacks model.layers.0.linear_attn.a_proj" in failure(
        command, student, *[tmp_path / "out"] * (command != "evaluate")
    )
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda config: [1], "config.json"),
        (lambda config: config | {"vocab_size": 300}, "config.json asks for [300, 32]"),
        (lambda config: config | {"rope_parameters": {"rope_type": "nope", "rope_theta": 1e4}}, "nope"),
    ],
)
def test_a_malformed_config_is_named(teacher_folder, tmp_path, change, message):
    path = teacher_folder / "config.json"
    path.write_text(json.dumps(change(json.loads(path.read_text()))))
    assert message in failure("convert", teacher_folder, tmp_path / "out")


def test_what_is_not_a_whole_model_is_called_by_its_name(teacher_folder, student, tmp_path):
    (tmp_path / "lora").mkdir()
    (tmp_path / "lora/adapter_config.json").write_text("{}")
    assert "is a peft adapter" in failure("convert", tmp_path / "lora", tmp_path / "out")
    (tmp_path / "model.gguf").write_bytes(b"GGUF\3\0\0\0")
    assert "GGUF" in failure("convert", tmp_path / "model.gguf", tmp_path / "out")
    os.truncate(student / "conversion_report.json", 20)
    assert "conversion_report.json is damaged" in failure("export", student, tmp_path / "out")
    os.truncate(teacher_folder / "tokenizer.json", 500)
    assert "tokenizer of" in failure("convert", teacher_folder, tmp_path / "out")


def test_converting_nothing_warns_and_is_not_pushed(teacher_folder, tmp_path, monkeypatch):
    monkeypatch.setattr("hf_hybrid_gdn.cli.convert.check_destination", mock.Mock())
    monkeypatch.setattr(finish, "push_folder", pushed := mock.Mock())
    with pytest.warns(UserWarning, match="Nothing is converted"):
        runs.student(keep=1.0)
    assert "not pushed" in failure("convert", teacher_folder, tmp_path / "out", "--keep", 1, "--push", "me/student")
    pushed.assert_not_called()


@pytest.mark.parametrize(("rate", "message"), [(1e30, "diverged by step 4"), (100, "not finite"), (0, "changed no")])
def test_a_run_that_blows_up_or_stands_still_saves_no_student(distill, tmp_path, rate, message):
    shown = failure(*distill, "--learning-rate", rate)
    assert message in shown and "same command" not in shown and not (tmp_path / "out").exists()


def test_a_memory_that_no_token_reaches_is_not_trained(tmp_path):
    trainer = runs.trainer(
        runs.student(window=32), tmp_path, ["text " * 99], mixers_only=True, sequence_length=32, max_steps=2
    )
    with pytest.raises(ValueError, match="leaves the window"):
        trainer.train()


@pytest.mark.parametrize("command", ["convert", "distill"])
def test_a_stop_in_the_closing_evaluation_is_made_good(teacher_folder, distill, tmp_path, command):
    words = distill if command == "distill" else ("convert", teacher_folder, tmp_path / "out", "--init", "copy")
    stopped(words, comparison, "load_language_model")
    assert "Not measured" in (tmp_path / "out/README.md").read_text()
    assert "already exists" in failure(*words, "--seed", 1)
    assert run(*words).exit_code == 0
    assert "Perplexity is" in (tmp_path / "out/README.md").read_text() and not list(tmp_path.glob(".*"))
    assert "already exists" in failure(*words)


def test_a_damaged_checkpoint_is_passed_over(distill, tmp_path):
    stopped(distill, HybridDistillationTrainer, "train")
    next(tmp_path.glob(".out.unfinished/*/checkpoint-16/optimizer.pt")).write_bytes(b"")
    result = run(*distill)
    assert result.exit_code == 0 and "checkpoint-12." in result.stderr


def test_a_run_on_changed_text_of_the_same_size_starts_anew(distill, tmp_path):
    stopped(distill, HybridDistillationTrainer, "_save_checkpoint")
    (tmp_path / "text.txt").write_text((tmp_path / "text.txt").read_text().replace("Line", "Item"))
    result = run(*distill)
    assert result.exit_code == 0 and "Going on" not in result.stderr
    tokens = (tmp_path / "text.txt").stat().st_size
    assert f"Read 1 document of {tokens:,} tokens from" in result.stderr and "begins 'Item 0 of" in result.stderr


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs a device that is always full")
def test_a_full_disk_is_named(distill, monkeypatch):
    save = torch.save
    monkeypatch.setattr(
        torch, "save", lambda value, path: save(value, "/dev/full" if "optimizer" in str(path) else path)
    )
    assert "disk may be full" in failure(*distill)


def test_a_teachers_odd_generation_settings_survive_training(distill, student, tmp_path):
    (student / "generation_config.json").write_text('{"eos_token_id": 0, "temperature": 0.9}')
    assert run(*distill).exit_code == 0
    assert json.loads((tmp_path / "out/generation_config.json").read_text())["temperature"] == 0.9


def test_an_empty_folder_stays_the_same_folder(tmp_path):
    (tmp_path / "out").mkdir(0o700)
    before = (tmp_path / "out").stat()
    with new_output(tmp_path / "out", folder=True) as folder:
        folder.mkdir()
        (folder / "config.json").touch()
    assert os.path.samestat((tmp_path / "out").stat(), before) and os.listdir(tmp_path / "out") == ["config.json"]


def test_what_a_killed_writer_left_is_removed_and_a_live_ones_is_not(tmp_path):
    program = (
        "import os, pathlib, runpy, sys\n"
        "with runpy.run_path(sys.argv[1])['staged'](pathlib.Path(sys.argv[2]), False) as file:\n"
        "    file.touch(), os.kill(os.getpid(), 9)"
    )
    command = [sys.executable, "-c", program, sys.modules[staged.__module__].__file__, tmp_path / "out"]
    with new_output(tmp_path / "out", folder=False) as live:
        live.write_text("whole")
        assert subprocess.run(command).returncode == -signal.SIGKILL and len(os.listdir(tmp_path)) == 2
    assert (tmp_path / "out").read_text() == "whole"
    (tmp_path / "out").unlink()
    with new_output(tmp_path / "out", folder=False) as file:
        file.touch()
    assert os.listdir(tmp_path) == ["out"]


@pytest.mark.parametrize("moved", [0, 1, 2])
@pytest.mark.parametrize("stop", [signal.SIGKILL, signal.SIGINT])
def test_a_stop_while_an_empty_folder_is_filled_does_not_block_the_rerun(moved, stop, tmp_path):
    out, names = tmp_path / "out", ["a", "b", "config.json"]
    out.mkdir()

    def write():
        check_free(out, folder=True)
        with new_output(out, folder=True) as folder:
            folder.mkdir()
            for name in names:
                (folder / name).write_text(name)

    def write_until_stopped():
        move = shutil.move

        def stopping_move(entry, to):
            if to == out and len(os.listdir(out)) == moved:
                signal.raise_signal(stop)
            move(entry, to)

        signal.signal(signal.SIGINT, signal.default_int_handler)
        with mock.patch("shutil.move", stopping_move):
            write()

    child = multiprocessing.get_context("fork").Process(target=write_until_stopped)
    child.start()
    child.join()
    assert child.exitcode and not (out / "config.json").exists()
    write()
    assert sorted(os.listdir(out)) == names and os.listdir(tmp_path) == ["out"]


@pytest.mark.parametrize(("text", "message"), [("empty.txt", "no text in"), ("*.txt", "its calibration text")])
def test_text_that_the_closing_evaluation_would_refuse_is_refused_first(teacher_folder, tmp_path, text, message):
    (tmp_path / "empty.txt").touch()
    (tmp_path / "mine.txt").write_text("Some words. " * 100)
    options = "--calibration", tmp_path / "mine.txt", "--text", tmp_path / text
    assert message in failure("convert", teacher_folder, tmp_path / "out", *options)
    assert not (tmp_path / "out").exists()


def test_a_teachers_generation_settings_do_not_fail_the_closing_evaluation(teacher_folder, tmp_path, monkeypatch):
    monkeypatch.setitem(comparison._CPU_EFFORT, "chats", 1)
    monkeypatch.setitem(comparison._CPU_EFFORT, "prompts", ["Hello"])
    monkeypatch.setitem(comparison._CPU_EFFORT, "answer_tokens", 2)
    settings = {"do_sample": True, "num_return_sequences": 2, "return_dict_in_generate": True}
    (teacher_folder / "generation_config.json").write_text(json.dumps(settings))
    assert run("convert", teacher_folder, tmp_path / "out", "--init", "copy", "--keep", "0,").exit_code == 0


def test_a_student_whose_recall_collapsed_is_not_pushed(distill, tmp_path, monkeypatch):
    monkeypatch.setattr("hf_hybrid_gdn.cli.distill.check_destination", mock.Mock())
    monkeypatch.setattr(finish, "push_folder", pushed := mock.Mock())
    with mock.patch.object(Evaluation, "recall_losses", lambda self: iter(["Recall has collapsed."])):
        assert "collapsed. So it was not pushed" in failure(*distill, "--push", "me/student")
    pushed.assert_not_called()
    assert run(*distill, "--push", "me/student").exit_code == 0
    pushed.assert_called_once()


def test_a_saved_student_is_not_taken_for_that_of_changed_text(distill, tmp_path):
    stopped(distill, comparison, "load_language_model")
    (tmp_path / "text.txt").write_text("Other words. " * 300)
    assert "already exists" in failure(*distill)


def test_a_run_of_one_step_trains_and_a_row_beyond_the_context_is_refused(distill):
    assert "context is 512" in failure(*distill, "--sequence-length", 10**9)
    assert run(*distill, "--tokens", 16).exit_code == 0


def test_a_teacher_that_has_gone_is_reported_with_the_cause(distill, teacher_folder):
    shutil.rmtree(teacher_folder)
    assert f"There is no folder {teacher_folder}" in failure(*distill)


def test_control_characters_in_users_files_do_not_reach_the_terminal(teacher_folder, tmp_path):
    clear, options = "\x1b[2J\x9b2J", ("--trials", 0, "--tokens", 64)
    (tmp_path / f"a{clear}.txt").write_text("hello there " * 20)
    (tmp_path / f"b{clear}.jsonl").write_text("{")
    (teacher_folder / "chat_template.jinja").write_text("{{ raise_exception('no" + clear + "') }}")
    for more in (["--text", tmp_path / "*.txt", "--chats", 0], ["--text", tmp_path / "*.jsonl"], []):
        shown = run("evaluate", teacher_folder, *options, *more).output
        assert r"\x1b[2J\x9b2J" in shown and "\x9b" not in shown
