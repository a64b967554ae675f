"""Lets a module of ours run the code of one of the teacher's, with the weights under our module's name."""

import sys
from types import ModuleType
from typing import Any, Self

from torch import nn

_REGISTRIES = ("_modules", "_parameters", "_buffers", "_non_persistent_buffers_set")


class Adopter(nn.Module):
    """Holds another module's children and tensors as its own, so that their names gain no prefix.

    The two share their registries. Whatever replaces a child here, as peft and the quantisers do, replaces it there.

    Attributes:
        adopted: The other module. It is not a child, and so appears in no state dict.
    """

    adopted: Any

    def adopt(self, module: nn.Module) -> None:
        if clashes := self._modules.keys() & module._modules.keys():
            raise ValueError(f"{type(module).__name__} has a part named {min(clashes)}, and so has the GDN layer.")
        for registry in _REGISTRIES:
            getattr(self, registry).update(getattr(module, registry))
        self._share_registries(module)

    def _share_registries(self, module: nn.Module) -> None:
        vars(module).update({registry: getattr(self, registry) for registry in _REGISTRIES})
        vars(self)["adopted"] = module

    def train(self, mode: bool = True) -> Self:
        self.adopted.training = mode
        return super().train(mode)

    def _replicate_for_data_parallel(self) -> Self:
        # Trainer uses `nn.DataParallel` for several GPUs in one process, and each replica has its own registries.
        replica = super()._replicate_for_data_parallel()
        replica._share_registries(self.adopted._replicate_for_data_parallel())
        return replica


def family_of(module: nn.Module) -> ModuleType:
    """The file that defines a module of the teacher's, with the functions that its family uses."""
    return sys.modules[type(module).__module__]


def output_projection(attention: nn.Module) -> nn.Linear:
    """The linear map that an attention module ends with."""
    for name in ("o_proj", "out_proj", "dense"):
        if isinstance(projection := getattr(attention, name, None), nn.Linear):
            return projection
    raise ValueError(f"{type(attention).__name__} has no output projection, such as `o_proj`.")


def has_learned_sinks(attention: nn.Module) -> bool:
    """Whether each head's softmax has a further, learned logit with no value, as gpt-oss's have."""
    return isinstance(getattr(attention, "sinks", None), nn.Parameter)
