"""The cache of a teacher's student at several budgets, as shares of the teacher's in bf16.

python benchmarks/sizes.py HuggingFaceTB/SmolLM2-135M-Instruct --out sizes.jsonl
"""

import argparse
from pathlib import Path

from rows import append_row

from hf_hybrid_gdn import plan

SHORT, LONG = 4096, 8192


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("teacher")
    parser.add_argument("--out", type=Path, required=True)
    arguments = parser.parse_args()
    for keep_tokens in (1, 1 / 4, 1 / 8, 1 / 16):
        found = plan(arguments.teacher, lengths=[SHORT, LONG], dtype="bfloat16", keep_tokens=keep_tokens)
        own, whole = found.student.cache_bytes, found.teacher.cache_bytes
        growth = (own[LONG] - own[SHORT]) / (whole[LONG] - whole[SHORT])
        shares = {"cache_8k": round(own[LONG] / whole[LONG], 4), "growth": round(growth, 4)}
        append_row(arguments.out, {"teacher": arguments.teacher, "keep_tokens": keep_tokens} | shares)


if __name__ == "__main__":
    main()
