"""A CUDA device simulated on the CPU, so that the engine's CUDA path is tested without a GPU.

Inside `with MockGpu() as gpu:`, `model.cuda()` works in every thread. A "cuda" tensor is a CPU tensor whose storage is
marked. Mixing devices raises, host synchronizations are recorded, and uninitialized memory holds invalid values.
`mock_cuda_graph` simulates CUDA graphs, and `mock_kernels` replaces the Triton kernels.

To cover a model family, add it to `FAMILY_TIERS` in `test_cuda.py`.
"""

import threading
import warnings
import weakref
from contextlib import ExitStack, nullcontext
from functools import partial
from types import SimpleNamespace
from unittest.mock import patch

import torch
from accelerate.state import AcceleratorState
from torch.overrides import TorchFunctionMode

from tests.mock_cuda_graph import MockCUDAGraph, get_capturing_graph, iterate_tensors

CUDA, CPU = torch.device("cuda", 0), torch.device("cpu")
TOTAL_MEMORY = 4 << 30
_H100_PROPERTIES = SimpleNamespace(major=9, minor=0, memory_clock_rate=2619000, memory_bus_width=5120)
_SYNCHRONIZING_FUNCTIONS = {
    *("item", "tolist", "__bool__", "__int__", "__float__", "__index__", "__contains__", "equal", "allclose"),
    *("nonzero", "argwhere", "masked_select", "unique", "unique_consecutive", "bincount"),
}
_MIXED_DEVICE_FUNCTIONS = {"_has_compatible_shallow_copy_type", "__set__", "view_as", "expand_as", "backward"}
_DEVICE_PROPERTIES = {"device": CUDA, "is_cuda": True, "is_cpu": False}


def is_on_gpu(tensor):
    """Requires `torch.overrides` dispatch to be disabled, as it is inside `__torch_function__`."""
    return torch._C._has_storage(tensor) and hasattr(tensor.untyped_storage(), "is_on_gpu")


def reset_accelerate_state():
    """accelerate keeps its device and precision in a process-wide singleton."""
    AcceleratorState._reset_state(reset_partial_state=True)


def _is_cuda_device(value):
    return isinstance(value, str | torch.device) and str(value).startswith("cuda")


class MockGpu:
    """With `interpret_kernels`, the Triton kernels run in the interpreter, which is slow and has no bfloat16."""

    def __init__(self, *, interpret_kernels=False):
        self.synchronizations = []  # the name of each operation that blocked the host
        self.num_captures = self.num_replays = 0
        self.sync_debug_mode = 0
        self.storages_by_address = weakref.WeakValueDictionary()  # of the tensors whose `data_ptr` was read
        self._interpret_kernels, self._exit_stack = interpret_kernels, ExitStack()

    def __enter__(self):
        from tests.mock_kernels import patch_kernels

        enter, bootstrap = self._exit_stack.enter_context, threading.Thread._bootstrap_inner

        def bootstrap_in_mode(thread):
            with _DeviceMode(self):
                bootstrap(thread)

        enter(patch_kernels(self, interpret=self._interpret_kernels))
        enter(patch.object(threading.Thread, "_bootstrap_inner", bootstrap_in_mode))
        enter(patch.multiple(torch.cuda, **self._build_cuda_functions()))
        allocator_functions = ("_cuda_beginAllocateCurrentThreadToPool", "_cuda_endAllocateToPool")
        enter(patch.multiple(torch._C, create=True, **dict.fromkeys(allocator_functions, lambda device, pool: None)))
        enter(patch("kernels._internals.layer.layer._get_layer_memoize", _create_hub_layer))
        enter(_DeviceMode(self))
        reset_accelerate_state()
        self._exit_stack.callback(reset_accelerate_state)
        return self

    def __exit__(self, *exception):
        self._exit_stack.close()

    def synchronize(self, name="synchronize"):
        if graph := get_capturing_graph():
            graph.is_invalidated = True
            raise RuntimeError(f"CUDA error: operation not permitted when stream is capturing ({name})")
        self.synchronizations.append(name)
        if self.sync_debug_mode:
            warnings.warn("called a synchronizing CUDA operation", stacklevel=2)

    def launch_kernel(self, kernel, *args, **kwargs):
        """Run `kernel` on plain CPU tensors, as one operation of any graph that is being captured."""
        with torch._C.DisableTorchFunction(), torch.autocast("cpu", enabled=False):
            if not all(map(is_on_gpu, iterate_tensors((args, kwargs)))):
                raise ValueError("Pointer argument cannot be accessed from Triton (cpu tensor?)")
            graph = get_capturing_graph()
            output = graph.record_operation(kernel, args, kwargs) if graph else kernel(*args, **kwargs)
            return _mark_on_gpu(output)

    def _build_cuda_functions(self):
        event = SimpleNamespace(synchronize=partial(self.synchronize, "Event.synchronize"))
        stream = SimpleNamespace(record_event=lambda: event)
        constants = {
            **dict.fromkeys(["current_device", "current_blas_handle", "memory_reserved", "memory_allocated"], 0),
            **dict.fromkeys(["is_available", "is_bf16_supported"], True),
            **dict.fromkeys(["current_stream", "Stream"], stream),
            **dict.fromkeys(["stream", "device_of"], nullcontext()),
            **dict.fromkeys(["set_device", "empty_cache", "manual_seed_all", "_lazy_init"], None),
            "device_count": 1,
            "mem_get_info": (TOTAL_MEMORY, TOTAL_MEMORY),
            "get_device_capability": (9, 0),
            "get_device_properties": _H100_PROPERTIES,
            "get_device_name": "Mock GPU",
        }
        return {name: lambda *args, value=value, **kwargs: value for name, value in constants.items()} | {
            "device": nullcontext,
            "CUDAGraph": partial(MockCUDAGraph, self),
            "graph_pool_handle": object,
            "synchronize": lambda device=None: self.synchronize(),
            "is_current_stream_capturing": lambda: get_capturing_graph() is not None,
            "get_sync_debug_mode": lambda: self.sync_debug_mode,
            "set_sync_debug_mode": partial(setattr, self, "sync_debug_mode"),
        }


