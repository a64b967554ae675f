import gc
import os

import pytest
import torch

from tests import tiny

# Tiny models gain nothing from threads, here or in the processes that tests start.
os.environ["OMP_NUM_THREADS"] = "1"
torch.set_num_threads(1)


def pytest_collection_finish():
    # Trainer collects garbage at each start, which would walk all the imported libraries every time.
    gc.freeze()


@pytest.fixture(params=[None, 5], ids=["pure", "window"])
def window(request):
    return request.param


@pytest.fixture(params=["pure", "window", "heads"])
def kind(request):
    """The options that make each kind of student, for `from_teacher` and for `tiny.hybrid`."""
    return {"pure": {}, "window": {"window": 5}, "heads": {"window": 5, "keep_heads": 0.4}}[request.param]


@pytest.fixture
def model(kind):
    return tiny.hybrid(**kind)


@pytest.fixture
def teacher_folder(tmp_path):
    folder = tmp_path / "teacher"
    teacher = tiny.teacher()
    teacher.generation_config.update(do_sample=True, temperature=0.3)
    teacher.save_pretrained(folder)
    tiny.tokenizer().save_pretrained(folder)
    return folder
