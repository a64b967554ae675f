import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from tests import families, oracles, tiny


@pytest.mark.parametrize("size", [1, 5, 64, 100])
@torch.no_grad()
def test_layer_equals_its_description(size):
    teacher, ids = tiny.teacher(num_hidden_layers=1), tiny.tokens(1, 150)
    student = families.format_2_student(teacher, size, keep=[])
    tiny.close(student(ids).logits, oracles.logits(teacher, student, ids))


@pytest.mark.parametrize("window_only", [False, True])
def test_only_the_recurrence_reaches_past_the_window(window_only):
    model, ids = tiny.hybrid("G", window=5, window_only=window_only), tiny.tokens(1, 20)
    changed = ids.index_fill(1, torch.tensor([10]), 7)
    assert model(ids).logits[0, -1].equal(model(changed).logits[0, -1]) == window_only


class LargestTensor(TorchDispatchMode):
    size = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        if isinstance(result, torch.Tensor):
            self.size = max(self.size, result.numel())
        return result


@torch.no_grad()
@pytest.mark.parametrize("name", ["pure", "window", "heads"])
def test_work_is_linear_and_the_cache_constant(name):
    model, largest, cached = tiny.hybrid("GG", **tiny.STUDENTS[name]).model, [], []
    for length in (1024, 4096):
        with LargestTensor() as mode:
            layer = model(tiny.tokens(1, length)).cache.layers[0]
        largest.append(mode.size)
        stored = [*layer.conv_states.values(), *layer.recurrent_states.values()]
        cached.append(sum(tensor.untyped_storage().nbytes() for tensor in stored if tensor is not None))
    assert largest[1] <= 4.1 * largest[0]
    assert cached[0] == cached[1]
