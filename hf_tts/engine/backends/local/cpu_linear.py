"""Selects the fastest product for each linear layer on an x86 CPU, and estimates what a step then costs.

With AVX-512 bf16, oneDNN reorders a bf16 weight at every product, which takes longer than multiplying a few rows by it.
So those weights are prepacked once. All others are read where they are, by `kernels.linear_cpu`.
"""

from collections.abc import Callable
from functools import partial
from typing import TypeGuard

import torch
from torch import nn

from hf_tts.engine.backends.local.memory import get_free_bytes
from hf_tts.engine.backends.local.model_copy import get_weights_fingerprint
from hf_tts.kernels import linear_cpu
from hf_tts.kernels.attention_bmm import cpu_supports_bf16_matmul

_BATCH_SIZE_HINT = 8  # for oneDNN's layout, which then serves any batch size
_MEMORY_UTILIZATION = 0.5  # of the free memory, when `max_packed_bytes` is None
_JIT_ROWS_PER_BYTE = 2  # the JIT kernel multiplies a weight by this many rows in the time to read one of its bytes
_MAX_JIT_ROWS = 128  # above this, MKL's float32 product is faster than the JIT kernel
_MAX_JIT_ROWS_WITH_BF16 = 8  # above this, bf16 instructions make up for reordering the weight
_MIN_UPCAST_ROWS = 4  # below this, PyTorch's half-precision product is faster than converting the weight
_MIN_FLOAT32_SIZE = 1 << 16  # elements of a weight; below this, the Python around the JIT kernel costs what it saves


def get_memory_bound_batch_size(model: nn.Module) -> int:
    """The number of rows up to which a decode step costs little more than one row.

    It is a rule and not a measurement: batch sizes affect rounding, and a seed must give the same tokens in every run.
    """
    if getattr(model, "is_quantized", False):
        return 1
    dtype = max(model.parameters(), key=torch.Tensor.numel).dtype
    if _has_native_matmul(dtype):
        return 12
    if not linear_cpu.is_kernel_available():
        return 1
    # Arithmetic scales with the threads, whereas about four of them saturate the memory bandwidth.
    return _JIT_ROWS_PER_BYTE * dtype.itemsize * (2 if torch.get_num_threads() >= 8 else 1)


def create_step_cost_function(model: nn.Module) -> Callable[[int], float]:
    """The approximate time of a decode step, from its number of rows, relative to that of one row."""
    batch_size = get_memory_bound_batch_size(model)
    # A smooth maximum of the time to read the weights and that of the arithmetic. The JIT kernel overlaps them better.
    exponent = 2 if _has_native_matmul(max(model.parameters(), key=torch.Tensor.numel).dtype) else 4
    return lambda num_rows: ((batch_size**exponent + num_rows**exponent) / (batch_size**exponent + 1)) ** (1 / exponent)


class CpuLinears:
    """Keeps the prepacked weights between calls, until the weights change."""

    def __init__(self, max_packed_bytes: int | None) -> None:
        self._max_packed_bytes = max_packed_bytes
        self._weights_fingerprint: object = None
        self._packed_weights: dict[str, torch.Tensor] = {}

    def apply(self, model_copy: nn.Module) -> None:
        """Replace the `forward` of the copy's linear layers."""
        if not linear_cpu.cpu_supports_avx2():
            return
        layers = {name: module for name, module in model_copy.named_modules() if _is_plain_linear(module)}
        packable_layers = {name: layer for name, layer in layers.items() if _has_native_matmul(layer.weight.dtype)}
        if not packable_layers or self._max_packed_bytes == 0:
            self._packed_weights, self._weights_fingerprint = {}, None
        elif (fingerprint := _get_fingerprint(model_copy, packable_layers)) != self._weights_fingerprint:
            self._packed_weights, self._weights_fingerprint = {}, None  # frees memory for the new ones
            self._pack_weights(packable_layers)
            self._weights_fingerprint = fingerprint
        for name, layer in layers.items():
            if name in self._packed_weights:
                vars(layer)["forward"] = partial(_multiply_prepacked, self._packed_weights[name], layer.bias)
            elif layer.weight.dtype != torch.float32 or layer.weight.numel() >= _MIN_FLOAT32_SIZE:
                vars(layer)["forward"] = partial(_multiply_unpacked, layer.weight, layer.bias, name in packable_layers)

    def _pack_weights(self, layers: dict[str, nn.Linear]) -> None:
        """Small layers gain the most for their size, so they go first."""
        remaining_bytes = self._max_packed_bytes or _MEMORY_UTILIZATION * get_free_bytes(torch.device("cpu"))
        for name, layer in sorted(layers.items(), key=lambda item: item[1].weight.nbytes):
            if (remaining_bytes := remaining_bytes - layer.weight.nbytes) < 0:
                break
            self._packed_weights[name] = torch.ops.mkldnn._reorder_linear_weight(layer.weight.data, _BATCH_SIZE_HINT)


