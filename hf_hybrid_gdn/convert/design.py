"""What the options mean for a teacher, from its configuration alone. `plan` stops here, and a conversion goes on."""

import dataclasses
from dataclasses import dataclass

import torch
from transformers import PreTrainedConfig

from ..model import HybridGDNConfig
from ..teachers.loading import Source, refusal, teacher_config
from ..teachers.parity import wrappable_config
from ..teachers.vision import parts_left_out, vision_language_config
from ..teachers.wrapping import hybrid_config
from .options import Options
from .recipe import Recipe
from .select.selection import Selection
from .sizes import Sizes

_ALIGNED_INITS = ("taylor", "align_only")


@dataclass(frozen=True)
class Design:
    """`checkpoint` is the teacher's own configuration, and `teacher` that of our wrapper with nothing converted.

    That wrapper has a vision-language teacher's other parts if the student will. Otherwise they are `left_out`.
    `student` has the student's shapes, with what is yet to be learned or selected spread evenly.
    """

    checkpoint: PreTrainedConfig
    teacher: HybridGDNConfig
    student: HybridGDNConfig
    selection: Selection
    recipe: Recipe
    left_out: list[str]


def design_for(source: Source, options: Options, device_type: str) -> Design:
    """Refuses a teacher that cannot be converted, and options that do not suit it."""
    checkpoint = teacher_config(source, **options.hub)
    vision = vision_language_config(checkpoint) if options.method.leaves_teacher_intact else None
    teacher = wrappable_config(checkpoint, vision)
    if hasattr(checkpoint, "quantization_config") and not options.method.leaves_teacher_intact:
        raise refusal(
            checkpoint.model_type, "it is quantised, and pure GDN layers retrain its weights. Leave `keep` out"
        )
    selection = options.method.plan_selection(teacher)

    parameters = Sizes.of(teacher, torch.float32).parameters
    recipe = options.recipe_on(device_type).for_teacher(options.method.recipes, parameters)
    if options.init not in _ALIGNED_INITS or not recipe.steps:
        recipe = dataclasses.replace(recipe, steps=0, polish_steps=0)
    left_out = parts_left_out(checkpoint) if vision is None else []
    student = hybrid_config(
        checkpoint,
        selection.converted(teacher),
        readout=options.readout,
        vision_language_config=teacher.vision_language_config,
        **options.method.config_fields(teacher, selection, {}),
    )
    return Design(checkpoint, teacher, student, selection, options.method.fitted_recipe(recipe), left_out)
