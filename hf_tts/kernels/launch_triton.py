"""What the Triton kernels share: the device's limits, programmatic dependent launch, and access to the KV cache.

With programmatic dependent launch (`PDL`), a kernel starts before its predecessors end. Until it calls `gdc_wait`, it
must write nothing, and read only what was written before the last ordinary launch: weights, metadata and descriptors.
"""

from functools import cache
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait


class DeviceLimits(NamedTuple):
    num_sms: int  # streaming multiprocessors
    shared_memory: int  # bytes for one program
    supports_pdl: bool


INTERPRETER_LIMITS = DeviceLimits(num_sms=8, shared_memory=227 << 10, supports_pdl=False)


@cache
def get_device_limits(device: torch.device) -> DeviceLimits:
    if device.type != "cuda":
        return INTERPRETER_LIMITS
    properties = torch.cuda.get_device_properties(device)
    return DeviceLimits(
        properties.multi_processor_count, properties.shared_memory_per_block_optin, properties.major >= 9
    )


def get_pdl_options(pdl: bool) -> dict[str, bool]:
    return {"PDL": True, "launch_pdl": True} if pdl else {"PDL": False}


def ceil_div(dividend: int, divisor: int) -> int:
    """`triton.cdiv` without its wrapper, which costs microseconds on every launch."""
    return -(-dividend // divisor)


def next_power_of_2(value: int) -> int:
    return 1 << (value - 1).bit_length()


@triton.jit
def wait_for_previous_kernel(PDL: tl.constexpr) -> None:
    if PDL:
        gdc_launch_dependents()
        gdc_wait()


@triton.jit
def load_cache_descriptor(descriptor: tl.tensor, DTYPE: tl.constexpr) -> tuple:
    """A layer's key and value pointers, which must be 16-byte aligned, and its number of slots.

    Kernels load these at run time, so a CUDA graph stays valid when the cache is reallocated.
    """
    keys = tl.multiple_of(tl.load(descriptor).to(tl.pointer_type(DTYPE)), 16)
    values = tl.multiple_of(tl.load(descriptor + 1).to(tl.pointer_type(DTYPE)), 16)
    return keys, values, tl.load(descriptor + 2)
