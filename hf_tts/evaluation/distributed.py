"""The process group of `accelerate launch` or `torchrun`, or a single process."""

import os
from collections.abc import Callable
from datetime import timedelta
from typing import Any
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist
from accelerate import PartialState

_GLOO_GROUPS: WeakKeyDictionary[Any, Any] = WeakKeyDictionary()


class DistributedContext:
    def __init__(self, distributed: bool = True) -> None:
        if distributed and int(os.environ.get("WORLD_SIZE", 1)) > 1 and not dist.is_initialized():
            PartialState(cpu=not torch.cuda.is_available())
        is_distributed = distributed and dist.is_available() and dist.is_initialized()
        self.rank, self.world_size = (dist.get_rank(), dist.get_world_size()) if is_distributed else (0, 1)

    def gather[Value](self, function: Callable[[], Value]) -> list[Value]:
        """Call `function` on every rank and return all ranks' values. If it raises on one rank, all ranks raise."""
        if self.world_size == 1:
            return [function()]
        if dist.group.WORLD not in _GLOO_GROUPS:  # shards can end hours apart, beyond the default group's timeout
            _GLOO_GROUPS[dist.group.WORLD] = dist.new_group(backend="gloo", timeout=timedelta(days=7))
        outcomes: list[Any] = [None] * self.world_size
        value = failure = None
        try:
            value = function()
        except Exception as error:
            failure = error
        dist.all_gather_object(outcomes, (value, failure and str(failure)), group=_GLOO_GROUPS[dist.group.WORLD])
        if failure:
            raise failure
        for rank, (_, message) in enumerate(outcomes):
            if message is not None:
                raise ValueError(f"process {rank} failed: {message}")
        return [value for value, _ in outcomes]
