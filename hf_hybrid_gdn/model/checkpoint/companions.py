"""The tokenizer and the processor that go with a student's weights."""

import functools
import os
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from transformers import AutoProcessor, AutoTokenizer, PreTrainedModel, PreTrainedTokenizerBase, ProcessorMixin
from transformers.tokenization_utils_base import TOKENIZER_CONFIG_FILE
from transformers.utils import IMAGE_PROCESSOR_NAME, PROCESSOR_NAME

from .files import HubOptions, optional_file

_PROCESSOR_FILES = (PROCESSOR_NAME, IMAGE_PROCESSOR_NAME)


class Companions(NamedTuple):
    processor: ProcessorMixin | None
    tokenizer: PreTrainedTokenizerBase | None


def has_processor(name: str | os.PathLike | None, hub: HubOptions) -> bool:
    return any(optional_file(name, file_name, hub) for file_name in _PROCESSOR_FILES)


def find_processor(name: str | os.PathLike | None, **hub: object) -> ProcessorMixin | None:
    """The processor saved with a model, or None."""
    if not has_processor(name, hub):
        return None
    return AutoProcessor.from_pretrained(name, trust_remote_code=False, **hub)


def load_companions(model: PreTrainedModel, hub: HubOptions) -> Companions:
    """Those that are where the student was loaded from."""
    source, tokenizer = model.name_or_path, None
    processor = None if model.vision is None else find_processor(source, **hub)
    if optional_file(source, TOKENIZER_CONFIG_FILE, hub):
        # Given the configuration, it does not ask to run a remote student's code.
        tokenizer = AutoTokenizer.from_pretrained(source, config=model.config, trust_remote_code=False, **hub)
    return Companions(processor, tokenizer)


def save_companions(model: PreTrainedModel, folder: Path, find_earlier: Callable[[], Companions]) -> None:
    """The student's own or, unless `folder` has some already, the earlier ones."""
    find_earlier = functools.cache(find_earlier)
    processor, tokenizer = model.teacher_processor, model.teacher_tokenizer
    has_tokenizer = (folder / TOKENIZER_CONFIG_FILE).exists()
    if processor is None and model.vision is not None and not has_processor(folder, {}):
        processor = find_earlier().processor
        # A processor writes a tokenizer too, which must not displace the user's.
        if processor is not None and tokenizer is None and has_tokenizer:
            tokenizer = AutoTokenizer.from_pretrained(folder)
    if processor is None and tokenizer is None and not has_tokenizer:
        tokenizer = find_earlier().tokenizer
    for companion in (processor, tokenizer):
        if companion is not None:
            companion.save_pretrained(folder)
