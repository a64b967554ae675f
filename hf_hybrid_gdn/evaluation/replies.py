"""The models' answers side by side, as Markdown."""

import difflib
from collections.abc import Sequence

from ..utils.markdown import code, lines
from .chat import Reply


def _difference(reply: Reply) -> float:
    """From 0, for the same words in the same order, to 1."""
    if reply.teacher is None:
        return 0.0
    return 1 - difflib.SequenceMatcher(None, reply.teacher.split(), reply.model.split(), autojunk=False).ratio()


def _section(number: int, reply: Reply) -> str:
    chat = "\n\n".join(f"[{message['role']}]\n{message.get('content') or ''}" for message in reply.chat)
    if reply.teacher is None:
        heading = f"## Prompt {number}"
        table = f"| model |\n| --- |\n| {lines(reply.model)} |"
    else:
        heading = f"## Prompt {number}: {_difference(reply):.0%} of the words differ, KL {reply.kl:.3f}"
        table = f"| teacher | model |\n| --- | --- |\n| {lines(reply.teacher)} | {lines(reply.model)} |"
    return "\n\n".join([heading, code("text", chat), table])


def replies_page(replies: Sequence[Reply]) -> str:
    """The most different answers come first."""
    ranked = sorted(enumerate(replies, 1), key=lambda each: (_difference(each[1]), each[1].kl or 0), reverse=True)
    return "\n\n".join(["# Replies", *(_section(number, reply) for number, reply in ranked)]) + "\n"
