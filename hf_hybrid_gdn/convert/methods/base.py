"""The interface behind which every kind of student stands."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor
from transformers import PreTrainedModel

from ...model import HybridGDNConfig, HybridGDNForCausalLM
from ...model.checkpoint.files import Report
from ...model.layers.hooks import Keywords
from ...model.layers.mixer import Mixer
from ...teachers.capture import Capture
from ...training.workspace import Result
from ...utils.templates import Tokenizer
from ..align.relaxation import Relaxation
from ..job import Job
from ..recipe import Recipe
from ..select.selection import Selection
from ..text.calibration import Calibration


class Method(ABC):
    """One way to convert, with the options that are its own.

    The stages, `plan`, the card, the trainer and the commands ask it, and none of them tests for a kind. What a
    running model must know is stated by its `Mixer`.

    Attributes:
        recipes: The names in `RECIPES` that "quick" and "standard" stand for, where they are others.
        needs_whole_teacher: Whether it cannot do without gradients through the whole teacher, even with no polish.
        learns_shares: Whether each head's share of the cache is fitted and trained.
        leaves_teacher_intact: Whether its student holds the teacher as it is: quantised, or with its vision.
        advice: What to try next if its student has lost too much. None gives the general advice.
        export_obstacle: Why no stock architecture can compute its student, if none can.
        limits: What its student's card must say among the limits.
    """

    recipes: Mapping[str, str] = {}
    needs_whole_teacher = False
    learns_shares = False
    leaves_teacher_intact = False
    advice: str | None = None
    export_obstacle: str | None = None
    limits: Sequence[str] = ()

    # Before any weights are read.

    def fitted_recipe(self, recipe: Recipe) -> Recipe:
        """The recipe, changed where this method could learn nothing from it."""
        return recipe

    def without_tokenizer(self, recipe: Recipe) -> Recipe:
        """The recipe, changed where its text would need words."""
        return recipe

    @property
    def shortest_row(self) -> int:
        """The fewest tokens in a row of calibration text."""
        return 2

    def aligned_rows(self, recipe: Recipe, length: int) -> int:
        """The most rows of `length` tokens that alignment captures."""
        return max(recipe.steps, 4) * recipe.batch_size

    @abstractmethod
    def plan_selection(self, teacher: HybridGDNConfig) -> Selection:
        """What the teacher's configuration alone says of it. Options that do not suit this teacher are refused."""

    def config_fields(
        self, teacher: HybridGDNConfig, selection: Selection | None, mixers: Mapping[int, Mixer]
    ) -> Keywords:
        """Its part of the student's configuration. With no `selection`, that of the mixers that are aligned."""
        return {}

    # The stages.

    @abstractmethod
    def write_text(
        self,
        model: PreTrainedModel,
        tokenizer: Tokenizer | None,
        recipe: Recipe,
        generator: torch.Generator,
        progress: bool,
    ) -> Calibration:
        """Have the teacher write the text of a conversion, or of a distillation."""

    def prepare_text(
        self, text: Calibration, tokenizer: Tokenizer | None, recipe: Recipe, generator: torch.Generator
    ) -> Calibration:
        """The user's text as it is trained on."""
        return text

    def survey(self, job: Job, text: Calibration) -> Result:
        """Whatever must be known of all layers before any is started. It becomes `job.survey`."""
        return Result({})

    @abstractmethod
    def empty_mixer(self, job: Job, index: int) -> Mixer:
        """A frozen mixer without values, for that layer."""

    @abstractmethod
    def start_mixer(self, job: Job, layer: Capture, generator: torch.Generator) -> tuple[Mixer, Report]:
        """The fp32 mixer that `job.init` starts from, and what was measured for each head."""

    def condition(self, mixer: Mixer, layer: Capture) -> None:  # noqa: B027
        """Move a started mixer to where a short alignment goes furthest."""

    def relaxation(self, job: Job, mixers: Sequence[Mixer], generator: torch.Generator, is_polish: bool) -> Relaxation:
        """What lets `mixers` be trained together."""
        return Relaxation()

    @abstractmethod
    def log_decay(self, mixer: Mixer, layer: Capture) -> Tensor:
        """Each state's mean log-decay a token, on the layer's text."""

    @abstractmethod
    def select(self, job: Job, text: Calibration, mixers: Mapping[int, Mixer], planned: Selection) -> Selection:
        """Score the candidates, and keep as many as `planned` does."""

    def selected_mixer(self, mixer: Mixer, selection: Selection) -> Mixer:
        """An aligned mixer, as the selection has it used."""
        return mixer

    # For a finished student.

    def findings(self, student: HybridGDNForCausalLM, tokenizer: Tokenizer | None) -> Report:
        """Further entries for its report."""
        return {}

    @abstractmethod
    def summary(self, config: HybridGDNConfig) -> str:
        """What the student is, for its card."""

    @abstractmethod
    def layer_map(self, config: HybridGDNConfig) -> str:
        """What was converted, in Markdown."""

    @abstractmethod
    def closing_remark(self, config: HybridGDNConfig) -> str:
        """The same for the terminal."""

    @abstractmethod
    def options_to_repeat(self, config: HybridGDNConfig, report: Report) -> dict[str, object]:
        """The arguments of `from_teacher` that ask for this student again."""
