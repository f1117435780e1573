"""The CPU benchmarks, in bf16. Name some sections, or none for all of them."""

import argparse
import resource
import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from unittest.mock import patch

import torch
from transformers import AutoModelForCausalLM, BitsAndBytesConfig

from benchmarks import peers
from benchmarks.suite import Suite, exclude_contenders
from benchmarks.timing import compare, describe_machine, get_weight_bytes, measure_bandwidth, measure_seconds
from benchmarks.workload import UNIFORM, create_questions, create_random_model
from hf_tts import BudgetForcing, BudgetForcingLogitsProcessor, EngineOptions, Sage, sweep
from hf_tts.engine.backends.local.cpu_linear import CpuLinears
from hf_tts.engine.backends.local.kv_cache import KVCache
from hf_tts.engine.backends.local.model_copy import copy_model
from hf_tts.kernels.attention_bmm import cpu_supports_bf16_matmul

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


@contextmanager
def record_kv_sizes() -> Iterator[list[int]]:
    """Collects the sizes that the KV cache grows to, in tokens."""
    sizes, reserve = [0], KVCache.reserve
    with patch.object(KVCache, "reserve", lambda cache, *args: reserve(cache, *args) or sizes.append(cache.num_slots)):
        yield sizes


def benchmark_linear(suite: Suite) -> None:
    """Milliseconds for all of the model's linear layers, which are most of a step."""
    model_copy = copy_model(suite.model)
    CpuLinears(None).apply(model_copy)
    print("\nLinear layers, in ms")
    for num_rows in (1, 2, 4, 8, 16, 64, 256):
        line = f"  {num_rows:3} rows: hf_tts {measure_linear_layers(model_copy, num_rows) * 1000:7.1f}"
        if num_rows <= 16:  # PyTorch can take minutes for more
            line += f", PyTorch {measure_linear_layers(suite.model, num_rows) * 1000:7.1f}"
        print(line, flush=True)


@torch.inference_mode()
def measure_linear_layers(model: torch.nn.Module, num_rows: int) -> float:
    layers = [module for module in model.modules() if isinstance(module, torch.nn.Linear)]
    inputs = {layer.in_features: torch.randn(num_rows, layer.in_features, dtype=layer.weight.dtype) for layer in layers}
    return min(measure_seconds(lambda: [layer(inputs[layer.in_features]) for layer in layers])[0] for _ in range(2))


def benchmark_search(suite: Suite) -> None:
    for context in (256, 2048):
        contenders = suite.get_search_contenders([context], 4, **{"no_look-ahead": EngineOptions(look_ahead=False)})
        slow_contenders = ["hf_tts, no look-ahead", "repeated generate_batch"]
        with record_kv_sizes() as sizes:
            seconds = compare(f"SAGE(2,1), one prompt of {context} tokens, 4 steps", contenders, once=slow_contenders)
        [result] = suite.last_results
        hf_tts_seconds = (
            seconds["hf_tts"] - measure_seconds(partial(suite.run, [context], BudgetForcing(max_thinking_tokens=0)))[0]
        )
        padded_seconds = (
            seconds["padded rows"]
            - measure_seconds(partial(peers.generate_plain, suite.model, suite.encode_inputs([context]), 1))[0]
        )
        print(f"  without the prefill, {padded_seconds / hf_tts_seconds:.2f}x the padded rows")
        print(f"  {len(peers.get_rounds(result))} rounds, {result.best.thinking_tokens} chain tokens")
        print(f"  KV memory: {max(sizes) / (context + len(result.best.token_ids)):.2f}x one plain sequence")
    with record_kv_sizes() as sizes:
        [result] = suite.run([6144], Sage(max_steps=3))
    print(f"  KV memory at 6144 tokens: {max(sizes) / (6144 + len(result.best.token_ids)):.2f}x one plain sequence")


def benchmark_batch_search(suite: Suite) -> None:
    """The padded peer takes the prompts one by one: a batch of them would wait for the longest of all their steps."""
    contenders = exclude_contenders(suite.get_search_contenders([2048] * 16, 2, peer_batch=1), "repeated", "one plain")
    compare("SAGE(2,1), 16 prompts of 2048 tokens, 2 steps", contenders, repeats=1)


def benchmark_budget(suite: Suite) -> None:
    seconds = compare(
        "Budget forcing, one prompt of 256 tokens, 128 more",
        exclude_contenders(suite.get_budget_contenders([256], 128), "static"),
        repeats=2,
    )
    utilization = get_weight_bytes(suite.model) * 128 / seconds["hf_tts.generate"] / measure_bandwidth("cpu")
    print(f"  hf_tts.generate reads the weights at {utilization:.0%} of the measured memory bandwidth")
    prompt_lengths = [round(32 * 32 ** (n / 15)) for n in range(16)]
    compare(
        "Budget forcing, 16 prompts of 32 to 1024 tokens, 64 more",
        exclude_contenders(suite.get_budget_contenders(prompt_lengths, 64), "static", "stop"),
        repeats=1,
    )


