"""The fixed protocol by which every student in the docs is scored."""

import copy
import json
import math
import random
from pathlib import Path
from unittest import mock

import torch
import torch.nn.functional as F
from torch.nn.utils.rnn import pad_sequence

from hf_hybrid_gdn import evaluate
from hf_hybrid_gdn.data.passkeys import Probe
from hf_hybrid_gdn.data.sources import windows
from hf_hybrid_gdn.evaluation import chat, tasks
from hf_hybrid_gdn.evaluation.measures import answers_exactly, perplexity_by_position, text_scores
from hf_hybrid_gdn.evaluation.prompts import read_prompts
from hf_hybrid_gdn.model.ops.attention.reference import without_cudnn_attention
from hf_hybrid_gdn.teachers.sampling import stop_tokens

TASKS = ("piqa", "arc_easy")
RECALL = {"key_1k": ("passkey", 1024), "key_4k": ("passkey", 4096), "multikey_1k": ("multikey", 1024)}
RECALL |= {"records_2k": ("records", 2048)} | {f"{task}_4k": (task, 4096) for task in tasks.TASKS if task != "passkey"}
MEASURES = ("ppl", "ppl_4k", "by_position", "lambada", "key_4k_strict", *RECALL)
# The measures that are called longest take the model's whole context, by default up to this length.
LONGEST = 32768
RECALL |= {f"{task}_longest": (task, None) for task in tasks.TASKS}
LONGEST_RECALL = tuple(name for name in RECALL if name not in MEASURES)
CHAT_MEASURES = ("chat", "built_in_chat")
# The most tokens in an answer, and the most requests. A teacher that thinks by default does so in both.
ANSWERS = {"chat": (96, math.inf), "long_chat": (2048, 16)}
KL_MEASURES = ("kl_4k", "kl_longest")
# The facts to recall come from the seed, and the two splits must not share them.
FACT_SEEDS = {"test": 0, "valid": 1}
REQUESTS = (
    "Summarise this text in three sentences.",
    "List the names and dates that this text mentions.",
    "Rewrite the first paragraph in simpler words.",
    "What is this text about? Quote one sentence from it.",
)


