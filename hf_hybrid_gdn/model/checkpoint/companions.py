"""The tokenizer and the processor that go with a student's weights."""

from pathlib import Path

from transformers import AutoProcessor, AutoTokenizer, PreTrainedModel
from transformers.tokenization_utils_base import TOKENIZER_CONFIG_FILE
from transformers.utils import IMAGE_PROCESSOR_NAME, PROCESSOR_NAME

from .files import HubOptions, optional_file


def save_companions(model: PreTrainedModel, folder: Path, hub: HubOptions) -> None:
    """The student's own or, unless `folder` has some already, those that are where it was loaded from."""
    source = model.name_or_path

    def can_carry_over(*names: str) -> bool:
        is_there = any((folder / name).exists() for name in names)
        return not is_there and any(optional_file(source, name, hub) for name in names)

    processor, tokenizer = model.teacher_processor, model.teacher_tokenizer
    # A processor writes a tokenizer too, which must not displace the user's.
    if processor is None and model.vision is not None and can_carry_over(PROCESSOR_NAME, IMAGE_PROCESSOR_NAME):
        has_tokenizer = (folder / TOKENIZER_CONFIG_FILE).exists()
        tokenizer = tokenizer or (AutoTokenizer.from_pretrained(folder) if has_tokenizer else None)
        processor = AutoProcessor.from_pretrained(source, trust_remote_code=False, **hub)
    if processor is not None:
        processor.save_pretrained(folder)
    if tokenizer is None and can_carry_over(TOKENIZER_CONFIG_FILE):
        # Given the configuration, it does not ask to run a remote student's code.
        tokenizer = AutoTokenizer.from_pretrained(source, config=model.config, trust_remote_code=False, **hub)
    if tokenizer is not None:
        tokenizer.save_pretrained(folder)
