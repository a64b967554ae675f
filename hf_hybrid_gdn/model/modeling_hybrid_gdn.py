"""The teacher's own decoder, with Gated DeltaNet in place of attention where `config.layer_types` says so."""

import dataclasses
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, Self

import torch
from torch import Tensor, nn
from transformers import (
    MODEL_MAPPING,
    Cache,
    DynamicCache,
    PreTrainedModel,
    PreTrainedTokenizerBase,
)
from transformers import initialization as init
from transformers.modeling_layers import GenericForSequenceClassification, GenericForTokenClassification
from transformers.modeling_outputs import BaseModelOutputWithPast, CausalLMOutputWithPast, MoeCausalLMOutputWithPast
from transformers.modeling_utils import slice_logits_to_keep
from transformers.utils import can_return_tuple
from transformers.utils.deprecation import deprecate_kwarg
from transformers.utils.generic import merge_with_config_defaults

from .cache.layer_types import LINEAR
from .cache.memory import fit_cache, note_call
from .cache.sizes import attention_bytes, recurrent_tensors
from .checkpoint.format_2.headwise import HeadwiseMemory
from .checkpoint.format_2.window import WindowedGatedDeltaNet
from .checkpoint.loading import LoadingMixin
from .checkpoint.package import package_module
from .checkpoint.sharing import SharingMixin
from .configuration_hybrid_gdn import HybridGDNConfig
from .cuda_graphs.generation import GraphGenerationMixin
from .layers.adoption import Adopter, family_of
from .layers.gated_delta_net import GatedDeltaNet
from .layers.mixer import Mixer
from .layers.token_wise import TokenWiseMixer
from .ops.attention.reference import soft_capped
from .wrapper.blocks import wire_block
from .wrapper.masks import Masks, flash_boundaries, positions_after_pads, prepare_masks
from .wrapper.norms import use_fast_norms
from .wrapper.vision import VISION_PREFIX, Vision, has_media, holds_media

_OUTPUT_OPTIONS = ("output_hidden_states", "output_attentions")


def decoder_class(config: HybridGDNConfig) -> type[PreTrainedModel]:
    """The class of the teacher's decoder, such as `LlamaModel`."""
    return MODEL_MAPPING[type(config.teacher_config)]


def has_per_layer_inputs(config: HybridGDNConfig) -> bool:
    return bool(getattr(config.teacher_config, "hidden_size_per_layer_input", 0))


def mixer_class(config: HybridGDNConfig) -> type[Mixer]:
    """The class of a student's mixers. This is the one place where its kind is read from a configuration."""
    if config.share_logits is not None:
        return TokenWiseMixer
    if config.kept_heads is not None:
        return HeadwiseMemory
    return GatedDeltaNet if config.window is None else WindowedGatedDeltaNet


class HybridGDNPreTrainedModel(LoadingMixin, PreTrainedModel):
    config: HybridGDNConfig
    base_model_prefix = "model"
    supports_gradient_checkpointing = True
    _skip_keys_device_placement = ["cache", "mixer"]
    _keep_in_fp32_modules_strict = [
        "decay_bias",
        "write_bias",
        "far_bias",
        "output_bias",
        "state_bias",
        "statistics",
    ]
    # The decoder alone and the classifiers take text.
    _keys_to_ignore_on_load_unexpected = [f"^{VISION_PREFIX}"]
    _supports_flash_attn = True
    _supports_sdpa = True
    _can_compile_fullgraph = True

    def __init__(self, config: HybridGDNConfig) -> None:
        # Gemma 2, for one, caps its scores, which SDPA cannot do.
        self._supports_sdpa = decoder_class(config)._supports_sdpa
        super().__init__(config)
        config.check_budget()
        self.mixer_class = mixer_class(config)

    def _grouped_mm_can_dispatch(self) -> bool:
        """Leave the choice of the experts' implementation to the teacher's decoder, which checks it."""
        return decoder_class(self.config)._can_set_experts_implementation() or super()._grouped_mm_can_dispatch()

    @property
    def last_backend(self) -> str | None:
        """The implementation of the recurrence that ran the latest call: "triton", "fla", "chunked" or "reference"."""
        return next((module.last_backend for module in self.modules() if isinstance(module, Mixer)), None)