class Protocol:
    """docs/results.md describes each measure. `teacher` is needed for chats and KLs; `seed` fixes the facts."""

    def __init__(self, tokenizer, text: Path, lambada: Path, trials=100, teacher=None, seed=0, longest=LONGEST):
        self.tokenizer, self.tasks, self.trials, self.teacher = tokenizer, lambada.parent, trials, teacher
        self.seed, self.most_tokens, self.answers = seed, longest, {}
        self.ids = tokenizer(text.read_text(encoding="utf-8"), return_tensors="pt", verbose=False).input_ids
        self.lambada = []
        for row in map(json.loads, lambada.read_text(encoding="utf-8").splitlines()[:1000]):
            context = tokenizer(row["context"]).input_ids
            answer = tokenizer(" " + row["continuation"].strip(), add_special_tokens=False).input_ids
            self.lambada.append(Probe(torch.tensor(context + answer), len(answer)))

    def longest(self, model):
        return min(model.config.max_position_embeddings, self.most_tokens)

    def answered(self, tokens, most_requests):
        """Requests about passages of 300 to 900 tokens, each with the teacher's answer."""
        rng, requests = random.Random(0), []
        for number in range(min(self.trials, most_requests)):
            start = rng.randrange(100_000)
            passage = self.tokenizer.decode(self.ids[0, start : start + rng.randrange(300, 900)])
            requests.append(f"{passage}\n\n{REQUESTS[number % len(REQUESTS)]}")
        context, stops = self.teacher.config.max_position_embeddings, stop_tokens(self.teacher, self.tokenizer)
        prompts, _ = read_prompts(requests, self.tokenizer, len(requests), context)
        return list(zip(prompts, chat.greedy_answers(self.teacher, prompts, stops, tokens, context, int), strict=True))

    @torch.no_grad()
    def chat(self, model, name):
        """As `evaluate` scores chats, but several at a time: no token sees the pads behind it."""
        if name not in self.answers:
            self.answers[name] = self.answered(*ANSWERS[name])
        answered, divergences, agreements = self.answers[name], [], []
        at_once = 8 if model.device.type == "cuda" and name == "chat" else 1
        for first in range(0, len(answered), at_once):
            batch = answered[first : first + at_once]
            ids = pad_sequence([torch.tensor(prompt.ids + answer) for prompt, answer in batch], batch_first=True)
            predicts_answer = torch.zeros_like(ids, dtype=torch.bool)
            for row, (prompt, answer) in zip(predicts_answer, batch, strict=True):
                row[len(prompt.ids) - 1 :][: len(answer)] = True
            with without_cudnn_attention():
                found, expected = (
                    each(ids.to(each.device), use_cache=False).logits[predicts_answer].float().log_softmax(-1)
                    for each in (model, self.teacher)
                )
            divergences.append(F.kl_div(found, expected, reduction="none", log_target=True).sum(-1))
            agreements.append(found.argmax(-1) == expected.argmax(-1))
        kl, agreement = (torch.cat(each).float().mean().item() for each in (divergences, agreements))
        return {"kl": round(kl, 4), "agreement": round(100 * agreement, 1), "tokens": sum(map(len, divergences))}

    def kl(self, model, name):
        """On the rows of `ppl_4k`, or on two of `by_position`'s."""
        length, count = (4096, 4) if name == "kl_4k" else (self.longest(model), 2)
        return round(text_scores(model, windows(self.ids, length)[:count], self.teacher)["kl"], 4)

    def built_in_chat(self, model):
        options = {
            "tokenizer": self.tokenizer,
            "chats": 100,
            "tokens": 2,
            "trials": 0,
            "lengths": [],
            "progress": False,
        }
        scores = evaluate(model, self.teacher, **options).chat
        counts = {habit: [rate.count, rate.trials] for habit, rate in scores.model.items()}
        return {"kl": round(scores.kl, 4), "agreement": round(100 * scores.agreement, 1)} | counts

    def by_position(self, model):
        """By the first position of each band, and over `all`, on 8 rows of the longest length."""
        rows = windows(self.ids, self.longest(model))[:8]
        bands = perplexity_by_position(model, rows)
        loss = sum(math.log(band.perplexity) * (band.end - band.start) for band in bands) / rows.shape[1]
        return {band.start: round(band.perplexity, 3) for band in bands} | {"all": round(math.exp(loss), 3)}

    @torch.no_grad()
    def accuracy(self, model, task):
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

    def recall(self, model, name):
        task, length = RECALL[name.removesuffix("_strict")]
        length = min(length or self.longest(model), model.config.max_position_embeddings)
        probes = [probe for _, probe in tasks.probes(task, self.tokenizer, self.ids[0], length, self.trials, self.seed)]
        if name.endswith("_strict"):  # the model must also choose to answer, by giving the space before the key
            probes = [Probe(probe.ids, probe.answer_length + 1) for probe in probes]
        if model.device.type == "cuda" and model.dtype == torch.float32:
            model = copy.deepcopy(model).bfloat16()
            model.config.recurrence_backend = "chunked"
        return 100 * sum(answers_exactly(model, probes)) / len(probes)

    def measure(self, model, name):
        if name in ANSWERS:
            return self.chat(model, name)
        if name in ("built_in_chat", "by_position"):
            return getattr(self, name)(model)
        if name in KL_MEASURES:
            return self.kl(model, name)
        if name in TASKS:
            return round(self.accuracy(model, name), 2)
        if name == "lambada":
            return round(100 * sum(answers_exactly(model, self.lambada)) / len(self.lambada), 2)
        if name.startswith("ppl"):
            length, count = (512, 32) if name == "ppl" else (4096, 4)
            return round(text_scores(model, windows(self.ids, length)[:count])["perplexity"], 3)
        return round(self.recall(model, name), 2)

    def score(self, model, names=MEASURES):
        # With grouped heads in fp32, SDPA falls back to a kernel that builds the whole attention matrix.
        with mock.patch("transformers.integrations.sdpa_attention.use_gqa_in_sdpa", lambda *_: False):
            return {name: self.measure(model, name) for name in names}
