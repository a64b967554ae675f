import pytest
import torch
from transformers import AutoModelForCausalLM

from hf_hybrid_gdn import HybridGDNForCausalLM, Recipe, evaluate

pytestmark = [pytest.mark.slow, pytest.mark.download]
TEACHER = "HuggingFaceTB/SmolLM2-135M-Instruct"


def test_the_readmes_student_stays_close_to_its_teacher():
    """The bare call, on a sixth of its text, in rows of half the length."""
    recipe = Recipe.named("quick", steps=2, sequence_length=512, tokens=2048, held_out_tokens=512, ranking_steps=4)
    student = HybridGDNForCausalLM.from_teacher(TEACHER, recipe=recipe, device="cpu").float()
    teacher = AutoModelForCausalLM.from_pretrained(TEACHER, dtype=torch.float32)
    result = evaluate(student, teacher, tokens=2, trials=0, lengths=[], chats=3, answer_tokens=48)
    assert (student.config.keep_tokens, student.config.cache_bits) == (0.25, 4)
    assert 1e-3 < result.chat.kl < 0.04


@pytest.mark.thorough
def test_a_pure_student_on_a_tiny_budget_is_far_better_than_copying():
    teacher = AutoModelForCausalLM.from_pretrained(TEACHER, dtype=torch.float32)
    perplexity = {}
    for init in ("copy", "taylor"):
        recipe = Recipe(steps=20, sequence_length=48, batch_size=4, tokens=2000, held_out_tokens=96)
        student = HybridGDNForCausalLM.from_teacher(teacher, init=init, keep=0.25, selection="uniform", recipe=recipe)
        perplexity[init] = evaluate(student, tokens=256, trials=0, chats=0, lengths=[]).model.perplexity
    assert perplexity["taylor"] < min(perplexity["copy"] / 10, 500)
