"""What a conversion saved and what it lost, in a few sentences. The closing summary and the card lead with them."""

from ..convert.sizes import Sizes, break_even
from ..evaluation import Evaluation
from ..evaluation.results import Scores
from ..evaluation.tasks import TASKS
from ..model import HybridGDNForCausalLM
from ..utils.quantities import format_bytes


def _saved(model: HybridGDNForCausalLM) -> str:
    """From the configuration, so it needs no evaluation."""
    config = model.config
    student, teacher = Sizes.of(config, model.dtype), Sizes.of_teacher(config, model.dtype)
    length = config.max_position_embeddings
    own, other = student.cache_bytes(length), teacher.cache_bytes(length)
    growth = student.weight_bytes / teacher.weight_bytes - 1
    start = break_even(student, teacher)
    balance = (
        "never takes less memory" if start is None or start > length else f"takes less memory from {start:,} tokens on"
    )
    return (
        f"At {length:,} tokens the cache is {format_bytes(own)}, {own / other:.0%} of the teacher's. "
        f"The weights are {abs(growth):.1%} {'smaller' if growth < 0 else 'larger'}, so one sequence {balance}."
    )


def _perplexity(model: Scores, teacher: Scores, context: int) -> str:
    """A window sees most of a short passage, so the farthest positions that were measured are given too."""
    short = f"Perplexity is {model.perplexity / teacher.perplexity:,.2f} times the teacher's in short passages"
    if not model.by_position:
        return f"{short}."
    own, other = model.by_position[-1], teacher.by_position[-1]
    far = f"{own.perplexity / other.perplexity:,.2f} times at positions {own.start:,} to {own.end:,}"
    return f"{short}, and {far}." + (" Later positions were not measured." if own.end < context else "")


def _lost(evaluation: Evaluation | None, context: int) -> str:
    if evaluation is None or evaluation.teacher is None:
        return "Not measured. These weights have not been compared with the teacher's."
    model, teacher, chat = evaluation.model, evaluation.teacher, evaluation.chat
    sentences = []
    if evaluation.questions is not None and (paired := evaluation.questions.paired) is not None:
        sentences.append(f"On {paired.trials} of its maker's questions it differs from the teacher by {paired}.")
    if chat is not None and chat.agreement is not None:
        sentences.append(
            f"On the teacher's answers to {chat.prompts} chats it picks another token {1 - chat.agreement:.0%} of "
            f"the time (KL {chat.kl:.3f})."
        )
    else:
        sentences.append("Chat was not measured.")
    longest = {task: length for task, length in sorted(evaluation.probed(), key=lambda each: each[1])}
    for task, length in longest.items():
        own, other = model.recalled(task, length), teacher.recalled(task, length)
        counts = f"{own.count} of {own.trials} right, the teacher {other.count}"
        doubt = ", too few trials to tell" if own.is_too_few_to_tell(other) else ""
        sentences.append(f"{TASKS[task].capitalize()} at {length:,} tokens: {counts}{doubt}.")
    if longest and (farthest := max(longest.values())) < context:
        sentences.append(f"Recall beyond {farthest:,} tokens was not measured.")
    sentences.append(_perplexity(model, teacher, context))
    return " ".join(sentences)


def verdict(model: HybridGDNForCausalLM, evaluation: Evaluation | None) -> list[tuple[str, str]]:
    """Labelled sentences: "Saved", "Lost", and a "Warning" for each thing that has fallen badly."""
    warnings = [] if evaluation is None else evaluation.warnings
    lost = _lost(evaluation, model.config.max_position_embeddings)
    return [("Saved", _saved(model)), ("Lost", lost), *(("Warning", warning) for warning in warnings)]
