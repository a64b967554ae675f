"""What a token-wise student has learned to keep, for its report and its card."""

import contextlib
import itertools
from importlib import resources

import torch
from torch import Tensor, nn

from ..model import HybridGDNConfig, HybridGDNForCausalLM
from ..model.checkpoint.files import Report
from ..model.layers.hooks import Keywords
from ..model.layers.token_wise import TokenWiseMixer
from ..model.ops.attention.reference import Heads
from ..model.ops.token_wise.settings import BLOCK
from ..utils.templates import Tokenizer

_PASSAGE_BLOCKS = 2


def head_shares(config: HybridGDNConfig) -> list[list[float]]:
    """For each layer and key-value head, the share of its old tokens that it keeps. Empty for other layers."""
    block = min(BLOCK, config.window or BLOCK)
    return [[round(count / block, 4) for count in counts] for counts in config.kept_counts()]


@torch.no_grad()
def kept_tokens(student: HybridGDNForCausalLM, ids: Tensor) -> Tensor:
    """[heads, T]: whether each converted key-value head keeps each of `ids` [T], which fill whole blocks."""
    found = []

    def note(mixer: nn.Module, args: tuple[Heads], kwargs: Keywords) -> None:
        assert isinstance(mixer, TokenWiseMixer)
        settings = mixer.settings(mixer.counts(kwargs["layout"]), args[0], kwargs["rope"])
        found.append(mixer.kept(mixer.tokens(args[0], kwargs["rope"], settings), settings)[0].T.cpu())

    with contextlib.ExitStack() as hooks:
        for mixer in (module for module in student.modules() if isinstance(module, TokenWiseMixer)):
            hooks.enter_context(mixer.register_forward_pre_hook(note, with_kwargs=True))
        student.model(ids[None].to(student.device), use_cache=False)
    return torch.cat(found)


def marked_passage(student: HybridGDNForCausalLM, tokenizer: Tokenizer) -> Report:
    """A passage of the package's own, never the user's, with the share of the heads that keep each token."""
    config = student.config
    text = resources.files(__package__).joinpath("passage.txt").read_text(encoding="utf-8")
    ids = torch.tensor(
        tokenizer(text, verbose=False)["input_ids"][: min(_PASSAGE_BLOCKS * BLOCK, config.max_position_embeddings)]
    )
    ids = ids[: len(ids) - len(ids) % min(BLOCK, config.window or BLOCK)]
    kept = kept_tokens(student, ids).float().mean(0).tolist() if len(ids) else []
    # A token that is decoded alone can lose the space before it.
    starts = tokenizer.batch_decode([ids[:end] for end in range(len(ids) + 1)]) if len(ids) else []
    return {
        "keep_tokens": config.keep_tokens,
        "tokens": [longer[len(shorter) :] for shorter, longer in itertools.pairwise(starts)],
        "kept": [round(share, 3) for share in kept],
    }
