"""Two real CPU processes under torchrun, against one."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
from accelerate.commands.config.config_args import load_config_from_file
from safetensors.torch import load_file

from tests import tiny
from tests.distill import two_ranks

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[2]


@pytest.fixture(scope="module")
def out(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    tiny.teacher().save_pretrained(folder / "teacher")
    tiny.tokenizer().save_pretrained(folder / "teacher")
    launch = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"]
    environment = os.environ | {"OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}
    command = [sys.executable, *launch, "--local-addr=127.0.0.1", "-m", "tests.distill.two_ranks", folder]
    subprocess.run(command, cwd=ROOT, env=environment, check=True, timeout=600)
    return folder


def weights(folder):
    (file,) = folder.glob("*model.safetensors")
    return load_file(file)


def test_ranks_divide_a_conversion_and_end_with_the_same_student(out):
    assert [(out / f"layers-{rank}").read_text() for rank in (0, 1)] == ["0 2", "1 3"]
    for rank in (0, 1):
        for name, options in (("converted", two_ranks.PURE), ("tokens", two_ranks.TOKENS)):
            tiny.close(load_file(out / f"{name}-{rank}.safetensors"), two_ranks.convert(**options).state_dict(), 0)


@pytest.mark.parametrize("case", two_ranks.CASES)
def test_two_ranks_make_the_update_of_one(out, tmp_path, case):
    two_ranks.train(tmp_path, 1, **two_ranks.CASES[case])
    expected = weights(tmp_path)
    for strategy in ("ddp", "fsdp"):
        found = weights(out / f"{strategy}-{case}")
        tiny.close({name: found[name] for name in expected}, expected, 2e-5)
        assert {file.name for file in (out / f"{strategy}-{case}").glob("*.py")} == {
            f.name for f in tmp_path.glob("*.py")
        }


def test_fsdp_resumes_to_the_same_weights(out):
    tiny.close(weights(out / "fsdp-resumed"), weights(out / "fsdp-whole"), 0)


def test_the_commands_run_on_two_ranks(out):
    tiny.close(weights(out / "fsdp-command"), weights(out / "ddp-command"), 1e-4)
    assert not weights(out / "ddp-command")["lm_head.weight"].equal(weights(out / "student")["lm_head.weight"])
    assert not list(out.glob(".*"))


@pytest.mark.parametrize(("name", "kind"), [("ddp", "MULTI_GPU"), ("fsdp2", "FSDP")])
def test_accelerate_reads_the_example_configs(name, kind):
    assert load_config_from_file(str(ROOT / f"examples/{name}.yaml")).distributed_type.value == kind