def benchmark_processor(suite: Suite) -> None:
    """Timed inside the call, since a difference of one percent between two runs is noise."""
    print("\nThe processor's share of generate")
    for lengths in ([256], [2048], [64] * 16):
        budget, durations = (
            BudgetForcingLogitsProcessor(suite.tokenizer, min_thinking_tokens=40, max_thinking_tokens=40),
            [],
        )

        def time_processor(
            ids: torch.Tensor, scores: torch.Tensor, budget: object = budget, durations: list[float] = durations
        ) -> torch.Tensor:
            seconds, scores = measure_seconds(lambda: budget(ids, scores))
            durations.append(seconds)
            return scores

        inputs, start = suite.encode_inputs(lengths), time.perf_counter()
        peers.generate_plain(suite.model, inputs, 64, logits_processor=[time_processor])
        share = sum(durations) / (time.perf_counter() - start - sum(durations))
        print(f"  {len(lengths)} x {lengths[0]} tokens: {share:.1%}")


def benchmark_shared_sweep(suite: Suite) -> None:
    """The thought with six Waits has 2,048 tokens. As in s1's curve, those with two and four have 72% and 91%."""
    start, end_token_id = 64, suite.tokenizer.convert_tokens_to_ids("</think>")
    stop_positions = {start + offset for offset in (1100, 1300, 1483, 1700, 1863, 1960, 2048)}

    def script_end_of_thinking(ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        scores[:, [suite.tokenizer.eos_token_id, end_token_id]] = -torch.inf
        scores[:, end_token_id] = 1e30 if ids.shape[1] in stop_positions else -torch.inf
        return scores

    methods = [BudgetForcing(max_thinking_tokens=2048 // n) for n in (16, 8, 4, 2)] + [
        BudgetForcing(num_waits=n) for n in (2, 4, 6)
    ]

    def run_sweeps(*groups: list[BudgetForcing]) -> int:
        options = {"seed": 0, "max_answer_tokens": 32, "logits_processor": [script_end_of_thinking]} | UNIFORM
        rows = [sweep(suite.model, suite.tokenizer, create_questions([start]), group, **options)[0] for group in groups]
        return sum(len(result.best.token_ids) for row in rows for result in row)

    compare(
        "s1's seven budgets",
        {"one sweep": lambda: run_sweeps(methods), "seven runs": lambda: run_sweeps(*([m] for m in methods))},
        repeats=1,
    )


def benchmark_packing(suite: Suite) -> None:
    if not cpu_supports_bf16_matmul():
        print("\nNo weights are prepacked on this CPU, which lacks AVX-512 bf16")
        return
    contenders = suite.get_search_contenders([256], 3, nothing_packed=EngineOptions(max_packed_bytes=0))
    compare(
        "SAGE(2,1), one prompt of 256 tokens, 3 steps",
        exclude_contenders(contenders, "repeated", "one plain"),
        repeats=2,
    )


def benchmark_four_bit(suite: Suite) -> None:
    quantization = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype="bfloat16")
    model = AutoModelForCausalLM.from_pretrained(
        suite.model.name_or_path, quantization_config=quantization, dtype=torch.bfloat16
    )
    contenders = Suite(model, suite.engine, suite.seed).get_search_contenders(
        [700], 4, rows=EngineOptions(executor="rows")
    )
    compare(
        "SAGE(2,1) with 4-bit weights, one prompt of 700 tokens, 4 steps",
        exclude_contenders(contenders, "repeated"),
        repeats=1,
    )


def benchmark_growth(suite: Suite) -> None:
    """On a two-layer model, where any superlinear cost of the engine would dominate."""
    toy = Suite(create_random_model("toy", "cpu"), suite.engine, suite.seed)
    print("\nGrowth: SAGE(2,1) on a toy model")
    for lengths in ([256] * 16, [256] * 160, [3000], [30000]):
        with record_kv_sizes() as sizes:
            seconds, results = measure_seconds(lambda lengths=lengths: toy.run(lengths, Sage(max_steps=2)))
        tokens = sum(result.generated_tokens for result in results)
        print(
            f"  {len(lengths):3} x {lengths[0]:5} tokens: {seconds:6.2f} s, {tokens:6} sampled, KV peak {max(sizes):6}"
        )


SECTIONS = {
    "linear": benchmark_linear,
    "search": benchmark_search,
    "budget": benchmark_budget,
    "processor": benchmark_processor,
    "shared_sweep": benchmark_shared_sweep,
    "packing": benchmark_packing,
    "four_bit": benchmark_four_bit,
    "growth": benchmark_growth,
    "batch_search": benchmark_batch_search,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sections", nargs="*", metavar="SECTION", help=", ".join(SECTIONS))
    parser.add_argument("--seed", type=int, default=1, help="another seed gives other step lengths")
    parser.add_argument("--model", default=MODEL)
    args = parser.parse_args()
    sections = [SECTIONS[name] for name in args.sections or SECTIONS]
    describe_machine()
    suite = Suite(AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.bfloat16), EngineOptions(), args.seed)
    first, second = (measure_seconds(lambda: suite.run([16], Sage(max_thinking_tokens=4)))[0] for _ in range(2))
    print(f"start-up: {first - second:.1f} s")
    for section in sections:
        section(suite)
    print(f"\npeak memory, peers included: {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20:.1f} GiB")


if __name__ == "__main__":
    main()
