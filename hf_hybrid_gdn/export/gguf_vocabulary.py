"""A Transformers tokenizer, expressed as one of the two kinds that llama.cpp implements."""

import json
import re
from dataclasses import dataclass
from typing import Any

import gguf
from tokenizers import Regex, pre_tokenizers

from ..utils.templates import Tokenizer

_CONTRACTIONS = "'s|'t|'re|'ve|'m|'ll|'d"
_GPT2 = rf"{_CONTRACTIONS}| ?\p{{L}}+| ?\p{{N}}+| ?[^\s\p{{L}}\p{{N}}]+|\s+(?!\S)|\s+"
_WORD = rf"(?i:{_CONTRACTIONS})|[^\r\n\p{{L}}\p{{N}}]?\p{{L}}+"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_CASED_WORD = rf"[^\r\n\p{{L}}\p{{N}}]?(?:{_UPPER}*{_LOWER}+|{_UPPER}+{_LOWER}*)"
_MARKS, _SPACE = r" ?[^\s\p{L}\p{N}]+", r"\s*[\r\n]+|\s+(?!\S)|\s+"
_LLAMA3 = rf"{_WORD}|\p{{N}}{{1,3}}|{_MARKS}[\r\n]*|{_SPACE}"
# llama.cpp has its ways to cut text into words built in. Each has a name, the patterns that it cuts by, and whether a
# word that is a token skips the merges.
_WORD_CUTTERS = (
    ("gpt-2", [_GPT2], False),
    ("smollm", [r"\p{N}", _GPT2], False),
    ("qwen2", [rf"{_WORD}|\p{{N}}|{_MARKS}[\r\n]*|{_SPACE}"], False),
    ("llama-bpe", [_LLAMA3], True),
    ("dbrx", [_LLAMA3], False),
    ("tekken", [rf"{_CASED_WORD}|\p{{N}}|{_MARKS}[\r\n/]*|{_SPACE}"], True),
)
_PROBE = "It'S we'll camelCase 1234567 a1 x.\n/y (z)  -3.14!?\r\n\n  \tnaïve e\u0301 Ünï 日本語 ٣٣ 🙂  "
_BYTE = re.compile(r"<0x[0-9A-F]{2}>")
_SPACE_MARK = "\u2581"


@dataclass(frozen=True)
class Vocabulary:
    """`merges` and a `word_cutter` for byte-level BPE, or else `scores` for SentencePiece."""

    tokenizer: Tokenizer
    tokens: list[str]
    kinds: list[gguf.TokenType]
    word_cutter: str | None = None
    merges: list[str] | None = None
    scores: list[float] | None = None


def _word_cutter(tokenizer: Tokenizer, skips_merges: bool) -> str:
    """Found by how the tokenizer cuts a text, since the same rule can be written in many ways."""

    def words(cutter: Any) -> list[str]:
        return [word for word, _ in cutter.pre_tokenize_str(_PROBE)]

    own = tokenizer.backend_tokenizer.pre_tokenizer
    for name, patterns, skips in _WORD_CUTTERS:
        steps = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in patterns]
        known = pre_tokenizers.Sequence([*steps, pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)])
        if own is not None and skips == skips_merges and words(known) == words(own):
            return name
    raise ValueError(
        "This student cannot be written as GGUF: its tokenizer cuts words in none of the ways of "
        f"{', '.join(name for name, *_ in _WORD_CUTTERS)}. Serve it with `hybrid-gdn serve` or vLLM."
    )


def _listed_tokens(tokenizer: Tokenizer, size: int, has_byte_tokens: bool) -> tuple[list[str], list[gguf.TokenType]]:
    by_id, added = {number: token for token, number in tokenizer.get_vocab().items()}, tokenizer.added_tokens_decoder
    if max(by_id) >= size:
        raise ValueError(f"The tokenizer has ids up to {max(by_id)}, and the student only {size} embeddings.")

    def kind(number: int) -> gguf.TokenType:
        if number not in by_id:
            return gguf.TokenType.UNUSED
        if has_byte_tokens and number == tokenizer.unk_token_id:
            return gguf.TokenType.UNKNOWN
        if number in added:
            return gguf.TokenType.CONTROL if added[number].special else gguf.TokenType.USER_DEFINED
        return gguf.TokenType.BYTE if has_byte_tokens and _BYTE.fullmatch(by_id[number]) else gguf.TokenType.NORMAL

    return [by_id.get(number, f"[unused {number}]") for number in range(size)], list(map(kind, range(size)))


def vocabulary_of(tokenizer: Tokenizer, size: int) -> Vocabulary:
    """For a model with `size` embeddings. A tokenizer that llama.cpp cannot follow is refused."""
    backend = getattr(tokenizer, "backend_tokenizer", None)
    model = {} if backend is None else json.loads(backend.to_str())["model"]
    if model.get("type") != "BPE":
        raise ValueError(
            f"This student cannot be written as GGUF: its {type(tokenizer).__name__} is neither byte-level BPE nor "
            "SentencePiece's BPE. Serve it with `hybrid-gdn serve` or vLLM."
        )
    tokens, kinds = _listed_tokens(tokenizer, size, model["byte_fallback"])
    if not model["byte_fallback"]:
        cutter = _word_cutter(tokenizer, model["ignore_merges"])
        return Vocabulary(tokenizer, tokens, kinds, cutter, merges=[" ".join(pair) for pair in model["merges"]])

    # SentencePiece makes the piece with the highest score first, which is the one whose merge comes first.
    ranks = {"".join(pair): rank for rank, pair in reversed(list(enumerate(model["merges"])))}
    last = len(model["merges"])
    return Vocabulary(tokenizer, tokens, kinds, scores=[-float(ranks.get(token, last)) for token in tokens])


def add_vocabulary(writer: gguf.GGUFWriter, vocabulary: Vocabulary, stop_tokens: list[int]) -> None:
    tokenizer = vocabulary.tokenizer
    writer.add_token_list(vocabulary.tokens)
    writer.add_token_types(vocabulary.kinds)
    if vocabulary.word_cutter is None:
        assert vocabulary.scores is not None
        writer.add_tokenizer_model("llama")
        writer.add_token_scores(vocabulary.scores)
        writer.add_add_space_prefix(tokenizer.tokenize("a")[0].startswith(_SPACE_MARK))
    else:
        writer.add_tokenizer_model("gpt2")
        writer.add_tokenizer_pre(vocabulary.word_cutter)
        # llama.cpp insists on at least one merge.
        writer.add_token_merges(vocabulary.merges or ["\0 \0"])

    framed, bare = tokenizer("a").input_ids, tokenizer("a", add_special_tokens=False).input_ids
    writer.add_add_bos_token(framed[0] != bare[0])
    writer.add_add_eos_token(framed[-1] != bare[-1])
    other_stops = [token for token in stop_tokens if token != tokenizer.eos_token_id]
    roles = [
        # Left unset, llama.cpp would take an arbitrary token for the first.
        (writer.add_bos_token_id, tokenizer.eos_token_id if tokenizer.bos_token_id is None else tokenizer.bos_token_id),
        (writer.add_eos_token_id, tokenizer.eos_token_id),
        (writer.add_unk_token_id, tokenizer.unk_token_id),
        (writer.add_pad_token_id, tokenizer.pad_token_id),
        *zip((writer.add_eot_token_id, writer.add_eom_token_id), other_stops, strict=False),
    ]
    for add, token in roles:
        if token is not None:
            add(token)
    if tokenizer.chat_template:
        writer.add_chat_template(tokenizer.get_chat_template())
