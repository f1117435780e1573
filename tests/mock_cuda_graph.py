"""`torch.cuda.CUDAGraph` for `mock_gpu`: it replays the recorded operations on the same memory, and nothing else."""

import threading
import weakref

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

_thread_state = threading.local()


def get_capturing_graph():
    return getattr(_thread_state, "graph", None)


def iterate_tensors(value):
    if isinstance(value, torch.Tensor):
        yield value
    elif isinstance(value, list | tuple | dict):
        for item in value.values() if isinstance(value, dict) else value:
            if not isinstance(item, int | float | None):
                yield from iterate_tensors(item)


def view_memory(address, num_bytes, dtype):
    """A flat tensor that does not own its memory."""
    storage = torch._C._construct_storage_from_data_pointer(address, torch.device("cpu"), num_bytes)
    return torch.empty(0, dtype=dtype).set_(storage)


class MockCUDAGraph(TorchDispatchMode):
    """Like a real graph, it owns what it allocates, and does not keep its inputs alive."""

    def __init__(self, gpu):
        super().__init__()
        self.is_invalidated = False
        self._gpu, self._pool = gpu, None
        self._operations, self._owned_storages, self._input_storages = [], {}, {}
        self._snapshots = {}

    def capture_begin(self, pool=None, capture_error_mode="global"):
        assert get_capturing_graph() is None
        _thread_state.graph, self._pool = self, pool

    def capture_end(self):
        _thread_state.graph = None
        with torch._C.DisableTorchFunction(), torch.inference_mode():
            while self._snapshots:
                torch.Tensor.copy_(*self._snapshots.popitem()[1])
        if self.is_invalidated:
            raise RuntimeError("CUDA error: operation failed due to a previous error during capture")
        self._gpu.num_captures += 1

    def restore_after_capture(self, *tensors):
        """A real capture executes nothing, so a recurrent state must not advance during one."""
        for tensor in tensors:
            if (key := (tensor.data_ptr(), tensor.shape)) not in self._snapshots:
                self._snapshots[key] = tensor, tensor.clone()

    def pool(self):
        return self._pool

    def replay(self):
        assert all(reference() is not None for reference in self._input_storages.values()), "a graph input was freed"
        self._gpu.num_replays += 1
        with torch._C.DisableTorchFunction(), torch.inference_mode():
            for function, args, kwargs, outputs in self._operations:
                for recorded, new in zip(outputs, iterate_tensors(function(*args, **kwargs))):
                    if recorded.data_ptr() != new.data_ptr():
                        recorded.copy_(new)

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        return self.record_operation(function, args, kwargs or {})

    def record_operation(self, function, args, kwargs):
        if function is torch.ops.aten.copy_.default and id(args[0].untyped_storage()) not in self._owned_storages:
            with torch._C.DisableTorchFunction():
                self.restore_after_capture(args[0])
        output = function(*args, **kwargs)
        with torch._C.DisableTorchFunction():
            inputs = {id(tensor.untyped_storage()): tensor for tensor in iterate_tensors((args, kwargs))}
            for key, tensor in inputs.items():
                if key not in self._owned_storages and hasattr(tensor.untyped_storage(), "is_on_gpu"):
                    self._input_storages[key] = weakref.ref(tensor.untyped_storage())
            allocated = {id(storage := tensor.untyped_storage()): storage for tensor in iterate_tensors(output)}
            allocated = {key: storage for key, storage in allocated.items() if key not in inputs}
            self._owned_storages |= allocated
            if allocated or not getattr(function, "is_view", False):
                args, kwargs, outputs = tree_map_only(torch.Tensor, self._freeze, (args, kwargs, output))
                self._operations.append((function, args, kwargs, list(iterate_tensors(outputs))))
        return output

    def _freeze(self, tensor):
        """What a launch records: the address of a device tensor, or the value of a host tensor."""
        storage = tensor.untyped_storage()
        if id(storage) not in self._owned_storages and id(storage) not in self._input_storages:
            return tensor.clone()
        memory = view_memory(storage.data_ptr(), storage.nbytes(), tensor.dtype)
        return memory.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())
