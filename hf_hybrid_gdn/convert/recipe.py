"""How much text and training a conversion spends."""

import dataclasses
import math
from collections.abc import Mapping
from dataclasses import InitVar, dataclass

_MAY_BE_ZERO = (
    "steps",
    "polish_steps",
    "repeats",
    "chat_share",
    "copy_share",
    "lookups",
    "gate_steps",
    "polish_short_length",
    "far_limit",
    "polish_reach",
)

_FULL_STEPS_UP_TO = 500_000_000


@dataclass(frozen=True)
class Recipe:
    """The budget of a conversion. The defaults are the `quick` recipe; `Recipe.named` gives the others.

    Attributes:
        steps: Alignment steps per layer.
        batch_size: Sequences per alignment step.
        sequence_length: Tokens per calibration sequence.
        tokens: The most calibration tokens to use. Fewer are taken if the steps would not read them all.
        held_out_tokens: Further tokens, never trained on, that judge the layers and select among them.
        repeats: The share of sequences in which repeats are planted.
        projection_rate: Learning rate of the Q, K, V and output projections, relative to their scale.
        gate_rate: Learning rate of the gates, the convolution and the norm, relative to their scale.
        polish_steps: End-to-end steps on the KL from the teacher, which train the GDN layers alone.
        polish_batch_size: Sequences per polishing step.
        polish_length: Their length. Calibration sequences are joined to reach it.
        polish_rate: The polish's learning rates, as a share of the alignment's.
        paper: Follow the paper: absolute and constant rates; a frozen output projection, norm and convolution;
            and no use of the teacher's biases and Q/K norms.
        chat_share: The share of the pieces of the teacher's text that are chats about passages. Pure GDN layers use
            neither this field nor the next four.
        copy_share: The share of the pieces in which a long span is copied or edited.
        lookups: The sets of look-alike records planted in every 1,024 tokens.
        ranking_steps: The rows on which the teacher's attention to each token and head is measured.
        gate_steps: The small steps in which each head's token scores are fitted to that attention.
        polish_short_length: Unless 0, every other polishing step takes rows of this length, as chats are in use.
        far_limit: In the finished student, the state's logit stops growing once this many tokens have left the window.
            0 is 4,096 (2,048 with fixed shares), or the length of the longest training row if that is shorter.
        polish_reach: Unless 0, half of the long polishing steps take a single sequence with a gap in the student's
            positions, which then go up to this or to the teacher's context. It teaches recall from that far back.
        origin: Set by `named`: the name, and the fields that were given with it.

    Example:
        >>> Recipe(steps=40).sequence_length
        256
    """

    steps: int = 160
    batch_size: int = 1
    sequence_length: int = 256
    tokens: int = 24_576
    held_out_tokens: int = 2048
    repeats: float = 0.25
    projection_rate: float = 0.02
    gate_rate: float = 0.1
    polish_steps: int = 0
    polish_batch_size: int = 1
    polish_length: int = 4096
    polish_rate: float = 0.1
    paper: bool = False
    chat_share: float = 0.5
    copy_share: float = 0.1
    lookups: float = 1.0
    ranking_steps: int = 8
    gate_steps: int = 100
    polish_short_length: int = 0
    far_limit: int = 0
    polish_reach: int = 0
    origin: InitVar[tuple[str, frozenset[str]] | None] = None

    def __post_init__(self, origin: tuple[str, frozenset[str]] | None) -> None:
        # Not a field, so that it is neither compared nor reported. `dataclasses.replace` keeps it all the same.
        vars(self)["origin"] = origin
        for field in dataclasses.fields(self):
            value, whole = getattr(self, field.name), field.type is int
            if field.type is bool:
                continue
            number = isinstance(value, int if whole else int | float) and math.isfinite(value)
            if not number or value < 0 or (value == 0 and field.name not in _MAY_BE_ZERO):
                bound = "0 or more" if field.name in _MAY_BE_ZERO else "above 0"
                raise ValueError(f"Recipe.{field.name} must be a {'whole ' * whole}number, {bound}, not {value!r}.")
        for share in ("repeats", "chat_share", "copy_share"):
            if getattr(self, share) > 1:
                raise ValueError(f"Recipe.{share} is a share from 0 to 1, not {getattr(self, share)}.")
        if self.sequence_length < 2:
            raise ValueError("Recipe.sequence_length must be at least 2.")

    def for_size(self, parameters: int) -> "Recipe":
        """Fewer steps for a large teacher, so that it too converts in minutes: half at 8 times the size."""
        share = min((_FULL_STEPS_UP_TO / parameters) ** (1 / 3), 1.0)
        steps = {name: math.ceil(getattr(self, name) * share) for name in ("steps", "polish_steps")}
        return dataclasses.replace(self, **steps)  # type: ignore[arg-type]

    def for_teacher(self, names: Mapping[str, str], parameters: int) -> "Recipe":
        """A named recipe as its name alone would be for this conversion, with only the changed fields kept.

        `names` gives the recipes that the usual names stand for, and `parameters` the teacher's size.
        """
        if (origin := vars(self)["origin"]) is None:
            return self
        name, given = origin
        changes = {
            field: value
            for field, value in dataclasses.asdict(self).items()
            if field in given or value != getattr(RECIPES[name], field)
        }
        name = names.get(name, name)
        usual = RECIPES[name].for_size(parameters) if name == "standard_heads" else RECIPES[name]
        return dataclasses.replace(usual, origin=None, **changes)

    @classmethod
    def named(cls, name: str, **changes: float) -> "Recipe":
        """`paper`, `quick`, `standard`, or `quick_heads` and `standard_heads`, with any fields changed.

        Unless the layers are pure GDN, a conversion takes `quick` and `standard` for the last two. It also shortens
        `standard_heads` for a large teacher. The fields that you change stay as you gave them.

        Example:
            >>> Recipe.named("standard_heads", polish_steps=1000).sequence_length
            4096
        """
        if name not in RECIPES:
            raise ValueError(f"Unknown recipe {name!r}. Choose one of: auto, {', '.join(RECIPES)}, or a Recipe(...).")
        return dataclasses.replace(RECIPES[name], origin=(name, frozenset(changes)), **changes)  # type: ignore[arg-type]


RECIPES = {
    "paper": Recipe(steps=300, batch_size=4, tokens=1024, repeats=0, projection_rate=1e-4, gate_rate=1e-3, paper=True),
    "quick": Recipe(),
    "standard": Recipe(
        steps=300,
        batch_size=2,
        sequence_length=1024,
        tokens=819_200,
        held_out_tokens=8192,
        repeats=0.75,
        polish_steps=200,
    ),
    "quick_heads": Recipe(steps=12, sequence_length=1024, tokens=12_288, held_out_tokens=1024, ranking_steps=8),
    "standard_heads": Recipe(
        steps=48,
        sequence_length=4096,
        tokens=786_432,
        held_out_tokens=8192,
        projection_rate=0.04,
        polish_steps=184,
        polish_length=8192,
        polish_short_length=1024,
        polish_rate=0.5,
        lookups=0.75,
        ranking_steps=16,
        polish_reach=32_768,
    ),
}


def recipe_name(name: str, device_type: str) -> str:
    if name != "auto":
        return name
    return "standard" if device_type == "cuda" else "quick"
