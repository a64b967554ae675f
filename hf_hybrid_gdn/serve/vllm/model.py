"""A student as vLLM's Transformers back end builds its teacher, with only the attention replaced."""

import copy
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, AttentionInterface
from vllm.model_executor.layers.attention import Attention
from vllm.model_executor.layers.mamba.mamba_utils import get_temporal_copy_spec
from vllm.model_executor.models.interfaces import HasInnerState, IsHybrid
from vllm.model_executor.models.transformers import TransformersForCausalLM

from ...model import HybridGDNConfig
from ...model.attention import family_of
from ...model.configuration_hybrid_gdn import HYBRID, LINEAR, SLIDING
from ...model.gated_delta_net import GatedDeltaNet
from ...model.headwise import HeadwiseMemory
from ...model.memory_only import MEMORY_NAME, on_top_of_teacher
from ...model.saved_files import optional_file
from ...model.window import WindowedGatedDeltaNet
from .caches import block_size, cache_groups, heads_in_a_cache, state_shapes
from .layers import MIX_OPERATION, ConvertedHeads, PureLayer, SplitAttention

_INTERFACE = "hybrid_gdn_vllm"


def _hand_over_input(_: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """A hook on the teacher's attention module, which passes the arguments that it does not know on to `_attend`."""
    x = args[0] if args else kwargs["hidden_states"]
    return args, {**kwargs, "mixer_input": x, "mixer_rope": kwargs.get("position_embeddings")}


def _attend(module: Any, query: Tensor, key: Tensor, value: Tensor, mask: None, **kwargs: Any) -> tuple[Tensor, None]:
    return module.attn(query, key, value, kwargs["mixer_input"], kwargs["mixer_rope"]), None


AttentionInterface.register(_INTERFACE, _attend)


class HybridGDNForCausalLM(TransformersForCausalLM, HasInnerState, IsHybrid):
    """`config` is the teacher's configuration, and `student` the student's."""

    config: Any
    student: HybridGDNConfig

    def __init__(self, *, vllm_config: Any, prefix: str = "") -> None:
        super().__init__(vllm_config=vllm_config, prefix=prefix)
        # vLLM records the pieces between these operations as CUDA graphs, and runs the operations themselves anew.
        splitting = vllm_config.compilation_config.splitting_ops
        if splitting and MIX_OPERATION not in splitting:
            splitting.append(MIX_OPERATION)

    @classmethod
    def get_mamba_state_shape_from_config(cls, vllm_config: Any) -> tuple[tuple[int, ...], ...]:
        return state_shapes(vllm_config.model_config.hf_config)

    @classmethod
    def get_mamba_state_dtype_from_config(cls, vllm_config: Any) -> tuple[torch.dtype, ...]:
        return torch.float32, vllm_config.model_config.dtype

    @classmethod
    def get_mamba_state_copy_func(cls) -> tuple[Any, ...]:
        """A prefix hit copies both parts of a page whole."""
        return get_temporal_copy_spec, get_temporal_copy_spec

    @classmethod
    def get_packed_hybrid_block_size(cls, vllm_config: Any, token_bytes: int, state_bytes: int, alignment: int) -> int:
        return block_size(vllm_config.model_config.hf_config, token_bytes, state_bytes, alignment)

    @classmethod
    def get_kv_cache_groups(cls, vllm_config: Any, layer_configs: dict[str, Any]) -> list[Any]:
        return cache_groups(layer_configs)

    def _patch_config(self) -> None:
        self.student = self.config
        teacher = copy.deepcopy(self.student.teacher_config)
        # The back end looks at this class to learn how the family scales its logits.
        teacher.architectures = [MODEL_FOR_CAUSAL_LM_MAPPING[type(teacher)].__name__]
        self.config = self.text_config = teacher
        super()._patch_config()

    def _create_attention_instances(self, prefix: str = "") -> None:
        assert self.student.layer_types is not None
        for index in range(self.start_layer, self.end_layer):
            name, fuser = self.attention_fusers[index]
            block = self.model.layers[index]
            layer_type = self.student.layer_types[index]
            if layer_type == LINEAR and self.student.window is None:
                block.linear_attn = GatedDeltaNet(self.student, index)
                block.self_attn = PureLayer(block.linear_attn, name)
                continue

            attention = block.self_attn
            scaling = fuser.scale(attention) or self.student.head_dim**-0.5
            softcap = getattr(self.text_config, "attn_logit_softcapping", None)
            converted = None
            if layer_type in (LINEAR, HYBRID):
                block.linear_attn = self._memory(index)
                converted = ConvertedHeads(block.linear_attn, f"{name}.memory", family_of(attention), scaling, softcap)
            attention.attn = SplitAttention(self._kept(index, name, scaling, softcap), converted, f"{name}.attn")
            attention.config = copy.copy(attention.config)
            attention.config._attn_implementation = _INTERFACE
            attention.register_forward_pre_hook(_hand_over_input, with_kwargs=True)

    def _memory(self, index: int) -> HeadwiseMemory | WindowedGatedDeltaNet:
        if self.student.kept_heads is not None:
            return HeadwiseMemory(self.student, index, self.student.kept_heads_in(index))
        # The projections stay in vLLM's attention module, so there is nothing to take over.
        return WindowedGatedDeltaNet(self.student, index, nn.Module())

    def _kept(self, index: int, name: str, scaling: float, softcap: float | None) -> dict[range, nn.Module]:
        """vLLM's attention for each of a layer's caches of keys and values."""
        student = self.student
        assert student.layer_types is not None
        layer_type, width = student.layer_types[index], heads_in_a_cache(student)
        starts: Iterable[int] = range(0, student.num_key_value_heads, width)
        if layer_type in (LINEAR, HYBRID):
            starts = student.kept_heads_in(index)
        return {
            range(start, start + width): Attention(
                num_heads=width * student.num_attention_heads // student.num_key_value_heads,
                head_size=student.head_dim,
                scale=scaling,
                num_kv_heads=width,
                cache_config=self.cache_config,
                logits_soft_cap=softcap,
                per_layer_sliding_window=student.sliding_window if layer_type == SLIDING else None,
                prefix=f"{name}.attn.head_{start}",
            )
            for start in starts
        }

    def _with_teacher_names(self, weights: Iterable[tuple[str, Tensor]]) -> Iterator[tuple[str, Tensor]]:
        """A window student saves the teacher's attention among its own weights."""
        own = {name for name, _ in self.named_parameters()}
        for name, tensor in weights:
            yield name if name in own else name.replace(".linear_attn.", ".self_attn."), tensor

    def load_weights(self, weights: Iterable[tuple[str, Tensor]]) -> set[str]:
        hub = {"revision": self.model_config.revision, "cache_dir": self.vllm_config.load_config.download_dir}
        if (memory_file := optional_file(self.model_config.model, MEMORY_NAME, hub)) is not None:
            weights = on_top_of_teacher(memory_file, self.student, {"cache_dir": hub["cache_dir"]}).items()
        return super().load_weights(self._with_teacher_names(weights))
