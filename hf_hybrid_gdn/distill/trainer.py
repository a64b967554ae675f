"""`HybridDistillationTrainer`."""

import dataclasses
import functools
import math
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel, Trainer
from transformers.modeling_outputs import CausalLMOutputWithPast
from transformers.trainer_utils import EvalLoopOutput, TrainOutput

from ..convert.methods import method_of
from ..data.overlap import RunFingerprints
from ..data.packing import Collator
from ..data.sources import check_source
from ..model import HybridGDNConfig
from ..model.checkpoint.files import Report
from ..model.layers.hooks import Keywords
from ..teachers.loading import Source
from ..training.divergence import Divergence
from ..training.ranks import Ranks
from ..utils.capacity import out_of_memory_advice
from ..utils.identity import weights_mark
from ..utils.loading import find_tokenizer
from ..utils.templates import Tokenizer
from . import checkpoints, data
from .arguments import HybridDistillationArguments
from .fade import FadeReadout, check_fadable
from .inputs import run_inputs
from .objectives import Batch, Objective, alignment_loss, gathered, prediction_loss, scored_positions
from .teacher import check_teacher, place_teacher, recorded_teacher
from .teacher_text import teacher_text
from .weights import TrainedWeights, learning_rates, parameter_groups

_EVALUATED_TOKENS = 1_000_000
_LESS_MEMORY = (
    "Lower `per_device_train_batch_size` (--batch-size) or `sequence_length`, "
    "or set `gradient_checkpointing` or `mixers_only`."
)


def _without_adapters(model: PreTrainedModel) -> PreTrainedModel:
    student = model.get_base_model() if hasattr(model, "get_base_model") else model
    family = getattr(getattr(student, "config", None), "model_type", None)
    if family != HybridGDNConfig.model_type or not hasattr(student, "lm_head"):
        raise TypeError(
            f"`model` must be a loaded hybrid student, with or without peft adapters, not {type(model).__name__}. "
            "Make one with HybridGDNForCausalLM.from_teacher, or load one with from_pretrained."
        )
    return student


def _gather_as_stored(plugin: Any) -> None:
    """FSDP's mixed precision would round the decay to bf16 with all the rest. Autocast picks what may be rounded."""
    if plugin.mixed_precision_policy is not None:
        unchanged = dict.fromkeys(("param_dtype", "reduce_dtype", "output_dtype"))
        plugin.mixed_precision_policy = dataclasses.replace(plugin.mixed_precision_policy, **unchanged)


