"""Every route of saving and loading gives the same model and tokenizer, or refuses."""

import json
import multiprocessing
import resource
import signal
from pathlib import Path

import httpx2
import pytest
from huggingface_hub import file_download
from huggingface_hub.errors import HfHubHTTPError
from peft import AutoPeftModelForCausalLM, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer

from hf_hybrid_gdn import HybridGDNForCausalLM, lora_config, plan
from hf_hybrid_gdn.model.checkpoint.files import optional_file
from hf_hybrid_gdn.utils.loading import load_merged_student
from tests import families, tiny

LOADERS = [AutoModelForCausalLM.from_pretrained, HybridGDNForCausalLM.from_pretrained]


@pytest.fixture
def student(teacher_folder):
    return families.student(teacher_folder, keep_tokens=0.4, window=6)


@pytest.mark.parametrize("memory_only", [False, True])
def test_an_adapter_is_applied_by_every_loader(student, memory_only, tmp_path):
    student.save_pretrained(tmp_path / "student", memory_only=memory_only)
    base, ids = AutoModelForCausalLM.from_pretrained(tmp_path / "student"), tiny.tokens(1, 6)
    adapted = get_peft_model(base, lora_config(r=2, init_lora_weights=False)).eval()
    adapted.save_pretrained(tmp_path / "adapter")
    expected = adapted(ids).logits
    assert (expected - student(ids).logits).abs().max() > 0.1
    for load in (*LOADERS, AutoPeftModelForCausalLM.from_pretrained, load_merged_student):
        tiny.close(load(str(tmp_path / "adapter")).eval()(ids).logits, expected)


@pytest.mark.parametrize("first", [False, True])
def test_a_student_that_is_saved_again_keeps_its_tokenizer(student, first, tmp_path):
    student.save_pretrained(tmp_path / "first", memory_only=first)
    for load, second in zip(LOADERS, (False, True), strict=True):
        load(tmp_path / "first").save_pretrained(tmp_path / str(second), memory_only=second)
        found = AutoTokenizer.from_pretrained(tmp_path / str(second))
        assert (found.get_vocab(), found.chat_template) == (
            tiny.tokenizer().get_vocab(),
            tiny.tokenizer().chat_template,
        )


def test_a_tokenizer_that_the_user_saved_there_stays(student, tmp_path):
    student.save_pretrained(tmp_path / "first")
    changed = tiny.tokenizer()
    changed.add_tokens(["<mine>"])
    changed.save_pretrained(tmp_path / "second")
    AutoModelForCausalLM.from_pretrained(tmp_path / "first").save_pretrained(tmp_path / "second")
    assert "<mine>" in AutoTokenizer.from_pretrained(tmp_path / "second").get_vocab()


def test_a_failed_download_is_not_a_missing_file(monkeypatch, tmp_path):
    def fail_with(error):
        def fetch(*args, **kwargs):
            raise error

        monkeypatch.setattr(file_download, "get_hf_file_metadata", fetch)
        monkeypatch.setattr(file_download.constants, "HF_HUB_OFFLINE", False)

    response = httpx2.Response(503, request=httpx2.Request("HEAD", "http://127.0.0.1"))
    fail_with(HfHubHTTPError("Service unavailable.", response=response))
    with pytest.raises(OSError, match=r"memory.safetensors of me/student failed: Service unavailable"):
        optional_file("me/student", "memory.safetensors", {"cache_dir": tmp_path})
    assert optional_file("me/student", "memory.safetensors", {"cache_dir": tmp_path, "local_files_only": True}) is None


def refuse_under_caps(load, folder, message):
    """In a child that has 1 GB more than it was forked with, and 20 s of processor time."""
    pages = int(Path("/proc/self/statm").read_text().split()[0])
    resource.setrlimit(resource.RLIMIT_AS, (pages * resource.getpagesize() + 2**30,) * 2)
    signal.setitimer(signal.ITIMER_PROF, 20)
    with pytest.raises(ValueError, match=message):
        load(folder)


@pytest.mark.skipif(not Path("/proc/self/statm").exists(), reason="reads the size of a Linux process")
@pytest.mark.parametrize(
    ("whose", "field", "value", "message"),
    [
        ("student", "window", 10**12, "window="),
        ("student", "window_sinks", 10**9, "window_sinks="),
        ("student", "conv_kernel_size", 10**9, "conv_kernel_size="),
        ("student", "num_hidden_layers", 10**10, "num_hidden_layers="),
        ("teacher", "num_hidden_layers", 10**10, "num_hidden_layers="),
        ("teacher", "head_dim", 10**10, "head_dim="),
        ("teacher", "nested", "[" * 100_000 + "]" * 100_000, "RecursionError"),
        ("teacher", "long", f'"{"a" * 17_000_000}"', "16,000,000 bytes"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_an_absurd_configuration_is_refused_at_once(whose, field, value, message, tmp_path):
    model = tiny.hybrid(window=5) if whose == "student" else tiny.teacher()
    fields = {name: each for name, each in model.config.to_dict().items() if name != field}
    (tmp_path / "config.json").write_text(f'{json.dumps(fields)[:-1]}, "{field}": {value}}}')
    load = AutoModelForCausalLM.from_pretrained if whose == "student" else plan
    child = multiprocessing.get_context("fork").Process(target=refuse_under_caps, args=(load, tmp_path, message))
    child.start()
    child.join()
    assert child.exitcode == 0
