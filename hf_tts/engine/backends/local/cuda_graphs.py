"""Captures a function in a CUDA graph for each shape, and replays it."""

import gc
import logging
import threading
import warnings
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from typing import Any

import torch

logger = logging.getLogger(__name__)

MAX_CAPTURE_FAILURES = 3  # in one call: the cause may be transient, such as another thread or a lack of memory
_CAPTURE_LOCK = threading.Lock()  # PyTorch supports one capture at a time in a process


class CUDAGraphRunner:
    """The graphs share one memory pool, so a function must write its result into a tensor that the caller owns."""

    def __init__(self) -> None:
        self.graphs: dict[Hashable, torch.cuda.CUDAGraph] = {}
        self.num_failures = 0
        self._pool: Any = None

    def run(self, shape: Hashable, function: Callable[[], None]) -> None:
        """`function` must use the same tensors whenever `shape` is the same."""
        if graph := self.graphs.get(shape):
            graph.replay()
            return
        function()  # also the warm-up that a capture needs
        if self.num_failures < MAX_CAPTURE_FAILURES:
            # A pool cannot be reused after its last graph is freed, nor after a capture into it has failed.
            pool, self._pool = (self.graphs and self._pool) or torch.cuda.graph_pool_handle(), None
            try:
                self.graphs[shape] = capture_graph(function, pool)
                self._pool = pool
            except RuntimeError as error:
                self.num_failures += 1
                logger.warning("CUDA graph capture failed, so this step ran eagerly: %s", error)


def capture_graph(function: Callable[[], None], pool: Any) -> torch.cuda.CUDAGraph:
    """Unlike `torch.cuda.graph`, it neither synchronizes the device nor empties the allocator's cache."""
    graph, device_index = torch.cuda.CUDAGraph(), torch.cuda.current_device()
    stream, workspace_pool = _get_capture_resources(device_index)
    with _CAPTURE_LOCK, torch.cuda.stream(stream), _disable_garbage_collection():
        _allocate_cublas_workspace(device_index, workspace_pool)
        torch.clear_autocast_cache()  # a graph must cast the weights itself, or it would read stale copies
        with torch.inference_mode(False):  # it creates tensors that all later captures in the process write to
            graph.capture_begin(pool, capture_error_mode="thread_local")
        try:
            try:
                function()
            finally:
                torch.clear_autocast_cache()
                graph.capture_end()
        except BaseException:
            _reset_capture_state(device_index, pool)
            raise
    return graph


def performs_device_sync(function: Callable[[], object]) -> bool:
    """Run `function`, and return whether it synchronized with the host, which a CUDA graph cannot record."""
    thread_ids = set()

    def record_sync(message: Warning | str, *details: Any) -> None:
        if "synchronizing CUDA operation" in str(message):
            thread_ids.add(threading.get_ident())

    with _CAPTURE_LOCK, warnings.catch_warnings(action="always"):
        warnings.showwarning, mode = record_sync, torch.cuda.get_sync_debug_mode()  # type: ignore[assignment]
        try:
            torch.cuda.set_sync_debug_mode("warn")
            function()
        finally:
            torch.cuda.set_sync_debug_mode(mode)
    return threading.get_ident() in thread_ids


@cache
def _get_capture_resources(device_index: int) -> tuple[torch.cuda.Stream, Any]:
    """One stream for each device, because every stream has a cuBLAS workspace, and a memory pool for that workspace."""
    return torch.cuda.Stream(device_index), torch.cuda.graph_pool_handle()


def _allocate_cublas_workspace(device_index: int, pool: Any) -> None:
    """PyTorch may free a workspace that a graph still uses. In a pool that is never released, it stays mapped."""
    torch._C._cuda_beginAllocateCurrentThreadToPool(device_index, pool)
    try:
        torch.cuda.current_blas_handle()
        matrix = torch.zeros(16, 16, device=device_index)
        torch.addmm(matrix[0], matrix, matrix)  # uses cuBLASLt, which may have a workspace of its own
    finally:
        torch._C._cuda_endAllocateToPool(device_index, pool)


@contextmanager
def _disable_garbage_collection() -> Iterator[None]:
    """Collecting another model's graphs during a capture would invalidate the capture."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def _reset_capture_state(device_index: int, pool: Any) -> None:
    """A failed capture can leave the allocator and the random number generator in capture mode."""
    with suppress(RuntimeError):
        torch._C._cuda_endAllocateToPool(device_index, pool)
    with suppress(RuntimeError), torch.inference_mode(False):
        graph = torch.cuda.CUDAGraph()
        graph.capture_begin(capture_error_mode="thread_local")
        torch.zeros(1, device=device_index)
        graph.capture_end()
