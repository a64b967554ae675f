"""What a run learns from. A checkpoint is resumed only by a run for which all of it is the same."""

import hashlib
from collections.abc import Mapping

import numpy as np
from torch import Tensor
from transformers import PreTrainedModel

from ..data.sources import TextSource, is_indexed, open_dataset, source_files
from ..model import HybridGDNConfig
from ..model.checkpoint.files import Report
from ..utils.identity import file_digests, identity, tokenizer_settings
from ..utils.templates import Tokenizer
from .arguments import HybridDistillationArguments

_OPTIONS = (
    *("stage", "sequence_length", "kl_direction", "temperature", "cross_entropy_weight", "fade_readout"),
    *("learning_rate", "mixer_learning_rate", "teacher_share", "teacher_tokens", "seed", "data_seed"),
)
_BUDGET = ("keep_tokens", "cache_bits", "window")
_SAMPLED_ROWS = 10_000


def _data(source: object) -> object:
    """Files by their contents, a dataset by rows from all over it, and a stream by its name or its kind."""
    text = TextSource.of(source)
    if paths := source_files(text):
        return file_digests(paths)
    rows = open_dataset(text.source) if isinstance(text.source, Mapping) else text.source
    if isinstance(rows, Tensor):
        return identity({}, {}, rows)
    if not is_indexed(rows):
        return rows if isinstance(rows, str) else type(rows).__name__
    digest = hashlib.sha256()
    for index in range(0, len(rows), max(len(rows) // _SAMPLED_ROWS, 1)):
        digest.update(ascii(_plain(rows[index])).encode())
    return [len(rows), digest.hexdigest()]


def _plain(row: object) -> object:
    """A long array's own text would leave most of it out."""
    if isinstance(row, Mapping):
        return {name: _plain(cell) for name, cell in row.items()}
    return row.tolist() if isinstance(row, Tensor | np.ndarray) else row


def run_inputs(
    args: HybridDistillationArguments,
    config: HybridGDNConfig,
    teacher: PreTrainedModel,
    source: object,
    tokenizer: Tokenizer,
) -> Report:
    text = TextSource.of(source)
    return {
        **{name: str(getattr(args, name)) for name in _OPTIONS},
        **{name: str(getattr(config, name)) for name in _BUDGET},
        "teacher": identity({}, teacher.state_dict()),
        "train_dataset": identity({"data": _data(source), "read": [text.column, text.encoding, text.delimiter]}, {}),
        "processing_class": identity({"tokenizer": tokenizer_settings(tokenizer)}, {}),
    }
