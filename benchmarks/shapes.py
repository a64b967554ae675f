"""Models with random weights at the shapes of real ones."""

import collections
import itertools
import random
import tempfile
from pathlib import Path

import torch
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, AutoConfig, AutoModelForCausalLM

from hf_hybrid_gdn import HybridGDNConfig
from hf_hybrid_gdn.teachers.wrapping import hybrid_config

_FIELDS = (
    *("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers"),
    *("num_attention_heads", "num_key_value_heads", "head_dim", "tie_word_embeddings"),
)
SHAPES = {
    "32b": ("qwen3", (151936, 5120, 25600, 64, 64, 8, 128, False)),  # Qwen3-32B
    "8b": ("qwen3", (151936, 4096, 12288, 36, 32, 8, 128, False)),  # Qwen3-8B
    "1.5b": ("qwen2", (151936, 1536, 8960, 28, 12, 2, 128, True)),  # Qwen2.5-1.5B
    "135m": ("llama", (49152, 576, 1536, 30, 9, 3, 64, True)),  # SmolLM2-135M
    "tiny": ("llama", (49152, 64, 128, 4, 2, 1, 32, True)),  # to try a script out
}
MODELS = ("tokens", "tokens_one_in_8", "heads", "student", "window", "teacher", "fast_teacher", "qwen3_5", "fla")
DEVICE = torch.device("cuda:0" if torch.cuda.is_available() else "cpu")


def head_wise(teacher):
    """A student of format 2. An eighth of the heads are kept, drawn at random, so that layers have uneven counts."""
    layers, heads = range(teacher.num_hidden_layers), teacher.num_key_value_heads
    pairs = list(itertools.product(layers, range(heads)))
    kept = sorted(map(list, random.Random(0).sample(pairs, max(len(pairs) // 8, 1))))
    counts = collections.Counter(layer for layer, _ in kept)
    layer_types = [{0: "linear_attention", heads: "full_attention"}.get(counts[i], "hybrid") for i in layers]
    return HybridGDNConfig(teacher_config=teacher, layer_types=layer_types, kept_heads=kept, window=256)


def token_wise(teacher, keep_tokens=0.25):
    """The default student, with shares drawn at random."""
    rng, layers = random.Random(0), range(teacher.num_hidden_layers)
    logits = [[rng.gauss(0, 2) for _ in range(teacher.num_key_value_heads)] for _ in layers]
    return hybrid_config(teacher, layers, share_logits=logits, keep_tokens=keep_tokens, cache_bits=4, window=256)


def config_of(shape, model="teacher", layers=None):
    """The hybrids that replace whole layers keep layers 0, 4, 8, ... as attention."""
    family, values = SHAPES[shape]
    fields = dict(zip(_FIELDS, values, strict=True)) | {"max_position_embeddings": 2**18, "eos_token_id": None}
    count = fields["num_hidden_layers"] = layers or fields["num_hidden_layers"]
    teacher = AutoConfig.for_model(family, **fields)
    kept = list(range(0, count, 4))
    converted = [i for i in range(count) if i not in kept]
    heads, size = fields["num_attention_heads"], fields["head_dim"]
    if model == "fast_teacher":  # nothing converted, so it decodes with our attention kernel and graph
        return hybrid_config(teacher)
    if model == "tokens":
        return token_wise(teacher)
    if model == "tokens_one_in_8":
        return token_wise(teacher, 1 / 8)
    if model == "heads":
        return head_wise(teacher)
    if model == "qwen3_5":
        linear = {f"linear_num_{x}_heads": heads for x in ("key", "value")}
        linear |= {f"linear_{x}_head_dim": size for x in ("key", "value")}
        kinds = hybrid_config(teacher, converted).layer_types
        return AutoConfig.for_model("qwen3_5_text", layer_types=kinds, **fields, **linear)
    if model == "fla":
        from fla.models import GatedDeltaNetConfig

        attention = {"layers": kept, "num_heads": heads, "num_kv_heads": fields["num_key_value_heads"]}
        return GatedDeltaNetConfig(num_heads=heads, expand_v=1, attn=attention, **fields)
    return (
        teacher if model == "teacher" else hybrid_config(teacher, converted, window=64 if model == "window" else None)
    )


def saved_config(shape, model):
    """For vLLM. It is always the same folder, since its name is part of the key of vLLM's compile cache."""
    config, folder = config_of(shape, model), Path(tempfile.gettempdir()) / f"hybrid-gdn-{shape}-{model}"
    config.architectures = [MODEL_FOR_CAUSAL_LM_MAPPING[type(config)].__name__]
    config.save_pretrained(folder)
    return str(folder)


def build(shape, model="teacher", layers=None):
    with DEVICE:
        dtype = torch.bfloat16 if DEVICE.type == "cuda" else torch.float32
        return AutoModelForCausalLM.from_config(config_of(shape, model, layers), dtype=dtype).eval()


def fill_with_noise(pools):
    """A token-wise layer's memory, as if it had read a long text."""
    pools.codes.random_()
    pools.phases.random_()
    pools.scales.fill_(0.3)
    pools.window.normal_()
    pools.states.normal_()
