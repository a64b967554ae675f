"""One matrix for each of the teacher's queries, keys and values, which is all that a pure GDN layer has."""

import torch
from torch import Tensor, nn

from ...teachers.teacher import Block

# Without a norm, the heads differ from the matrix's output only by rounding, and by how well it carries a bias.
_NO_NORM = 0.02


def least_squares(x: Tensor, y: Tensor, ridge: float) -> Tensor:
    """The W for which W x is nearest to y. `ridge` is relative to the size of `x`."""
    x, y = x.flatten(0, -2).double(), y.flatten(0, -2).double()
    moments = x.T @ x
    moments.diagonal().add_(ridge * moments.diagonal().mean() + 1e-30)
    return torch.linalg.solve(moments, x.T @ y).T.float()


def constant_direction(x: Tensor) -> Tensor:
    """A row [1, C] that gives about 1 on inputs like `x`. Real hidden states have one, and it can carry a bias."""
    return least_squares(x, torch.ones_like(x[..., :1]), 1e-4)


def _unrotated(block: Block, x: Tensor) -> list[Tensor]:
    """The block's queries, keys and values before RoPE, each [B * T, heads * D] in fp32."""
    heads = block.tap(x.to(next(block.module.self_attn.parameters()).dtype), rotated=False)
    return [states.transpose(1, 2).flatten(2).flatten(0, 1).float() for states in (heads.query, heads.key, heads.value)]


def _weights_and_biases(block: Block, x: Tensor) -> list[tuple[Tensor, Tensor | None]]:
    linears = [getattr(block.module.self_attn, f"{name}_proj", None) for name in "qkv"]
    if all(isinstance(linear, nn.Linear) for linear in linears):
        return [(linear.weight.float(), linear.bias) for linear in linears]  # type: ignore[union-attr]
    # Fused projections, in whatever order: read them off the outputs for each basis vector, and for zero.
    width = x.shape[-1]
    probes = torch.eye(width + 1, width, device=x.device)[:, None]
    return [((out[:-1] - out[-1]).T, out[-1] if out[-1].any() else None) for out in _unrotated(block, probes)]


def copied_projections(block: Block, x: Tensor) -> list[Tensor]:
    """The matrices as they are, without the teacher's biases and norms."""
    return [weight for weight, _ in _weights_and_biases(block, x)]


def folded_projections(block: Block, x: Tensor) -> list[Tensor]:
    """Matrices that stand for the teacher's projections with their biases and norms, on inputs like `x`."""
    matrices = []
    for (weight, bias), target in zip(_weights_and_biases(block, x), _unrotated(block, x), strict=True):
        output = x.flatten(0, 1) @ weight.T
        if bias is not None:
            output = output + bias.float()
            weight = weight + bias.float()[:, None] * constant_direction(x)
        if (output - target).norm() > _NO_NORM * target.norm():
            # Whatever the norm's form, it comes to about one gain for each channel.
            gain = (output * target).sum(0).sign() * target.norm(dim=0) / output.norm(dim=0).clamp_min(1e-12)
            weight = weight * gain[:, None]
        matrices.append(weight)
    return matrices
