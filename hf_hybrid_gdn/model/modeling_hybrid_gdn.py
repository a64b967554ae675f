"""A decoder whose layers are the teacher's softmax attention or Gated DeltaNet, as `config.layer_types` says."""

import json
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformers import Cache, CompileConfig, DynamicCache, GenerationMixin, PreTrainedModel
from transformers import initialization as init
from transformers.modeling_layers import GradientCheckpointingLayer
from transformers.modeling_outputs import BaseModelOutputWithPast, CausalLMOutputWithPast
from transformers.modeling_utils import slice_logits_to_keep
from transformers.models.llama.modeling_llama import LlamaMLP, LlamaRotaryEmbedding
from transformers.utils import cached_file, can_return_tuple
from transformers.utils.deprecation import deprecate_kwarg
from transformers.utils.generic import merge_with_config_defaults
from transformers.utils.output_capturing import capture_outputs

from .attention import ATTENTION, RMSNorm
from .configuration_hybrid_gdn import LINEAR, HybridGDNConfig
from .gated_delta_net import CausalConvolution, Decay, GatedDeltaNet, RecurrentMixer
from .layout import TokenLayout
from .masks import flash_boundaries, prepare_masks
from .memory import fit_cache
from .replay import StepReplay, can_replay
from .window import HeadMap, WindowedGatedDeltaNet

REPORT_NAME = "conversion_report.json"
_PUSH_OPTIONS = ("repo_id", "token", "private", "commit_message", "create_pr")
_HUB_OPTIONS = ("cache_dir", "local_files_only", "revision", "subfolder", "token")


def make_mixer(config: HybridGDNConfig, layer_idx: int) -> GatedDeltaNet | WindowedGatedDeltaNet:
    return GatedDeltaNet(config, layer_idx) if config.window is None else WindowedGatedDeltaNet(config, layer_idx)


class HybridGDNDecoderLayer(GradientCheckpointingLayer):
    """A pre-norm block with either `self_attn` or `linear_attn`."""

    def __init__(self, config: HybridGDNConfig, layer_idx: int) -> None:
        super().__init__()
        assert config.layer_types is not None
        self.layer_type = config.layer_types[layer_idx]
        if self.layer_type == LINEAR:
            self.linear_attn = make_mixer(config, layer_idx)
        else:
            self.self_attn = ATTENTION[config.teacher_model_type](config, layer_idx)
        self.mlp = LlamaMLP(config)
        self.input_layernorm = RMSNorm(config.hidden_size, config.rms_norm_eps)
        self.post_attention_layernorm = RMSNorm(config.hidden_size, config.rms_norm_eps)

    def feed_forward(self, hidden_states: Tensor) -> Tensor:
        return hidden_states + self.mlp(self.post_attention_layernorm(hidden_states))

    def forward(
        self,
        hidden_states: Tensor,
        position_embeddings: tuple[Tensor, Tensor],
        attention_mask: Tensor | None = None,
        layout: TokenLayout | None = None,
        cache: Cache | None = None,
        mixer_loss: Callable[[Tensor], Tensor] | None = None,
        **kwargs: Any,
    ) -> Tensor:
        """The block's output or, for distillation, `mixer_loss` of its token mixer's."""
        x = self.input_layernorm(hidden_states)
        if self.layer_type == LINEAR:
            mixed = self.linear_attn(x, position_embeddings=position_embeddings, layout=layout, cache=cache)
        else:
            mixed, _ = self.self_attn(x, position_embeddings, attention_mask, cache=cache, **kwargs)
        return self.feed_forward(hidden_states + mixed) if mixer_loss is None else mixer_loss(mixed)


