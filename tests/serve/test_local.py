"""`hybrid-gdn serve`, through the `openai` client."""

import socket
import sys

import pytest
from peft import get_peft_model
from typer.testing import CliRunner

from hf_hybrid_gdn import HybridGDNForCausalLM, lora_config
from hf_hybrid_gdn.cli import app
from tests import tiny
from tests.serve.servers import client_of, free_port

MESSAGES = [{"role": "user", "content": "What is the capital of France?"}]


@pytest.fixture
def folder(tmp_path):
    student = tiny.hybrid(window=5, keep_tokens=0.4)
    # Letters alone, so that a reply can be compared as text.
    letters = tiny.tokenizer().convert_tokens_to_ids(list("abcdefghijklmnopqrstuvwxyz"))
    student.lm_head.weight.data[[token for token in range(tiny.VOCAB) if token not in letters]] = 0
    student.teacher_tokenizer = tiny.tokenizer()
    student.save_pretrained(tmp_path / "student")
    return tmp_path / "student"


def reply(model):
    tokenizer = tiny.tokenizer()
    prompt = tokenizer.apply_chat_template(MESSAGES, add_generation_prompt=True, return_tensors="pt")
    return tokenizer.decode(model.generate(**prompt, max_new_tokens=12, do_sample=False)[0, -12:])


@pytest.mark.slow
@pytest.mark.parametrize("adapter", [pytest.param(False, marks=pytest.mark.thorough), True])
def test_it_answers_as_generate_does_whole_and_streamed(adapter, folder, tmp_path):
    model = HybridGDNForCausalLM.from_pretrained(folder)
    if adapter:
        before, folder = reply(model), tmp_path / "adapter"
        model = get_peft_model(model, lora_config(r=2, init_lora_weights=False))
        model.save_pretrained(folder)
        assert reply(model) != before
    command = [sys.executable, "-m", "hf_hybrid_gdn.cli", "serve", str(folder)]
    chat = {"model": str(folder), "messages": MESSAGES, "max_tokens": 12, "temperature": 0}
    with client_of(command, tmp_path / "log") as client:
        assert client.chat.completions.create(**chat).choices[0].message.content == reply(model)
        pieces = [chunk.choices[0].delta.content for chunk in client.chat.completions.create(stream=True, **chat)]
        assert "".join(filter(None, pieces)) == reply(model)
    assert "Listening on http://127.0.0.1:" in (tmp_path / "log").read_text()


def test_a_busy_port_is_reported_before_the_folder_is_read(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        result = CliRunner().invoke(app, ["serve", str(tmp_path), "--port", str(taken.getsockname()[1])])
    assert result.exit_code == 1 and "already in use" in result.stderr and "another --port" in result.stderr


@pytest.mark.parametrize(
    ("damaged", "message"), [("model.safetensors", "damaged"), ("config.json", "not a valid JSON")]
)
def test_a_damaged_folder_gives_one_message(damaged, message, folder):
    (folder / damaged).write_bytes((folder / damaged).read_bytes()[:300])
    result = CliRunner().invoke(app, ["serve", str(folder), "--port", str(free_port())])
    assert result.exit_code == 1 and result.stderr.count("\n") == 1 and message in result.stderr
