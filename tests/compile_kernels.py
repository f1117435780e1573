"""Compiles the kernels for a GPU that need not be present, with the launch configurations that the product selects.

Usage: python -m tests.compile_kernels CAPABILITY, without TRITON_INTERPRET. Prints one JSON object for each variant.
"""

import json
import sys
from unittest.mock import Mock, patch

import numpy as np
import torch
import triton
from triton.backends.compiler import GPUTarget

from benchmarks.workload import create_random_model
from hf_tts.engine.backends.local.fused_decoder import FusedDecoder
from hf_tts.kernels import experts_triton, launch_triton, recurrent_triton
from hf_tts.kernels.attention import AttentionMetadata
from hf_tts.kernels.attention_triton import attend, store_kv
from hf_tts.kernels.inputs_triton import expand_segments
from hf_tts.kernels.launch_triton import DeviceLimits
from hf_tts.kernels.sampling_triton import sample_tokens

DEVICE_LIMITS = {
    75: DeviceLimits(40, 64 << 10, False),  # T4
    80: DeviceLimits(108, 163 << 10, False),  # A100
    86: DeviceLimits(82, 99 << 10, False),  # RTX 3090
    90: DeviceLimits(132, 227 << 10, True),  # H100
}
# Heads, KV heads and head size of Gemma 3 1B, GLM-4 and Gemma 4's full layers, and whether the dtype is float32.
ATTENTION_SHAPES = [(4, 1, 256, False), (48, 2, 128, False), (32, 2, 128, True), (8, 2, 512, False)]


def build_metadata(num_queries, num_groups):
    shapes = (3, num_queries), (num_groups, 4), (4, 4096)
    return AttentionMetadata(*(torch.empty(shape, dtype=torch.int32) for shape in shapes))


def launch_all(dtype):
    """All tensors are on the meta device."""
    model = create_random_model("r1-distill-qwen-7b", "meta", dtype)
    model.config.num_hidden_layers = 2
    descriptors, vocab_size = torch.empty(2, 3, dtype=torch.int64), model.config.vocab_size
    for num_rows, max_group_size in [(8, 2), (64, 32), (128, 32), (512, 32), (4096, 4096)]:
        logits = torch.empty(num_rows, vocab_size, dtype=dtype) if max_group_size <= 32 else None
        inputs = torch.empty(num_rows, dtype=torch.int32), build_metadata(num_rows, 4), max_group_size, descriptors
        FusedDecoder(model, pdl=True)(*inputs, logits)
    for num_heads, num_kv_heads, dim, is_float32 in ATTENTION_SHAPES:
        for num_rows in (32, 1024):
            query = torch.empty(num_rows, num_heads, dim, dtype=torch.float32 if is_float32 else dtype)
            metadata, key = build_metadata(num_rows, 1), query[:, :num_kv_heads]
            store_kv(key, key, descriptors[0], metadata.queries[0])
            attend(query, descriptors[0], metadata, num_rows, num_kv_heads=num_kv_heads, scale=0.1, window=512)
    weights, offsets = torch.empty(32, 5760, 2880, dtype=dtype), torch.empty(33, dtype=torch.int64)
    for num_rows in (32, 4096):
        experts_triton.apply_grouped_linear(torch.empty(num_rows, 2880, dtype=dtype), weights.mT, offsets)
    addresses, heads = torch.empty(8, 2, dtype=torch.int64), torch.empty(8, 32, 128)
    recurrent_triton.apply_delta_rule(addresses, heads, heads, heads, heads[..., 0], heads[..., 0])
    for is_scatter in (False, True):
        recurrent_triton.copy_rows(addresses, heads.to(dtype), is_scatter=is_scatter)
    table = torch.empty(4, 64, dtype=torch.int32)
    sizes = {"num_queries": 8, "segments_offset": 64, "num_segments": 2, "max_length": 64}
    expand_segments(table[0], table.double(), table, table, **sizes)
    logits, banned = torch.empty(8, vocab_size, dtype=dtype), torch.empty(1, vocab_size, dtype=torch.bool)
    for scores in (logits, logits.float()):
        sample_tokens(logits, scores, banned, np.zeros((8, 7)))


def main(capability):
    driver = Mock(get_current_target=lambda: GPUTarget("cuda", capability, 32), get_current_device=lambda: 0)
    triton.runtime.driver.set_active(driver)
    run, hashes = triton.JITFunction.run, set()

    def compile_without_launch(function, *args, warmup, **kwargs):
        kernel = run(function, *args, warmup=True, **kwargs)
        if kernel.hash not in hashes:
            hashes.add(kernel.hash)
            report = {
                "name": kernel.name,
                "shared_memory": kernel.metadata.shared,
                "is_pipelined": "cp.async.cg" in kernel.asm["ptx"],  # asynchronous copies of 16 bytes
                "constants": {name: value for name, value in kwargs.items() if name != "grid"},
            }
            print(json.dumps(report), flush=True)

    with (
        patch.object(triton.JITFunction, "run", compile_without_launch),
        patch.object(launch_triton, "INTERPRETER_LIMITS", DEVICE_LIMITS[capability]),
        torch.device("meta"),
    ):
        launch_all(torch.bfloat16 if capability >= 80 else torch.float16)


if __name__ == "__main__":
    main(int(sys.argv[1]))
