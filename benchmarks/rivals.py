"""Scores other ways to shrink a teacher's cache, on the documents that documents.py wrote.

    python benchmarks/rivals.py 32k.safetensors fp8 grouped_4bit grouped_2bit --out rivals.jsonl
    KVPRESS_VENV/bin/python benchmarks/rivals.py 32k.safetensors kvzip kvzip_4bit --out rivals.jsonl

The presses are given the bytes of a default student, and need an environment with `kvpress` alone. Students are scored
on the same file by `quality.py --documents`.
"""

import argparse
from pathlib import Path

import torch
import torch.nn.functional as F
from reading import BYTES_AN_ELEMENT, DEVICE, DTYPE, Whole, load_documents, score
from rounded_caches import Fp8, Grouped, size_share
from rows import append_row
from transformers import AutoModelForCausalLM, DynamicCache

# Those that need neither trained weights nor the question. `ada_` lets the heads of a layer share its budget.
_SCORERS = {
    "expected_attention": "ExpectedAttentionPress",
    "compactor": "CompactorPress",
    "keydiff": "KeyDiffPress",
    "snapkv": "SnapKVPress",
    "tova": "TOVAPress",
}
PRESSES = {"kvzip": "KVzipPress", "streaming": "StreamingLLMPress", **_SCORERS}
PRESSES |= {f"ada_{name}": press for name, press in _SCORERS.items()}
ROUNDED = {"fp8": Fp8(), "grouped_4bit": Grouped(4), "grouped_2bit": Grouped(2)}
# A press that keeps more tokens, in 4 bits.
PRESSED_AND_ROUNDED = {f"{name}_4bit": name for name in PRESSES}


class Pressed(Whole):
    """Where heads keep uneven counts, kvpress only marks the rest. They are masked, and counted as freed."""

    def __init__(self, model, name, kept_share):
        import kvpress

        super().__init__(model)
        self.press = getattr(kvpress, PRESSES[name])(compression_ratio=1 - kept_share)
        if name.startswith("ada_"):
            self.press = kvpress.AdaKVPress(self.press)
        self.attentions, self.kept = [block.self_attn for block in model.model.layers], {}
        for attention in self.attentions:
            attention.register_forward_pre_hook(self.before_attention, with_kwargs=True)

    def before_attention(self, attention, args, kwargs):
        # kvpress would rotate the queries even of a layer that has no RoPE.
        if not getattr(attention, "use_rope", True):
            cos, sin = kwargs["position_embeddings"]
            kwargs["position_embeddings"] = torch.ones_like(cos), torch.zeros_like(sin)
        if attention in self.kept:
            mask, kept = kwargs["attention_mask"], self.kept[attention]
            kept = F.pad(kept, (0, mask.shape[-1] - kept.shape[-1]), value=True)
            kwargs["attention_mask"] = mask & kept.repeat_interleave(attention.num_key_value_groups, 1)[:, :, None]
        return args, kwargs

    def prefill(self, context):
        cache, self.kept = DynamicCache(), {}
        with self.press(self.model):
            self.model.model(input_ids=context, past_key_values=cache)
        for attention, layer in zip(self.attentions, cache.layers, strict=True):
            self.kept[attention] = torch.ones(layer.keys.shape[:3], dtype=torch.bool, device=DEVICE)
            # Its own way to hide them, a key that no query matches, can fail for this many queries.
            if (dropped := vars(attention).pop("masked_key_indices", None)) is not None:
                self.kept[attention][tuple(dropped)] = False
        return cache

    def cache_bytes(self, cache):
        entries = sum(int(kept.sum()) for kept in self.kept.values())
        return entries * 2 * BYTES_AN_ELEMENT * cache.layers[0].keys.shape[-1]


class Rounded(Whole):
    """Another method, whose cache is then rounded."""

    def __init__(self, method, rounding):
        super().__init__(method.model)
        self.method = method
        self.rounding = rounding

    def prefill(self, context):
        cache = self.method.prefill(context)
        for layer in cache.layers:
            self.rounding.apply(layer.keys, layer.values)
        return cache

    def cache_bytes(self, cache):
        return round(self.method.cache_bytes(cache) * size_share(self.rounding, cache.layers[0].keys.shape[2]))


def build(name, about):
    teacher = AutoModelForCausalLM.from_pretrained(about["teacher"], dtype=DTYPE).to(DEVICE)
    if name in ROUNDED:
        return Rounded(Whole(teacher), ROUNDED[name])
    if name in PRESSES:
        return Pressed(teacher, name, about["student_share"])
    # With no exact window, the share of the bytes does not depend on how many tokens the press keeps.
    rounding = Grouped(4, window=0)
    kept_share = min(about["student_share"] * 16 / rounding.bits_an_element, 1)
    return Rounded(Pressed(teacher, PRESSED_AND_ROUNDED[name], kept_share), rounding)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("documents", type=Path)
    parser.add_argument("methods", nargs="+", choices=[*ROUNDED, *PRESSES, *PRESSED_AND_ROUNDED])
    parser.add_argument("--out", type=Path, required=True)
    arguments = parser.parse_args()

    tensors, about = load_documents(arguments.documents)
    for name in arguments.methods:
        row, _ = score(build(name, about), tensors, about)
        append_row(arguments.out, row | {"method": name})


if __name__ == "__main__":
    main()