class HybridGDNPreTrainedModel(PreTrainedModel):
    config: HybridGDNConfig
    base_model_prefix = "model"
    supports_gradient_checkpointing = True
    _no_split_modules = ["HybridGDNDecoderLayer"]
    _skip_keys_device_placement = ["cache"]
    _keep_in_fp32_modules_strict = ["A_log", "dt_bias"]
    _supports_flash_attn = True
    _supports_sdpa = True
    _can_compile_fullgraph = True
    _can_record_outputs = {"hidden_states": HybridGDNDecoderLayer, "attentions": list(ATTENTION.values())}

    def _init_weights(self, module: nn.Module) -> None:
        super()._init_weights(module)
        if isinstance(module, CausalConvolution | Decay | HeadMap):
            for name, value in module.starting_values().items():
                init.copy_(getattr(module, name), value)

    @property
    def last_backend(self) -> str | None:
        """The implementation of the recurrence that ran the latest call: "fla", "chunked" or "reference"."""
        return next((module.last_backend for module in self.modules() if isinstance(module, RecurrentMixer)), None)

    @classmethod
    def from_pretrained(cls, *args: Any, **kwargs: Any) -> Any:
        # Kernels from the Hub would displace this model's own, and cannot be fetched offline.
        kwargs.setdefault("use_kernels", kwargs.get("kernel_config") is not None)
        return super().from_pretrained(*args, **kwargs)

    def save_pretrained(self, save_directory: str | os.PathLike, *args: Any, **kwargs: Any) -> None:
        self.config.auto_map = {
            "AutoConfig": "configuration_hybrid_gdn.HybridGDNConfig",
            "AutoModel": "modeling_hybrid_gdn.HybridGDNModel",
            "AutoModelForCausalLM": "modeling_hybrid_gdn.HybridGDNForCausalLM",
        }
        # FSDP swaps in a class of its own, whose source Transformers would save in place of this file.
        kind = type(self)
        self.__class__ = kind.__bases__[-1] if kind.__name__.startswith("FSDP") else kind
        try:
            PreTrainedModel.save_pretrained(self, save_directory, *args, **kwargs)
        finally:
            self.__class__ = kind


class HybridGDNModel(HybridGDNPreTrainedModel):
    """The decoder without a language-modelling head."""

    def __init__(self, config: HybridGDNConfig) -> None:
        super().__init__(config)
        self.embed_tokens = nn.Embedding(config.vocab_size, config.hidden_size, config.pad_token_id)
        self.layers: Any = nn.ModuleList(HybridGDNDecoderLayer(config, i) for i in range(config.num_hidden_layers))
        self.norm = RMSNorm(config.hidden_size, config.rms_norm_eps)
        self.rotary_emb = LlamaRotaryEmbedding(config)
        self.gradient_checkpointing = False
        self.post_init()

    @deprecate_kwarg("past_key_values", "5.40.0", new_name="cache")
    @merge_with_config_defaults
    @capture_outputs
    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | dict[str, Any] | None = None,
        position_ids: Tensor | None = None,
        cache: Cache | None = None,
        inputs_embeds: Tensor | None = None,
        use_cache: bool | None = None,
        **kwargs: Any,
    ) -> BaseModelOutputWithPast:
        if (input_ids is None) == (inputs_embeds is None):
            raise ValueError("Pass exactly one of `input_ids` and `inputs_embeds`.")
        hidden_states = self.embed_tokens(input_ids) if inputs_embeds is None else inputs_embeds
        if cache is not None:
            fit_cache(cache, self.config)
        masks, layout, position_ids = prepare_masks(
            self.config, hidden_states, attention_mask, position_ids, kwargs.get("cu_seq_lens_q"), cache
        )
        kwargs |= flash_boundaries(self.config, layout)
        if use_cache and cache is None:
            cache = DynamicCache(config=self.config)

        position_embeddings = self.rotary_emb(hidden_states, position_ids)
        for layer, layer_type in zip(self.layers, self.config.layer_types or [], strict=True):
            hidden_states = layer(
                hidden_states,
                position_embeddings=position_embeddings,
                attention_mask=None if layer_type == LINEAR else masks[layer_type],
                layout=layout,
                cache=cache,
                position_ids=position_ids,
                **kwargs,
            )
        return BaseModelOutputWithPast(last_hidden_state=self.norm(hidden_states), cache=cache if use_cache else None)


