"""`vllm serve` on a saved student, in processes of its own."""

import importlib.util
import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.serve import engine
from tests.serve.servers import client_of

if importlib.util.find_spec("vllm") is None:
    pytest.skip("needs vLLM", allow_module_level=True)
pytestmark = pytest.mark.filterwarnings("ignore:The calibration text")


def flags(options):
    for name, value in options.items():
        if value is not False:
            yield f"--{name.replace('_', '-')}"
        if not isinstance(value, bool):
            yield json.dumps(value) if isinstance(value, dict) else str(value)


@pytest.mark.skipif(engine.ON_GPU, reason="needs a device for each rank, which CPU processes stand for")
@pytest.mark.parametrize("parallel", ["pipeline_parallel_size", "data_parallel_size"])
def test_the_server_answers_as_transformers_does_on_two_ranks(parallel, tmp_path):
    student, folder = engine.saved_student(tmp_path)
    command = [sys.executable, "-m", "vllm.entrypoints.cli.main", "serve", folder, "--host", "127.0.0.1"]
    command += flags(engine.OPTIONS | {parallel: 2})
    environment = engine.ENVIRONMENT | {"TORCHDYNAMO_DISABLE": "1", "VLLM_ENABLE_V1_MULTIPROCESSING": "1"}

    def error(request):
        prompt = request["prompt_token_ids"]
        options = {"temperature": 0, "max_tokens": 12, "logprobs": 0}
        extra = {"return_token_ids": True, "ignore_eos": True}
        (choice,) = client.completions.create(model=folder, prompt=prompt, extra_body=extra, **options).choices
        return engine.logprob_error(student, prompt, choice.token_ids, choice.logprobs.token_logprobs)

    with client_of(command, tmp_path / "log", environment) as client, ThreadPoolExecutor(4) as pool:
        assert all(each < engine.TOLERANCE for each in pool.map(error, engine.prompts(250, 3, 40, 60)))
        chat = {"model": folder, "messages": [{"role": "user", "content": "Hello"}], "max_tokens": 8, "temperature": 0}
        pieces = [chunk.choices[0].delta.content for chunk in client.chat.completions.create(stream=True, **chat)]
        assert "".join(filter(None, pieces)) == client.chat.completions.create(**chat).choices[0].message.content


def test_other_models_import_nothing_of_the_package():
    program = (
        "import sys; from vllm import ModelRegistry, plugins; plugins.load_general_plugins(); "
        "print('HybridGDNForCausalLM' in ModelRegistry.get_supported_archs(), 'hf_hybrid_gdn' in sys.modules)"
    )
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True)
    assert result.stdout.split()[-2:] == ["True", "False"]
