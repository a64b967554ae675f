"""Moves a new GDN layer to where a few hundred steps of alignment go furthest."""

import torch.nn.functional as F
from torch import Tensor

from ...model.gated_delta_net import GatedDeltaNet
from ...model.headwise import HeadwiseMemory
from ...teachers.capture import Capture
from ...training.rates import rms
from ..start.layer import Mixer
from ..start.projections import constant_direction

_LINEAR_RANGE = 0.1
_OPEN_GATE = 4.0


def condition(mixer: Mixer, layer: Capture, x: Tensor) -> None:
    """Open the output gate, make SiLU nearly linear, and fit the output's size. `x` is a sample of the inputs.

    The decay and the write gate stay as `init` set them.
    """
    if isinstance(mixer, HeadwiseMemory):  # its gate starts open, and its read has been sized
        return
    mixer.g_proj.weight.add_(_OPEN_GATE * constant_direction(x))
    if isinstance(mixer, GatedDeltaNet):
        # Each of the three is normalised further on, so its size only decides how much SiLU bends it.
        for projection in (mixer.q_proj, mixer.k_proj, mixer.v_proj):
            projection.weight.mul_(_LINEAR_RANGE / rms(projection(x)).clamp_min(1e-12))
        output = mixer(x)
        target = layer.outputs[layer.held_out :][: len(x)].to(x.device).float()
        likeness = F.cosine_similarity(output.flatten(), target.flatten(), dim=0).clamp_min(0.1)
        mixer.norm.weight.mul_(likeness * rms(target) / rms(output).clamp_min(1e-12))
    else:  # the read stands for an average of values
        values = layer.block.tap(x.to(layer.inputs.dtype)).value
        mixer.norm.weight.mul_(0.5 * rms(values) / _OPEN_GATE)
