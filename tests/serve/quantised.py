"""Quantised copies of a teacher, in the formats in which they are published."""

import json
import shutil

import torch
from safetensors.torch import load_file, save_file

GROUP = 128


def _fp8(weight):
    blocks = weight.unflatten(1, (-1, GROUP)).unflatten(0, (-1, GROUP))
    scales = blocks.abs().amax((1, 3), keepdim=True) / 448
    codes = (blocks / scales).to(torch.float8_e4m3fn)
    return {"weight": codes.view_as(weight), "weight_scale_inv": scales[:, 0, :, 0]}, codes.float() * scales


def _four_bits(weight):
    """Codes like `weight`, with 8 for zero; scales [groups, outputs]; and the weights that they stand for."""
    groups = weight.unflatten(1, (-1, GROUP))
    scales = (groups.abs().amax(2, keepdim=True) / 7).half()
    levels = (groups / scales).round()
    return (levels.long() + 8).view_as(weight), scales[..., 0].T, levels * scales


def _words(codes, order=range(8)):
    return (codes.unflatten(1, (-1, 8))[..., list(order)] << 4 * torch.arange(8)).sum(2).int()


def _gptq(weight):
    codes, scales, rounded = _four_bits(weight)
    order = torch.arange(weight.shape[1], dtype=torch.int32) // GROUP
    zeros = _words(torch.full(scales.shape, 7))
    return {"qweight": _words(codes).T, "scales": scales, "qzeros": zeros, "g_idx": order}, rounded


def _awq(weight):
    codes, scales, rounded = _four_bits(weight)
    zeros = _words(torch.full(scales.shape, 8))
    return {"qweight": _words(codes.T, (0, 2, 4, 6, 1, 3, 5, 7)), "scales": scales, "qzeros": zeros}, rounded


FORMATS = {
    "fp8": (_fp8, {"activation_scheme": "dynamic", "fmt": "e4m3", "weight_block_size": [GROUP, GROUP]}),
    "gptq": (_gptq, {"bits": 4, "group_size": GROUP, "desc_act": False, "sym": True}),
    "awq": (_awq, {"bits": 4, "group_size": GROUP, "version": "gemm", "zero_point": True}),
}


def quantised_copy(teacher, folder, method):
    """Saves the copy in `folder`, and returns the weights that its codes stand for."""
    (quantise, options), tensors, rounded = FORMATS[method], load_file(teacher / "model.safetensors"), {}
    for name in [name for name in tensors if name.endswith("_proj.weight")]:
        weight = tensors.pop(name)
        parts, values = quantise(weight)
        tensors |= {name.removesuffix("weight") + part: tensor.contiguous() for part, tensor in parts.items()}
        rounded[name] = values.view_as(weight)
    shutil.copytree(teacher, folder)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    config = json.loads((teacher / "config.json").read_text())
    (folder / "config.json").write_text(
        json.dumps(config | {"quantization_config": options | {"quant_method": method}})
    )
    return rounded
