"""Tries every causal model of Transformers as a teacher, shrunk and with random weights.

    python benchmarks/census.py --out census.jsonl

A family converts if its student, with nothing dropped or rounded, has the teacher's logits, and at the default budget
has the same logits whole and in pieces, as far as its teacher has.
"""

import argparse
import copy
import warnings
from pathlib import Path

import torch
import transformers
from rows import append_row
from transformers import AutoConfig
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from hf_hybrid_gdn import HybridGDNForCausalLM, Recipe
from hf_hybrid_gdn.teachers.miniature import miniature
from hf_hybrid_gdn.teachers.parity import wrappable_config

RECIPE = Recipe(steps=1, sequence_length=48, tokens=96, held_out_tokens=48, ranking_steps=1, gate_steps=1)
TOLERANCE = 1e-3

# Without these, a family's default configuration cannot be built, or has no attention.
NEEDS = {
    **{name: {"head_dim": 128} for name in ("hunyuan_v1_dense", "hunyuan_v1_moe")},
    "bamba": {"attn_layer_indices": [3]},
    "dots1": {"n_routed_experts": 4, "n_shared_experts": 1, "num_experts_per_tok": 2},
    "granitemoehybrid": {"num_hidden_layers": 6, "layer_types": ["mamba", "attention"] * 3},
    "lfm2_moe": {"num_hidden_layers": 6, "layer_types": ["conv", "full_attention"] * 3},
    "ministral": {"head_dim": 128, "num_hidden_layers": 6, "layer_types": ["sliding_attention", "full_attention"] * 3},
    "mistral": {"sliding_window": None},
    "nemotron": {"num_key_value_heads": 8},
}


def error(found, expected):
    return float((found - expected).norm() / expected.norm())


def error_in_pieces(model, ids):
    first = model(ids[:, :40], use_cache=True)
    return error(torch.cat([first.logits, model(ids[:, 40:], cache=first.cache).logits], 1), model(ids).logits)


def round_off(teacher, ids):
    """What a change in the last bit of the embeddings does to the logits. Deep random models can be chaotic."""
    nudged = copy.deepcopy(teacher)
    embeddings = nudged.get_input_embeddings().weight
    embeddings.copy_(embeddings.nextafter(torch.zeros(())))
    return error(nudged(ids, use_cache=False).logits, teacher(ids, use_cache=False).logits)


@torch.no_grad()
def check(teacher, ids):
    options = {"window": 8, "calibration": ids, "recipe": RECIPE, "device": "cpu", "progress": False}
    student = HybridGDNForCausalLM.from_teacher(teacher, **options)
    # Some teachers differ from themselves in pieces, by round-off or by a fault in their own code.
    assert error_in_pieces(student, ids[:1]) < TOLERANCE + 10 * error_in_pieces(teacher, ids[:1]), "pieces differ"
    student.config.update({"keep_tokens": 1, "cache_bits": 16})
    difference = error(student(ids).logits, teacher(ids, use_cache=False).logits)
    assert difference < TOLERANCE + round_off(teacher, ids), "logits differ"
    return {"outcome": "converts"}


def outcome(model_type):
    """`untried` is for a family that could not be shrunk, and `fault` for any error but a refusal."""
    ids = torch.randint(1, 128, (3, 48), generator=torch.Generator().manual_seed(0))
    otherwise = "untried"
    try:
        config = AutoConfig.for_model(model_type, **NEEDS.get(model_type, {}))
        wrappable_config(config)
        teacher = miniature(config)
        if teacher is None:
            return {"outcome": "untried", "reason": "it could not be shrunk"}
        otherwise = "fault"
        return check(teacher, ids)
    except Exception as error:  # a family's code can fail in any way
        _, is_refusal, reason = str(error).partition("Cannot convert this model of type ")
        if is_refusal:
            return {"outcome": "refused", "reason": reason.partition(": ")[2].removesuffix(".")}
        return {"outcome": otherwise, "reason": f"{type(error).__name__}: {error}"[:200]}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model_types", nargs="*", default=sorted(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES))
    parser.add_argument("--out", type=Path, required=True)
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
    for model_type in arguments.model_types:
        append_row(
            arguments.out, {"model_type": model_type, "transformers": transformers.__version__} | outcome(model_type)
        )


if __name__ == "__main__":
    main()
