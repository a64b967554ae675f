"""A token-wise layer in an engine's pages, in PyTorch. test_token_wise_kernels.py has the same for the kernels."""

import pytest
import torch

from tests.model.ops.token_wise_cases import PAGED, Case, through_pages


@pytest.mark.parametrize("case", [Case(), Case(counts=(0, 0)), Case(counts=(5, 2), bits=16, sinks=0)])
@pytest.mark.parametrize("calls", PAGED)
@torch.no_grad()
def test_pages_equal_one_pass_over_the_accepted_tokens(case, calls):
    drafts, calls = PAGED[calls]
    torch.testing.assert_close(*through_pages("with_pytorch", case, calls, torch.float64, "cpu", 20, drafts))
