"""Reads and writes recurrent states through a table of addresses, so a CUDA graph serves any sequences."""

import math

import torch
import triton
import triton.language as tl

from hf_tts.kernels.launch_triton import ceil_div, next_power_of_2

_COPY_BLOCK_SIZE = 2048
_VALUE_BLOCK_SIZE = 32


class AddressedStateRows:
    """See `recurrent.StateRows`.

    Args:
        addresses: int64 `(rows, 2)`, with any row stride: each row's contiguous source and destination. A padding row
            has zeros, reads zeros and writes nothing.
    """

    def __init__(self, addresses: torch.Tensor, shape: tuple[int, ...], dtype: torch.dtype) -> None:
        self._addresses, self._shape, self._dtype = addresses, shape, dtype

    def gather(self) -> torch.Tensor:
        states = self._addresses.new_empty(len(self._addresses), *self._shape, dtype=self._dtype)
        copy_rows(self._addresses, states, is_scatter=False)
        return states

    def scatter(self, states: torch.Tensor) -> None:
        copy_rows(self._addresses, states.to(self._dtype).contiguous(), is_scatter=True)

    def apply_delta_rule(
        self, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, decay: torch.Tensor, beta: torch.Tensor
    ) -> torch.Tensor:
        return apply_delta_rule(self._addresses, *(tensor.contiguous() for tensor in (query, key, value, decay, beta)))


def copy_rows(addresses: torch.Tensor, states: torch.Tensor, *, is_scatter: bool) -> None:
    size = math.prod(states.shape[1:])
    grid = len(states), ceil_div(size, _COPY_BLOCK_SIZE)
    copy_rows_kernel[grid](addresses, addresses.stride(0), states, size, is_scatter, _COPY_BLOCK_SIZE)


def apply_delta_rule(
    addresses: torch.Tensor,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    decay: torch.Tensor,
    beta: torch.Tensor,
) -> torch.Tensor:
    (num_rows, num_heads, value_dim), key_dim, output = value.shape, key.shape[2], torch.empty_like(value)
    grid = num_rows, num_heads, ceil_div(value_dim, _VALUE_BLOCK_SIZE)
    sizes = num_heads, key_dim, value_dim, next_power_of_2(key_dim), _VALUE_BLOCK_SIZE
    delta_rule_kernel[grid](addresses, addresses.stride(0), query, key, value, decay, beta, output, *sizes)
    return output


@triton.jit
def copy_rows_kernel(
    addresses: tl.tensor,
    address_stride: int,
    states: tl.tensor,
    SIZE: tl.constexpr,
    IS_SCATTER: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    offsets = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    in_bounds, batched = offsets < SIZE, states + row * SIZE + offsets
    if IS_SCATTER:
        address = tl.load(addresses + row * address_stride + 1)
        destination = address.to(tl.pointer_type(states.dtype.element_ty))
        tl.store(destination + offsets, tl.load(batched, in_bounds), offsets < tl.where(address != 0, SIZE, 0))
    else:
        address = tl.load(addresses + row * address_stride)
        source = address.to(tl.pointer_type(states.dtype.element_ty))
        tl.store(batched, tl.load(source + offsets, offsets < tl.where(address != 0, SIZE, 0), 0.0), in_bounds)


@triton.jit
def delta_rule_kernel(
    addresses: tl.tensor,
    address_stride: int,
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    decays: tl.tensor,
    betas: tl.tensor,
    outputs: tl.tensor,
    NUM_HEADS: tl.constexpr,
    KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    KEY_BLOCK: tl.constexpr,
    VALUE_BLOCK: tl.constexpr,
) -> None:
    """A program owns some columns of one head's state, which depend on no other column."""
    row, head = tl.program_id(0), tl.program_id(1)
    index = row * NUM_HEADS + head
    key_dims, value_dims = tl.arange(0, KEY_BLOCK), tl.program_id(2) * VALUE_BLOCK + tl.arange(0, VALUE_BLOCK)
    key_mask, value_mask = key_dims < KEY_DIM, value_dims < VALUE_DIM
    query = tl.load(queries + index * KEY_DIM + key_dims, key_mask, 0.0)[:, None]
    key = tl.load(keys + index * KEY_DIM + key_dims, key_mask, 0.0)[:, None]
    value = tl.load(values + index * VALUE_DIM + value_dims, value_mask, 0.0)

    address = tl.load(addresses + row * address_stride)
    source = tl.multiple_of(address.to(tl.pointer_type(tl.float32)), 16)
    destination = tl.multiple_of(tl.load(addresses + row * address_stride + 1).to(tl.pointer_type(tl.float32)), 16)
    offsets = (head * KEY_DIM + key_dims[:, None]) * VALUE_DIM + value_dims[None, :]
    mask = (key_dims[:, None] < tl.where(address != 0, KEY_DIM, 0)) & value_mask[None, :]
    state = tl.load(source + offsets, mask, 0.0) * tl.load(decays + index)
    state += key * (tl.load(betas + index) * (value - tl.sum(state * key, 0)))[None, :]
    tl.store(destination + offsets, state, mask)
    tl.store(outputs + index * VALUE_DIM + value_dims, tl.sum(state * query, 0), value_mask)
