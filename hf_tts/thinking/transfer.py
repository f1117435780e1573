"""Copies between the host and the device that do not wait for the current forward pass.

transformers calls a logits processor right after it has launched the forward pass. A copy of `input_ids` that starts
then is queued behind that pass. Waiting for it keeps the host from launching the sampling kernels, and the device
goes idle. So the copy is queued earlier: directly after the `torch.cat` that creates the next `input_ids`.
"""

import threading
import weakref
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch.utils._pytree import tree_leaves

_thread_state = threading.local()


class AsyncHostCopy:
    """A device-to-host copy in stream order. `get_array` waits only for the work that was queued before it."""

    def __init__(self, tensor: torch.Tensor) -> None:
        self._tensor = tensor.to("cpu", non_blocking=tensor.is_cuda, copy=True)  # pinned if non-blocking
        self._event = torch.cuda.current_stream(tensor.device).record_event() if tensor.is_cuda else None

    def get_array(self) -> np.ndarray:
        if self._event is not None:
            self._event.synchronize()
        return self._tensor.numpy()


def read_input_ids(input_ids: torch.Tensor) -> np.ndarray:
    """Return `input_ids` on the host, from the prefetched copy if that is of this tensor and is not stale."""
    reference, version, copy = getattr(_thread_state, "prefetched", (None, None, None))
    if reference is None or reference() is not input_ids or input_ids._version != version:
        copy = AsyncHostCopy(input_ids)
    return copy.get_array()  # type: ignore[union-attr]


def prefetch_next_input_ids(input_ids: torch.Tensor) -> None:
    """If the next operation on `input_ids` is `torch.cat`, start copying its result to the host."""
    if type(input_ids) is torch.Tensor and input_ids._base is None:
        input_ids.__class__ = _ObservedTensor


class _ObservedTensor(torch.Tensor):
    """A tensor that observes one operation, and is a plain `torch.Tensor` again before that operation runs."""

    @classmethod
    def __torch_function__(cls, func: Callable, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        for argument in tree_leaves((args, kwargs)):
            if type(argument) is cls:
                argument.__class__ = torch.Tensor  # type: ignore[assignment]
        if func is not torch.cat or "out" in kwargs:
            return func(*args, **kwargs)
        with torch.inference_mode(False):  # an inference tensor has no version counter
            result = func(*args, **kwargs)
        _thread_state.prefetched = weakref.ref(result), result._version, AsyncHostCopy(result)
        return result
