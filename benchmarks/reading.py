"""Scores a way of holding a cache on the documents that documents.py wrote. It needs nothing of the package."""

import collections
import json

import torch
import torch.nn.functional as F
from safetensors import safe_open
from tqdm import tqdm

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
DTYPE = torch.bfloat16 if DEVICE.type == "cuda" else torch.float32
# A CPU computes in fp32, but its caches are counted in bf16 all the same.
BYTES_AN_ELEMENT = 2


class Whole:
    """A model with the cache that it makes for itself."""

    def __init__(self, model):
        self.model = model

    def prefill(self, context):
        return self.model.model(input_ids=context, use_cache=True).past_key_values

    def continued(self, cache, endings, start):
        """The logits [E, T, V] of `endings` [E, T], each of which follows the `start` tokens behind `cache`.

        They stand in one row, masked from one another, since a long cache is too large to be held for each.
        """
        count, length = endings.shape
        causal = torch.ones(length, length, dtype=torch.bool, device=DEVICE).tril()
        mask = F.pad(torch.block_diag(*[causal] * count), (cache.get_seq_length(), 0), value=True)
        # A cache that has dropped tokens no longer knows how many there were.
        positions = start + torch.arange(length, device=DEVICE).repeat(1, count)
        output = self.model(
            endings.reshape(1, -1), attention_mask=mask[None, None], past_key_values=cache, position_ids=positions
        )
        return output.logits.view(count, length, -1)

    def cache_bytes(self, cache):
        return sum(BYTES_AN_ELEMENT * (layer.keys.numel() + layer.values.numel()) for layer in cache.layers)


def load_documents(path):
    """The tensors, and what is known about them."""
    with safe_open(path, "pt") as file:
        return {name: file.get_tensor(name) for name in file.keys()}, json.loads(file.metadata()["about"])  # noqa: SIM118


def _marks(hits, answers):
    """A 1 for each answer that greedy decoding would give whole, so that methods can be compared in pairs."""
    return "".join(str(int(hits[answers == number].all())) for number in range(1, int(answers.max()) + 1))


@torch.no_grad()
def score(method, tensors, about):
    """A row with a figure for each document, and the logits on the documents' own endings.

    Attributes of `tensors`, each with a row for each document:
        context: What is compressed before any ending is seen.
        endings: [E, T]. The first is the text's own.
        answers: Like `endings`: the number of the answer that a token is part of, or 0.
        expected: The teacher's logits on the first ending, unless this is the teacher.
    """
    row, own_logits = collections.defaultdict(list), []
    for number in tqdm(range(len(tensors["context"]))):
        context, endings, answers = (tensors[name][number].to(DEVICE) for name in ("context", "endings", "answers"))
        cache = method.prefill(context[None])
        cache_bytes = method.cache_bytes(cache)
        logits = method.continued(cache, endings[:, :-1], len(context))
        del cache
        own_logits.append(logits[0].cpu())

        found, targets, answers = logits.float().log_softmax(-1), endings[:, 1:], answers[:, 1:]
        losses = F.nll_loss(found.flatten(0, 1), targets.flatten(), reduction="none").view_as(targets)
        expected = tensors["expected"][number].to(DEVICE) if "expected" in tensors else logits[0]
        divergence = F.kl_div(found[0], expected.float().log_softmax(-1), reduction="batchmean", log_target=True)
        for name, value in (
            ("kl", divergence),
            ("loss", losses[0].mean()),
            ("answer_loss", losses[answers > 0].mean()),
        ):
            row[name].append(round(value.item(), 5))

        marks = collections.defaultdict(str)
        hits = (found.argmax(-1) == targets).cpu()
        for task, own_hits, own_answers in zip(about["tasks"], hits[1:], answers[1:].cpu(), strict=True):
            marks[task] += _marks(own_hits, own_answers)
        for task, own in marks.items():
            row[task].append(own)
    facts = {"teacher": about["teacher"], "split": about["split"], "length": len(context) + endings.shape[1]}
    return facts | {"cache_bytes": cache_bytes} | row, torch.stack(own_logits)
