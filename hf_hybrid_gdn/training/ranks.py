"""Lets the processes of a `torchrun` job divide a conversion among them."""

import datetime
import os
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist

# One rank works alone while it samples the text and while it polishes.
_PATIENCE = datetime.timedelta(hours=24)


def launched_together() -> bool:
    return dist.is_available() and (dist.is_initialized() or int(os.environ.get("WORLD_SIZE", 1)) > 1)


def join(device: object) -> None:
    """Start the job's process group as Trainer would, which also gives this rank its own GPU."""
    if not dist.is_initialized():
        from accelerate import PartialState

        PartialState(cpu=str(device) == "cpu" or not torch.cuda.is_available())


class Ranks:
    """This process's place among those that share the work. What they exchange stays in host memory."""

    def __init__(self, together: bool) -> None:
        self.rank, self.size = (dist.get_rank(), dist.get_world_size()) if together else (0, 1)
        self.group: Any = dist.new_group(backend="gloo", timeout=_PATIENCE) if self.size > 1 else None

    def share_of(self, items: Sequence[int]) -> list[int]:
        """The items that fall to this rank: item i goes to rank i modulo their number."""
        return list(items[self.rank :: self.size])

    def broadcast(self, value: object, owner: int = 0) -> Any:
        """The `value` of rank `owner`, counted modulo the number of ranks."""
        box = [value]
        if self.group is not None:
            dist.broadcast_object_list(box, owner % self.size, self.group)
        return box[0]

    def close(self) -> None:
        if self.group is not None:
            dist.barrier(self.group)
            dist.destroy_process_group(self.group)
