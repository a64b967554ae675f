"""A tiny teacher, its student, and a trainer for the two."""

import torch

from hf_hybrid_gdn import HybridDistillationArguments, HybridDistillationTrainer, HybridGDNForCausalLM, Recipe
from tests import tiny

ROWS = [{"input_ids": tiny.tokens(1, n, n)[0].tolist()} for n in (5, 40, 17, 70)]
SGD = {"optim": "sgd", "learning_rate": 0.5, "warmup_steps": 0, "max_grad_norm": 0, "max_steps": 1}


def student(teacher=None, **options):
    """Unless it is token-wise, it keeps layer 1."""
    usual = {"init": "copy", "calibration": tiny.tokens(8, 32), "recipe": Recipe(ranking_steps=1), "progress": False}
    if not options.keys() & {"keep_tokens", "keep_heads"} and options.get("keep") != 1:
        options["keep"] = [1]
    if "keep_tokens" in options:  # so that every state has some weight
        usual |= {"init": "taylor_only", "selection": "uniform", "recipe": Recipe(ranking_steps=1, gate_steps=2)}
    return HybridGDNForCausalLM.from_teacher(teacher or tiny.teacher(), distributed=False, **usual | options)


def trainer(model, folder, data=ROWS, *, teacher=None, collator=None, evaluation=None, callbacks=None, **options):
    usual = {"use_cpu": True, "save_strategy": "no", "disable_tqdm": True, "dataloader_pin_memory": False}
    args = HybridDistillationArguments(str(folder), **usual | options)
    teacher = teacher or tiny.teacher()
    return HybridDistillationTrainer(
        model, args, collator, data, evaluation, tiny.tokenizer(), teacher=teacher, callbacks=callbacks
    )


def dense_loss(logits, teacher_logits, labels, reverse=False, temperature=1.0, weight=0.0):
    """Summed over the rows, by torch.distributions."""
    q, p = (torch.distributions.Categorical(logits=x / temperature) for x in (logits, teacher_logits))
    kl = torch.distributions.kl_divergence(*((q, p) if reverse else (p, q))).sum()
    return (1 - weight) * temperature**2 * kl + weight * torch.nn.functional.cross_entropy(
        logits, labels, reduction="sum"
    )


def kl_per_token(model, teacher, rows=ROWS, **options):
    """Each row alone, with whole logits."""
    rows = [torch.tensor([row["input_ids"]]) for row in rows]
    total = sum(
        dense_loss(model(ids).logits[0, :-1], teacher(ids).logits[0, :-1].detach(), ids[0, 1:], **options)
        for ids in rows
    )
    return total / sum(ids.numel() - 1 for ids in rows)
