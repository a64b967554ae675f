"""The ways to a smaller cache that benchmarks/rivals.py compares.

Each imports its own library only when it is used, since no one environment can hold both this package and kvpress.
"""

import itertools

import torch
from transformers import AutoModelForCausalLM, DynamicCache, QuantizedCache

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
METHODS = ("teacher", "student", "no_memory", *QUANTISED, *PRESSES)


class Whole:
    """A model with the cache that it makes for itself."""

    def __init__(self, model):
        self.model = model

    def prefill(self, context):
        return self.model.model(input_ids=context, use_cache=True).past_key_values

    def cache_bytes(self, cache):
        from hf_hybrid_gdn.evaluation.cache_size import bytes_held

        return bytes_held(cache)


class Quantised(Whole):
    def __init__(self, model, options):
        super().__init__(model)
        self.options = options

    def prefill(self, context):
        cache = QuantizedCache(config=self.model.config, **self.options)
        self.model.model(input_ids=context, past_key_values=cache)
        return cache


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
            total += entries * (layer.keys[0, 0, 0].nbytes + layer.values[0, 0, 0].nbytes)
        return total


def build(name, metadata, device):
    """`metadata` is that of the file of trials. A press is given as many bytes as the student's cache has."""
    if name in ("student", "no_memory"):
        from hf_hybrid_gdn import HybridGDNForCausalLM

        # Or fla would tune itself for minutes, for a read that is not used.
        options = {"window_only": True, "recurrence_backend": "chunked"} if name == "no_memory" else {}
        student = HybridGDNForCausalLM.from_pretrained(metadata["student"], dtype=torch.bfloat16, **options)
        return Whole(student.to(device))
    teacher = AutoModelForCausalLM.from_pretrained(metadata["teacher"], dtype=torch.bfloat16).to(device)
    if name in QUANTISED:
        return Quantised(teacher, QUANTISED[name])
    if name in PRESSES:
        return Pressed(teacher, name, float(metadata["cache_share"]))
    return Whole(teacher)
