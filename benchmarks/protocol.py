"""The fixed protocol by which every student in the docs is scored."""

import json
from pathlib import Path
from typing import Any
from unittest import mock

import torch
import torch.nn.functional as F
from torch.nn.utils.rnn import pad_sequence
from transformers import PreTrainedModel

from hf_hybrid_gdn.data.passkeys import Probe
from hf_hybrid_gdn.data.sources import windows
from hf_hybrid_gdn.evaluate.measures import answers_exactly, text_scores
from hf_hybrid_gdn.evaluate.tasks import probes as recall_probes

MEASURES = ("ppl", "ppl_4k", "lambada", "key_1k", "key_4k", "key_4k_strict", "multikey_1k")
TASKS = ("piqa", "arc_easy")
_RECALL = {"key_1k": ("passkey", 1024), "key_4k": ("passkey", 4096), "multikey_1k": ("multikey", 1024)}


class Protocol:
    """Perplexity on the first 32 windows of 512 tokens and the first 4 of 4,096; LAMBADA's first 1,000 rows;
    and `trials` pass keys at evenly spaced depths in the same text."""

    def __init__(self, tokenizer: Any, text: Path, lambada: Path, trials: int = 100) -> None:
        self.tokenizer, self.tasks, self.trials = tokenizer, lambada.parent, trials
        self.ids = tokenizer(text.read_text(encoding="utf-8"), return_tensors="pt", verbose=False).input_ids
        self.lambada = []
        for row in map(json.loads, lambada.read_text(encoding="utf-8").splitlines()[:1000]):
            context = tokenizer(row["context"]).input_ids
            answer = tokenizer(" " + row["continuation"].strip(), add_special_tokens=False).input_ids
            self.lambada.append(Probe(torch.tensor(context + answer), len(answer)))

    @torch.no_grad()
    def accuracy(self, model: PreTrainedModel, task: str) -> float:
        """Zero-shot, on every row: the choice with the highest summed log-probability is the answer."""
        questions = list(map(json.loads, (self.tasks / f"{task}.jsonl").read_text(encoding="utf-8").splitlines()))
        rows, owners = [], []
        for number, row in enumerate(questions):
            query = self.tokenizer(f"Question: {row['query'].removeprefix('Question: ').strip()}\nAnswer:").input_ids
            choices = self.tokenizer([" " + choice.strip() for choice in row["choices"]], add_special_tokens=False)
            rows += [Probe(torch.tensor(query + choice), len(choice)) for choice in choices.input_ids]
            owners += [number] * len(row["choices"])
        losses = torch.zeros(len(rows))
        for batch in torch.tensor([len(row.ids) for row in rows]).argsort().split(64):
            ids = pad_sequence([rows[i].ids for i in batch], batch_first=True).to(model.device)
            logits = model(ids[:, :-1], use_cache=False).logits
            each = F.cross_entropy(logits.flatten(0, 1), ids[:, 1:].flatten(), reduction="none").view(len(ids), -1)
            for i, loss in zip(batch, each.cpu(), strict=True):
                losses[i] = loss[: len(rows[i].ids) - 1][-rows[i].answer_length :].sum()
        answers = [int(each.argmin()) for each in losses.split(torch.tensor(owners).bincount().tolist())]
        return 100 * sum(answer == row["gold"] for answer, row in zip(answers, questions, strict=True)) / len(answers)

    def measure(self, model: PreTrainedModel, name: str) -> float:
        if name in TASKS:
            return self.accuracy(model, name)
        if name.startswith("ppl"):
            length, count = (512, 32) if name == "ppl" else (4096, 4)
            return text_scores(model, windows(self.ids, length)[:count])["perplexity"]
        probes = self.lambada
        if name != "lambada":
            task, length = _RECALL[name.removesuffix("_strict")]
            probes = [probe for _, probe in recall_probes(task, self.tokenizer, self.ids[0], length, self.trials)]
        if name.endswith("_strict"):  # the model must also choose to answer, by giving the space before the key
            probes = [Probe(probe.ids, probe.answer_length + 1) for probe in probes]
        return 100 * sum(answers_exactly(model, probes)) / len(probes)

    def score(self, model: PreTrainedModel, names: tuple[str, ...] = MEASURES) -> dict[str, float]:
        # With grouped heads in fp32, SDPA falls back to a kernel that builds the whole attention matrix.
        with mock.patch("transformers.integrations.sdpa_attention.use_gqa_in_sdpa", return_value=False):
            return {name: round(self.measure(model, name), 2) for name in names}
