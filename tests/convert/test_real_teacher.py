import pytest
import torch
from transformers import AutoModelForCausalLM

from hf_hybrid_gdn import HybridGDNForCausalLM, Recipe, evaluate

pytestmark = pytest.mark.slow


@pytest.mark.download
def test_a_tiny_budget_is_far_better_than_copying():
    teacher = AutoModelForCausalLM.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct", dtype=torch.float32)
    perplexity = {}
    for init in ("copy", "taylor"):
        recipe = Recipe(steps=20, sequence_length=48, batch_size=4, tokens=2000, held_out_tokens=96)
        student = HybridGDNForCausalLM.from_teacher(teacher, init=init, keep=0.25, selection="uniform", recipe=recipe)
        perplexity[init] = evaluate(student, tokens=256, trials=0, chats=0, lengths=[]).model.perplexity
    print(perplexity)
    assert perplexity["taylor"] < min(perplexity["copy"] / 10, 500)
