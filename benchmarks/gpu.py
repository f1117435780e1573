"""The GPU benchmark, on random bf16 weights at a real model's shape, with default options. It needs no network.

Name some sections, or none for the default ones. `--shape toy` is a dry run, which also works on a CPU.
"""

import argparse
import logging
import os
import tempfile
from functools import partial
from pathlib import Path
from unittest.mock import patch

import numpy as np
import torch

from benchmarks import peers
from benchmarks.drafts import load_traces
from benchmarks.suite import Suite, exclude_contenders
from benchmarks.timing import compare, describe_machine, get_weight_bytes, measure_seconds
from benchmarks.workload import NUM_TAGS, SHAPES, create_random_model
from hf_tts import BudgetForcing, BudgetForcingLogitsProcessor, EngineOptions, Result, Sage
from hf_tts.engine.backends.local import sampler

NUM_TRACES = 2


class GpuBenchmark:
    def __init__(self, shape: str, device: str, traces: list[list[int]]) -> None:
        self.traces = traces
        self.suite = Suite(create_random_model(shape, device), EngineOptions())
        sizes = (32, 64, 3, 6) if shape == "toy" else (512, 4096, 64, 256)
        self.prompt_length, self.long_prompt_length, self.num_prompts, self.num_tokens = sizes
        self.method = BudgetForcing(min_thinking_tokens=self.num_tokens, max_thinking_tokens=self.num_tokens)

    def time_first_call(self) -> None:
        """`main` has emptied Triton's cache."""
        seconds, _ = measure_seconds(partial(self.suite.run, [self.prompt_length], self.method))
        print(f"\nThe first call, with an empty Triton cache: {seconds:.1f} s", flush=True)

    def time_one_prompt(self) -> None:
        suite, inputs = self.suite, self.suite.encode_inputs([self.prompt_length])
        budget = {"min_thinking_tokens": self.num_tokens, "max_thinking_tokens": self.num_tokens}
        processor = BudgetForcingLogitsProcessor(suite.tokenizer, **budget)
        static = partial(peers.generate_plain, suite.model, inputs, self.num_tokens, cache_implementation="static")
        contenders = suite.get_budget_contenders([self.prompt_length], self.num_tokens)
        contenders = {name: contenders[name] for name in ("hf_tts.generate", "custom_generate")} | {
            "static cache and compile": static,
            "the same with the processor": partial(static, logits_processor=[processor]),
        }
        seconds = compare(f"One prompt of {self.prompt_length} tokens", contenders, repeats=5, warm_up=True)
        if {"static cache and compile", "the same with the processor"} <= seconds.keys():
            cost = seconds["the same with the processor"] / seconds["static cache and compile"] - 1
            print(f"  the processor costs {cost:.1%}")
        bytes_per_second = get_weight_bytes(suite.model) * self.num_tokens / seconds["hf_tts.generate"]
        print(f"  hf_tts.generate reads the weights at {bytes_per_second / 1e12:.2f} TB/s, prefill included")

    def time_batches(self) -> None:
        """SAGE counts the tokens of the returned chains."""
        lengths = [self.prompt_length] * self.num_prompts
        contenders = {
            f"{self.num_prompts} prompts": (lengths, self.method),
            f"SAGE(2,1), one prompt of {self.long_prompt_length}": ([self.long_prompt_length], Sage(max_steps=12)),
            f"SAGE(2,1), {self.num_prompts} prompts": (lengths, Sage(max_steps=3)),
        }
        for name, work in contenders.items():
            compare(name, {"hf_tts.generate": partial(self.suite.count_thinking_tokens, *work)}, warm_up=True)

    def time_replay(self) -> None:
        """The model samples real traces: its distribution is uniform, and each position's random number is chosen."""
        suite, vocab_size = self.suite, self.suite.model.config.vocab_size

        def replay(trace: list[int]) -> Result:
            token_ids = np.array(trace) % (vocab_size - NUM_TAGS) + NUM_TAGS
            uniforms = np.pad((token_ids - 1.5) / (vocab_size - 2), (0, 64), "edge")  # two tags are banned
            method = BudgetForcing(min_thinking_tokens=len(trace), max_thinking_tokens=len(trace))
            with patch.object(sampler, "get_uniform", lambda _, positions: uniforms[positions]):
                [result] = suite.run([64], method)
            assert result.best.token_ids[: len(trace)] == token_ids.tolist()
            return result

        for trace in self.traces[:1]:
            replay(trace[:500])  # captures the graphs
            print("\nReplayed traces")
        for trace in self.traces:
            seconds, result = measure_seconds(partial(replay, trace))
            print(f"  {len(trace)} tokens: {len(trace) / seconds:.0f} tokens/s, {result.tokens_per_step:.2f} a step")

    def time_kernels(self) -> None:
        if (model := self.suite.model).device.type == "cuda":
            from benchmarks import kernels

            print()
            kernels.benchmark_decode(model)
            kernels.benchmark_prefill(model)
            kernels.benchmark_sampling(model.config.vocab_size)

    def time_slow_peers(self) -> None:
        """transformers' other ways, which take minutes."""
        suite, lengths = self.suite, [self.prompt_length] * self.num_prompts
        contenders = suite.get_budget_contenders(lengths, self.num_tokens // 2)
        compare(f"{len(lengths)} prompts", exclude_contenders(contenders, "static", "stop"), 1, warm_up=True)
        compare("SAGE(2,1), one prompt", suite.get_search_contenders([self.long_prompt_length], 2), 1, warm_up=True)


SECTIONS = ("first_call", "batches", "kernels", "one_prompt", "replay", "slow_peers")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sections", nargs="*", metavar="SECTION", help=", ".join(SECTIONS))
    parser.add_argument("--shape", choices=SHAPES, default="r1-distill-qwen-1.5b")
    parser.add_argument("--traces", type=Path, help="for `replay`, a file as `benchmarks.drafts` takes")
    parser.add_argument("--tokenizer", help="for the traces")
    args = parser.parse_args()
    traces = load_traces(args.traces, args.tokenizer, held_out=True)[:NUM_TRACES] if args.traces else []
    if not torch.cuda.is_available() and args.shape != "toy":
        parser.error("there is no GPU, so only --shape toy can run")
    logging.basicConfig(format="%(message)s")
    logging.getLogger("hf_tts").setLevel(logging.INFO)
    describe_machine()
    sections = args.sections or SECTIONS[:-1]
    with tempfile.TemporaryDirectory() as cache_directory:
        if "first_call" in sections:
            os.environ["TRITON_CACHE_DIR"] = cache_directory
        benchmark = GpuBenchmark(args.shape, "cuda" if torch.cuda.is_available() else "cpu", traces)
        for section in sections:
            getattr(benchmark, f"time_{section}")()


if __name__ == "__main__":
    main()
