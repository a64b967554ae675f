"""The operation through which vLLM's compiled decoder calls a converted layer."""

from torch import Tensor, nn
from vllm.compilation.breakable_cudagraph import eager_break_during_capture
from vllm.config import get_current_vllm_config
from vllm.forward_context import get_forward_context
from vllm.utils.torch_utils import direct_register_custom_op

MIX_OPERATION = "vllm::hybrid_gdn_mix"


@eager_break_during_capture
def _mix(inputs: list[Tensor], output: Tensor, layer_name: str) -> None:
    """Opaque to the compiler, since what it does depends on the step's sequences."""
    context = get_forward_context()
    layer = context.no_compile_layers[layer_name]
    # vLLM measures the memory of a step before there is any cache.
    if context.attn_metadata is None:
        output.new_empty(layer.working_bytes() // output.itemsize)
    else:
        layer.mix(inputs, output, context.attn_metadata)


direct_register_custom_op(op_name=MIX_OPERATION.removeprefix("vllm::"), op_func=_mix, mutates_args=["output"])


class ConvertedLayer(nn.Module):
    """Runs a mixer on vLLM's pages. The mixer's weights stay in the block, under the checkpoint's names."""

    def __init__(self, mixer: nn.Module, name: str) -> None:
        super().__init__()
        vars(self)["mixer"] = mixer
        self.name = name
        get_current_vllm_config().compilation_config.static_forward_context[name] = self

    def working_bytes(self) -> int:
        """What `mix` may take while it runs, where that is more than the decoder's other layers leave free."""
        return 0

    def mix(self, inputs: list[Tensor], output: Tensor, metadata: dict) -> None:
        raise NotImplementedError
