"""The real huggingface_hub client, against a Hub of our own."""

import json
import os
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
from huggingface_hub import ModelCard
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from tests import tiny
from tests.publish.local_hub import READER, WRITER, LocalHub

pytestmark = pytest.mark.slow

WITHOUT_THE_PACKAGE = """
import sys
sys.modules["hf_hybrid_gdn"] = None
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM, AutoTokenizer

options = {"trust_remote_code": True, "token": sys.argv[1]}
model = AutoModelForCausalLM.from_pretrained("me/pushed", **options)
inputs = AutoTokenizer.from_pretrained("me/pushed", **options)("Hello there", return_tensors="pt")
assert model.generation_config.temperature == 0.3 and model.conversion_report["seed"] == 0
save_file({"ids": inputs.input_ids, "logits": model(inputs.input_ids).logits}, sys.argv[2])
"""


@pytest.fixture(scope="module")
def world(tmp_path_factory):
    folder, hub = tmp_path_factory.mktemp("hub"), LocalHub()
    for revision, seed in (("main", 1), ("v1", 0)):
        teacher = tiny.teacher(seed=seed)
        teacher.generation_config.update(do_sample=True, temperature=0.3)
        teacher.save_pretrained(folder / "teacher")
        tiny.tokenizer().save_pretrained(folder / "teacher")
        (folder / "teacher/README.md").write_text(f"---\nlicense: {'mit' if seed else 'apache-2.0'}\n---\n")
        hub.commit("team/teacher", {path.name: path.read_bytes() for path in (folder / "teacher").iterdir()}, revision)

    def python(home, *arguments):
        environment = {name: value for name, value in os.environ.items() if not name.startswith(("HF_", "HUGGING"))}
        environment |= {"HF_ENDPOINT": hub.url, "HF_HOME": str(folder / home), "HF_HUB_DISABLE_TELEMETRY": "1"}
        environment |= {"NO_PROXY": "127.0.0.1", "no_proxy": "127.0.0.1", "OMP_NUM_THREADS": "1"}
        subprocess.run([sys.executable, *arguments], env=environment, cwd=Path(__file__).parents[2], check=True)

    python("maker", "-m", "tests.publish.hub_user", folder)
    yield SimpleNamespace(
        hub=hub, folder=folder, python=python, printed=json.loads((folder / "printed.json").read_text())
    )
    hub.shutdown()


def test_a_pushed_student_loads_by_id_without_the_package(world):
    world.python("reader", "-c", WITHOUT_THE_PACKAGE, READER, world.folder / "found.safetensors")
    found = load_file(world.folder / "found.safetensors")
    tiny.close(found["logits"], AutoModelForCausalLM.from_pretrained(world.folder / "student")(found["ids"]).logits)


def test_everything_is_uploaded_and_old_shards_are_removed(world):
    saved = {path.name for path in (world.folder / "student").iterdir()}
    assert {"README.md", "layers.png", "conversion_report.json", "tokenizer.json", "modeling_hybrid_gdn.py"} < saved
    assert all(set(world.hub.files(repo)) == saved for repo in ("me/pushed", "me/saved", "me/retried", "team/local"))
    card = ModelCard(world.hub.files("me/pushed")["README.md"].decode())
    assert 'from_pretrained("me/pushed", trust' in card.text and card.data.tags[-1] == "second"


def test_the_teachers_revision_is_used_and_recorded(world):
    student, commit = (
        AutoModelForCausalLM.from_pretrained(world.folder / "student"),
        world.hub.refs["team/teacher"]["v1"],
    )
    assert student.lm_head.weight.equal(tiny.teacher(seed=0).lm_head.weight)
    assert student.conversion_report["teacher"] == {"id": "team/teacher", "commit": commit, "license": "apache-2.0"}
    card = ModelCard.load(world.folder / "student/README.md")
    assert (card.data.base_model, card.data.license) == ("team/teacher", "apache-2.0")
    assert student.config.teacher_revision == commit and commit in card.text


def test_a_pushed_memory_loads_on_the_teachers_recorded_commit(world):
    assert [name for name in world.hub.files("me/memory") if name.endswith(".safetensors")] == ["memory.safetensors"]
    whole, rejoined = (load_file(world.folder / name / "model.safetensors") for name in ("headwise", "rejoined"))
    tiny.close(rejoined, whole, 0)
    assert (world.folder / "rejoined/tokenizer_config.json").exists()
    assert "folder" in world.printed["orphan"]


def test_nothing_private_is_uploaded(world):
    assert world.printed["local"][0] == 0 and world.hub.created["team/local"]["visibility"] == "private"
    everything = b"".join(data for files in world.hub.commits.values() for data in files.values())
    assert not any(secret.encode() in everything for secret in (str(world.folder), READER, WRITER))


def test_a_card_edited_on_the_hub_is_kept(world):
    assert world.hub.files("me/saved")["README.md"] == b"My own words." and "was edited" in world.printed["edited"][0]


def test_a_failed_upload_leaves_the_student_whole(world):
    status, message = world.printed["failed"]
    assert status == 1 and "Storage limit reached" in message and "hybrid-gdn push" in message
    assert world.hub.files("me/full") == {} and world.printed["retried"][0] == world.printed["replaced"][0] == 0
    assert "evaluation" in AutoModelForCausalLM.from_pretrained(world.folder / "failed").conversion_report


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        ("no token", "hf auth login"),
        ("wrong token", "refused your token"),
        ("read token", "may only read"),
        ("no right", "refused your token"),
        ("other owner", "only under me, team"),
        ("bad name", "alphanumeric"),
        ("taken", "me/pushed already holds a model"),
    ],
)
def test_the_destination_is_checked_before_the_teacher_is_fetched(world, mistake, message):
    status, printed = world.printed[mistake]
    assert status == 1 and printed.startswith("Error: ") and message in printed and "me/new" not in world.hub.refs
