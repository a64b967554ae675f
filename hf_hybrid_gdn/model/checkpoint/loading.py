"""What every class of student adds to Transformers' own loading and saving."""

import os
from typing import Any

from transformers import GenerationConfig, PreTrainedModel
from transformers.integrations.peft import maybe_load_adapters
from transformers.utils import PushToHubMixin

from .files import ACCESS_OPTIONS, HUB_OPTIONS, optional_file
from .memory_only import MEMORY_NAME, on_top_of_teacher


def model_in(loaded: Any) -> PreTrainedModel:
    """With `output_loading_info`, `from_pretrained` returns a pair."""
    return loaded[0] if isinstance(loaded, tuple) else loaded


class LoadingMixin(PushToHubMixin):
    """Goes before `PreTrainedModel` among a model's bases."""

    @classmethod
    def from_pretrained(cls, pretrained_model_name_or_path: str | os.PathLike, *args: object, **kwargs: Any) -> Any:
        """As in Transformers. A folder that was saved with `memory_only` is loaded on top of its recorded teacher."""
        # Kernels from the Hub would displace this model's own, and cannot be fetched offline.
        kwargs.setdefault("use_kernels", kwargs.get("kernel_config") is not None)
        loaded = cls._load(pretrained_model_name_or_path, *args, **kwargs)
        # On some CPUs bitsandbytes repacks 4-bit weights as they run, and `state_dict` then scrambles their scales.
        for module in model_in(loaded).modules():
            if hasattr(module, "support_avx512bf16_for_cpu"):
                module.support_avx512bf16_for_cpu = False
        return loaded

    @classmethod
    def _load(cls, pretrained_model_name_or_path: str | os.PathLike, *args: object, **kwargs: Any) -> Any:
        hub = {name: kwargs[name] for name in HUB_OPTIONS if name in kwargs}
        adapter, student, adapter_options = maybe_load_adapters(
            pretrained_model_name_or_path, hub, **kwargs.get("adapter_kwargs") or {}
        )
        memory_file = optional_file(student, MEMORY_NAME, hub)
        if memory_file is None:
            return super().from_pretrained(pretrained_model_name_or_path, *args, **kwargs)

        adapter_name = kwargs.pop("adapter_name", "default")
        kwargs = {name: value for name, value in kwargs.items() if name not in (*HUB_OPTIONS, "adapter_kwargs")}
        config = kwargs.pop("config", None)
        if config is None:
            config, kwargs = cls.config_class.from_pretrained(student, return_unused_kwargs=True, **hub, **kwargs)
        access = {name: hub[name] for name in ACCESS_OPTIONS if name in hub}
        weights = on_top_of_teacher(memory_file, config, access)
        loaded = super().from_pretrained(None, *args, config=config, state_dict=weights, **kwargs)
        model = model_in(loaded)
        model.name_or_path = model.config.name_or_path = os.fspath(student)
        if model.can_generate():
            model.generation_config = GenerationConfig.from_pretrained(student, **hub)
        if adapter is not None:
            model.load_adapter(os.fspath(adapter), adapter_name, adapter_kwargs=access | adapter_options)
        return loaded

    def save_pretrained(self, save_directory: str | os.PathLike, *args: Any, **kwargs: Any) -> None:
        # Transformers records the model's class as its architecture. No one else has a subclass, be it a user's or the
        # one that FSDP swaps in.
        own_class = type(self)
        if getattr(self, "hf_quantizer", None) is not None:  # what unpacked its tensors at loading has no inverse
            kwargs.setdefault("save_original_format", False)
        self.__class__ = next(kind for kind in own_class.__mro__ if kind.__module__.endswith(".modeling_hybrid_gdn"))
        try:
            PreTrainedModel.save_pretrained(self, save_directory, *args, **kwargs)
        finally:
            self.__class__ = own_class