class HybridDistillationTrainer(Trainer):
    """Trains a student towards its teacher. The result is an ordinary student: save it with `save_model`.

    Args:
        model: The student, with or without peft adapters.
        args: A `HybridDistillationArguments`.
        data_collator: By default, rows are padded on the right.
        train_dataset: Anything that `calibration` accepts. By default the teacher writes the text.
        eval_dataset: The same, or a dict of them.
        processing_class: The tokenizer. By default the student's, or else the teacher's.
        teacher: A Hub id, a folder or a loaded model, which is only read. By default the one the student records.
        options: Trainer's other arguments.

    Example:
        >>> student = HybridGDNForCausalLM.from_pretrained("student")
        >>> args = HybridDistillationArguments("run", tokens="2K")
        >>> HybridDistillationTrainer(student, args).train()
        {...}
        TrainOutput(global_step=1, ...)
    """

    args: HybridDistillationArguments

    def __init__(
        self,
        model: nn.Module,
        args: HybridDistillationArguments | None = None,
        data_collator: Callable | None = None,
        train_dataset: object = None,
        eval_dataset: object = None,
        processing_class: Tokenizer | None = None,
        *,
        teacher: Source | None = None,
        **options: object,
    ) -> None:
        self.student = student = _without_adapters(model)
        self._method = method_of(student.config)
        self.args = args = args or HybridDistillationArguments()
        if not isinstance(args, HybridDistillationArguments):
            raise TypeError("`args` must be a HybridDistillationArguments. It takes all of TrainingArguments' options.")
        if args.n_gpu > 1:
            warnings.warn("One process distils on one GPU. To use them all, launch with torchrun.", stacklevel=2)
            args._n_gpu = 1
        if train_dataset is not None:
            check_source(train_dataset)
        self._teacher_source = recorded_teacher(student.config) if teacher is None else teacher
        tokenizer = processing_class or student.teacher_tokenizer or find_tokenizer(student.name_or_path)
        teachers = check_teacher(self._teacher_source, student.config, tokenizer, args.stage)
        self.processing_class = tokenizer or teachers
        if args.process_index == 0:
            data.announce_start(train_dataset, self.processing_class)
        usual = 4096 if args.stage == "kl" and args.device.type == "cuda" else 512
        context = student.config.max_position_embeddings
        self.sequence_length = args.sequence_length or min(usual, context)
        if self.sequence_length > context:
            raise ValueError(f"The student's context is {context:,} tokens. Keep `sequence_length` within it.")
        self._source = train_dataset
        self._fingerprints = RunFingerprints(Path(args.output_dir))

        collator, rows = Collator(student.config.vocab_size, data_collator), self._training_rows(train_dataset)
        super().__init__(model, args, collator, rows, self._scored_rows(eval_dataset), self.processing_class, **options)
        if self.is_fsdp_enabled and self.accelerator.state.fsdp_plugin.fsdp_version != 2:
            raise ValueError("Distillation shards with FSDP2, not FSDP1. Set `fsdp_version` to 2.")
        if self.is_fsdp_enabled:
            _gather_as_stored(self.accelerator.state.fsdp_plugin)
        if args.fade_readout:
            self.add_callback(FadeReadout())
        self._dtype = student.get_input_embeddings().weight.dtype
        self._sums = {mode: torch.zeros(3, device=args.device) for mode in ("train", "eval")}
        self._weights: TrainedWeights | None = None
        self._set_up()

    def _training_rows(self, source: object) -> Any:
        """The dataset for Trainer. Sets `max_steps` from `tokens`."""
        args, length = self.args, self.sequence_length
        rows = None if args.teacher_share else data.tokenised_rows(source)
        if rows is not None:
            some = [rows[i] for i in range(0, len(rows), -(-len(rows) // 256))]
            length = sum(len(row["input_ids"]) for row in some) // len(some)
        per_step = length * args.train_batch_size * args.gradient_accumulation_steps * args.world_size
        self._step_tokens = per_step
        if args.tokens is not None:
            args.max_steps = math.ceil(int(args.tokens) / per_step)
        if rows is not None:
            return rows
        if args.max_steps > 0:
            seed = args.seed if args.data_seed is None else args.data_seed
            tokens = args.max_steps * per_step
            return data.RowStream(source, self.processing_class, length, tokens, args.teacher_share, seed)
        if source is None or args.teacher_share or not data.can_be_held(source):
            return None  # enough to evaluate; `train` asks for a budget
        return data.held_rows(source, self.processing_class, length)

    def _scored_rows(self, source: object) -> Any:
        if isinstance(source, dict):
            return {name: self._scored_rows(each) for name, each in source.items()}
        if source is None:
            return None
        return data.held_rows(source, self.processing_class, self.sequence_length, _EVALUATED_TOKENS)

    def _set_up(self) -> None:
        """Freeze what this stage does not train, and only then place the teacher, which shares what is frozen."""
        self._weights = TrainedWeights(self.student, self.args)
        if self.is_fsdp_enabled:  # `evaluate` shards it too, after which no precision can change
            self._weights.widen()
        self._rates = learning_rates(self.student, self.args, self._step_tokens)
        share = not self.is_fsdp_enabled and not self.student.get_input_embeddings().weight.requires_grad
        dtype = torch.bfloat16 if self.args.bf16 and not share else self._dtype
        self.teacher = None
        self.teacher = place_teacher(self._teacher_source, self.student, self.args.device, dtype, share)

    def train(
        self, resume_from_checkpoint: str | Path | bool | None = None, *args: object, **kwargs: object
    ) -> TrainOutput:
        """As Trainer's, except that `resume_from_checkpoint=True` passes over a checkpoint that was cut short."""
        if self.train_dataset is None:
            raise ValueError("Streamed, large or teacher-written text needs a budget. Set `tokens` or `max_steps`.")
        if self.args.fade_readout and not resume_from_checkpoint:
            check_fadable(self.model)
        if self._weights is None and not self.is_fsdp_enabled:
            self._set_up()
        folder = Path(self.args.output_dir)
        if resume_from_checkpoint is True:
            resume_from_checkpoint = checkpoints.last_whole_checkpoint(folder)
            if resume_from_checkpoint is None:
                raise ValueError(f"{folder} holds no whole checkpoint. Leave out resume_from_checkpoint to start anew.")
        if resume_from_checkpoint:
            self._rates = checkpoints.load_run(Path(resume_from_checkpoint), self._rates, self._inputs)
        elif self._source is not None and self.is_local_process_zero():
            self._fingerprints.clear()
        if isinstance(rows := self.train_dataset, data.RowStream) and rows.teacher_share and rows.written is None:
            rows.written = teacher_text(self.teacher, rows, self.args, Ranks(self.args.world_size > 1), self._method)
        self._check_can_learn()
        if self._weights is not None and not self.is_fsdp_enabled:
            self._weights.widen()
        try:
            with out_of_memory_advice("a training step", _LESS_MEMORY):
                result = super().train(str(resume_from_checkpoint) if resume_from_checkpoint else None, *args, **kwargs)
            self._check_finite()
        finally:
            if self._weights is not None and not self.is_fsdp_enabled:
                self._weights.release()
            self._weights = None
        run = {"stage": self.args.stage, "steps": self.state.global_step, "tokens": self.state.num_input_tokens_seen}
        if self._source is not None and self.is_world_process_zero():
            run |= self._fingerprints.store()
        report = self.student.conversion_report or {}
        runs = [*report.get("distillation", []), run]
        self.student.conversion_report = report | {"distillation": runs, "weights": weights_mark(self.student)}
        return result

    @functools.cached_property
    def _inputs(self) -> Report:
        return run_inputs(self.args, self.student.config, self.teacher, self._source, self.processing_class)

    def _check_can_learn(self) -> None:
        config = self.student.config
        if not any(self._rates.values()):
            warnings.warn("Every learning rate is 0, so this run changes nothing.", stacklevel=3)
        only_mixers = all(map(config.is_new, self._rates))
        is_packed = isinstance(self.train_dataset, data.RowStream)
        exact_tokens = self.student.mixer_class.exact_tokens(config)
        if only_mixers and is_packed and self.sequence_length <= exact_tokens:
            raise ValueError(
                f"No token of a row of {self.sequence_length} leaves the window of {config.window}, so the memory "
                f"would learn nothing. Set `sequence_length` (--sequence-length) to {2 * exact_tokens} or more."
            )

    def _check_finite(self) -> None:
        """Called where Trainer waits for the device anyway. A scaler skips a step that overflows, and so may go on."""
        if self.accelerator.scaler is None and not self.accelerator.reduce(self._sums["train"], "sum").isfinite().all():
            raise FloatingPointError(
                f"Training diverged by step {self.state.global_step}: the loss is not finite. "
                "Lower `learning_rate` (--learning-rate) and `mixer_learning_rate`."
            )

    def create_optimizer(self, *args: object, **kwargs: object) -> torch.optim.Optimizer:
        if self.optimizer is None:
            kind, options = self.optimizer_cls_and_kwargs or self.get_optimizer_cls_and_kwargs(self.args, self.model)
            decayed = set(self.get_decay_parameter_names(self.student))
            groups = parameter_groups(self.student, self._rates, decayed, self.args.weight_decay)
            self.optimizer: Any = kind(groups, **options | {"lr": groups[0]["lr"]})
        return self.optimizer

    def _save_checkpoint(self, model: nn.Module, trial: object) -> None:
        self._check_finite()
        folder = Path(self._get_output_dir(trial)) / f"checkpoint-{self.state.global_step}"
        if self.args.should_save:
            checkpoints.save_run(folder, self._rates, self._inputs)
        try:
            super()._save_checkpoint(model, trial)
        except RuntimeError as error:
            # This is how `torch.save` reports a write that failed.
            if "inline_container" not in str(error):
                raise
            raise OSError(f"Cannot write {folder}: the disk may be full. Free some space, and resume.") from error

    def _issue_warnings_after_load(self, load_result: Any) -> None:
        """A checkpoint holds a tied weight under one name, and Trainer would report the other as missing."""
        every_name = dict(self.model.named_parameters(remove_duplicate=False))
        tied = every_name.keys() - dict(self.model.named_parameters()).keys()
        missing = [name for name in load_result.missing_keys if name not in tied]
        super()._issue_warnings_after_load(load_result._replace(missing_keys=missing))

    def _losses(self, batch: Batch) -> Tensor:
        """[2]: the stage's loss and the figure to log, summed over the batch."""
        args = self.args
        # The frozen weights of a half-precision student meet the fp32 ones under autocast.
        half = self._dtype.itemsize == 2 and not args.fp16
        with torch.autocast(args.device.type, torch.bfloat16) if half else self.accelerator.autocast():
            if args.stage == "align":
                return alignment_loss(self.student, self.teacher, batch)
            divergence = Divergence(args.kl_direction == "reverse", args.temperature, args.cross_entropy_weight)
            return prediction_loss(self.student, self.teacher, batch, divergence)

    def _wrap_model(self, model: nn.Module, training: bool = True, dataloader: object = None) -> nn.Module:
        """DDP and `torch.compile` act on a module's `forward`, so they get one whose `forward` gives the loss."""
        wraps = self.args.world_size > 1 or self.args.torch_compile
        shards = self.is_fsdp_enabled or self.is_deepspeed_enabled
        if not (training and wraps) or shards or model is not self.model:
            return model
        return self.accelerator.prepare_model(Objective(model, self._losses))

    def compute_loss(
        self,
        model: nn.Module,
        inputs: Keywords,
        return_outputs: bool = False,
        num_items_in_batch: Tensor | int | None = None,
    ) -> Any:
        """The loss per scored token, counted over all of the step's batches on all devices."""
        args = self.args
        inputs = inputs if "labels" in inputs else Collator(self.student.config.vocab_size, dict)(inputs)
        if model.training and self._source is not None:
            self._fingerprints.add(inputs["input_ids"])
        if isinstance(self.accelerator.unwrap_model(model, keep_torch_compile=False), Objective):
            sums = model(loss_on=inputs)
        else:
            sums = gathered(model, self._losses, inputs)
        count = scored_positions(inputs).sum()
        self._sums["train" if model.training else "eval"] += torch.cat([sums.detach(), count[None]])
        if num_items_in_batch is not None:  # gradients are averaged over the processes
            count = torch.as_tensor(num_items_in_batch) / (args.world_size if args.average_tokens_across_devices else 1)
        loss = sums[0] / count.clamp_min(1e-6)
        return (loss, CausalLMOutputWithPast(loss=sums)) if return_outputs else loss

    def _means(self, mode: str) -> dict[str, float]:
        """The figures per token since this was last called."""
        loss, figure, count = self.accelerator.reduce(self._sums[mode], "sum").tolist()
        self._sums[mode].zero_()
        return {"loss": loss / max(count, 1), "kl" if self.args.stage == "kl" else "mse": figure / max(count, 1)}

    def log(self, logs: dict[str, float], *args: object, **kwargs: object) -> None:
        if "loss" in logs:
            self._check_finite()
        super().log(self._means("train") | logs if "loss" in logs else logs, *args, **kwargs)

    def evaluate(self, eval_dataset: object = None, *args: object, **kwargs: object) -> dict[str, float]:
        rows = eval_dataset
        if not (isinstance(rows, str) and isinstance(self.eval_dataset, dict) and rows in self.eval_dataset):
            rows = self._scored_rows(rows)
        return super().evaluate(rows, *args, **kwargs)

    def prediction_step(
        self, model: nn.Module, inputs: Keywords, *args: object, **kwargs: object
    ) -> tuple[Tensor, None, None]:
        """The loss alone: there are no logits to return."""
        with torch.no_grad():
            return self.compute_loss(model, self._prepare_inputs(inputs)), None, None

    def evaluation_loop(self, *args: object, metric_key_prefix: str = "eval", **kwargs: object) -> EvalLoopOutput:
        output = super().evaluation_loop(*args, metric_key_prefix=metric_key_prefix, **kwargs)
        output.metrics.update({f"{metric_key_prefix}_{name}": mean for name, mean in self._means("eval").items()})
        return output
