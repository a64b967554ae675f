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
@pytest.mark.parametrize(
    ("family", "heads", "ranks"),
    [
        ("cohere", 1, {"tensor_parallel_size": 2, "pipeline_parallel_size": 2}),
        pytest.param("olmo2", 4, {"tensor_parallel_size": 2}, marks=pytest.mark.thorough),
        pytest.param("phi3", 4, {"tensor_parallel_size": 2}, marks=pytest.mark.thorough),
        pytest.param("llama", 4, {"data_parallel_size": 2}, marks=pytest.mark.thorough),
    ],
)
def test_the_server_answers_as_transformers_does_on_several_ranks(family, heads, ranks, tmp_path):
    student, folder = engine.saved_student(tmp_path, family, num_key_value_heads=heads)
    adapter, adapted = engine.teachers_adapter(tmp_path, student, 1)
    command = [sys.executable, "-m", "vllm.entrypoints.cli.main", "serve", folder, "--host", "127.0.0.1"]
    command += flags(engine.OPTIONS | ranks | {"enable_lora": True, "lora_modules": f"adapted={adapter}"})
    environment = engine.ENVIRONMENT | {"TORCHDYNAMO_DISABLE": "1", "VLLM_ENABLE_V1_MULTIPROCESSING": "1"}
    models = {folder: student, "adapted": adapted}

    def error(name, request):
        prompt = request["prompt_token_ids"]
        options = {"temperature": 0, "max_tokens": 8, "logprobs": 0}
        extra = {"return_token_ids": True, "ignore_eos": True}
        (choice,) = client.completions.create(model=name, prompt=prompt, extra_body=extra, **options).choices
        return engine.logprob_error(models[name], prompt, choice.token_ids, choice.logprobs.token_logprobs)

    with client_of(command, tmp_path / "log", environment) as client, ThreadPoolExecutor(4) as pool:
        errors = list(pool.map(error, [*models] * 2, engine.prompts(250, 60, 3, 40)))
        assert max(errors) < engine.TOLERANCE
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
