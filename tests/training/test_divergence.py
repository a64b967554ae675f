import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from hf_hybrid_gdn.training import divergence
from hf_hybrid_gdn.training.divergence import Divergence, chunked_loss, mean_kl, mean_kl_of_each
from tests import tiny
from tests.distill import runs


@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize(("temperature", "weight"), [(1.0, 0.0), (2.0, 0.0), (0.7, 0.3), (1.0, 1.0)])
def test_chunked_equals_dense_in_value_and_gradient(reverse, temperature, weight, monkeypatch):
    monkeypatch.setitem(divergence.LOGITS_AT_ONCE, "cpu", 7 * 50)
    torch.manual_seed(0)
    head, other = torch.nn.Linear(8, 50).double(), torch.nn.Linear(12, 50).double()
    hidden, target = torch.randn(23, 8).double().requires_grad_(), 3 * torch.randn(23, 12).double()
    labels, inputs = torch.randint(50, (23,)), [hidden, *head.parameters()]
    loss, kl = chunked_loss(Divergence(reverse, temperature, weight), head, inputs[1:], hidden, other, target, labels)
    expected = runs.dense_loss(head(hidden), other(target), labels, reverse, temperature, weight)
    tiny.close(loss, expected, 1e-10)
    tiny.close(kl, runs.dense_loss(head(hidden), other(target), labels, reverse, temperature) / temperature**2, 1e-10)
    tiny.close(torch.autograd.grad(0.3 * loss, inputs), torch.autograd.grad(0.3 * expected, inputs), 1e-10)


def test_the_mean_kl_equals_dense_in_value_and_gradient(monkeypatch):
    monkeypatch.setitem(divergence.LOGITS_AT_ONCE, "cpu", 7 * tiny.VOCAB)
    head = tiny.teacher().lm_head.requires_grad_(False)
    hidden, target = torch.randn(2, 2, 20, 32, generator=torch.Generator().manual_seed(0))
    own, other = (torch.distributions.Categorical(logits=head(h)) for h in (hidden.requires_grad_(), target))
    dense = torch.distributions.kl_divergence(other, own).mean()
    tiny.close(mean_kl_of_each(head, [hidden, target], target), torch.stack([dense, 0 * dense]), 1e-6)
    tiny.close(*(torch.autograd.grad(loss, hidden) for loss in (mean_kl(head, hidden, target), dense)), 1e-7)


def test_whole_logits_never_exist(tmp_path, monkeypatch):
    class Largest(TorchDispatchMode):
        logits = 0

        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            result = function(*args, **kwargs or {})
            if isinstance(result, torch.Tensor) and 3000 in result.shape and 32 not in result.shape:
                self.logits = max(self.logits, result.numel())
            return result

    monkeypatch.setitem(divergence.LOGITS_AT_ONCE, "cpu", 10 * 3000)
    teacher = tiny.teacher(vocab_size=3000)
    trainer = runs.trainer(runs.student(teacher=teacher), tmp_path, teacher=teacher, max_steps=1)
    with Largest() as seen:
        trainer.train()
        trainer.evaluate(runs.ROWS)
    assert seen.logits == 10 * 3000
