"""lm-evaluation-harness, unpatched, on local tasks."""

import json
import os
import subprocess
import sys

import pytest
import torch
import yaml

from tests import tiny

pytestmark = pytest.mark.thorough

ROWS = [
    {"question": "Why " * n + "so?", "choices": ["yes", "certainly not"], "answer": n % 2} for n in (1, 30, 4, 11, 2)
]
TASKS = {
    "choose": {"output_type": "multiple_choice", "doc_to_choice": "choices", "metric_list": [{"metric": "acc"}]},
    "write": {
        "output_type": "generate_until",
        "generation_kwargs": {"until": ["<end>"], "max_gen_toks": 12, "do_sample": False},
        "metric_list": [{"metric": "exact_match", "aggregation": "mean", "higher_is_better": True}],
    },
}
# The harness's own command, once for each model and batch size, where the package cannot be imported.
HARNESS = """
import sys
sys.modules["hf_hybrid_gdn"] = None
from lm_eval.__main__ import cli_evaluate
for name, size in (("pure", 1), ("pure", 4), ("window", 4)):
    sys.argv = (
        f"lm_eval --model hf --model_args pretrained={name},trust_remote_code=True --device cpu --batch_size {size} "
        f"--include_path tasks --tasks choose,write --log_samples --output_path {name}-{size}"
    ).split()
    cli_evaluate()
"""
MODELS = {"pure": {}, "window": {"window": 5}}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("harness")
    (folder / "tasks").mkdir()
    (folder / "rows.jsonl").write_text("\n".join(map(json.dumps, ROWS)))
    data = {"dataset_path": "json", "dataset_kwargs": {"data_files": {"test": "rows.jsonl"}}, "test_split": "test"}
    for name, task in TASKS.items():
        target = "answer" if name == "choose" else "{{choices[answer]}}"
        fields = {"task": name, "doc_to_text": "question", "doc_to_target": target} | data | task
        (folder / f"tasks/{name}.yaml").write_text(yaml.safe_dump(fields))
    for name, options in MODELS.items():
        tiny.hybrid(**options).save_pretrained(folder / name)
        tiny.tokenizer().save_pretrained(folder / name)
    environment = os.environ | {"HF_HOME": str(folder / "home"), "HF_HUB_OFFLINE": "1", "OMP_NUM_THREADS": "1"}
    subprocess.run([sys.executable, "-c", HARNESS], cwd=folder, env=environment, check=True)
    return folder


def responses(folder, task):
    (samples,) = folder.rglob(f"samples_{task}_*.jsonl")
    rows = sorted(map(json.loads, samples.read_text().split("\n")[:-1]), key=lambda row: row["doc_id"])
    return [response for row in rows for response in row["filtered_resps"]]


@pytest.mark.parametrize(("name", "batch"), [("pure", 1), ("pure", 4), ("window", 4)])
def test_the_harness_gets_the_models_likelihoods_and_text(folder, name, batch):
    model, tokenizer, likelihoods, texts = tiny.hybrid(**MODELS[name]), tiny.tokenizer(), [], []
    for row in ROWS:
        start = len(row["question"])
        for choice in row["choices"]:
            ids = torch.tensor(tokenizer(f"{row['question']} {choice}").input_ids)
            likelihoods.append(
                model(ids[None]).logits[0, start - 1 : -1].log_softmax(-1).gather(1, ids[start:, None]).sum().item()
            )
        written = model.generate(ids[None, :start], max_new_tokens=12)[0, start:]
        texts.append(tokenizer.decode(written).split("<end>")[0])
    found = [float(value) for value, _ in responses(folder / f"{name}-{batch}", "choose")]
    assert found == pytest.approx(likelihoods, abs=1e-3)
    assert responses(folder / f"{name}-{batch}", "write") == texts
