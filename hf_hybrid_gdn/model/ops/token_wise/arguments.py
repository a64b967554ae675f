"""What the kernels are given. None of it needs Triton."""

from typing import NamedTuple

from torch import Tensor


class FlatTokens(NamedTuple):
    """A call's N tokens, one sequence after another. Each tensor is contiguous.

    Attributes:
        query: [N, H, D], rotated. None for tokens that are only to be remembered.
        key, value: [N, KV, D], the key rotated.
        rotations: [N, 2, D // 2].
        sink_logits: [H], if the teacher's softmax has learned ones.
    """

    query: Tensor | None
    key: Tensor
    value: Tensor
    rotations: Tensor
    sink_logits: Tensor | None = None


class Sequences(NamedTuple):
    """`Spans` on the device, with where each starts among the tokens. Each is [S], and contiguous."""

    slots: Tensor
    seen: Tensor
    lengths: Tensor
    starts: Tensor


class Pages(NamedTuple):
    """Where an engine keeps closed blocks. Each is filed under the token whose arrival closes it.

    The first dimension of the `Pools` then counts pages, which all lie the same number of bytes apart. A window and a
    state have the page of their slot. The second dimension of the entries counts a page's blocks.

    Attributes:
        table: [rows, n]: the page of each run of `tokens` tokens.
        rows: [S], each sequence's row of `table`.
        blocks: No sequence has closed more by the end of the call.
    """

    table: Tensor
    rows: Tensor
    tokens: int
    blocks: int


class Net(NamedTuple):
    """A `HeadNet`'s parameters."""

    direct: Tensor
    up: Tensor
    up_bias: Tensor
    down: Tensor


class WriteWeights(NamedTuple):
    """What closing a block takes, under the layer's names."""

    entry_mean: Tensor
    entry_deviation: Tensor
    token_score: Net
    key_gates: Net
    write_bias: Tensor
    A_log: Tensor
    dt_bias: Tensor
    k_map: Tensor
    v_map: Tensor


class ReadWeights(NamedTuple):
    """What the state's logit and value take, likewise."""

    query_mean: Tensor
    query_deviation: Tensor
    query_gates: Net
    q_map: Tensor
    bias: Tensor
    growth: Tensor
    by_share: Tensor
    constant: Tensor
    gain: Tensor
    entry_mean: Tensor
    entry_deviation: Tensor


class Weights(NamedTuple):
    """All of a layer's.

    Attributes:
        code_centre, code_unit: The fields of `Codec`.
        counted_blocks: The state's logit stops growing after so many closed blocks. At 0 the state has no weight.
    """

    write: WriteWeights
    read: ReadWeights
    code_centre: Tensor
    code_unit: Tensor
    counted_blocks: int
