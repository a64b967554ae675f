"""The options of a distillation."""

import math
from dataclasses import dataclass, field
from typing import TypeVar

from transformers import TrainingArguments

from ..model.options import check_choice
from ..utils.quantities import check_seed, token_count

STAGES = ("kl", "align")
DIRECTIONS = ("forward", "reverse")
Value = TypeVar("Value")


def _option(default: Value, text: str) -> Value:
    return field(default=default, metadata={"help": text})


@dataclass
class HybridDistillationArguments(TrainingArguments):
    """`TrainingArguments` with the options of distillation, and defaults that suit it.

    Example:
        >>> HybridDistillationArguments("run", tokens="20M").tokens
        20000000
    """

    stage: str = _option("kl", "kl fits the teacher's predictions; align fits each attention layer's output.")
    tokens: int | str | None = _option(None, "Train on this many tokens, such as 20M. It sets max_steps.")
    sequence_length: int | None = _option(None, "Tokens per packed row. By default 512; for kl on a GPU, 4,096.")
    kl_direction: str = _option("forward", "forward is KL(teacher || student); reverse is the other way.")
    temperature: float = _option(1.0, "Softens both distributions. The KL is multiplied by its square.")
    cross_entropy_weight: float = _option(0.0, "The share of the loss, from 0 to 1, that is on the text's own tokens.")
    mixers_only: bool | None = _option(None, "Train only the new weights. By default so if the teacher is frozen.")
    mixer_learning_rate: float | None = _option(None, "The GDN layers' rate. By default learning_rate.")
    learning_rate: float | None = _option(None, "The other weights' rate. By default relative to each tensor's scale.")
    teacher_share: float = _option(0.0, "The share of rows that the teacher writes. With no data it writes them all.")
    teacher_tokens: int | str = _option("4M", "The most tokens that the teacher writes. Beyond that they are reused.")
    fade_readout: bool = _option(False, "Fade an orthogonal read out, so that the student ends as plain GDN.")

    seed: int = _option(42, "Fixes the order of the rows, and the teacher's text.")
    per_device_train_batch_size: int = _option(4, "Rows per device and step.")
    warmup_steps: float = _option(0.02, "Steps of warm-up or, below 1, their share of all steps.")
    adam_beta2: float = _option(0.95, "AdamW's second beta.")
    adam_epsilon: float = _option(1e-12, "AdamW's epsilon. Small, since layers' gradients differ greatly in size.")
    logging_steps: float = _option(10, "Steps between logs.")
    include_num_input_tokens_seen: str | bool = _option("non_padding", "Which tokens the logs count.")
    ddp_find_unused_parameters: bool | None = _option(False, "Every trained parameter is used in every step.")
    remove_unused_columns: bool = _option(False, "The trainer picks its own columns.")
    use_cache: bool = _option(True, "Saved in the student's configuration. Training itself uses no cache.")

    def __post_init__(self) -> None:
        check_choice("stage", self.stage, STAGES)
        check_choice("kl_direction", self.kl_direction, DIRECTIONS)
        self.tokens = None if self.tokens is None else token_count(self.tokens)
        self.teacher_tokens = token_count(self.teacher_tokens)
        if not 0 < self.temperature < math.inf:
            raise ValueError(f"`temperature` must be above 0, not {self.temperature}.")
        if self.sequence_length is not None and self.sequence_length < 2:
            raise ValueError(f"`sequence_length` must be at least 2, not {self.sequence_length}.")
        for name in ("cross_entropy_weight", "teacher_share"):
            if not 0 <= getattr(self, name) <= 1:
                raise ValueError(f"`{name}` is a share from 0 to 1, not {getattr(self, name)}.")
        for name in ("learning_rate", "mixer_learning_rate"):
            if not 0 <= (getattr(self, name) or 0) < math.inf:
                raise ValueError(f"`{name}` must be 0 or more, or None for the default, not {getattr(self, name)}.")
        if self.stage == "align" and self.cross_entropy_weight:
            raise ValueError("The align stage makes no predictions. Use stage='kl' with `cross_entropy_weight`.")
        self.seed = check_seed(self.seed)
        super().__post_init__()

    def get_warmup_steps(self, num_training_steps: int) -> int:
        """A share is rounded down. Warm-up starts at a rate of 0, which would waste a short run's first step."""
        return int(self.warmup_steps * (num_training_steps if self.warmup_steps < 1 else 1))
