"""Compares hf_tts on a vLLM server with direct requests to the same server.

.ci/install-vllm /tmp/vllm && .ci/serve-vllm /tmp/vllm 8000 &
python -m benchmarks.vllm_server http://127.0.0.1:8000
"""

import argparse
import itertools
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from typing import Any

from transformers import AutoTokenizer

from benchmarks.timing import compare, describe_machine, measure_seconds
from hf_tts import BudgetForcing, Sage, ThinkingFormat, VLLMServer, generate, sweep
from hf_tts.thinking.delimiters import Delimiters
from hf_tts.thinking.records import SearchTree

QUESTION = "A school has {} students in {} classes. Explain step by step how to plan a trip for them, and its cost."
PLAIN_SAMPLING = {"top_k": 0, "top_p": 1.0, "min_p": 0.0, "repetition_penalty": 1.0}


class Benchmark:
    def __init__(self, args: argparse.Namespace) -> None:
        self.args, self.server = args, VLLMServer(args.url)
        self.client, self.tokenizer = self.server.open_client(), AutoTokenizer.from_pretrained(self.server.name_or_path)
        self.delimiters = Delimiters(self.tokenizer, ThinkingFormat.from_tokenizer(self.tokenizer, default="plain"))
        self.settings = {"format": self.delimiters.format, "seed": 0, "progress": False, "repetition_penalty": 1.0}
        self.server.get_model_info(self.tokenizer)

    def create_prompts(self, count: int) -> list[list[int]]:
        """They are sent once, so that every contender finds them in the server's prefix cache."""
        prompts = [self.delimiters.encode_prompt(QUESTION.format(100 + 7 * i, 3 + i)) for i in range(count)]
        self.request_lengths(prompts, [1] * count)
        return prompts

    def request_token_ids(self, prompt_ids: list[int], **fields: Any) -> list[int]:
        body = {"model": self.server.served_name, "prompt": prompt_ids, "return_token_ids": True} | PLAIN_SAMPLING
        return self.client.request_json("completions", body | fields)["choices"][0]["token_ids"]

    def request_lengths(self, prompts: list[list[int]], lengths: list[int]) -> int:
        """Concurrent greedy requests, with neither streaming nor log-probabilities."""

        def count_tokens(prompt_ids: list[int], length: int) -> int:
            return len(self.request_token_ids(prompt_ids, max_tokens=length, temperature=0, ignore_eos=True))

        return sum(map_concurrently(count_tokens, prompts, lengths))

    def compare_budget_forcing(self) -> None:
        prompts = self.create_prompts(32)
        method = BudgetForcing(max_thinking_tokens=self.args.thinking_tokens, num_waits=2)
        completions = []

        def run_budget_forcing() -> int:
            options = self.settings | {"max_answer_tokens": 16, "do_sample": False}
            completions[:] = [each.best for each in generate(self.server, self.tokenizer, prompts, method, **options)]
            return sum(len(each.token_ids) for each in completions)

        contenders = {
            "hf_tts": run_budget_forcing,
            "plain requests of the same lengths": lambda: self.request_lengths(
                prompts, [len(each.token_ids) for each in completions]
            ),
        }
        compare(f"{method.label}, 32 prompts (target 0.90x)", contenders, self.args.repeats)
        num_tokens, num_forced = sum(len(c.token_ids) for c in completions), sum(sum(c.forced) for c in completions)
        print(f"  {num_tokens} tokens, {num_forced} of them forced; {sum(c.num_waits for c in completions)} Waits")

    def compare_sage(self) -> None:
        """The direct loop replays each search's step lengths and choices, so both do the same useful work."""
        prompts = self.create_prompts(self.args.sage_prompts)
        method, trees = Sage(width=2, max_steps=4, max_step_tokens=128, temperature=0.6), []

        def run_sage() -> int:
            options = self.settings | PLAIN_SAMPLING | {"max_answer_tokens": 1}
            trees[:] = [result.tree for result in generate(self.server, self.tokenizer, prompts, method, **options)]
            return sum(node.num_tokens for tree in trees for node in tree.nodes)

        contenders = {
            "hf_tts": run_sage,
            "direct step-by-step loop": lambda: sum(map_concurrently(self.replay_search, prompts, trees)),
        }
        compare(f"{method.label}, {len(prompts)} prompts (target 1.00x)", contenders, self.args.repeats)

    def replay_search(self, prompt_ids: list[int], tree: SearchTree) -> int:
        """Each round requests all its candidates at once, with log-probabilities, and waits for them."""
        chains: dict[int | None, list[int]] = {None: prompt_ids}

        def request_step(index: int) -> None:
            node = tree.nodes[index]
            fields = {"max_tokens": node.num_tokens, "temperature": 0.6, "logprobs": 0, "ignore_eos": True}
            chains[index] = chains[node.parent] + self.request_token_ids(chains[node.parent], **fields)

        for _, indices in itertools.groupby(range(len(tree.nodes)), key=lambda index: tree.nodes[index].depth):
            map_concurrently(request_step, list(indices))
        self.request_token_ids([*chains[tree.winning_path[-1]], *self.delimiters.end_ids], max_tokens=1, temperature=0)
        return sum(node.num_tokens for node in tree.nodes)

    def compare_curve(self) -> None:
        """s1's curve: five caps, each twice the previous one, and two and four Waits under the largest."""
        prompts, max_cap = self.create_prompts(self.args.curve_prompts), self.args.curve_tokens
        methods = [BudgetForcing(max_thinking_tokens=max_cap >> shift) for shift in (4, 3, 2, 1, 0)]
        methods += [BudgetForcing(max_thinking_tokens=max_cap, num_waits=count) for count in (2, 4)]
        options = self.settings | {"max_answer_tokens": 8, "do_sample": False}
        seconds, rows = measure_seconds(lambda: sweep(self.server, self.tokenizer, prompts, methods, **options))
        lengths = [[len(result.best.token_ids) for result in results] for results in zip(*rows)]
        plain_seconds, _ = measure_seconds(lambda: [self.request_lengths(prompts, each) for each in lengths])
        print(f"\ns1's seven-point curve, up to {max_cap} thinking tokens, {len(prompts)} prompts (target 3x)")
        print(f"  one sweep {seconds:.1f} s, seven plain runs {plain_seconds:.1f} s: {plain_seconds / seconds:.2f}x")


def map_concurrently(function: Callable[..., Any], *arguments: list[Any]) -> list[Any]:
    with ThreadPoolExecutor(len(arguments[0])) as executor:
        return list(executor.map(function, *arguments))


def main() -> None:
    cases = ("budget_forcing", "sage", "curve")
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("url")
    parser.add_argument("--cases", nargs="+", choices=cases, default=cases)
    parser.add_argument("--repeats", type=int, default=1)
    parser.add_argument("--thinking-tokens", type=int, default=128)
    parser.add_argument("--sage-prompts", type=int, default=1)
    parser.add_argument("--curve-prompts", type=int, default=2)
    parser.add_argument("--curve-tokens", type=int, default=256)
    args = parser.parse_args()
    describe_machine()
    benchmark = Benchmark(args)
    with closing(benchmark.client):
        for case in args.cases:
            getattr(benchmark, f"compare_{case}")()


if __name__ == "__main__":
    main()