def _create_hub_layer(repository, module_class):
    """Replaces the download of a kernel, which `from_pretrained` starts for a model on a GPU."""

    class HubLayer(torch.nn.Module):
        def forward(self, *args, **kwargs):
            return module_class.forward(self, *args, **kwargs)

    return HubLayer


def _mark_on_gpu(output):
    for tensor in iterate_tensors(output):
        if tensor.is_cpu and torch._C._has_storage(tensor):
            tensor.untyped_storage().is_on_gpu = True
    return output


class _DeviceMode(TorchFunctionMode):
    def __init__(self, gpu):
        super().__init__()
        self._gpu = gpu

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function.__name__ == "__get__":
            return self._get_property(function, args[0])
        with get_capturing_graph() or nullcontext():
            return self._call_function(function, args, dict(kwargs or {}))

    def _call_function(self, function, args, kwargs):
        name = function.__name__
        if name in ("device", "_parse_to"):
            return function(*args, **kwargs)
        if name in ("to", "cuda", "cpu", "type_as"):
            return self._transfer(name, *args, **kwargs)
        if name == "pin_memory":
            return args[0].clone()
        kwargs.pop("pin_memory", None)
        tensors = list(iterate_tensors((args, kwargs)))
        on_gpu = [is_on_gpu(tensor) for tensor in tensors]
        is_output_on_gpu = any(on_gpu)
        if (device := kwargs.get("device")) is not None:
            if is_output_on_gpu := isinstance(device, int) or _is_cuda_device(device):
                kwargs["device"] = CPU
                if name in ("tensor", "as_tensor", "asarray") and not any(on_gpu):
                    self._gpu.synchronize(name)
                    return _mark_on_gpu(function(*args, **kwargs).clone())
        elif is_output_on_gpu:
            is_output_on_gpu = self._check_operands(name, args, kwargs, tensors, on_gpu)
        if not is_output_on_gpu:
            return function(*args, **kwargs)
        is_autocast = torch.is_autocast_enabled("cuda")
        with torch.autocast("cpu", torch.get_autocast_dtype("cuda")) if is_autocast else nullcontext():
            output = function(*args, **kwargs)
        if name in ("empty", "new_empty", "empty_like"):
            output.detach().fill_(torch.nan if output.is_floating_point() else 0x7F << 8 * (output.itemsize - 1))
        if name == "backward":
            return output
        return _mark_on_gpu(output)

    @staticmethod
    def _get_property(function, tensor):
        name = getattr(function.__self__, "__name__", None)
        if name in _DEVICE_PROPERTIES and is_on_gpu(tensor):
            return _DEVICE_PROPERTIES[name]
        value = function(tensor)
        return _mark_on_gpu(value) if name == "grad" and is_on_gpu(tensor) else value

    def _transfer(self, name, tensor, *args, copy=False, **kwargs):
        if name in ("cuda", "cpu"):
            device, dtype, non_blocking = CUDA if name == "cuda" else CPU, None, kwargs.get("non_blocking")
        elif args and isinstance(args[0], torch.Tensor):
            device, dtype, non_blocking = CUDA if is_on_gpu(args[0]) else args[0].device, args[0].dtype, False
        else:
            args = (CUDA, *args[1:]) if args and isinstance(args[0], int) else args
            device, dtype, non_blocking, _ = torch._C._nn._parse_to(*args, **kwargs)
        to_gpu = is_on_gpu(tensor) if device is None else device.type == "cuda"
        if (is_transfer := to_gpu != is_on_gpu(tensor)) and not non_blocking:
            self._gpu.synchronize(name)
        output = tensor.to(device=CPU if to_gpu else device, dtype=dtype, copy=copy or is_transfer)
        return _mark_on_gpu(output) if to_gpu else output

    def _check_operands(self, name, args, kwargs, tensors, on_gpu):
        """For a function with an operand on the GPU. Returns whether its output is there too."""
        if name in ("numpy", "__array__"):
            raise TypeError("can't convert cuda:0 device type tensor to numpy")
        if name == "data_ptr":
            self._gpu.storages_by_address[args[0].data_ptr()] = args[0].untyped_storage()
        is_mixed = any(tensor.dim() and not is_marked for tensor, is_marked in zip(tensors, on_gpu))
        if name == "copy_":
            if not all(on_gpu) and not kwargs.get("non_blocking"):
                self._gpu.synchronize(name)
            return on_gpu[0]
        if name in ("__getitem__", "__setitem__") and on_gpu[0]:
            indices = args[1] if isinstance(args[1], tuple) else (args[1],)
            has_mask = any(index.dtype == torch.bool for index in iterate_tensors(indices))
            is_masked_fill = name == "__setitem__" and not isinstance(args[2], torch.Tensor)
            if is_mixed or (has_mask and not is_masked_fill) or any(isinstance(index, list) for index in indices):
                self._gpu.synchronize(name)
        elif is_mixed and name not in _MIXED_DEVICE_FUNCTIONS:
            raise RuntimeError(f"Expected all tensors to be on the same device, but {name} got cuda:0 and cpu")
        elif name in _SYNCHRONIZING_FUNCTIONS or (name == "where" and len(args) == 1):
            self._gpu.synchronize(name)
        return True
