"""What a user does in test_hub.py, in a process whose HF_ENDPOINT is the local Hub. It records what was printed."""

import json
import sys
import warnings
from pathlib import Path

from huggingface_hub import HfApi
from transformers import AutoModelForCausalLM
from typer.testing import CliRunner

from hf_hybrid_gdn import HybridGDNForCausalLM, Recipe
from hf_hybrid_gdn.cli import app
from tests.publish.local_hub import READER, WRITER

folder, printed = Path(sys.argv[1]), {}


def command(label, *arguments):
    result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    printed[label] = [result.exit_code, result.stderr]


student = HybridGDNForCausalLM.from_teacher("team/teacher", revision="v1", token=READER, recipe=Recipe(steps=2))
student.save_pretrained(folder / "student")
student.push_to_hub("me/pushed", token=WRITER, max_shard_size="50KB", tags=["first"])
AutoModelForCausalLM.from_pretrained(folder / "student").push_to_hub("pushed", token=WRITER, tags=["second"])
student.save_pretrained(folder / "saved", push_to_hub=True, token=WRITER)
HfApi(token=WRITER).upload_file(path_or_fileobj=b"My own words.", path_in_repo="README.md", repo_id="me/saved")
with warnings.catch_warnings(record=True) as caught:
    student.push_to_hub("me/saved", token=WRITER)
printed["edited"] = [str(warning.message) for warning in caught]

headwise = {"keep_heads": [(1, 0)], "window": 8, "recipe": Recipe(steps=2, sequence_length=64)}
student = HybridGDNForCausalLM.from_teacher("team/teacher", revision="v1", token=READER, **headwise)
student.save_pretrained(folder / "headwise")
student.push_to_hub("me/memory", token=WRITER, memory_only=True)
AutoModelForCausalLM.from_pretrained("me/memory", token=READER).save_pretrained(folder / "rejoined")
try:
    student = HybridGDNForCausalLM.from_teacher(folder / "teacher", **headwise)
    student.push_to_hub("me/orphan", token=WRITER, memory_only=True)
except ValueError as error:
    printed["orphan"] = str(error)

quickly = ("--steps", 2, "--token", WRITER)
command("local", "convert", folder / "teacher", folder / "local", "--push", "team/local", "--private", *quickly)
command("failed", "convert", "team/teacher", folder / "failed", "--revision", "v1", "--push", "me/full", *quickly)
command("retried", "push", folder / "failed", "me/retried", "--token", WRITER)
command("replaced", "push", folder / "failed", "me/retried", "--token", WRITER, "--overwrite")
for label, options in {
    "no token": ("me/new",),
    "wrong token": ("me/new", "--token", "hf_wrong"),
    "read token": ("me/new", "--token", READER),
    "no right": ("me/pushed", "--token", READER, "--overwrite"),
    "other owner": ("them/new", "--token", WRITER),
    "bad name": ("me/new model", "--token", WRITER),
    "taken": ("pushed", "--token", WRITER),
}.items():
    command(label, "convert", "absent/teacher", folder / "never", "--push", *options)
(folder / "printed.json").write_text(json.dumps(printed))
