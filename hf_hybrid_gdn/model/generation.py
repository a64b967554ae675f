"""What `generate` does differently for a student."""

from collections.abc import Callable
from typing import Any

from torch import Tensor
from transformers import Cache, CompileConfig, GenerationConfig, GenerationMixin, StaticCache
from transformers.generation import GenerationMode
from transformers.utils.deprecation import deprecate_kwarg

from .prompt_replay import forget_prompts, replay_prompt
from .replay import StepReplay, can_replay, is_worth_replaying

_ONE_TOKEN_A_STEP = (GenerationMode.GREEDY_SEARCH, GenerationMode.SAMPLE)


class HybridGenerationMixin(GenerationMixin):
    """Goes before `PreTrainedModel` among a model's bases, since `get_compiled_call` is that class's."""

    def get_compiled_call(self, compile_config: CompileConfig | None = None) -> Callable:
        """What `generate` decodes with from a static cache: a CUDA graph, unless `torch.compile` is asked for."""
        if compile_config is None and can_replay(self):
            return StepReplay(self)
        return super().get_compiled_call(compile_config)

    def _prefill(
        self, input_ids: Tensor, generation_config: GenerationConfig, model_kwargs: dict[str, Any], **options: Any
    ) -> Any:
        may_replay = not (generation_config.disable_compile or generation_config.prefill_chunk_size)
        output = replay_prompt(self, input_ids, model_kwargs) if may_replay else None
        return super()._prefill(input_ids, generation_config, model_kwargs, **options) if output is None else output

    def _apply(self, *args: Any, **kwargs: Any) -> Any:
        """Every move or cast of the model ends here. One that leaves a GPU must leave no graphs on it."""
        forget_prompts(self)
        return super()._apply(*args, **kwargs)

    def _prepare_cache_for_generation(
        self,
        generation_config: GenerationConfig,
        model_kwargs: dict[str, Any],
        generation_mode: GenerationMode,
        batch_size: int,
        max_cache_length: int,
    ) -> None:
        if generation_config.assistant_early_exit is not None:
            raise ValueError(
                "A student cannot draft with `assistant_early_exit`: its cache needs all of its layers. "
                "Use `prompt_lookup_num_tokens`, or a smaller `assistant_model`."
            )
        rows = batch_size * generation_config.num_return_sequences
        is_plain = model_kwargs.get("cache") is None and generation_mode in _ONE_TOKEN_A_STEP
        if is_plain and is_worth_replaying(self, generation_config, rows, max_cache_length):
            model_kwargs["cache"] = StaticCache(config=self.config, max_cache_len=max_cache_length)
        else:
            super()._prepare_cache_for_generation(
                generation_config, model_kwargs, generation_mode, batch_size, max_cache_length
            )

    @deprecate_kwarg("past_key_values", "5.40.0", new_name="cache")
    def prepare_inputs_for_generation(
        self,
        input_ids: Tensor,
        next_sequence_length: int | None = None,
        cache: Cache | None = None,
        attention_mask: Tensor | None = None,
        inputs_embeds: Tensor | None = None,
        **kwargs: Any,
    ) -> dict[str, Any]:
        # Beyond this length Phi-3's LongRoPE turns by other angles, so its `generate` reads the text again.
        switch = getattr(self.config.teacher_config, "original_max_position_embeddings", None)
        long_rope = "longrope" in self.config.rope_types
        if long_rope and switch and cache is not None and cache.get_seq_length() <= switch < input_ids.shape[1]:
            cache = None
            next_sequence_length = None
        return super().prepare_inputs_for_generation(
            input_ids, next_sequence_length, cache, attention_mask, inputs_embeds, **kwargs
        )
