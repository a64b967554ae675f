"""Exports a pure student to GGUF in each precision, and runs the files in llama.cpp. Needs llama-cpp-python.

    python benchmarks/engine.py STUDENT --out engine.jsonl

`q8_0_later` and `q4_k_m_later` are llama.cpp's own quantisations of the f32 file, with its default settings.
"""

import argparse
import ctypes
import tempfile
from importlib import resources
from pathlib import Path

import llama_cpp
import torch
import torch.nn.functional as F
from rows import append_row
from transformers import AutoTokenizer

from hf_hybrid_gdn import HybridGDNForCausalLM, export

TOKENS = 500
QUANTISED_LATER = {"q8_0": llama_cpp.LLAMA_FTYPE_MOSTLY_Q8_0, "q4_k_m": llama_cpp.LLAMA_FTYPE_MOSTLY_Q4_K_M}


def files(student, folder):
    for precision in ("f32", "f16", "bf16", "q8_0"):
        yield export(student, folder / f"{precision}.gguf", dtype=precision).path
    for name, file_type in QUANTISED_LATER.items():
        options = llama_cpp.llama_model_quantize_default_params()
        options.ftype = file_type
        path = folder / f"{name}_later.gguf"
        if llama_cpp.llama_model_quantize(bytes(folder / "f32.gguf"), bytes(path), ctypes.byref(options)):
            raise RuntimeError(f"llama.cpp could not make {path.name}.")
        yield path


def kl(expected, found):
    divergence = F.kl_div(found.log_softmax(-1), expected.log_softmax(-1), reduction="batchmean", log_target=True)
    return round(divergence.item(), 6)


@torch.no_grad()
def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("student")
    parser.add_argument("--out", type=Path, required=True)
    arguments = parser.parse_args()

    text = resources.files("hf_hybrid_gdn.evaluation").joinpath("sample.txt").read_text("utf-8")
    all_ids = AutoTokenizer.from_pretrained(arguments.student)(text).input_ids
    ids = all_ids[:TOKENS]
    student = HybridGDNForCausalLM.from_pretrained(arguments.student, dtype=torch.float32)
    logits = {"transformers": student(torch.tensor([ids])).logits[0].double()}
    with tempfile.TemporaryDirectory() as folder:
        for path in files(student, Path(folder)):
            engine = llama_cpp.Llama(str(path), n_ctx=TOKENS, logits_all=True, verbose=False)
            engine.eval(ids)
            logits[path.stem] = torch.from_numpy(engine.scores[:TOKENS]).double()
            row = {"file": path.name, "llama_cpp_python": llama_cpp.__version__, "kept": student.config.kept_layers}
            row |= {f"kl_from_{name}": kl(logits[name], logits[path.stem]) for name in ("transformers", "f32")}
            append_row(arguments.out, row | {"same_token_ids": engine.tokenize(text.encode()) == all_ids})


if __name__ == "__main__":
    main()
