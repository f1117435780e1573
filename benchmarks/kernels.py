"""Times the Triton kernels on a GPU: a captured decode step, a prefill, and sampling. The weights are random."""

import argparse
import time
from collections.abc import Callable
from functools import partial
from itertools import pairwise
from statistics import median

import numpy as np
import torch
from transformers import PreTrainedModel

from benchmarks.workload import SHAPES, create_random_model
from hf_tts.engine.backends.local.fused_decoder import FusedDecoder
from hf_tts.kernels.attention import AttentionMetadata
from hf_tts.kernels.sampling_triton import sample_tokens

# Each case is a number of groups, the queries in each, and the context length that they share.
DECODE_CASES = [(1, 1, 512), (1, 16, 4096), (1, 32, 4096), (64, 1, 512), (128, 1, 512), (64, 4, 512)]
PREFILL_CASES = [(1, 512), (16, 512), (2, 4096)]  # prompts, and the tokens in each
SAMPLING_PARAMS = {  # temperature, top_k, top_p, min_p
    "greedy": (0, 0, 1, 0),
    "temperature": (0.6, 0, 1, 0),
    "top-p": (0.6, 0, 0.95, 0),
    "top-k and top-p": (0.6, 20, 0.95, 0),
}


def build_metadata(num_groups: int, group_size: int, context_length: int) -> AttentionMetadata:
    """Each group is a sequence of `context_length` tokens, of which the last `group_size` are queries."""
    group = torch.arange(num_groups)
    indices = torch.arange(num_groups * context_length)
    own_columns = indices.view(num_groups, -1)[:, -group_size:].flatten()
    query_start = indices // context_length * group_size
    sizes = [torch.full_like(group, size) for size in (group_size, context_length)]
    tables = (
        torch.stack([own_columns + 1, own_columns % context_length, own_columns]),
        torch.stack([group * group_size, sizes[0], group * context_length, sizes[1]], 1),
        torch.stack([indices + 1, indices % context_length, query_start, query_start + group_size]),
    )
    return AttentionMetadata(*(table.to("cuda", torch.int32) for table in tables))


def measure_ms(function: Callable[[], object], repeats: int = 9) -> float:
    """The median device time of a call, after a warm-up."""
    events = [torch.cuda.Event(enable_timing=True) for _ in range(repeats + 1)]
    for event in events:
        function()
        event.record()
    torch.cuda.synchronize()
    return median(start.elapsed_time(end) for start, end in pairwise(events))


def measure_graph_ms(function: Callable[[], object]) -> float:
    function()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        function()
    return measure_ms(graph.replay)


def build_step(
    model: PreTrainedModel, num_groups: int, group_size: int, context_length: int, *, is_prefill: bool = False
) -> Callable[[], None]:
    """One forward pass of the fused decoder, over a cache of random keys and values."""
    config, num_slots, num_rows = model.config, num_groups * context_length + 1, num_groups * group_size
    shape = config.num_hidden_layers, 2, config.num_key_value_heads, num_slots, config.head_dim
    cache = torch.randn(shape, dtype=model.dtype, device="cuda")
    descriptors = torch.tensor([(keys.data_ptr(), values.data_ptr(), num_slots) for keys, values in cache]).cuda()
    token_ids = torch.randint(config.vocab_size, (num_rows,), dtype=torch.int32, device="cuda")
    logits = None if is_prefill else cache.new_empty(num_rows, config.vocab_size)
    decoder, metadata = FusedDecoder(model, pdl=True), build_metadata(num_groups, group_size, context_length)
    return lambda keep_alive=cache: decoder(token_ids, metadata, group_size, descriptors, logits)


def build_sampling_call(logits: torch.Tensor, params: tuple[float, ...]) -> Callable[[], torch.Tensor]:
    metadata = np.array([(row, 0, *params, (row + 0.5) / len(logits)) for row in range(len(logits))])
    return partial(sample_tokens, logits, logits, torch.zeros_like(logits[:1], dtype=torch.bool), metadata)


def benchmark_first_call(model: PreTrainedModel) -> float:
    """Seconds for a first prefill, decode step and sample. They include compilation if Triton's cache is empty."""
    logits = torch.randn(8, model.config.vocab_size, dtype=model.dtype, device="cuda")
    calls = [build_step(model, 1, 512, 512, is_prefill=True), build_step(model, 1, 8, 512)]
    start = time.perf_counter()
    for call in [*calls, build_sampling_call(logits, SAMPLING_PARAMS["top-p"])]:
        call()
    torch.cuda.synchronize()
    seconds = time.perf_counter() - start
    print(f"First prefill, decode step and sample: {seconds:.1f} s", flush=True)
    return seconds


def benchmark_decode(model: PreTrainedModel) -> dict[tuple[int, int, int], float]:
    """Milliseconds for one graph replay, without sampling, for each of `DECODE_CASES`."""
    results = {}
    for case in DECODE_CASES:
        results[case] = measure_graph_ms(build_step(model, *case))
        print("Decode, {} x {} rows at {} tokens: {:.2f} ms".format(*case, results[case]), flush=True)
    return results


def benchmark_prefill(model: PreTrainedModel) -> dict[tuple[int, int], float]:
    """TFLOP/s of the layers' matrix products, over the time of the whole eager call, for each of `PREFILL_CASES`."""
    *layers, last_layer = model.model.layers
    attention = last_layer.self_attn  # a prefill ends after these three projections
    modules = torch.nn.ModuleList([*layers, attention.q_proj, attention.k_proj, attention.v_proj])
    flops_per_token, results = 2 * sum(parameter.numel() for parameter in modules.parameters()), {}
    for count, length in PREFILL_CASES:
        ms = measure_ms(build_step(model, count, length, length, is_prefill=True), repeats=5)
        results[count, length] = flops_per_token * count * length / ms / 1e9
        print(f"Prefill, {count} x {length} tokens: {ms:.1f} ms, {results[count, length]:.0f} TFLOP/s", flush=True)
    return results


def benchmark_sampling(vocab_size: int) -> dict[tuple[int, str, str], float]:
    """Microseconds of device time, including the copy of the metadata, by row count, distribution and parameters."""
    results = {}
    for num_rows in (1, 16, 256):
        noise = torch.randn(num_rows, vocab_size, device="cuda")
        # A language model's distribution is roughly a power law. With random weights, its logits are normal.
        for distribution, logits in {"peaked": -1.5 * (noise.argsort() + 1).log(), "flat": noise}.items():
            for name, params in SAMPLING_PARAMS.items():
                call = build_sampling_call(logits.bfloat16(), params)
                results[num_rows, distribution, name] = 1e3 * _measure_queued_ms(call)
            times = ", ".join(f"{name} {results[num_rows, distribution, name]:.0f} µs" for name in SAMPLING_PARAMS)
            print(f"Sampling, {num_rows} rows, {distribution}: {times}", flush=True)
    return results


def _measure_queued_ms(function: Callable[[], object]) -> float:
    """Queues the calls behind a busy kernel, as they are behind a decode step, so that host time is left out."""
    function()
    torch.cuda._sleep(20_000_000)
    return measure_ms(function)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shape", choices=SHAPES, default="r1-distill-qwen-1.5b")
    model = create_random_model(parser.parse_args().shape, "cuda")
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}")
    benchmark_first_call(model)
    benchmark_decode(model)
    benchmark_prefill(model)
    benchmark_sampling(model.config.vocab_size)


if __name__ == "__main__":
    main()