class HybridGDNModel(HybridGDNPreTrainedModel, Adopter):
    """The decoder without a language-modelling head. Its parts are the teacher's, under the teacher's names.

    Example:
        >>> model = HybridGDNModel.from_pretrained("student")
        >>> model(torch.tensor([[1, 2, 3]])).last_hidden_state.shape == (1, 3, model.config.hidden_size)
        True
    """

    layers: Any
    post_init: Callable[[], None]

    def __init__(self, config: HybridGDNConfig) -> None:
        super().__init__(config)
        self.adopt(decoder_class(config)(config.teacher_config))
        use_fast_norms(self)
        for layer_idx, block in enumerate(self.layers):
            wire_block(block, config, layer_idx, self.mixer_class)
        self._no_split_modules = [type(block).__name__ for block in self.layers]
        self._keep_in_fp32_modules = self.adopted._keep_in_fp32_modules
        self.gradient_checkpointing = False
        self.post_init()

    def _init_weights(self, module: Any) -> None:
        if hasattr(module, "starting_values"):
            for name, value in module.starting_values().items():
                init.copy_(getattr(module, name), value)
        else:
            self.adopted._init_weights(self.adopted if module is self else module)

    def cache_sizes(self, dtype: torch.dtype) -> Callable[[int], int]:
        """A function from a sequence's length to the bytes of its default cache, with activations of `dtype`."""
        config = self.config
        held = [recurrent_tensors(self.layers[index], config, dtype) for index in config.recurrent_layers]
        recurrent = sum(tensor.nbytes for tensors in held for tensor in tensors)
        attending = set(range(len(self.layers))) - {*config.converted_layers, *config.recurrent_layers}

        def cache_bytes(length: int) -> int:
            mixers = sum(self.layers[index].linear_attn.cache_bytes(length, dtype) for index in config.converted_layers)
            return recurrent + mixers + sum(attention_bytes(config, index, length, dtype) for index in attending)

        return cache_bytes

    def get_input_embeddings(self) -> nn.Module:
        return self.adopted.get_input_embeddings()

    def set_input_embeddings(self, value: nn.Module) -> None:
        self.adopted.set_input_embeddings(value)

    @deprecate_kwarg("past_key_values", "5.40.0", new_name="cache")
    @can_return_tuple
    @merge_with_config_defaults
    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | Masks | None = None,
        position_ids: Tensor | None = None,
        cache: Cache | None = None,
        inputs_embeds: Tensor | None = None,
        use_cache: bool | None = None,
        **kwargs: Any,
    ) -> BaseModelOutputWithPast:
        if (input_ids is None) == (inputs_embeds is None):
            raise ValueError("Pass exactly one of `input_ids` and `inputs_embeds`.")
        if inputs_embeds is None:
            inputs_embeds = self.get_input_embeddings()(input_ids)
        # Gemma 3n and 4 also embed each token for each layer.
        if input_ids is not None and has_per_layer_inputs(self.config):
            kwargs["per_layer_inputs"] = self.adopted.get_per_layer_inputs(input_ids)
        if cache is not None:
            fit_cache(cache, self.config, self.mixer_class.cache_layer)
        if position_ids is None and self.mixer_class.rounds_rotated_keys and kwargs.get("cu_seq_lens_q") is None:
            position_ids = positions_after_pads(attention_mask, inputs_embeds, cache)
        padding_mask, pictures = kwargs.pop("padding_mask", None), kwargs.pop("pictures", None)
        if isinstance(attention_mask, dict) and isinstance(padding_mask, Tensor):
            attention_mask = attention_mask | {LINEAR: padding_mask}
        masks, layout, position_ids = prepare_masks(
            self.config, inputs_embeds, attention_mask, position_ids, kwargs.get("cu_seq_lens_q"), cache
        )
        if pictures is not None:
            layout = dataclasses.replace(layout, pictures=pictures)
        if use_cache and cache is None:
            cache = DynamicCache(config=self.config)
            fit_cache(cache, self.config, self.mixer_class.cache_layer)
        note_call(cache, inputs_embeds.shape[1], layout)

        for name in _OUTPUT_OPTIONS:
            if kwargs.get(name) is None and getattr(self.config, name):
                kwargs[name] = getattr(self.config, name)
        return self.adopted.forward(
            inputs_embeds=inputs_embeds,
            # Given a 4D mask, every family skips building its own. Each block then picks its real one from `masks`.
            attention_mask=inputs_embeds.new_empty(0, 0, 0, 0),
            position_ids=position_ids,
            cache=cache,
            use_cache=bool(use_cache),
            return_dict=True,
            masks=masks,
            layout=layout,
            **kwargs | flash_boundaries(self.config, layout),
        )


