"""What a student should compute: Transformers' stock teacher, with token loops written from the docs in its layers."""

import copy
import functools
import math

import torch
import torch.nn.functional as F
from transformers import AttentionInterface

SINKS = 4
AttentionInterface.register("oracle", lambda module, q, k, v, mask, **kwargs: (module.oracle(q, k, v, **kwargs), None))


def unit(x):
    return x * (x.square().sum(-1, keepdim=True) + 1e-6).rsqrt()


def delta_rule(state, key, value, log_decay, beta):
    """One token. `state` is [H, D, D]."""
    key = unit(key)
    state = state * log_decay.exp()[:, None, None]
    error = value - torch.einsum("hkv,hk->hv", state, key)
    return state + key[..., None] * (beta[:, None] * error)[:, None]


def read(state, query, eps):
    found = torch.einsum("hkv,hk->hv", state, unit(query)) / query.shape[-1] ** 0.5
    return found * (found.square().mean(-1, keepdim=True) + eps).rsqrt()


def log_decay(layer, x):
    return -layer.decay_bias.A_log.exp() * F.softplus(layer.a_proj.weight @ x + layer.decay_bias.dt_bias)


def gated_read(layer, state, query, x):
    return read(state, query, layer.norm.eps) * layer.norm.weight * F.silu(layer.g_proj.weight @ x).view(query.shape)


def pure_layer(layer, x):
    """[T, hidden] -> [T, hidden]."""
    projected = x @ torch.cat([layer.q_proj.weight, layer.k_proj.weight, layer.v_proj.weight]).T
    taps = layer.conv1d.weight[:, 0].T
    padded = F.pad(projected, (0, 0, len(taps) - 1, 0))
    state, outputs = torch.zeros(layer.heads, layer.head_dim, layer.head_dim), []
    for t in range(len(x)):
        query, key, value = F.silu((padded[t : t + len(taps)] * taps).sum(0)).view(3, layer.heads, -1)
        state = delta_rule(state, key, value, log_decay(layer, x[t]), (layer.b_proj.weight @ x[t]).sigmoid())
        outputs.append(layer.o_proj.weight @ gated_read(layer, state, query, x[t]).flatten())
    return torch.stack(outputs)


def mapped(head_map, vectors):
    return (head_map.weight @ vectors[..., None])[..., 0]


def window_layer(layer, window, x, rotated, plain, scaling, softcap):
    """[T, H, D], from the teacher's queries, keys and values with and without RoPE, each [T, H, D]."""
    (q, k, v), (plain_q, plain_k, _) = rotated, plain
    state, outputs = torch.zeros(layer.heads, layer.head_dim, layer.head_dim), []
    for t in range(len(x)):
        seen = [j for j in range(t + 1) if j < SINKS or j > t - window]
        scores, values = torch.einsum("hd,jhd->jh", q[t], k[seen]) * scaling, v[seen]
        scores = softcap * (scores / softcap).tanh() if softcap else scores
        if (old := t - window) >= SINKS:
            key, value = mapped(layer.k_map, plain_k[old]), mapped(layer.v_map, v[old])
            state = delta_rule(state, key, value, log_decay(layer, x[t]), (layer.b_proj.weight @ x[old]).sigmoid())
            far = gated_read(layer, state, mapped(layer.q_map, plain_q[t]), x[t])
            scores, values = torch.cat([scores, layer.far_proj(x[t])[None]]), torch.cat([values, far[None]])
        outputs.append(torch.einsum("jh,jhd->hd", scores.softmax(0), values))
    return torch.stack(outputs)


