"""What `generate` does differently for a student."""

from torch import Tensor
from transformers import Cache, GenerationConfig, GenerationMixin
from transformers.utils.deprecation import deprecate_kwarg


class HybridGenerationMixin(GenerationMixin):
    def _prepare_cache_for_generation(self, generation_config: GenerationConfig, *args: object) -> None:
        if generation_config.assistant_early_exit is not None:
            raise ValueError(
                "A student cannot draft with `assistant_early_exit`: its cache needs all of its layers. "
                "Use `prompt_lookup_num_tokens`, or a smaller `assistant_model`."
            )
        super()._prepare_cache_for_generation(generation_config, *args)

    @deprecate_kwarg("past_key_values", "5.40.0", new_name="cache")
    def prepare_inputs_for_generation(
        self,
        input_ids: Tensor,
        next_sequence_length: int | None = None,
        cache: Cache | None = None,
        attention_mask: Tensor | None = None,
        inputs_embeds: Tensor | None = None,
        **kwargs: object,
    ) -> dict[str, object]:
        # Beyond this length Phi-3's LongRoPE turns by other angles, so its `generate` reads the text again.
        switch = getattr(self.config.teacher_config, "original_max_position_embeddings", None)
        long_rope = "longrope" in self.config.rope_types
        if long_rope and switch and cache is not None and cache.get_seq_length() <= switch < input_ids.shape[1]:
            cache = None
            next_sequence_length = None
        return super().prepare_inputs_for_generation(
            input_ids, next_sequence_length, cache, attention_mask, inputs_embeds, **kwargs
        )