class HybridGDNForCausalLM(SharingMixin, GraphGenerationMixin, HybridGDNPreTrainedModel):
    """A hybrid language model. Make one with `from_teacher`, and load it as any other.

    Attributes:
        conversion_report: What `from_teacher` measured, or None. Saved and loaded with the weights.
        teacher_tokenizer: The tokenizer that `from_teacher` found, or None. Saved with the weights.
        teacher_processor: The same for a vision-language teacher's processor.

    Example:
        >>> student = HybridGDNForCausalLM.from_pretrained("student")
        >>> student.generate(torch.tensor([[1, 2, 3]]), max_new_tokens=20).shape
        torch.Size([1, 23])
    """

    _tied_weights_keys = {"lm_head.weight": "model.embed_tokens.weight"}

    def __init__(self, config: HybridGDNConfig) -> None:
        super().__init__(config)
        self.model = HybridGDNModel(config)
        self.lm_head = nn.Linear(config.hidden_size, config.vocab_size, bias=False)
        self.vision = None if config.vision_language_config is None else Vision(config)
        self.post_init()

    @classmethod
    def from_teacher(
        cls,
        teacher: str | os.PathLike | PreTrainedModel,
        *,
        keep_tokens: float | str | None = None,
        cache_bits: int | None = None,
        keep_heads: float | str | Sequence[Sequence[int]] | None = None,
        keep: float | str | Sequence[int] | None = None,
        window: int | None = None,
        calibration: object = None,
        recipe: object = "auto",
        init: Literal["taylor", "taylor_only", "align_only", "zero_gate", "small_gate", "copy"] = "taylor",
        selection: Literal["kl", "uniform", "ppl", "ga_s2"] = "kl",
        readout: Literal["plain", "orthogonal"] = "plain",
        tokenizer: str | os.PathLike | PreTrainedTokenizerBase | None = None,
        seed: int = 0,
        device: str | int | torch.device | None = None,
        device_map: Literal["auto"] | None = None,
        max_memory: str | Mapping[int, int | str] | None = None,
        output_device: str | int | torch.device | None = None,
        dtype: str | torch.dtype | None = None,
        revision: str | None = None,
        token: str | bool | None = None,
        workspace: str | os.PathLike | None = None,
        distributed: bool = True,
        progress: bool = True,
    ) -> Self:
        """Convert a pretrained Transformer. A teacher that the student cannot reproduce is refused, with the reason.

        Args:
            teacher: A Hub id, a folder, or a loaded model, which is left unchanged.
            keep_tokens: The share of the tokens beyond the window that stay in the cache, over all heads, from 1/16
                to 1 (0.25, "25%" or "1/4"). By default 0.25. It can be set again at loading.
            cache_bits: 4, 8, or 16 for no rounding. By default 4, or 16 with fixed shares. It too can be set again.
            keep_heads: Fix the shares by head: these keep every token, and the others none. A share of the
                full-attention key-value heads, rounded down, or a list of (layer, head) pairs.
            keep: The share of the layers that stay softmax, rounded up, or a list of their indices. The others
                become pure GDN layers or, with `window`, token-wise layers that keep no token.
            window: At least this many of the last tokens are seen exactly, and so are the first four.
                By default 256, and none with `keep`.
            calibration: A file or folder, a Hub dataset id, a Dataset, a list of strings, or a [n, T] tensor of
                token ids. By default the teacher writes its own text.
            recipe: "quick", "standard", "paper" or a `Recipe`. "auto" is "standard" on CUDA and "quick" elsewhere.
            init: How the new layers start. All but "taylor" are ablations.
            selection: How what is kept is chosen. Not used with a list. "ppl" and "ga_s2" are for `keep`.
            readout: "orthogonal" reads the GDN layers' states through Newton-Schulz steps.
            tokenizer: A tokenizer or its name. By default the teacher's.
            seed: The same seed gives the same student on the same hardware and libraries.
            device: Where to work. By default CUDA if there is one. What it cannot hold of the teacher is streamed.
            device_map: "auto" lets the other GPUs hold that part, which otherwise waits on the host.
            max_memory: The most to use of each GPU, as in "16GB". Or those to use, as in {0: "16GB", 1: "24GB"}.
            output_device: Where the student ends up. By default `device` or, if it does not fit there, the CPU.
            dtype: The student's precision. By default the teacher's.
            revision: The teacher's branch, tag or commit on the Hub.
            token: A Hub token, for a private or gated teacher. By default the one you are logged in with.
            workspace: A folder in which to keep the text and each finished layer, for a later call to go on from.
            distributed: Under `torchrun`, divide the layers among the ranks, all of which must make this call.
            progress: Whether to show progress bars.

        Example:
            >>> student = HybridGDNForCausalLM.from_teacher("HuggingFaceTB/SmolLM2-135M-Instruct")
            >>> student.config.keep_tokens, student.config.cache_bits, student.config.window
            (0.25, 4, 256)
            >>> student.save_pretrained("out")
        """
        pipeline = package_module("convert.pipeline")
        if pipeline is None:
            raise ImportError("Converting a teacher needs the hf-hybrid-gdn package: install it first.")
        options = pipeline.Options(
            keep_tokens=keep_tokens,
            cache_bits=cache_bits,
            keep_heads=keep_heads,
            keep=keep,
            window=window,
            calibration=calibration,
            recipe=recipe,
            init=init,
            selection=selection,
            readout=readout,
            tokenizer=tokenizer,
            seed=seed,
            device=device,
            device_map=device_map,
            max_memory=max_memory,
            output_device=output_device,
            dtype=dtype,
            revision=revision,
            token=token,
            workspace=workspace,
            distributed=distributed,
            progress=progress,
        )
        return pipeline.run_conversion(cls, teacher, options)

    def generate(self, *args: object, **kwargs: Any) -> Any:
        """As in Transformers. Prompts with pictures go through the teacher's own class."""
        if self._is_about_media(kwargs, kwargs.get("cache")):
            return self._seeing(kwargs.get("cache")).generate(*args, **kwargs)
        if self.vision is not None:  # its processor marks the tokens of pictures even where there are none
            kwargs = {name: value for name, value in kwargs.items() if not name.endswith("token_type_ids")}
        return super().generate(*args, **kwargs)

    def _is_about_media(self, inputs: dict[str, Any], cache: Cache | None) -> bool:
        return has_media(inputs) or (self.vision is not None and holds_media(cache))

    def _seeing(self, cache: Cache | None) -> PreTrainedModel:
        if self.vision is None:
            raise ValueError("This student takes text alone. Convert a vision-language teacher, without `keep`.")
        return self.vision.around(self, cache)

    def logits(self, hidden_states: Tensor) -> Tensor:
        """The logits for the decoder's last hidden states, scaled and capped as the teacher's are."""
        return scale_logits(self.lm_head(hidden_states), self.config)

    @deprecate_kwarg("past_key_values", "5.40.0", new_name="cache")
    @can_return_tuple
    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | Masks | None = None,
        position_ids: Tensor | None = None,
        cache: Cache | None = None,
        inputs_embeds: Tensor | None = None,
        labels: Tensor | None = None,
        use_cache: bool | None = None,
        logits_to_keep: int | Tensor = 0,
        **kwargs: object,
    ) -> CausalLMOutputWithPast | MoeCausalLMOutputWithPast:
        # `can_return_tuple` would take this, but Accelerate strips the decorators along with its mixed precision.
        kwargs.pop("return_dict", None)
        if self._is_about_media(kwargs, cache):
            inputs = {"input_ids": input_ids, "attention_mask": attention_mask, "position_ids": position_ids}
            inputs |= {"inputs_embeds": inputs_embeds, "labels": labels}
            return self._seeing(cache)(
                **inputs, cache=cache, use_cache=use_cache, logits_to_keep=logits_to_keep, **kwargs
            )
        outputs = self.model(
            input_ids=input_ids,
            attention_mask=attention_mask,
            position_ids=position_ids,
            cache=cache,
            inputs_embeds=inputs_embeds,
            use_cache=use_cache,
            return_dict=True,
            **kwargs,
        )
        logits = self.logits(slice_logits_to_keep(outputs.last_hidden_state, logits_to_keep))
        loss = None
        if labels is not None:
            loss = self.loss_function(logits=logits, labels=labels, vocab_size=self.config.vocab_size, **kwargs)
        results = {name: outputs.get(name) for name in ("cache", "hidden_states", "attentions")}
        router_logits = outputs.get("router_logits")
        if not router_logits:
            return CausalLMOutputWithPast(loss=loss, logits=logits, **results)

        balance = family_of(self.model.adopted).load_balancing_loss_func
        experts_per_token = self.config.teacher_config.num_experts_per_tok
        aux_loss = balance(router_logits, router_logits[0].shape[-1], experts_per_token, attention_mask)
        if loss is not None:
            loss = loss + self.config.router_aux_loss_coef * aux_loss.to(loss.device)
        return MoeCausalLMOutputWithPast(
            loss=loss, aux_loss=aux_loss, logits=logits, router_logits=router_logits, **results
        )


