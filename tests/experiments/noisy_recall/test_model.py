import pytest
import torch
import torch.nn.functional as F

from hf_hybrid_gdn.experiments.noisy_recall.memories import mlstm
from hf_hybrid_gdn.experiments.noisy_recall.model import RecallModel
from hf_hybrid_gdn.model.ops.orthogonal_read.reference import newton_schulz
from tests import tiny


def mlstm_loop(q, k, v, i, f, orthogonal):
    batch, length, heads, width = q.shape
    memory, n, m = q.new_zeros(batch, heads, width, width), torch.zeros_like(q[:, 0]), torch.zeros_like(i[:, 0])
    reads = []
    for t in range(length):
        before, m = F.logsigmoid(f[:, t]) + m, torch.maximum(F.logsigmoid(f[:, t]) + m, i[:, t])
        a, b, key = (before - m).exp()[..., None], (i[:, t] - m).exp()[..., None], k[:, t] / width**0.5
        memory, n = a[..., None] * memory + (b * key)[..., None] * v[:, t, :, None], a * n + b * key
        read = torch.einsum("bhk,bhkv->bhv", q[:, t], newton_schulz(memory) if orthogonal else memory)
        reads.append(read / (torch.maximum((q[:, t] * n).sum(-1).abs(), (-m).exp()) + 1e-6)[..., None])
    return torch.stack(reads, 1)


@pytest.mark.parametrize("memory", ["mlstm", "gdn"])
@pytest.mark.parametrize(("vocab", "count"), [(80, 77_716), (96, 80_740)])
def test_the_parameters_are_as_many_as_published(vocab, count, memory):
    assert sum(parameter.numel() for parameter in RecallModel(vocab, memory).parameters()) == count


@pytest.mark.parametrize("form", [None, "pytorch"])
@pytest.mark.parametrize("length", [1, 64, 150])
def test_mlstm_equals_its_recurrence(length, form):
    q, k, v, *_ = (x.double() for x in tiny.recurrence_inputs(length))
    i, f = 3 * torch.randn(2, 2, length, 3, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    inputs = [q, k, v, i, f + 4]
    expected = tiny.with_gradients(lambda *x: [mlstm_loop(*x, form)], inputs)
    tiny.close(tiny.with_gradients(lambda *x: [mlstm(*x, form)], inputs), expected, 1e-8)


@torch.no_grad()
def test_the_block_equals_its_formulas():
    model, ids = tiny.scramble(RecallModel(80), 0).double(), tiny.tokens(2, 20) % 80

    def norm(x, module, groups=1):
        return F.group_norm(x.flatten(0, 1), groups, 1 + module.weight).view_as(x)

    x = model.embedding(ids)
    u, z = model.up(norm(x, model.input_norm)).chunk(2, -1)
    c = F.silu(model.conv(F.pad(u.mT, (3, 0))).mT)
    qkv = [y @ torch.block_diag(*module.weight).T for y, module in ((c, model.q), (c, model.k), (u, model.v))]
    h = mlstm_loop(*(y.view(2, 20, 4, 48) for y in qkv), *model.gates(torch.cat(qkv, -1)).chunk(2, -1), False)
    y = x + model.down((norm(h.flatten(2), model.read_norm, 4) + model.skip * c) * F.silu(z))
    tiny.close(model(ids), model.head(norm(y, model.final_norm)), 1e-9)


@pytest.mark.parametrize("memory", ["mlstm", "gdn"])
def test_a_pair_starts_from_the_same_weights_and_is_causal(memory):
    ids, models = tiny.tokens(1, 70) % 80, []
    for readout in ("plain", "orthogonal"):
        torch.manual_seed(0)
        models.append(RecallModel(80, memory, readout))
        tiny.close(models[-1](ids)[:, :40], models[-1](ids[:, :40]))
    tiny.close(models[0].state_dict(), models[1].state_dict(), 0)
    assert not models[0](ids).allclose(models[1](ids), atol=0.01)
