"""The experiment's model: an embedding, one mLSTM block, and a head. With GDN as its memory, only the rule differs."""

import math
from typing import cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ...model.configuration_hybrid_gdn import READOUTS
from ...model.options import check_choice
from .memories import MEMORIES

WIDTH, INNER, HEADS = 94, 192, 4
_BLOCK, _TAPS = 4, 4
_SMALL = math.sqrt(2 / (5 * WIDTH))


class Norm(nn.Module):
    """Layer norm within each of `groups`, with the gain 1 + weight and no bias."""

    def __init__(self, width: int, groups: int = 1) -> None:
        super().__init__()
        self.weight, self.size = nn.Parameter(torch.zeros(width)), width // groups

    def forward(self, x: Tensor) -> Tensor:
        return F.layer_norm(x.unflatten(-1, (-1, self.size)), (self.size,)).flatten(-2) * (1 + self.weight)


class BlockDiagonal(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.weight = nn.Parameter(_SMALL * torch.randn(INNER // _BLOCK, _BLOCK, _BLOCK))

    def forward(self, x: Tensor) -> Tensor:
        # One dense product is far quicker than 48 tiny ones.
        diagonal = torch.eye(len(self.weight), dtype=x.dtype, device=x.device)[:, None, :, None]
        return F.linear(x, (diagonal * self.weight[:, :, None]).view(INNER, INNER))


class RecallModel(nn.Module):
    """Token ids [B, T] -> logits [B, T, vocab]. The starting weights do not depend on `memory` or `readout`.

    Attributes:
        form: None for the plain read, or the form of `orthogonal_read`.
    """

    def __init__(self, vocab: int, memory: str = "mlstm", readout: str = "plain") -> None:
        super().__init__()
        check_choice("memory", memory, tuple(MEMORIES))
        check_choice("readout", readout, READOUTS)
        self.memory, self.form = memory, None if readout == "plain" else "auto"
        self.embedding, self.head = nn.Embedding(vocab, WIDTH), nn.Linear(WIDTH, vocab)
        self.input_norm, self.read_norm, self.final_norm = Norm(WIDTH), Norm(INNER, HEADS), Norm(WIDTH)
        self.up, self.down = nn.Linear(WIDTH, 2 * INNER, bias=False), nn.Linear(INNER, WIDTH, bias=False)
        self.conv = nn.Conv1d(INNER, INNER, _TAPS, groups=INNER)
        self.q, self.k, self.v = BlockDiagonal(), BlockDiagonal(), BlockDiagonal()
        self.gates, self.skip = nn.Linear(3 * INNER, 2 * HEADS), nn.Parameter(torch.ones(INNER))
        with torch.no_grad():
            self.up.weight.normal_(0, _SMALL)
            self.down.weight.normal_(0, math.sqrt(4 / WIDTH))
            self.gates.weight.zero_()
            self.gates.bias.copy_(torch.cat([0.1 * torch.randn(HEADS), torch.linspace(3, 6, HEADS)]))

    def forward(self, ids: Tensor) -> Tensor:
        table = self.embedding.weight
        # A product, since the gradient of a lookup into so few rows is slow on a GPU.
        x = (ids[..., None] == torch.arange(len(table), device=ids.device)).to(table.dtype) @ table
        u, z = self.up(self.input_norm(x)).chunk(2, -1)
        padded, c = F.pad(u, (0, 0, _TAPS - 1, 0)), cast(Tensor, self.conv.bias)
        for j in range(_TAPS):
            c = c.addcmul(padded[:, j : j + ids.shape[1]], self.conv.weight[:, 0, j])
        c = F.silu(c)
        qkv = torch.cat([self.q(c), self.k(c), self.v(u)], -1)
        (q, k, v), (i, f) = qkv.unflatten(-1, (3, HEADS, -1)).unbind(2), self.gates(qkv).chunk(2, -1)
        read = MEMORIES[self.memory](q, k, v, i, f, self.form).flatten(2)
        return self.head(self.final_norm(x + self.down((self.read_norm(read) + self.skip * c) * F.silu(z))))
