"""`input @ weight.T` in float32 on an x86 CPU, without a copy of the weight.

Without AVX-512 bf16, PyTorch's half-precision product costs as much for each further input row as for the first. Its
float32 product is also several times slower than the memory allows, from 2 to about 32 rows.
"""

import ctypes
import struct
import sys
import threading
from functools import cache
from importlib.util import find_spec
from typing import Any

import torch

WEIGHT_DTYPES = (torch.bfloat16, torch.float16, torch.float32)

_FEATURE_ALIGNMENT = 8  # the JIT kernel reads whole vectors
_ARGUMENTS = struct.Struct("6Q")
_MIN_TASK_SIZE = 1 << 16  # multiplications that are worth another thread
_UPCAST_TILE_SIZE = 1 << 21  # elements, which stay in the L3 cache
_KERNELS: dict[torch.dtype, Any] = {}
_COMPILE_LOCK = threading.Lock()


@cache
def cpu_supports_avx2() -> bool:
    return all(torch.cpu.get_capabilities().get(name) for name in ("avx2", "fma3", "f16c"))


@cache
def is_kernel_available() -> bool:
    return sys.platform == "linux" and cpu_supports_avx2() and find_spec("llvmlite") is not None


def can_multiply_jit(weight: torch.Tensor) -> bool:
    is_dense = weight.is_cpu and weight.dtype in WEIGHT_DTYPES and weight.is_contiguous()
    return is_dense and weight.numel() > 0 and weight.shape[1] % _FEATURE_ALIGNMENT == 0 and is_kernel_available()


def multiply_jit(input: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    """For up to about 100 input rows. Returns float32. `can_multiply_jit(weight)` must hold."""
    (out_features, in_features), (*batch_shape, input_size) = weight.shape, input.shape
    if input_size != in_features or not input.is_cpu:  # the kernel reads raw addresses
        raise ValueError(f"`input` must be a CPU tensor of {in_features} features, but has shape {tuple(input.shape)}")
    input = input.float().contiguous()
    output = input.new_empty((*batch_shape, out_features))
    if num_rows := input.numel() // in_features:
        addresses = input.data_ptr(), weight.data_ptr(), output.data_ptr()
        arguments = _ARGUMENTS.pack(*addresses, num_rows, out_features, in_features)
        grain_size = _MIN_TASK_SIZE // input.numel() + 1
        if _load_parallel_for()(0, out_features, grain_size, _get_kernel_address(weight.dtype), arguments):
            raise RuntimeError("torch_parallel_for failed")
    return output


def multiply_upcast(input: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    """For many input rows: PyTorch's float32 product, with one tile of the weight converted at a time."""
    rows = input.float().reshape(-1, input.shape[-1])
    output = rows.new_empty(len(rows), len(weight))
    tile_rows = max(256, _UPCAST_TILE_SIZE // weight.shape[1] // 64 * 64)
    buffer = rows.new_empty(min(tile_rows, len(weight)), weight.shape[1])
    for tile, columns in zip(weight.split(tile_rows), output.split(tile_rows, dim=1)):
        torch.mm(rows, buffer[: len(tile)].copy_(tile).T, out=columns)  # autocast does not apply with `out`
    return output.view(*input.shape[:-1], len(weight))


def _get_kernel_address(weight_dtype: torch.dtype) -> int:
    """Under a lock, because a kernel that another thread replaced would be freed while it runs."""
    with _COMPILE_LOCK:
        if weight_dtype not in _KERNELS:
            from hf_tts.kernels.linear_llvm import CompiledKernel

            _KERNELS[weight_dtype] = CompiledKernel(weight_dtype)
        return _KERNELS[weight_dtype].address


@cache
def _load_parallel_for() -> Any:
    """From PyTorch's stable C ABI, so the kernel runs on PyTorch's threads and follows `torch.set_num_threads`."""
    function = ctypes.CDLL(torch._C.__file__).torch_parallel_for
    function.argtypes = [ctypes.c_int64] * 3 + [ctypes.c_void_p, ctypes.c_char_p]
    return function
