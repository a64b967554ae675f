"""Tries changes to the default recipe on validation documents, at a size at which the default loses much.

    python benchmarks/ideas.py DATA valid.safetensors --teacher TEACHER --out ideas.jsonl

documents.py writes that file, with `--length 65536 --split valid`.
The teacher writes once, and the layers are aligned once. Each idea then has a polish of its own.
"""

import argparse
from pathlib import Path
from unittest import mock

from protocol import FACT_SEEDS, Protocol
from quality import BUDGETS, Student, facts
from reading import DEVICE, DTYPE, load_documents, score
from rows import append_row
from transformers import AutoModelForCausalLM, AutoTokenizer

from hf_hybrid_gdn import HybridGDNForCausalLM, Recipe
from hf_hybrid_gdn.convert import pipeline
from hf_hybrid_gdn.convert.align import relaxation
from hf_hybrid_gdn.convert.methods.token_wise import TokenWise
from hf_hybrid_gdn.convert.text import long_rows

# Changes to the recipe, or to the `budgets` that the polish draws.
IDEAS = {
    "default": {},
    "low_budgets": {"budgets": (0.04, 0.3)},
    "more_recall": {"lookups": 1.5, "copy_share": 0.3},
    "far_gaps": {"polish_reach": 65536},
    "long_rows": {"polish_length": 16384},
}
# In the bytes of the stretch. It is only another way to load the default student.
SHORT_WINDOW = {"window": 128, "keep_tokens": 0.094}


def once(function):
    """Later calls return the first one's result, and leave the generator where that one did."""
    results = []

    def remembered(*args):
        generators = [each for each in args if hasattr(each, "get_state")]
        if not results:
            results.extend([function(*args), [generator.get_state() for generator in generators]])
        for generator, state in zip(generators, results[1], strict=True):
            generator.set_state(state)
        return results[0]

    return remembered


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("documents", type=Path)
    parser.add_argument("--teacher", required=True)
    parser.add_argument("--ideas", nargs="+", choices=IDEAS, default=list(IDEAS))
    parser.add_argument("--out", type=Path, required=True)
    arguments = parser.parse_args()

    long_rows.sample_text, long_rows.sample_chats = once(long_rows.sample_text), once(long_rows.sample_chats)
    TokenWise.survey, pipeline.align_stage = once(TokenWise.survey), once(pipeline.align_stage)
    teacher = AutoModelForCausalLM.from_pretrained(arguments.teacher, dtype=DTYPE).to(DEVICE)
    text, lambada = arguments.data / "wiki.valid.raw", arguments.data / "tasks/lambada_openai.jsonl"
    protocol = Protocol(
        AutoTokenizer.from_pretrained(arguments.teacher), text, lambada, 48, teacher, FACT_SEEDS["valid"]
    )
    tensors, about = load_documents(arguments.documents)

    for idea in arguments.ideas:
        changes = dict(IDEAS[idea])
        with mock.patch.object(relaxation, "_BUDGETS", changes.pop("budgets", relaxation._BUDGETS)):
            student = HybridGDNForCausalLM.from_teacher(teacher, recipe=Recipe.named("standard", **changes))
        usual = facts(student) | {"usual_chat": protocol.measure(student, "chat")}
        sizes = {idea: BUDGETS["stretch"]} | ({"short_window": SHORT_WINDOW} if idea == "default" else {})
        for name, size in sizes.items():
            student.config.update(size)
            row, _ = score(Student(student), tensors, about)
            row |= {"idea": name, "chat": protocol.measure(student, "chat")}
            append_row(arguments.out, row | usual if name == idea else row)
        del student


if __name__ == "__main__":
    main()
