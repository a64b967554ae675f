"""Has `generate` replay CUDA graphs where it can."""

import copy
from collections.abc import Callable
from typing import Self

import torch
from torch import Tensor
from transformers import CompileConfig, GenerationConfig, PreTrainedModel, StaticCache
from transformers.generation import GenerationMode
from transformers.modeling_outputs import CausalLMOutputWithPast

from ..cache.token_wise import token_wise_layers
from ..layers.hooks import Keywords
from ..wrapper.generation import HybridGenerationMixin
from .prompts import forget_prompts, replay_prompt
from .steps import StepReplay, can_replay

_ONE_TOKEN_A_STEP = (GenerationMode.GREEDY_SEARCH, GenerationMode.SAMPLE)
# Recording takes as long as a few steps.
_FEWEST_TOKENS = 16
_SHARE_OF_FREE_MEMORY = 0.25


def _should_reserve_cache(model: PreTrainedModel, generation: GenerationConfig, rows: int, length: int) -> bool:
    """Whether a student that was given no cache should take a static one for `rows` of `length` tokens.

    A graph takes a fraction of the time that Python needs to launch a step, and a small cache is cheap to reserve.
    """
    caller_controls_cache = (
        generation.cache_implementation is not None
        or generation.use_cache is False
        or generation.return_dict_in_generate
        or generation.is_assistant
        or generation.prefill_chunk_size
        or generation.disable_compile
        or generation.compile_config is not None
    )
    is_short = (generation.max_new_tokens or length) < _FEWEST_TOKENS
    if not model.mixer_class.prefers_static_cache or caller_controls_cache or is_short or not can_replay(model):
        return False
    reserved = rows * model.model.cache_sizes(model.dtype)(length)
    return reserved < _SHARE_OF_FREE_MEMORY * torch.cuda.mem_get_info(model.device)[0]


class GraphGenerationMixin(HybridGenerationMixin):
    """Goes before `PreTrainedModel` among a model's bases, since `get_compiled_call` is that class's."""

    def get_compiled_call(self, compile_config: CompileConfig | None = None) -> Callable:
        """What `generate` decodes with from a static cache: a CUDA graph, unless `torch.compile` is asked for."""
        if compile_config is None and can_replay(self):
            return StepReplay(self)
        return super().get_compiled_call(compile_config) if self.mixer_class.is_traceable else self.__call__

    def _prefill(
        self, input_ids: Tensor, generation_config: GenerationConfig, model_kwargs: Keywords, **options: object
    ) -> CausalLMOutputWithPast:
        may_replay = not (generation_config.disable_compile or generation_config.prefill_chunk_size)
        output = replay_prompt(self, input_ids, model_kwargs) if may_replay else None
        if output is None:
            settings = copy.copy(generation_config)
            # A prompt's chunk of one token could pass for a step, though it may be a pad.
            if settings.prefill_chunk_size == 1 or not self.mixer_class.is_traceable:
                settings.disable_compile = True
            output = super()._prefill(input_ids, settings, model_kwargs, **options)
        cache = output.get("cache")
        if isinstance(cache, StaticCache):  # if its layers grew later, the step would have to be recorded again
            for layer in token_wise_layers(cache):
                layer.reserve(generation_config.max_length)
        return output

    def _apply(self, *args: object, **kwargs: object) -> Self:
        """Every move or cast of the model ends here. One that leaves a GPU must leave no graphs on it."""
        forget_prompts(self)
        return super()._apply(*args, **kwargs)

    def _prepare_cache_for_generation(  # type: ignore[override]
        self,
        generation_config: GenerationConfig,
        model_kwargs: Keywords,
        mode: GenerationMode,
        batch_size: int,
        max_cache_length: int,
    ) -> None:
        rows = batch_size * generation_config.num_return_sequences
        may_choose = model_kwargs.get("cache") is None and mode in _ONE_TOKEN_A_STEP
        if may_choose and _should_reserve_cache(self, generation_config, rows, max_cache_length):
            model_kwargs["cache"] = StaticCache(config=self.config, max_cache_len=max_cache_length)
        else:
            super()._prepare_cache_for_generation(generation_config, model_kwargs, mode, batch_size, max_cache_length)
