"""Tries other ways to load one student, on validation documents and at a size at which it loses much.

    python benchmarks/ideas.py STUDENT valid.safetensors --out ideas.jsonl

documents.py writes that file, with `--length 65536 --split valid`. Every idea changes one thing in the student as it
was saved.
"""

import argparse
from pathlib import Path
from unittest import mock

from quality import BUDGETS, Student
from reading import DEVICE, DTYPE, load_documents, score
from rows import append_row

from hf_hybrid_gdn import HybridGDNForCausalLM
from hf_hybrid_gdn.convert.methods.token_wise import SHARE_SPREAD
from hf_hybrid_gdn.model.ops.token_wise import settings

# The share of 64K tokens that fits, in 4 bits, in the bytes of 128 exact ones.
_HALF_A_WINDOW = 0.007


def trained_shares(config):
    return {"share_logits": [[logit / SHARE_SPREAD for logit in layer] for layer in config.share_logits]}


# Each gives the changes to a student's configuration.
IDEAS = {
    "as_saved": lambda config: {},
    "trained_shares": trained_shares,
    "plain_sigmoid": lambda config: {},
    "short_window": lambda config: {"window": 128, "keep_tokens": config.keep_tokens + _HALF_A_WINDOW},
    "weaker_state": lambda config: {"far_limit": 2048},
    "stronger_state": lambda config: {"far_limit": 8192},
}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("student")
    parser.add_argument("documents", type=Path)
    parser.add_argument("--ideas", nargs="+", choices=IDEAS, default=list(IDEAS))
    parser.add_argument("--budget", choices=BUDGETS, default="stretch")
    parser.add_argument("--out", type=Path, required=True)
    arguments = parser.parse_args()

    student = HybridGDNForCausalLM.from_pretrained(arguments.student, dtype=DTYPE, **BUDGETS[arguments.budget])
    student.to(DEVICE)
    tensors, about = load_documents(arguments.documents)
    for idea in arguments.ideas:
        stretch = 1.0 if idea == "plain_sigmoid" else settings._STRETCH
        settings._apportioned.cache_clear()
        with (
            mock.patch.dict(vars(student.config), IDEAS[idea](student.config)),
            mock.patch.object(settings, "_STRETCH", stretch),
        ):
            row, _ = score(Student(student), tensors, about)
        append_row(arguments.out, row | {"idea": idea, "budget": arguments.budget})


if __name__ == "__main__":
    main()