class HybridGDNForCausalLM(HybridGDNPreTrainedModel, GenerationMixin):
    """A hybrid language model.

    Attributes:
        conversion_report: What `from_teacher` measured, or None. Saved and loaded with the weights.
        teacher_tokenizer: The tokenizer that `from_teacher` found, or None. Saved with the weights.
    """

    _tied_weights_keys = {"lm_head.weight": "model.embed_tokens.weight"}

    def __init__(self, config: HybridGDNConfig) -> None:
        super().__init__(config)
        self.model = HybridGDNModel(config)
        self.lm_head = nn.Linear(config.hidden_size, config.vocab_size, bias=False)
        self.conversion_report: dict[str, Any] | None = None
        self.teacher_tokenizer: Any = None
        self.post_init()

    @classmethod
    def from_teacher(cls, teacher: str | os.PathLike | PreTrainedModel, **options: Any) -> "HybridGDNForCausalLM":
        """Convert a pretrained Transformer. `hf_hybrid_gdn.convert.convert` describes the options."""
        try:
            from hf_hybrid_gdn.convert import convert
        except ImportError as error:
            raise ImportError("Converting a teacher needs the hf-hybrid-gdn package: install it first.") from error
        return convert(teacher, **options)

    @classmethod
    def from_pretrained(cls, pretrained_model_name_or_path: Any, *args: Any, **kwargs: Any) -> Any:
        loaded = super().from_pretrained(pretrained_model_name_or_path, *args, **kwargs)
        if pretrained_model_name_or_path is not None:
            options = {name: kwargs[name] for name in _HUB_OPTIONS if name in kwargs}
            try:
                path = cached_file(pretrained_model_name_or_path, REPORT_NAME, **options)
            except OSError:  # a model that was never converted has no report
                path = None
            if path is not None:
                model = loaded[0] if isinstance(loaded, tuple) else loaded
                model.conversion_report = json.loads(Path(path).read_text(encoding="utf-8"))
        return loaded

    def get_compiled_call(self, compile_config: CompileConfig | None = None) -> Callable:
        """What `generate` decodes with from a static cache: a CUDA graph, unless `torch.compile` is asked for."""
        if compile_config is None and can_replay(self):
            return StepReplay(self)
        return super().get_compiled_call(compile_config)

    def save_report(self, folder: Path) -> None:
        """Write the report and, where the package is installed, the model card."""
        if self.conversion_report is not None:
            partial = folder / f".{REPORT_NAME}.partial"
            partial.write_text(json.dumps(self.conversion_report, indent=1), encoding="utf-8")
            partial.replace(folder / REPORT_NAME)
        try:
            from hf_hybrid_gdn.publish.card import write_card
        except ImportError:
            return
        write_card(self, folder)

    def save_pretrained(
        self, save_directory: str | os.PathLike, is_main_process: bool = True, *args: Any, **kwargs: Any
    ) -> None:
        folder, saving = Path(save_directory), self.should_save_on_this_rank(is_main_process)
        if folder.is_file():
            raise NotADirectoryError(f"{folder} is a file. Give a folder to save the model in.")
        push = kwargs.pop("push_to_hub", False)
        destination = {name: kwargs.pop(name) for name in _PUSH_OPTIONS if name in kwargs}
        super().save_pretrained(save_directory, is_main_process, *args, **kwargs)
        if saving:
            if self.teacher_tokenizer is not None:
                self.teacher_tokenizer.save_pretrained(folder)
            self.save_report(folder)
        if saving and push:
            repo_id = destination.pop("repo_id", folder.name)
            self.push_to_hub(repo_id, max_shard_size=kwargs.get("max_shard_size"), **destination)

    def push_to_hub(self, repo_id: str, *, max_shard_size: int | str | None = None, **options: Any) -> Any:
        """Upload the weights, code, tokenizer, report and card in one commit. The options are Transformers' own."""
        try:
            from hf_hybrid_gdn.publish.hub import push_model
        except ImportError:
            return super().push_to_hub(repo_id, max_shard_size=max_shard_size or "50GB", **options)
        return push_model(self, repo_id, max_shard_size or "50GB", **options)

    @deprecate_kwarg("past_key_values", "5.40.0", new_name="cache")
    @can_return_tuple
    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | dict[str, Any] | None = None,
        position_ids: Tensor | None = None,
        cache: Cache | None = None,
        inputs_embeds: Tensor | None = None,
        labels: Tensor | None = None,
        use_cache: bool | None = None,
        logits_to_keep: int | torch.Tensor = 0,
        objective: Callable[[nn.Module], Tensor] | None = None,
        **kwargs: Any,
    ) -> CausalLMOutputWithPast:
        """With `objective`, the loss is that function of this model: a trainer's own pass, seen by DDP and FSDP."""
        if objective is not None:
            return CausalLMOutputWithPast(loss=objective(self))
        outputs = self.model(
            input_ids=input_ids,
            attention_mask=attention_mask,
            position_ids=position_ids,
            cache=cache,
            inputs_embeds=inputs_embeds,
            use_cache=use_cache,
            **kwargs,
        )
        logits = self.lm_head(slice_logits_to_keep(outputs.last_hidden_state, logits_to_keep))
        loss = None
        if labels is not None:
            loss = self.loss_function(logits=logits, labels=labels, vocab_size=self.config.vocab_size, **kwargs)
        return CausalLMOutputWithPast(
            loss=loss,
            logits=logits,
            cache=outputs.cache,
            hidden_states=outputs.hidden_states,
            attentions=outputs.attentions,
        )


HybridGDNModel.register_for_auto_class("AutoModel")
HybridGDNForCausalLM.register_for_auto_class("AutoModelForCausalLM")