def headwise_layer(layer, kept, window, x, rotated, plain, scaling, softcap):
    """The same for a head-wise layer. `kept` [H] is true for the query heads that see every token."""
    (q, k, v), (plain_q, plain_k, _) = rotated, plain
    lag = torch.arange(len(x))[:, None] - torch.arange(len(x))
    visible = (lag >= 0) & (kept[:, None, None] | (lag < window) | (torch.arange(len(x)) < SINKS))
    scores = torch.einsum("thd,jhd->htj", q, k) * scaling
    scores = (softcap * (scores / softcap).tanh() if softcap else scores).masked_fill(~visible, -torch.inf)

    far_scores, far_values = torch.full((len(kept), len(x), 1), -torch.inf), torch.zeros_like(v)
    a, b, f, o = torch.einsum("hgc,tc->gth", layer.gates.weight, x)
    state = torch.zeros(layer.heads, layer.head_dim, layer.head_dim)
    for t in range(window + SINKS, len(x)):
        old, left = t - window, t - window - SINKS + 1
        decay = -layer.decay_bias.A_log.exp() * F.softplus(a[t] + layer.decay_bias.dt_bias)
        key, value = mapped(layer.k_map, plain_k[old, ~kept]), mapped(layer.v_map, v[old, ~kept])
        state = delta_rule(state, key, value, decay, (b[old] + layer.write_bias.bias).sigmoid())
        found = read(state, mapped(layer.q_map, plain_q[t, ~kept]), 1e-8)
        far_values[t, ~kept] = found * layer.norm.weight * 2 * (o[t] + layer.output_bias.bias).sigmoid()[:, None]
        left = min(left, layer.config.far_limit or left)
        far_scores[~kept, t, 0] = f[t] + layer.far_bias.bias + layer.far_bias.growth * math.log(left / 1024)

    weights = torch.cat([scores, far_scores], -1).softmax(-1)
    return torch.einsum("htj,jhd->thd", weights[..., :-1], v) + weights[..., -1].T[..., None] * far_values


def _behind_attention(attention, compute):
    """Have a stock attention module return `compute(x, rotated, plain, scaling, softcap)` in place of its softmax."""
    attention.config = copy.copy(attention.config)
    attention.config._attn_implementation_internal = "oracle"

    def per_head(q, k, v):
        return [x[0].repeat_interleave(q.shape[1] // x.shape[1], 0).transpose(0, 1) for x in (q, k, v)]

    def prepare(module, args, kwargs):
        # A first pass with angles of zero gives the queries and keys before RoPE.
        plain, (cos, sin) = [], kwargs["position_embeddings"]
        module.oracle = lambda q, k, v, **_: plain.extend(per_head(q, k, v)) or q.transpose(1, 2)
        module.forward(*args, **kwargs | {"position_embeddings": (torch.ones_like(cos), torch.zeros_like(sin))})
        x = (args[0] if args else kwargs["hidden_states"])[0]
        module.oracle = lambda q, k, v, scaling, softcap=None, **_: compute(
            x, per_head(q, k, v), plain, scaling, softcap
        )[None]

    attention.register_forward_pre_hook(prepare, with_kwargs=True)


@torch.no_grad()
def logits(teacher, student, ids):
    """For one row, `ids` [1, T]. Only the new weights are taken from the student."""
    stock, window = copy.deepcopy(teacher), student.config.window
    for index, (block, own) in enumerate(zip(stock.get_decoder().layers, student.model.layers, strict=True)):
        if (layer := getattr(own, "linear_attn", None)) is None:
            continue
        if (pairs := student.config.kept_heads) is not None:
            kept = torch.tensor([[index, head] in pairs for head in range(student.config.num_key_value_heads)])
            kept = kept.repeat_interleave(student.config.num_attention_heads // len(kept))
            _behind_attention(block.self_attn, functools.partial(headwise_layer, layer, kept, window))
        elif window:
            _behind_attention(block.self_attn, lambda *heads, layer=layer: window_layer(layer, window, *heads))
        else:
            block.self_attn.register_forward_hook(
                lambda _, args, kwargs, output, layer=layer: (
                    pure_layer(layer, kwargs["hidden_states"][0])[None],
                    None,
                ),
                with_kwargs=True,
            )
    return stock(input_ids=ids, use_cache=False).logits
