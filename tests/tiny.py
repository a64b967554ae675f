"""Tiny random models. Their gates, convolutions and norms are far from the identity, so that mistakes show."""

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

from hf_hybrid_gdn import HybridGDNConfig, HybridGDNForCausalLM
from hf_hybrid_gdn.model.ops.orthogonal_read.reference import orthogonal_read

VOCAB = 260
SHAPE = {
    "vocab_size": VOCAB,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "max_position_embeddings": 512,
    "bos_token_id": None,
    "eos_token_id": None,
    "pad_token_id": 0,
}
STUDENTS = {
    "pure": {"keep": 0.25},
    "window": {"keep": 0.25, "window": 5},
    "heads": {"keep_heads": 0.4, "window": 5},
    "tokens": {"keep_tokens": 0.4, "window": 5},
}
KINDS = {"G": "linear_attention", "A": "full_attention", "S": "sliding_attention"}


def scramble(model, seed):
    generator = torch.Generator().manual_seed(seed)
    for name, parameter in model.named_parameters():
        noise = torch.randn(parameter.shape, generator=generator)
        if name.endswith("A_log"):
            noise = noise * 0.5 - 1
        elif name.endswith("dt_bias"):
            noise = noise * 0.5 - 2
        elif name.endswith("state_bias.bias"):
            noise = noise + 4
        elif "norm" in name or name.endswith(("gain", "growth")):
            noise = 1 + 0.2 * noise
        else:
            noise = noise * parameter.shape[-1] ** -0.5
        parameter.data.copy_(noise)
    for name, buffer in model.named_buffers():
        if "statistics" in name:
            noise = 0.3 * torch.randn(buffer.shape, generator=generator)
            buffer.copy_(noise.exp() if name.endswith(("deviation", "unit")) else noise)
    return model.eval()


def config(layer_types, family="llama", **options):
    """A student's. `options` are its own fields, or those that it shares with its teacher."""
    shape = SHAPE | {"num_hidden_layers": len(layer_types), "sliding_window": options.pop("sliding_window", None)}
    if family.startswith("qwen"):
        shape["use_sliding_window"] = shape["sliding_window"] is not None
        shape["layer_types"] = [kind if kind == KINDS["S"] else KINDS["A"] for kind in layer_types]
    return HybridGDNConfig(teacher_config=AutoConfig.for_model(family, **shape), layer_types=layer_types, **options)


def hybrid(layers="GAG", seed=0, keep_heads=None, keep=None, **options):
    """A student with one layer per letter: G for GDN, A for attention, S for sliding attention.

    With `keep_tokens` it is token-wise, with uneven shares. Otherwise `window` makes one of format 2's window students
    and, with any `keep_heads`, a head-wise one whose first G keeps head 1.
    """
    if "S" in layers:
        options = {"family": "qwen2", "sliding_window": 7, **options}
    layer_types = [KINDS[letter] for letter in layers]
    if "keep_tokens" in options:
        heads = range((SHAPE | options)["num_key_value_heads"])
        logits = [[(-1.0) ** head * (0.4 + index) for head in heads] for index in range(len(layers))]
        logits = [own if letter == "G" else [] for own, letter in zip(logits, layers, strict=True)]
        options = {"cache_bits": 4, "share_logits": logits, **options}
    if keep_heads is not None:
        options["kept_heads"] = [[i, head] for i, letter in enumerate(layers) for head in (0, 1) if letter == "A"]
        if "G" in layers:
            options["kept_heads"].append([layers.index("G"), 1])
            layer_types[layers.index("G")] = "hybrid"
    return scramble(HybridGDNForCausalLM(config(layer_types, **options)), seed)


def teacher(family="llama", seed=0, **options):
    config = AutoConfig.for_model(family, **SHAPE | {"num_hidden_layers": 4} | options)
    return scramble(AutoModelForCausalLM.from_config(config), seed)


def tokens(rows, length, seed=0):
    return torch.randint(1, VOCAB, (rows, length), generator=torch.Generator().manual_seed(seed))


def tokenizer():
    """One token per byte, with a chat template."""
    alphabet = ["<end>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    core = Tokenizer(models.BPE({piece: i for i, piece in enumerate(alphabet)}, []))
    core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    template = (
        "{% for m in messages %}[{{ m.role }}]{{ m.content }}<end>{% endfor %}"
        "{% if add_generation_prompt %}[assistant]{% endif %}"
    )
    return PreTrainedTokenizerFast(tokenizer_object=core, eos_token="<end>", pad_token="<end>", chat_template=template)


def close(actual, expected, tolerance=2e-4):
    torch.testing.assert_close(actual, expected, atol=tolerance, rtol=tolerance)


def recurrence_inputs(length, width=8):
    """q, k, v, g, beta and a starting state."""
    generator = torch.Generator().manual_seed(length)
    q, k, v = torch.randn(3, 2, length, 3, width, generator=generator)
    g, beta = torch.rand(2, 2, length, 3, generator=generator)
    return [q, k, v, -0.2 * g, beta, torch.randn(2, 3, width, width, generator=generator)]


def with_gradients(recurrence, inputs):
    """The output, the final state, and the gradient of a fixed random function of both for every input."""
    inputs = [x.clone().requires_grad_() for x in inputs]
    results = recurrence(*inputs)
    generator = torch.Generator().manual_seed(0)
    loss = sum((x * torch.randn(x.shape, generator=generator).to(x.device)).sum() for x in results)
    return [*results, *torch.autograd.grad(loss, inputs)]


READ_CASES = ("usual", "empty", "zero", "strong decay", "large", "small")


def read_inputs(case, length, width):
    """The state, q, k, w and g of three chunks, for `orthogonal_read`."""
    generator = torch.Generator().manual_seed(length)
    state, (q, k, w) = (torch.randn(s, generator=generator) for s in ((3, width, width), (3, 3, length, width)))
    g = -0.2 * torch.rand(3, length, 1, generator=generator)
    if case == "strong decay":
        g[:, 1::4], g[:, 2::4] = -30, -1e4
    scale = {"zero": 0, "large": 1e6, "small": 1e-5}.get(case, 1)
    return [state * scale * (case != "empty"), q * (scale or 1), k * scale, w, g]


def read_errors(read, case, length, width, device="cpu"):
    """The relative error of `read` and of its gradients, against the token loop in fp64."""
    inputs = [x.to(device) for x in read_inputs(case, length, width)]
    actual = with_gradients(lambda *x: [read(*x)], inputs)
    expected = with_gradients(lambda *x: [orthogonal_read(*x, "reference")], [x.double() for x in inputs])
    assert all(x.isfinite().all() for x in actual)
    return [
        float((a - b).detach().norm() / b.detach().norm().clamp_min(1e-30))
        for a, b in zip(actual, expected, strict=True)
    ]
