"""Runs many small optimiser steps quickly and repeatably."""

import contextlib
import math
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from torch import Tensor, nn

_EAGER_STEPS = 2
_WARM_UP_STEPS = 5


@contextlib.contextmanager
def conversion_state(device: torch.device) -> Iterator[None]:
    """Set PyTorch up for fast, repeatable training on `device`, and restore its global state afterwards."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(torch.random.fork_rng([device] if device.type == "cuda" else []))
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.no_grad())
        if device.type == "cuda":
            stack.enter_context(torch.cuda.device(device))
            # The polish leaves most of the card in PyTorch's cache, where no other process can have it.
            stack.callback(torch.cuda.empty_cache)
            matmul = torch.backends.cuda.matmul
            settings: Any = torch.utils.deterministic
            stack.callback(setattr, matmul, "fp32_precision", matmul.fp32_precision)
            stack.callback(setattr, settings, "fill_uninitialized_memory", settings.fill_uninitialized_memory)
            stack.callback(
                torch.use_deterministic_algorithms,
                torch.are_deterministic_algorithms_enabled(),
                warn_only=torch.is_deterministic_algorithms_warn_only_enabled(),
            )
            matmul.fp32_precision, settings.fill_uninitialized_memory = "tf32", False
            torch.use_deterministic_algorithms(True)
        yield


@contextlib.contextmanager
def sharing_cores(workers: int) -> Iterator[Callable[..., Iterator[Any]]]:
    """A `map` whose calls run side by side, each on its share of PyTorch's threads."""
    if workers == 1:
        yield map
        return
    threads = torch.get_num_threads()

    def set_up() -> None:
        torch.get_num_threads()  # a thread's first call resets its count
        torch.set_num_threads(max(threads // workers, 1))
        torch.set_grad_enabled(False)

    try:
        with ThreadPoolExecutor(workers, initializer=set_up) as pool:
            yield pool.map
    finally:
        torch.set_num_threads(threads)


def seeded(seed: int, stream: int) -> torch.Generator:
    """One of a seed's independent random streams. Layer i uses stream i, so it does not depend on the others."""
    return torch.Generator().manual_seed((seed * 1_000_003 + stream) % 2**63)


def autocast(like: Tensor) -> torch.autocast:
    """Compute in the precision of `like` from fp32 master weights."""
    return torch.autocast(like.device.type, torch.bfloat16, like.dtype == torch.bfloat16, cache_enabled=False)


def batch_order(first: int, end: int, steps: int, batch_size: int, generator: torch.Generator) -> Tensor:
    """[steps, batch] row numbers from `first` up to `end`, reshuffled after every pass."""
    batch_size = min(batch_size, end - first)
    passes = -(-steps * batch_size // (end - first))
    order = torch.cat([torch.randperm(end - first, generator=generator) for _ in range(passes)])
    return first + order[: steps * batch_size].view(steps, batch_size)


def check_steps(steps: int, count: int) -> set[int]:
    """Up to `count` evenly spaced steps, counted from 1, that end with the last."""
    return {math.ceil(steps * (i + 1) / count) for i in range(count)}


def warm_up_then_decay(steps: int) -> Tensor:
    step = torch.arange(steps)
    return torch.minimum((step + 1) / _WARM_UP_STEPS, 1 - step / steps)


class Steps:
    """Repeats `_step`, which must not wait for the device unless `record` is false.

    On CUDA a step is far too small to keep the GPU busy. It is therefore recorded once as a graph and replayed
    on a stream of its own, so that several of these overlap.

    Steps may take `shapes` forms in turn, each with a graph of its own. `shape` is that of the step in hand.
    """

    def __init__(self, device: torch.device, record: bool, shapes: int = 1) -> None:
        self.stream = torch.cuda.Stream(device) if device.type == "cuda" and record else None
        self.graphs: dict[int, torch.cuda.CUDAGraph] = {}
        self.shapes = shapes
        self.shape = 0
        self.taken = 0

    def _step(self) -> None:
        raise NotImplementedError

    def step(self) -> None:
        self.shape = self.taken % self.shapes
        self.taken += 1
        if self.stream is None:
            return self._step()
        self.stream.wait_stream(torch.cuda.current_stream())
        if self.taken > _EAGER_STEPS * self.shapes and self.shape not in self.graphs:
            # The graphs never run at once, so they can share their memory.
            pool = next((graph.pool() for graph in self.graphs.values()), None)
            self.graphs[self.shape] = torch.cuda.CUDAGraph()
            with torch.cuda.graph(self.graphs[self.shape], pool, stream=self.stream):
                self._step()
        with torch.cuda.stream(self.stream):
            return self.graphs[self.shape].replay() if self.shape in self.graphs else self._step()

    def wait(self) -> None:
        """Call before reading or changing what a step uses."""
        if self.stream is not None:
            self.stream.synchronize()

    def close(self) -> None:
        """Release the graph's memory."""
        self.wait()
        self.graphs = {}


class Stepper(Steps):
    """AdamW on `loss(rows)`, with gradients clipped to norm 1. Several losses take their steps in turn.

    Args:
        rates: The parameters to train, each with its peak learning rate.
        order: [steps, batch], the rows of each step.
        schedule: [steps], the factor on the rates.
        record: False runs every step eagerly, for a `loss` that does wait for the device.

    Attributes:
        history: [steps], the loss of each step taken.
    """

    def __init__(
        self,
        loss: Callable[[Tensor], Tensor] | Sequence[Callable[[Tensor], Tensor]],
        rates: dict[nn.Parameter, float],
        order: Tensor,
        schedule: Tensor,
        betas: tuple[float, float] = (0.7, 0.95),
        weight_decay: float = 0.0,
        record: bool = True,
        epsilon: float = 1e-8,
    ) -> None:
        self.losses = loss if isinstance(loss, Sequence) else [loss]
        self.parameters = [parameter.requires_grad_() for parameter in rates]
        device = self.parameters[0].device
        super().__init__(device, record, len(self.losses))
        distinct = sorted(set(rates.values()))
        self.order, self.schedule = order.to(device), (schedule[:, None] * torch.tensor(distinct)).to(device)
        self.position, self.rates = self.order.new_zeros(1), self.schedule[0].clone()
        self.history = self.schedule.new_zeros(len(order))
        groups = [
            {"params": [parameter for parameter in rates if rates[parameter] == peak], "lr": rate}
            for peak, rate in zip(distinct, self.rates, strict=True)
        ]
        self.optimizer = torch.optim.AdamW(
            groups, betas=betas, eps=epsilon, weight_decay=weight_decay, fused=True, capturable=device.type == "cuda"
        )

    @torch.enable_grad()
    def _step(self) -> None:
        self.rates.copy_(self.schedule.index_select(0, self.position)[0])
        self.optimizer.zero_grad()
        loss = self.losses[self.shape](self.order.index_select(0, self.position)[0])
        loss.backward()
        is_current = torch.arange(len(self.history), device=loss.device) == self.position
        self.history.copy_(loss.detach().where(is_current, self.history))
        nn.utils.clip_grad_norm_(self.parameters, 1.0)
        self.optimizer.step()
        self.position += 1

    def close(self) -> None:
        """Freeze the parameters and release the graph's memory."""
        self.wait()
        self.optimizer.zero_grad()
        for parameter in self.parameters:
            parameter.requires_grad_(False)
        super().close()
