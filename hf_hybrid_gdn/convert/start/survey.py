"""One sweep through the teacher that compares all its heads, before any layer is aligned."""

from typing import Any

import torch
from torch import Tensor

from ...model.layers.token_wise import TokenWiseMixer
from ...teachers.capture import capture_layers
from ...teachers.loading import is_finite
from ...training.workspace import Result
from ..align.relaxation import RelaxedMixer
from ..end_to_end import EndToEnd
from ..job import SURVEY, Job
from ..text.calibration import Calibration
from . import taylor
from .far import Row, missed
from .scores import fit_scores, measure_heads, share_logits
from .sensitivity import fisher_information

# The backward passes are dear, and a head's Fisher information has few numbers.
_ROWS_FOR_EACH_FISHER_ROW = 4


def _fresh_mixer(job: Job, index: int) -> RelaxedMixer:
    """Identity maps, gates that ignore the input, a random decay, and scores that are all alike."""
    mixer = RelaxedMixer.for_attention(job.config, index, job.teacher.attention(index))
    mixer.float().eval().requires_grad_(False)
    generator = job.random(index)
    module: Any
    for module in mixer.children():
        module.load_state_dict(module.starting_values(generator))
    return mixer.to(job.teacher.device)


def survey_heads(job: Job, text: Calibration, keep_tokens: float) -> Result:
    """Each layer's mixer with its statistics, and its scores if `job.init` starts them; by "layer.name".

    The facts are two lists with a number for each head of each convertible layer: "share_logits", at `keep_tokens`,
    and "costs", what dropping all of a head's far tokens would cost in nats per token.
    """
    teacher, recipe, generator = job.teacher, job.recipe, job.random(SURVEY)
    ids = text.long_rows(recipe.ranking_steps, 1, generator)
    fisher_rows = ids[: -(-len(ids) // _ROWS_FOR_EACH_FISHER_ROW)]
    exact_tokens = TokenWiseMixer.exact_tokens(job.config)
    fisher = fisher_information(EndToEnd.fitting(teacher, 0, text.length), fisher_rows, exact_tokens, generator)

    steps = recipe.gate_steps if job.init in taylor.INITS else 0
    tensors: dict[str, Tensor] = {}
    log_costs, costs = [], []
    with job.progress("Scoring tokens", len(teacher.convertible)) as progress:
        for layer in capture_layers(teacher, ids, 0, teacher.convertible, at_once=1):
            mixer = _fresh_mixer(job, layer.index)
            rows = list(Row.each_of(mixer, layer, len(ids)))
            measure_heads(mixer, rows, fisher[layer.index])
            each = [missed(row, fisher[layer.index]) for row in rows]
            log_costs.append(fit_scores(mixer, rows, each, steps, generator).cpu())
            costs.append(torch.stack(each).sum(-1).mean(0).tolist())
            if not all(map(is_finite, (log_costs[-1], *mixer.state_dict().values()))):
                raise FloatingPointError(
                    f"Layer {layer.index} gives NaN or infinity on the calibration text. Check that the teacher runs."
                )
            tensors |= mixer.cpu().state_dict(prefix=f"{layer.index}.")
            progress(1)

    logits = share_logits(torch.cat(log_costs), keep_tokens).view(len(costs), -1)
    return Result(tensors, {"share_logits": logits.tolist(), "costs": costs})
