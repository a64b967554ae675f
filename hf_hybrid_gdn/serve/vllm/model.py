"""A student as vLLM's Transformers back end builds its teacher, with only the attention replaced."""

import copy
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, AttentionInterface, PreTrainedConfig
from vllm.config import VllmConfig
from vllm.model_executor.layers.attention import Attention
from vllm.model_executor.layers.mamba.mamba_utils import get_temporal_copy_spec
from vllm.model_executor.models.interfaces import HasInnerState, IsHybrid
from vllm.model_executor.models.transformers import TransformersForCausalLM

from ...model import HybridGDNConfig
from ...model.cache.layer_types import HYBRID, LINEAR, SLIDING
from ...model.checkpoint.files import optional_file
from ...model.checkpoint.memory_only import MEMORY_NAME, on_top_of_teacher
from ...model.layers.adoption import family_of
from ...model.layers.hooks import Keywords
from ...model.modeling_hybrid_gdn import mixer_class
from .caches import block_size, cache_groups, page_layout, state_shapes
from .layers import MIX_OPERATION, ConvertedHeads, PureLayer, SplitAttention

_INTERFACE = "hybrid_gdn_vllm"


def _hand_over_input(_: nn.Module, args: tuple[Tensor, ...], kwargs: Keywords) -> tuple[tuple, Keywords]:
    """A hook on the teacher's attention module, which passes the arguments that it does not know on to `_attend`."""
    x = args[0] if args else kwargs["hidden_states"]
    return args, {**kwargs, "mixer_input": x, "mixer_rope": kwargs.get("position_embeddings")}


def _attend(
    module: Any, query: Tensor, key: Tensor, value: Tensor, mask: None, **kwargs: object
) -> tuple[Tensor, None]:
    return module.attn(query, key, value, kwargs["mixer_input"], kwargs["mixer_rope"]), None


AttentionInterface.register(_INTERFACE, _attend)


class HybridGDNForCausalLM(TransformersForCausalLM, HasInnerState, IsHybrid):
    """`config` is the teacher's configuration, and `student` the student's."""

    config: PreTrainedConfig
    student: HybridGDNConfig

    def __init__(self, *, vllm_config: VllmConfig, prefix: str = "") -> None:
        super().__init__(vllm_config=vllm_config, prefix=prefix)
        # vLLM records the pieces between these operations as CUDA graphs, and runs the operations themselves anew.
        splitting = vllm_config.compilation_config.splitting_ops
        if splitting and MIX_OPERATION not in splitting:
            splitting.append(MIX_OPERATION)

    @classmethod
    def get_mamba_state_shape_from_config(cls, vllm_config: VllmConfig) -> tuple[tuple[int, ...], ...]:
        return state_shapes(vllm_config.model_config.hf_config)

    @classmethod
    def get_mamba_state_dtype_from_config(cls, vllm_config: VllmConfig) -> tuple[torch.dtype, ...]:
        return torch.float32, vllm_config.model_config.dtype

    @classmethod
    def get_mamba_state_copy_func(cls) -> tuple[Any, ...]:
        """A prefix hit copies both parts of a page whole."""
        return get_temporal_copy_spec, get_temporal_copy_spec

    @classmethod
    def get_packed_hybrid_block_size(
        cls, vllm_config: VllmConfig, token_bytes: int, state_bytes: int, alignment: int
    ) -> int:
        return block_size(vllm_config.model_config.hf_config, token_bytes, state_bytes, alignment)

    @classmethod
    def get_kv_cache_groups(cls, vllm_config: VllmConfig, layer_configs: dict[str, Any]) -> list[Any]:
        return cache_groups(layer_configs)

    def _patch_config(self) -> None:
        self.student = self.config
        teacher = copy.deepcopy(self.student.teacher_config)
        # The back end looks at this class to learn how the family scales its logits.
        teacher.architectures = [MODEL_FOR_CAUSAL_LM_MAPPING[type(teacher)].__name__]
        self.config = self.text_config = teacher
        super()._patch_config()

    def _create_attention_instances(self, prefix: str = "") -> None:
        for index in range(self.start_layer, self.end_layer):
            name, fuser = self.attention_fusers[index]
            block = self.model.layers[index]
            mixer = None
            if self.student.layer_types[index] in (LINEAR, HYBRID):
                # The teacher's projections stay in vLLM's attention module, so there is none to take over.
                mixer = block.linear_attn = mixer_class(self.student).for_attention(self.student, index, nn.Module())
            if mixer is not None and not mixer.reads_teacher_heads:
                block.self_attn = PureLayer(mixer, name)
                continue

            attention = block.self_attn
            scaling = fuser.scale(attention) or self.student.head_dim**-0.5
            softcap = getattr(self.text_config, "attn_logit_softcapping", None)
            converted = None
            if mixer is not None:
                converted = ConvertedHeads(mixer, f"{name}.memory", family_of(attention), scaling, softcap)
            attention.attn = SplitAttention(self._kept(index, name, scaling, softcap), converted, f"{name}.attn")
            attention.config = copy.copy(attention.config)
            attention.config._attn_implementation = _INTERFACE
            attention.register_forward_pre_hook(_hand_over_input, with_kwargs=True)

    def _kept(self, index: int, name: str, scaling: float, softcap: float | None) -> dict[range, nn.Module]:
        """vLLM's attention for each of a layer's caches of keys and values."""
        student = self.student
        layer_type, width = student.layer_types[index], page_layout(student).heads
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
