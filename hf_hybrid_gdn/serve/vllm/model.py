"""A student as vLLM's Transformers back end builds its teacher, with only the attention replaced."""

import copy
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, PreTrainedConfig
from vllm.config import VllmConfig
from vllm.model_executor.layers.attention import Attention
from vllm.model_executor.layers.linear import QKVParallelLinear
from vllm.model_executor.layers.mamba.mamba_utils import get_temporal_copy_spec
from vllm.model_executor.models.interfaces import HasInnerState, IsHybrid, SupportsMRoPE
from vllm.model_executor.models.transformers import TransformersForCausalLM, TransformersMoEForCausalLM
from vllm.model_executor.models.transformers.base import Base

from ...model import HybridGDNConfig
from ...model.cache.layer_types import LINEAR, SLIDING, borrowing_layers
from ...model.layers.gated_delta_net import GatedDeltaNet
from ...model.wrapper.vision import VISION_PREFIX
from .caches import cache_groups, open_bytes, own_heads, page_plan
from .operation import MIX_OPERATION
from .placement import convert_layers
from .recurrent import PureLayer, house_recurrent_layers
from .sharding import Shard
from .teacher import of_text_model, teacher_sources


class StudentMixin(Base):
    """Goes before one of the back end's classes.

    `config` is the teacher's configuration, and `student` the student's. `shards` are this rank's, by layer.
    """

    config: PreTrainedConfig
    student: HybridGDNConfig
    shards: dict[int, Shard]
    num_moe_layers = 0

    def __init__(self, *, vllm_config: VllmConfig, prefix: str = "") -> None:
        super().__init__(vllm_config=vllm_config, prefix=prefix)
        self.secondary_weights = teacher_sources(vllm_config.model_config)
        # Or vLLM would leave out an adapter's weights for a projection that the teacher has packed, as Phi-3 has.
        for name, module in self.named_modules():
            if isinstance(module, QKVParallelLinear):
                own_name = name.rpartition(".")[2]
                self.packed_modules_mapping.setdefault(own_name, [own_name])
        # vLLM records the pieces between these operations as CUDA graphs, and runs the operations themselves anew.
        splitting = vllm_config.compilation_config.splitting_ops
        if splitting and MIX_OPERATION not in splitting:
            splitting.append(MIX_OPERATION)
        # Only then, since vLLM's runner for CPUs refuses any model that has this attribute.
        if vllm_config.num_speculative_tokens:
            from .drafts import WholePageCopies

            self.get_model_state_cls = lambda: WholePageCopies

    @classmethod
    def get_mamba_state_shape_from_config(cls, vllm_config: VllmConfig) -> tuple[tuple[int]]:
        return ((open_bytes(vllm_config),),)

    @classmethod
    def get_mamba_state_dtype_from_config(cls, vllm_config: VllmConfig) -> tuple[torch.dtype]:
        return (torch.uint8,)

    @classmethod
    def get_mamba_state_copy_func(cls) -> tuple[Any]:
        return (get_temporal_copy_spec,)

    @classmethod
    def get_packed_hybrid_block_size(cls, vllm_config: VllmConfig, *_: int) -> int:
        return page_plan(vllm_config).tokens

    @classmethod
    def get_kv_cache_groups(cls, vllm_config: VllmConfig, layer_configs: dict[str, Any]) -> list[Any]:
        return cache_groups(vllm_config, layer_configs)

    def _teacher_config(self) -> PreTrainedConfig:
        raise NotImplementedError

    def _patch_config(self) -> None:
        self.student = self.config
        self.config = self._teacher_config()
        self.text_config = self.config.get_text_config()
        super()._patch_config()

    def replace_modules(self) -> None:
        if self.model_config.is_moe:
            super().replace_modules()
        else:
            TransformersForCausalLM.replace_modules(self)

    def _create_attention_instances(self, prefix: str = "") -> None:
        student, layers, blocks, names, scalings = self.student, self.model.get_decoder().layers, {}, {}, {}
        for index in range(self.start_layer, self.end_layer):
            if index in student.recurrent_layers:
                continue
            block, (names[index], fuser) = layers[index], self.attention_fusers[index]
            scalings[index] = fuser.scale(block.self_attn) or own_heads(self.vllm_config, index)[1] ** -0.5
            if student.layer_types[index] != LINEAR:
                block.self_attn.attn = self._stock_attention(index, scalings[index])
            elif student.share_logits is None:
                block.linear_attn = GatedDeltaNet(student, index)
                block.self_attn = PureLayer(block.linear_attn, names[index])
            else:
                blocks[index] = block
        self.shards = convert_layers(self.vllm_config, blocks, names, scalings) if blocks else {}
        if student.recurrent_layers:
            recurrent = {f"model.layers.{index}": layers[index] for index in student.recurrent_layers}
            house_recurrent_layers(recurrent, [block.self_attn.attn for block in blocks.values()])

    def _lender(self, index: int) -> str | None:
        """The name of the attention whose cache that layer reads, if it has none of its own."""
        borrowing, kinds = borrowing_layers(self.student.teacher_config), self.student.layer_types
        if index not in borrowing:
            return None
        lender = max(other for other in range(index) if other not in borrowing and kinds[other] == kinds[index])
        return f"{self.attention_fusers[lender][0]}.attn"

    def _stock_attention(self, index: int, scaling: float) -> Attention:
        (name, fuser), (heads, size) = self.attention_fusers[index], own_heads(self.vllm_config, index)
        sinks = fuser.sinks(self.get_submodule(name))
        return Attention(
            num_heads=self.model_config.get_num_attention_heads(self.parallel_config),
            head_size=size,
            scale=scaling,
            num_kv_heads=heads,
            cache_config=self.cache_config,
            quant_config=self.quant_config,
            logits_soft_cap=getattr(self.text_config, "attn_logit_softcapping", None),
            per_layer_sliding_window=self.student.sliding_window
            if self.student.layer_types[index] == SLIDING
            else None,
            prefix=f"{name}.attn",
            kv_sharing_target_layer_name=self._lender(index),
            **({} if sinks is None else {"sinks": sinks}),
        )

    def _own_shards(self, weights: Iterable[tuple[str, Tensor]]) -> Iterator[tuple[str, Tensor]]:
        """Each of a token-wise layer's tensors has the heads as its first dimension."""
        shards = {f"model.layers.{index}": shard for index, shard in self.shards.items()}
        for name, tensor in weights:
            shard = shards.get(name.partition(".linear_attn.")[0])
            yield name, tensor if shard is None else shard.of(tensor)


class HybridGDNForCausalLM(StudentMixin, TransformersMoEForCausalLM, HasInnerState, IsHybrid, SupportsMRoPE):
    def _teacher_config(self) -> PreTrainedConfig:
        teacher = copy.deepcopy(self.student.teacher_config)
        # The back end looks at this class to learn how the family scales its logits.
        if type(teacher) in MODEL_FOR_CAUSAL_LM_MAPPING:
            teacher.architectures = [MODEL_FOR_CAUSAL_LM_MAPPING[type(teacher)].__name__]
        return teacher

    def get_mrope_input_positions(self, input_tokens: list[int], *_: object, **__: object) -> tuple[Tensor, int]:
        """For the text model of a Qwen-VL, whose three axes all count the tokens."""
        return torch.arange(len(input_tokens)).expand(3, -1), 0

    def load_weights(self, weights: Iterable[tuple[str, Tensor]]) -> set[str]:
        if self.secondary_weights:
            weights = of_text_model(weights, dict(self.model.named_children()))
        of_text = ((name, tensor) for name, tensor in weights if not name.startswith(VISION_PREFIX))
        return super().load_weights(self._own_shards(of_text))
