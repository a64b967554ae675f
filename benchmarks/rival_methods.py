"""The ways to a smaller cache that benchmarks/rivals.py compares.

Each imports its own library only when it is used, since no one environment can hold both this package and kvpress.
"""

import itertools

import torch
from rounded_caches import Fp8, Grouped, size_share
from transformers import AutoModelForCausalLM, DynamicCache, QuantizedCache

# A CPU computes in fp32, but its caches are counted in bf16 all the same.
BYTES_AN_ELEMENT = 2
# For each back end, the axes that make a group of one token's channels, and of one channel's tokens.
_AXES = {"quanto": {"token": 0, "channel": -1}, "hqq": {"token": 1, "channel": 0}}
QUANTISED = {
    f"{backend}_{bits}bit_by_{group}": {
        "backend": backend,
        "nbits": bits,
        "axis_key": axes[group],
        "axis_value": axes["token"],
    }
    for (backend, axes), bits, group in itertools.product(_AXES.items(), (2, 4), ("token", "channel"))
}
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
STUDENTS = {"student": {}, **{f"student_one_in_{count}": {"keep_tokens": 1 / count} for count in (2, 8, 16)}}
METHODS = ("teacher", *STUDENTS, *QUANTISED, *ROUNDED, *PRESSES, *PRESSED_AND_ROUNDED)


class Whole:
    """A model with the cache that it makes for itself."""

    def __init__(self, model):
        self.model = model

    def prefill(self, context):
        return self.model.model(input_ids=context, use_cache=True).past_key_values

    def cache_bytes(self, cache):
        return sum(BYTES_AN_ELEMENT * (layer.keys.numel() + layer.values.numel()) for layer in cache.layers)


class Student(Whole):
    def cache_bytes(self, cache):
        from hf_hybrid_gdn.convert.sizes import Sizes

        return Sizes.of(self.model.config, torch.bfloat16).cache_bytes(cache.get_seq_length())


class Quantised(Whole):
    def __init__(self, model, options):
        super().__init__(model)
        self.options = options

    def prefill(self, context):
        cache = QuantizedCache(config=self.model.config, **self.options)
        self.model.model(input_ids=context, past_key_values=cache)
        return cache

    def cache_bytes(self, cache):
        from hf_hybrid_gdn.evaluation.cache_size import bytes_held

        return bytes_held(cache)


class Pressed(Whole):
    def __init__(self, model, name, kept_share):
        import kvpress

        super().__init__(model)
        self.press = getattr(kvpress, PRESSES[name])(compression_ratio=1 - kept_share)
        if name.startswith("ada_"):
            self.press = kvpress.AdaKVPress(self.press)

    def prefill(self, context):
        cache = DynamicCache()
        with self.press(self.model):
            self.model.model(input_ids=context, past_key_values=cache)
        return cache

    def cache_bytes(self, cache):
        """Where heads keep uneven counts, kvpress only masks the rest. They are counted as if they had been freed."""
        total = 0
        for block, layer in zip(self.model.model.layers, cache.layers, strict=True):
            masked = getattr(block.self_attn, "masked_key_indices", None)
            entries = layer.keys.shape[:3].numel() - (0 if masked is None else len(masked[0]))
            total += entries * BYTES_AN_ELEMENT * (layer.keys.shape[-1] + layer.values.shape[-1])
        return total


class Rounded:
    """Another method, whose cache is then rounded."""

    def __init__(self, method, rounding):
        self.method = method
        self.model = method.model
        self.rounding = rounding

    def prefill(self, context):
        cache = self.method.prefill(context)
        for layer in cache.layers:
            self.rounding.apply(layer.keys, layer.values)
        return cache

    def cache_bytes(self, cache):
        return round(self.method.cache_bytes(cache) * size_share(self.rounding, cache.layers[0].keys.shape[2]))


def working_dtype(device):
    return torch.float32 if device.type == "cpu" else torch.bfloat16


def build(name, metadata, device):
    """`metadata` is that of the file of trials. A press is given as many bytes as the student's cache has."""
    dtype, student_share = working_dtype(device), float(metadata["cache_share"])
    if name in STUDENTS:
        from hf_hybrid_gdn import HybridGDNForCausalLM

        student = HybridGDNForCausalLM.from_pretrained(metadata["student"], dtype=dtype, **STUDENTS[name])
        return Student(student.to(device))
    teacher = AutoModelForCausalLM.from_pretrained(metadata["teacher"], dtype=dtype).to(device)
    if name in QUANTISED:
        return Quantised(teacher, QUANTISED[name])
    if name in ROUNDED:
        return Rounded(Whole(teacher), ROUNDED[name])
    if name in PRESSES:
        return Pressed(teacher, name, student_share)
    if name in PRESSED_AND_ROUNDED:
        # With no exact window, the share of the bytes does not depend on how many tokens the press keeps.
        rounding = Grouped(4, window=0)
        kept_share = min(student_share * 16 / rounding.bits_an_element, 1)
        return Rounded(Pressed(teacher, PRESSED_AND_ROUNDED[name], kept_share), rounding)
    return Whole(teacher)
