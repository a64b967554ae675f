"""What a student should compute: Transformers' stock teacher, with token loops written from the docs in its layers."""

import copy
import functools
import math

import torch
import torch.nn.functional as F
from transformers import AttentionInterface

from hf_hybrid_gdn.model.ops.token_wise.rounding import mixing_matrix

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


def small_net(net, head, x):
    return x @ net.direct[head] + F.silu(x @ net.up[head] + net.up_bias[head]) @ net.down[head]


def rounded(vector, bits, is_key):
    """As docs/model.md describes it. Only the fixed matrix is taken from the package."""
    matrix = mixing_matrix(len(vector), vector.device, vector.dtype)
    mixed = vector @ matrix
    step = {4: 0.3352, 8: 0.0308}[bits] * mixed.square().mean().sqrt()
    grid = torch.arange(2**bits) - (2**bits - 1) / 2
    levels = grid[(mixed[:, None] / step - grid).abs().argmin(1)]
    scale = mixed @ mixed / (levels @ mixed) if is_key else levels @ mixed / (levels @ levels)
    return (scale * levels) @ matrix.T


def turned_like(vector, before, after, reach):
    """`vector`, turned pair by pair as `before` was to give `after`, to the nearest 256th of a circle."""
    result = vector.clone()
    for first in (d for d in range(len(vector)) if reach and d // reach % 2 == 0 and d + reach < len(vector)):
        pair = [first, first + reach]
        angle = (torch.complex(*after[pair]) / torch.complex(*before[pair])).angle()
        turn = torch.polar(torch.ones(()), (angle * 128 / math.pi).round() * math.pi / 128)
        result[pair] = torch.view_as_real(torch.complex(*vector[pair]) * turn)
    return result


def token_wise_head(layer, sinks, head, count, reach, rotated, plain, scaling, softcap):
    """[T, G, D] for one key-value head, which keeps `count` tokens of each block, with explicit sets of tokens."""
    config, stats = layer.config, layer.statistics
    groups = config.num_attention_heads // config.num_key_value_heads
    members = range(head * groups, (head + 1) * groups)
    k, v, plain_k = (x[:, members[0]] for x in (rotated[1], rotated[2], plain[1]))
    block = min(128, config.window)
    exact, kept, dropped = [], {}, 0
    state = torch.zeros(1, len(k[0]), len(k[0]))

    def close(tokens):
        nonlocal state
        seen = {
            j: (torch.stack([plain_k[j], v[j]]) - stats.entry_mean[head]) / stats.entry_deviation[head] for j in tokens
        }
        gates = {j: small_net(layer.key_gates, head, seen[j].flatten()) for j in tokens}
        scores = {j: small_net(layer.token_score, head, seen[j].flatten())[0] for j in tokens}
        candidates = [j for j in tokens if j >= SINKS]
        chosen = sorted(candidates, key=lambda j: -(scores[j] + j % block / 2048))[:count]
        middle = tokens[block // 2]
        centres = turned_like(stats.code_centre[head, 0], plain_k[middle], k[middle], reach), stats.code_centre[head, 1]
        for j in chosen:
            kept[j] = [k[j], v[j]]
            for part, (centre, unit) in enumerate(zip(centres, stats.code_unit[head], strict=True)):
                if config.cache_bits < 16:
                    kept[j][part] = centre + unit * rounded(
                        (kept[j][part] - centre) / unit, config.cache_bits, part == 0
                    )
        for j in tokens:
            decay = -layer.decay_bias.A_log[head].exp() * F.softplus(gates[j][1] + layer.decay_bias.dt_bias[head])
            beta = (gates[j][0] + layer.write_bias.bias[head]).sigmoid() * (j in candidates and j not in chosen)
            key, value = layer.k_map.weight[head] @ seen[j][0], layer.v_map.weight[head] @ seen[j][1]
            state = delta_rule(state, key[None], value[None], decay[None], beta[None])
        return len(candidates) - len(chosen)

    def state_entry(member, t):
        query = (plain[0][t, member] - stats.query_mean[member]) / stats.query_deviation[member]
        logit, gate = small_net(layer.query_gates, member, query)
        bias = layer.state_bias
        logit = logit + bias.bias[member] + bias.growth[member] * math.log((dropped + 1) / 1024)
        found = state[0].T @ (layer.q_map.weight[member] @ query)
        found = found * (found.square().mean() + 1e-4).rsqrt() * layer.state_value.gain[member] * 2 * gate.sigmoid()
        value = (layer.state_value.constant[member] + found) * stats.entry_deviation[head, 1] + stats.entry_mean[
            head, 1
        ]
        return logit + bias.by_share[member] * math.log(4 * count / block + 0.04), value

    outputs = []
    for t in range(len(k)):
        # The oldest block closes once the tokens after it fill the window on their own.
        if t % block == 0 and len(exact) - block >= config.window:
            newly_dropped = close(exact[:block])
            dropped += newly_dropped * (exact[0] < (config.far_limit or math.inf))
            exact = exact[block:]
        exact.append(t)
        entries = kept | {j: [k[j], v[j]] for j in {*exact, *range(min(SINKS, t + 1))}}
        keys, values = (torch.stack(each) for each in zip(*entries.values(), strict=True))
        for member in members:
            scores, own_values = keys @ rotated[0][t, member] * scaling, values
            scores = softcap * (scores / softcap).tanh() if softcap else scores
            if dropped and not config.window_only:
                logit, value = state_entry(member, t)
                scores, own_values = torch.cat([scores, logit[None]]), torch.cat([values, value[None]])
            if sinks is not None:
                scores, own_values = torch.cat([scores, sinks[member, None]]), F.pad(own_values, (0, 0, 0, 1))
            outputs.append(scores.softmax(0) @ own_values)
    return torch.stack(outputs).unflatten(0, (-1, groups))


def token_wise_layer(layer, counts, sinks, x, rotated, plain, scaling, softcap):
    # RoPE turns the first channel together with the one with which it keeps its joint length.
    def joint_growth(reach):
        after, before = (keys[:, 0, [0, reach]].norm(dim=-1) for keys in (rotated[1], plain[1]))
        return (after / before).std()

    reach = 0 if rotated[1].equal(plain[1]) else min(range(1, layer.head_dim), key=joint_growth)
    heads = [
        token_wise_head(layer, sinks, *each, reach, rotated, plain, scaling, softcap) for each in enumerate(counts)
    ]
    return torch.cat(heads, 1)


def _behind_attention(attention, compute, shared_unturned=None):
    """Have a stock attention module return `compute(x, rotated, plain, scaling, softcap)` in place of its softmax."""
    attention.config = copy.copy(attention.config)
    attention.config._attn_implementation_internal = "oracle"

    def per_head(q, k, v):
        return [x[0].repeat_interleave(q.shape[1] // x.shape[1], 0).transpose(0, 1) for x in (q, k, v)]

    def prepare(module, args, kwargs):
        # A first pass with angles of zero gives the queries and keys before RoPE.
        plain, (cos, sin) = [], kwargs["position_embeddings"]
        module.oracle = lambda q, k, v, **_: plain.extend(per_head(q, k, v)) or q.transpose(1, 2)
        unturned = {"position_embeddings": (torch.ones_like(cos), torch.zeros_like(sin))}
        if "shared_kv_states" in kwargs:
            unturned["shared_kv_states"] = shared_unturned
        module.forward(*args, **kwargs | unturned)
        x = (args[0] if args else kwargs["hidden_states"])[0]
        module.oracle = lambda q, k, v, scaling, softcap=None, **_: compute(
            x, per_head(q, k, v), plain, scaling, softcap
        )[None]

    attention.register_forward_pre_hook(prepare, with_kwargs=True)


@torch.no_grad()
def logits(teacher, student, ids):
    """For one row, `ids` [1, T]. Only the new weights are taken from the student."""
    stock, window, shared = copy.deepcopy(teacher), student.config.window, {}
    for index, (block, own) in enumerate(zip(stock.get_decoder().layers, student.model.layers, strict=True)):
        if not hasattr(own, "self_attn") or (layer := getattr(own, "linear_attn", None)) is None:
            continue
        if student.config.share_logits is not None:
            counts = student.config.kept_counts()[index]
            sinks = getattr(block.self_attn, "sinks", None)
            _behind_attention(block.self_attn, functools.partial(token_wise_layer, layer, counts, sinks), shared)
        elif (pairs := student.config.kept_heads) is not None:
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
