import gc
import os

import pytest
import torch
from huggingface_hub.utils import _cache_assets

from hf_hybrid_gdn.publish import plots
from tests import tiny

# Tiny models gain nothing from threads, here or in the processes that tests start.
os.environ["OMP_NUM_THREADS"] = "1"
torch.set_num_threads(1)


def pytest_addoption(parser):
    parser.addoption("--no-skips", action="store_true", help="Count a skipped test or file as failed.")


def pytest_runtest_setup(item):
    needs_gpu = item.get_closest_marker("gpu") or (
        item.get_closest_marker("kernels") and not os.getenv("TRITON_INTERPRET")
    )
    if needs_gpu and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")


def fail_if_skipped(report, config):
    if report.skipped and config.getoption("--no-skips"):
        report.outcome, report.longrepr = "failed", report.longrepr[-1]
    return report


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    return fail_if_skipped((yield), item.config)


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector):
    return fail_if_skipped((yield), collector.config)


def pytest_itemcollected(item):
    if item.get_closest_marker("thorough"):
        item.add_marker(pytest.mark.slow)


def pytest_collection_finish():
    # Trainer collects garbage at each start, which would walk all the imported libraries every time.
    gc.freeze()


@pytest.fixture(params=[None, 5], ids=["pure", "window"])
def window(request):
    return request.param


# No new student is of these kinds. In CI, test_released.py holds the stored ones to their logits.
FORMAT_2 = [pytest.param(name, marks=pytest.mark.thorough) for name in ("window", "heads")]


@pytest.fixture(params=["pure", *FORMAT_2, "tokens"])
def kind(request):
    """The options that make each kind of student that can be loaded, for `tiny.hybrid` and `families.of_kind`."""
    return tiny.STUDENTS[request.param]


@pytest.fixture(params=["pure", "tokens"])
def method(request):
    """The options for each way to convert, for `from_teacher`."""
    return tiny.STUDENTS[request.param]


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


@pytest.fixture
def replays(monkeypatch):
    calls, replay = [], torch.cuda.CUDAGraph.replay
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda graph: calls.append(replay(graph)))
    return calls


@pytest.fixture(scope="session", autouse=True)
def own_cache_of_fingerprints(tmp_path_factory):
    """For this process, which has read the variable already, and for those that it starts."""
    os.environ["HF_ASSETS_CACHE"] = _cache_assets.HF_ASSETS_CACHE = str(tmp_path_factory.mktemp("assets"))


@pytest.fixture(autouse=True)
def plots_only_where_cards_are_tested(request, monkeypatch):
    """Drawing them takes longer than converting a tiny teacher."""
    if request.path.parent.name != "publish":
        monkeypatch.setattr(plots, "as_png", lambda *_: b"")
