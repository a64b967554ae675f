"""One token-wise layer with random weights, run on random heads by PyTorch and by its kernels."""

import copy
import itertools
import operator
from types import SimpleNamespace
from typing import NamedTuple

import torch
import torch.nn.functional as F

from hf_hybrid_gdn.model.layers import token_wise_call
from hf_hybrid_gdn.model.layers.token_wise import TokenWiseMixer
from hf_hybrid_gdn.model.ops.token_wise.arguments import FlatTokens, Pages, Sequences
from hf_hybrid_gdn.model.ops.token_wise.paging import Lender, PageFormat
from hf_hybrid_gdn.model.ops.token_wise.pools import Pools, Spans, Tokens
from hf_hybrid_gdn.model.ops.token_wise.settings import Settings
from tests import tiny


class Case(NamedTuple):
    size: int = 16
    groups: int = 2
    window: int = 8
    counts: tuple[int, ...] = (3, 0, 8)
    bits: int = 4
    sinks: int = 4
    reach: int | None = None
    softcap: float | None = None
    far_limit: int | None = None

    @property
    def settings(self):
        reach = self.size // 2 if self.reach is None else self.reach
        return Settings(
            self.size, self.window, self.sinks, self.bits, self.counts, reach, self.size**-0.5, self.softcap
        )

    def mixer(self, dtype):
        heads = len(self.counts)
        shape = {"head_dim": self.size, "num_key_value_heads": heads, "num_attention_heads": heads * self.groups}
        shape["hidden_size"] = 8 * shape["num_attention_heads"]
        config = tiny.config(["full_attention"], far_limit=self.far_limit, **shape)
        config.recurrence_backend = "reference"
        mixer = tiny.scramble(TokenWiseMixer(config, 0), 0).requires_grad_(False)
        for net in (mixer.token_score, mixer.key_gates, mixer.query_gates):
            for weight in (net.direct, net.up, net.down):
                weight *= (weight.shape[2] / weight.shape[1]) ** 0.5
        # The state should count for about as much as the keys, and remember across blocks.
        mixer.decay_bias.dt_bias -= 2
        mixer.state_bias.bias += 2
        return mixer.to(dtype)

    def tokens(self, count, dtype, seed, repeats=False):
        generator, heads = torch.Generator().manual_seed(seed), len(self.counts)
        query = 2 * torch.randn(count, heads * self.groups, self.size, generator=generator)
        entries = torch.randn(count, heads, 2, self.size, generator=generator)
        angles = 7 * torch.rand(count, self.size // 2, generator=generator)
        if repeats:
            entries[:, :, 0], angles[:] = 1, 0.5
        return Tokens(query, entries, 1.1 * torch.stack([angles.cos(), angles.sin()], 1)).map(lambda x: x.to(dtype))


def kernels():
    """Imported late, since the tests of PyTorch's form run without Triton."""
    from hf_hybrid_gdn.model.ops.token_wise.kernels import prefill, step

    return SimpleNamespace(prefill=prefill.prefill, step=step.step)


def kernel_inputs(mixer, tokens, settings, device):
    weights = token_wise_call.plain_weights(copy.deepcopy(mixer).to(device), settings)
    parts = tokens.query, *tokens.entries.unbind(2), tokens.rotations
    return weights, FlatTokens(*(x.to(device).contiguous() for x in parts))


def with_kernels(mixer, tokens, pools, spans, settings):
    """The output, from `step` if each sequence has one token."""
    device, longest = pools.window.device, int(spans.lengths.max())
    weights, flat = kernel_inputs(mixer, tokens, settings, device)
    sequences = Sequences(*(x.to(device) for x in (*spans, spans.lengths.cumsum(0) - spans.lengths)))
    pools.make_room(settings.blocks_after(int((spans.seen + spans.lengths).max())))
    output = torch.full_like(flat.query, torch.nan)
    if longest == 1:
        kernels().step(flat, weights, pools, sequences, output, settings)
    else:
        kernels().prefill(flat, weights, pools, sequences, longest, output, settings)
    return output.cpu()


def with_pytorch(mixer, tokens, pools, spans, settings):
    output = torch.empty_like(tokens.query)
    mixer._documents(tokens, spans.lengths.cumsum(0) - spans.lengths, pools, spans, settings, output)
    return output


def side_by_side(case, calls, dtype, device, **options):
    """For each call's lengths: the kernels' output and pools, and those of PyTorch in fp64 from the same pools."""
    settings, mixer, count = case.settings, case.mixer(dtype), len(calls[0])
    exact_mixer = copy.deepcopy(mixer).double()
    pools = Pools.empty(count + 1, settings, dtype, device)
    slots, seen = torch.arange(count, 0, -1), torch.zeros(count, dtype=torch.long)
    for number, lengths in enumerate(map(torch.tensor, calls)):
        spans, tokens = Spans(slots, seen, lengths), case.tokens(int(lengths.sum()), dtype, number, **options)
        exact_pools = pools.map(lambda x: x.to("cpu", torch.float64 if x.is_floating_point() else None, copy=True))
        expected = with_pytorch(exact_mixer, tokens.map(torch.Tensor.double), exact_pools, spans, settings)
        output = with_kernels(mixer, tokens, pools, spans, settings)
        yield output, pools.map(torch.Tensor.cpu), expected, exact_pools
        seen = seen + lengths


class Engine:
    """Pages full of NaN, handed out in a shuffled order. Page 0 is no sequence's, as in vLLM."""

    def __init__(self, case, dtype, device, sequences, longest, page_tokens, drafts):
        self.mixer, self.settings, self.device = case.mixer(dtype), case.settings, device
        page_format, width = PageFormat(case.settings, dtype, page_tokens, drafts), longest // page_tokens + 1
        order = 1 + torch.randperm(sequences * (width + 1), generator=torch.Generator().manual_seed(0))
        size = max(page_format.open_bytes, page_format.closed_bytes)
        self.bytes = torch.full((len(order) + 1, size), 255, dtype=torch.uint8, device=device)
        self.pools = page_format.pools(self.bytes, self.bytes)
        self.slots, table = order[:sequences], order[sequences:].view(sequences, width).int()
        self.pages = Pages(
            table.to(device), torch.arange(sequences, device=device), page_tokens, case.settings.blocks_after(longest)
        )

    def with_pytorch(self, tokens, seen, lengths):
        outputs = []
        for row, own in enumerate(torch.arange(int(lengths.sum())).split(lengths.tolist())):
            lender = Lender(self.pools, int(self.slots[row]), self.pages.table[row], self.pages.tokens, self.settings)
            outputs.append(self.mixer.on_pages(tokens.map(operator.itemgetter(own)), lender, int(seen[row])))
        return torch.cat(outputs)

    def with_kernels(self, tokens, seen, lengths):
        """A token and its drafts are each a row of `step`, whose last row only pads the batch."""
        weights, flat = kernel_inputs(self.mixer, tokens, self.settings, self.device)
        output, starts = torch.full_like(flat.query, torch.nan), lengths.cumsum(0) - lengths
        common, operations = (flat, weights, self.pools), kernels()
        if lengths.max() > max(self.pools.window.shape[1] - self.settings.sinks - self.settings.span, 1):
            sequences = Sequences(*(x.to(self.device) for x in (self.slots, seen, lengths, starts)))
            operations.prefill(*common, sequences, int(lengths.max()), output, self.settings, self.pages)
            return output.cpu()
        rows, token = torch.arange(len(seen)).repeat_interleave(lengths), torch.arange(len(output))
        parts = self.slots[rows], seen[rows] + token - starts[rows], torch.ones_like(rows), token
        sequences = Sequences(*(F.pad(x, (0, 1)).to(self.device) for x in parts))
        pages = self.pages._replace(rows=F.pad(rows, (0, 1)).to(self.device))
        operations.step(*common, sequences, output, self.settings, pages)
        return output.cpu()


def through_pages(way, case, calls, dtype, device, page_tokens, drafts=0):
    """The accepted tokens' outputs from an `Engine`, and those of one pass over them alone, in fp64.

    Each call has, for each sequence, its count of tokens and how many of them are then taken back.
    """
    calls = torch.tensor(calls)
    count, totals = calls.shape[1], (calls[..., 0] - calls[..., 1]).sum(0)
    engine = Engine(case, dtype, device, count, int(totals.max()) + drafts, page_tokens, drafts)
    seen, accepted = torch.zeros(count, dtype=torch.long), [[] for _ in range(count)]
    for number, (lengths, rejected) in enumerate(calls.mT.contiguous()):
        tokens = case.tokens(int(lengths.sum()), dtype, number)
        output = getattr(engine, way)(tokens, seen, lengths)
        for row, own in enumerate(torch.arange(len(output)).split(lengths.tolist())):
            accepted[row].append([x[own[: len(own) - rejected[row]]] for x in (output, *tokens[:3])])
        seen = seen + lengths - rejected
    assert (engine.bytes[0] == 255).all()

    output, *parts = (torch.cat(each) for each in zip(*itertools.chain(*accepted), strict=True))
    pools = Pools.empty(count, case.settings, torch.float64, "cpu")
    spans, tokens = Spans(torch.arange(count), 0 * totals, totals), Tokens(*parts).map(torch.Tensor.double)
    return output, with_pytorch(case.mixer(dtype).double(), tokens, pools, spans, case.settings)


# Blocks of 8 close at tokens 16, 24, ... Pages stand for 20 tokens, so some hold two blocks and some three.
PAGED = {
    "chunks and steps": (0, [[(39, 0), (1, 0)], [(1, 0), (1, 0)], [(1, 0), (22, 0)], [(1, 0), (1, 0)]]),
    # Each row has a closing token rejected: at the end of a prompt that closes several blocks, and among drafts.
    "drafts": (3, [[(34, 3), (22, 0)], [(4, 0), (4, 3)], [(1, 0), (4, 1)], [(2, 0), (1, 0)]]),
}