def _get_fingerprint(model: nn.Module, layers: dict[str, nn.Linear]) -> object:
    """The checksums cost one read of the weights, and detect an edit of a few elements through `.data`."""
    checksums = []
    for layer in layers.values():
        elements = layer.weight.data.flatten()
        is_aligned = len(elements) % 4 == elements.storage_offset() % 4 == 0
        checksums.append(int(elements.view(torch.int64 if is_aligned else torch.int16).sum()))
    return get_weights_fingerprint(model), checksums


def _has_native_matmul(dtype: torch.dtype) -> bool:
    return dtype == torch.bfloat16 and cpu_supports_bf16_matmul()


def _is_plain_linear(layer: nn.Module) -> TypeGuard[nn.Linear]:
    """Whether it is an `nn.Linear` that nothing has wrapped, and whose weight no hook or subclass supplies."""
    if type(layer) is not nn.Linear or "forward" in vars(layer) or layer._forward_pre_hooks:
        return False
    weight = layer.weight
    is_dense = type(weight) is nn.Parameter and weight.layout == torch.strided
    return is_dense and weight.is_cpu and weight.dtype in linear_cpu.WEIGHT_DTYPES


def _get_output_dtype(input: torch.Tensor, weight: torch.Tensor) -> torch.dtype:
    if torch.is_autocast_enabled("cpu"):
        return torch.get_autocast_dtype("cpu")
    if input.dtype != weight.dtype:
        raise RuntimeError(f"A linear layer's input is {input.dtype}, but its weight is {weight.dtype}")
    return weight.dtype


def _multiply_unpacked(
    weight: torch.Tensor, bias: torch.Tensor | None, has_native_matmul: bool, input: torch.Tensor
) -> torch.Tensor:
    """Under autocast only the output is rounded to its dtype, which is both faster and more precise."""
    dtype, num_rows = _get_output_dtype(input, weight), input.shape[:-1].numel()
    max_jit_rows = _MAX_JIT_ROWS_WITH_BF16 if has_native_matmul else _MAX_JIT_ROWS
    if num_rows <= max_jit_rows and linear_cpu.can_multiply_jit(weight):
        output = linear_cpu.multiply_jit(input, weight)
    elif num_rows < _MIN_UPCAST_ROWS or dtype == torch.float32 or _has_native_matmul(dtype):
        return nn.functional.linear(input, weight, bias)
    else:
        output = linear_cpu.multiply_upcast(input, weight)
    return (output if bias is None else output.add_(bias)).to(dtype)


def _multiply_prepacked(packed_weight: torch.Tensor, bias: torch.Tensor | None, input: torch.Tensor) -> torch.Tensor:
    """An input is wider than bf16 only under autocast, which would cast it too."""
    rows = input.bfloat16().reshape(-1, input.shape[-1])
    padded_rows = rows.repeat(2, 1) if len(rows) == 1 else rows  # oneDNN is slower for one row than for two
    bias = None if bias is None else bias.bfloat16()
    output = torch.ops.mkldnn._linear_pointwise.default(padded_rows, packed_weight, bias, "none", [], "")
    return output[: len(rows)].view(*input.shape[:-1], output.shape[-1]).to(_get_output_dtype(input, packed_weight))
