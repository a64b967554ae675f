"""Fades the orthogonal read out during training."""

from transformers import PreTrainedModel, TrainerCallback, TrainerState

from ..model import HybridGDNConfig


def check_fadable(model: PreTrainedModel) -> None:
    if hasattr(model, "peft_config"):
        raise ValueError(
            "An adapter cannot save a fade of the readout, and would load with the read that it began with. "
            "Fade without LoRA, as with `mixers_only`, and train the adapter afterwards."
        )
    if getattr(model.config, "readout", None) != "orthogonal":
        raise ValueError(
            "The student's read is plain, so there is nothing to fade. Convert with readout='orthogonal', "
            "or set config.readout = 'orthogonal'."
        )


class FadeReadout(TrainerCallback):
    """For any Trainer: the student learns with the orthogonal read, and ends as plain GDN.

    The read turns plain linearly from `start` to `end`, which are shares of the run's steps. The state of the fade
    is in the model's configuration, so each checkpoint computes what it was last trained to.

    Example:
        >>> callbacks = [FadeReadout(start=0.1, end=0.5)]
    """

    def __init__(self, start: float = 0.25, end: float = 0.75) -> None:
        if not 0 <= start < end <= 1:
            raise ValueError(f"A fade needs 0 <= start < end <= 1, as shares of the run, not {start} and {end}.")
        self.start, self.end = start, end

    def on_train_begin(
        self, args: object, state: TrainerState, control: object, model: PreTrainedModel, **_: object
    ) -> None:
        if not state.global_step:
            check_fadable(model)

    def on_step_begin(
        self, args: object, state: TrainerState, control: object, model: PreTrainedModel, **_: object
    ) -> None:
        self._set(model.config, (state.global_step + 1) / state.max_steps)

    def on_train_end(
        self, args: object, state: TrainerState, control: object, model: PreTrainedModel, **_: object
    ) -> None:
        """A run that is resumed from its last checkpoint takes no step."""
        self._set(model.config, state.global_step / state.max_steps)

    def _set(self, config: HybridGDNConfig, progress: float) -> None:
        fade = max((progress - self.start) / (self.end - self.start), 0.0)
        config.readout, config.readout_fade = ("orthogonal", fade) if fade < 1 else ("plain", 0.0)
