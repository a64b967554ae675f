"""What a language model saves and loads beside its weights: its report, card and tokenizer, and its caches."""

import json
import os
from pathlib import Path
from typing import Any

from huggingface_hub import CommitInfo
from transformers import Cache, DynamicCache, PreTrainedTokenizerBase, ProcessorMixin

from .atomic import staged
from .caches import load_cache, save_cache
from .companions import Companions, load_companions, save_companions
from .files import HUB_OPTIONS, REPORT_NAME, Report, optional_file
from .loading import LoadingMixin, model_in
from .memory_only import MEMORY_NAME, check_memory_only, save_memory, saves_memory_alone
from .package import package_module

_PUSH_OPTIONS = ("repo_id", "token", "private", "commit_message", "create_pr")


class SharingMixin(LoadingMixin):
    conversion_report: Report | None = None
    teacher_tokenizer: PreTrainedTokenizerBase | None = None
    teacher_processor: ProcessorMixin | None = None
    _loaded_with: dict[str, object] = {}
    _private_companions: Companions | None = None

    @classmethod
    def from_pretrained(cls, pretrained_model_name_or_path: Any, *args: object, **kwargs: object) -> Any:
        loaded = super().from_pretrained(pretrained_model_name_or_path, *args, **kwargs)
        model = model_in(loaded)
        # Without the token, which would be pickled along with the model.
        model._loaded_with = {name: kwargs[name] for name in HUB_OPTIONS if name in kwargs and name != "token"}
        if token := kwargs.get("token"):  # so what a later save would need it for is read now
            model._private_companions = load_companions(model, model._loaded_with | {"token": token})
        if (path := optional_file(pretrained_model_name_or_path, REPORT_NAME, kwargs)) is not None:
            try:
                model.conversion_report = json.loads(Path(path).read_text(encoding="utf-8"))
            except ValueError as error:
                raise ValueError(f"{path} is damaged ({error}). Fetch it again, or delete it.") from None
        return loaded

    def save_report(self, folder: Path) -> None:
        """Write the report and, where the package is installed, the model card."""
        if self.conversion_report is not None:
            with staged(folder / REPORT_NAME) as file:
                file.write_text(json.dumps(self.conversion_report, indent=1), encoding="utf-8")
        if (card := package_module("publish.card")) is not None:
            card.write_card(self, folder)

    def save_pretrained(
        self,
        save_directory: str | os.PathLike,
        is_main_process: bool = True,
        *args: object,
        memory_only: bool | None = None,
        **kwargs: Any,
    ) -> None:
        """As in Transformers, with the model's code, the tokenizer, the report and a card.

        With `memory_only`, only the new weights are written. They load on top of the recorded teacher. That is the
        default where the teacher's quantised weights were unpacked, and have not been changed since.
        """
        folder = Path(save_directory)
        if folder.is_file():
            raise NotADirectoryError(f"{folder} is a file. Give a folder to save the model in.")
        push = kwargs.pop("push_to_hub", False)
        destination = {name: kwargs.pop(name) for name in _PUSH_OPTIONS if name in kwargs}
        # Trainer gives the tensors that it wants to find again.
        if memory_only is None and "state_dict" not in kwargs:
            memory_only = saves_memory_alone(self, folder, destination.get("token"))
        if memory_only:
            teacher_digest = check_memory_only(self, folder, destination.get("token"))
            # With no tensors, Transformers writes everything but the weights.
            kwargs["state_dict"] = {}
        # Transformers lets a teacher's odd settings pass only until anything changes them, which Trainer does.
        self.generation_config._original_object_hash = hash(self.generation_config)
        super().save_pretrained(save_directory, is_main_process, *args, **kwargs)
        if not self.should_save_on_this_rank(is_main_process):
            return
        if memory_only:
            save_memory(self, folder, teacher_digest)
        else:  # an earlier memory in this folder would be loaded in place of these weights
            (folder / MEMORY_NAME).unlink(missing_ok=True)
        hub = self._loaded_with | {"token": destination.get("token")}
        save_companions(self, folder, lambda: self._private_companions or load_companions(self, hub))
        self.save_report(folder)
        if push:
            repo_id = destination.pop("repo_id", folder.name)
            self.push_to_hub(
                repo_id, max_shard_size=kwargs.get("max_shard_size"), memory_only=memory_only, **destination
            )

    def push_to_hub(
        self,
        repo_id: str,
        *,
        max_shard_size: int | str | None = None,
        memory_only: bool | None = None,
        **options: object,
    ) -> CommitInfo:
        """Upload what `save_pretrained` writes, in one commit. The other options are Transformers' own."""
        max_shard_size = max_shard_size or "50GB"
        if (hub := package_module("publish.hub")) is not None:
            return hub.push_model(self, repo_id, max_shard_size, memory_only, **options)
        if memory_only:
            raise ImportError("Pushing with `memory_only` needs the hf-hybrid-gdn package: install it first.")
        return super().push_to_hub(repo_id, max_shard_size=max_shard_size, **options)

    def save_cache(self, cache: Cache, path: str | os.PathLike, overwrite: bool = False) -> None:
        """Write a cache that this student has filled to a safetensors file.

        Example:
            >>> student = HybridGDNForCausalLM.from_pretrained("student")
            >>> student.save_cache(student(torch.tensor([[1, 2, 3]])).cache, "read.safetensors")
            >>> student.load_cache("read.safetensors").get_seq_length()
            3
        """
        save_cache(self, cache, Path(path), overwrite)

    def load_cache(self, path: str | os.PathLike) -> DynamicCache:
        """What `save_cache` wrote. Refused if it was filled by another student, or at another budget."""
        return load_cache(self, Path(path))
