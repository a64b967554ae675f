"""What `generate` does differently for a student."""

import math

from torch import Tensor
from transformers import Cache, GenerationConfig, GenerationMixin
from transformers.generation import CandidateGenerator
from transformers.utils.deprecation import deprecate_kwarg

from ..cache.layer_types import LINEAR


class HybridGenerationMixin(GenerationMixin):
    def _prepare_cache_for_generation(self, generation_config: GenerationConfig, *args: object) -> None:
        if generation_config.assistant_early_exit is not None:
            raise ValueError(
                "A student cannot draft with `assistant_early_exit`: its cache needs all of its layers. "
                "Use `prompt_lookup_num_tokens`, or a smaller `assistant_model`."
            )
        super()._prepare_cache_for_generation(generation_config, *args)

    @property
    def _long_rope_switch(self) -> float:
        """The length beyond which Phi-3's LongRoPE turns every token by other angles."""
        switch = getattr(self.config.teacher_config, "original_max_position_embeddings", None)
        return switch if switch and "longrope" in self.config.rope_types else math.inf

    def _get_candidate_generator(
        self, generation_config: GenerationConfig, input_ids: Tensor, *args: object, **kwargs: object
    ) -> CandidateGenerator:
        if input_ids.shape[1] <= (switch := self._long_rope_switch) < generation_config.max_length:
            raise ValueError(
                f"Drafts cannot be checked across position {switch:,}, where LongRoPE changes the whole cache. "
                "Generate up to there and then go on, or leave out `assistant_model` and `prompt_lookup_num_tokens`."
            )
        return super()._get_candidate_generator(generation_config, input_ids, *args, **kwargs)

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
        # The text is read again, as Phi-3's `generate` does. The cache stays the same object, which callers hold.
        switch = self._long_rope_switch
        if cache is not None and input_ids.shape[1] > switch and 0 < cache.get_seq_length() <= switch:
            cache.reset()
            next_sequence_length = None
        inputs = super().prepare_inputs_for_generation(
            input_ids, next_sequence_length, cache, attention_mask, inputs_embeds, **kwargs
        )
        # For a static cache Transformers builds the masks, and takes a single token for real, even a prompt's pad.
        masks = inputs.get("attention_mask")
        lacks_pads = isinstance(masks, dict) and LINEAR in masks and masks[LINEAR] is None
        is_prompt = kwargs.get("is_first_iteration")
        if lacks_pads and is_prompt and isinstance(attention_mask, Tensor) and not attention_mask[:, -1].all():
            masks[LINEAR] = attention_mask[:, -1:]
        return inputs