# The generic heads' own `__init__` asks `AutoModel` for the decoder, which it knows only if the package is installed.
class HybridGDNForSequenceClassification(GenericForSequenceClassification, HybridGDNPreTrainedModel):
    """A student with a head that scores a whole text, as a classifier or a reward model does.

    Example:
        >>> model = HybridGDNForSequenceClassification.from_pretrained("student", num_labels=3)
        >>> model(torch.tensor([[1, 2, 3, 4]])).logits.shape
        torch.Size([1, 3])
    """

    def __init__(self, config: HybridGDNConfig) -> None:
        HybridGDNPreTrainedModel.__init__(self, config)
        self.num_labels = config.num_labels
        self.model = HybridGDNModel(config)
        self.score = nn.Linear(config.hidden_size, config.num_labels, bias=False)
        self.post_init()


class HybridGDNForTokenClassification(GenericForTokenClassification, HybridGDNPreTrainedModel):
    """A student with a head that scores each token.

    Example:
        >>> model = HybridGDNForTokenClassification.from_pretrained("student", num_labels=9)
        >>> model(torch.tensor([[1, 2, 3, 4]])).logits.shape
        torch.Size([1, 4, 9])
    """

    def __init__(self, config: HybridGDNConfig) -> None:
        HybridGDNPreTrainedModel.__init__(self, config)
        self.num_labels = config.num_labels
        self.model = HybridGDNModel(config)
        dropout = getattr(config, "classifier_dropout", None)
        self.dropout = nn.Dropout(0.1 if dropout is None else dropout)
        self.score = nn.Linear(config.hidden_size, config.num_labels)
        self.post_init()


def scale_logits(logits: Tensor, config: HybridGDNConfig) -> Tensor:
    """What families do after their language-modelling head: Cohere multiplies, Granite divides and Gemma caps."""
    teacher_config = config.teacher_config
    if (factor := getattr(teacher_config, "logit_scale", None)) is not None:
        logits = logits * factor
    if (divisor := getattr(teacher_config, "logits_scaling", None)) is not None:
        logits = logits / divisor
    return soft_capped(logits, getattr(teacher_config, "final_logit_softcapping", None))
