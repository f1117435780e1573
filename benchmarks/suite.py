"""The comparisons that the CPU and the GPU benchmark share."""

from collections.abc import Callable
from typing import Any

from transformers import PreTrainedModel

from benchmarks import peers
from benchmarks.workload import UNIFORM, create_questions, create_tokenizer, encode, rank_at_random
from hf_tts import BudgetForcing, BudgetForcingLogitsProcessor, EngineOptions, Method, Result, Sage, generate

Contenders = dict[str, Callable[[], int]]


class Suite:
    def __init__(self, model: PreTrainedModel, engine: EngineOptions, seed: int = 1) -> None:
        self.model, self.tokenizer, self.engine, self.seed = model, create_tokenizer(model), engine, seed
        self.batcher = peers.Batcher(model)
        self.last_results: list[Result] = []  # the last search of ours

    def run(
        self, lengths: list[int], method: Method, engine: EngineOptions | None = None, **options: Any
    ) -> list[Result]:
        options = {
            "seed": self.seed,
            "max_answer_tokens": 1,
            "progress": False,
            "engine": engine or self.engine,
        } | options
        with rank_at_random():
            return generate(self.model, self.tokenizer, create_questions(lengths), method, **UNIFORM | options)

    def count_thinking_tokens(self, lengths: list[int], method: Method, engine: EngineOptions | None = None) -> int:
        return sum(result.best.thinking_tokens for result in self.run(lengths, method, engine))

    def encode_inputs(self, lengths: list[int]) -> peers.Inputs:
        return encode(self.tokenizer, create_questions(lengths), self.model.device)

    def encode_prompts(self, lengths: list[int]) -> list[list[int]]:
        return [ids[mask.bool()].tolist() for ids, mask in zip(*self.encode_inputs(lengths).values())]

    def get_search_contenders(
        self, lengths: list[int], steps: int, *, peer_batch: int | None = None, **engines: EngineOptions
    ) -> Contenders:
        """SAGE(2,1), counted in the tokens of the returned chains. Ours runs first, and the peers follow its trees."""
        last_results = self.last_results

        def count_chain_tokens(results: list[Result]) -> int:
            return sum(result.best.thinking_tokens for result in results)

        def run_ours() -> int:
            last_results[:] = self.run(lengths, Sage(max_steps=steps))
            return count_chain_tokens(last_results)

        def run_padded() -> int:
            inputs, size = self.encode_inputs(lengths), peer_batch or len(lengths)
            for start in range(0, len(lengths), size):
                batch = {name: tensor[start : start + size] for name, tensor in inputs.items()}
                peers.run_padded_sage(
                    self.model, batch, [peers.get_rounds(result) for result in last_results[start : start + size]]
                )
            return count_chain_tokens(last_results)

        def run_batched() -> int:
            self.batcher.run_sage(self.encode_prompts(lengths), [peers.get_rounds(result) for result in last_results])
            return count_chain_tokens(last_results)

        def create_variant(engine: EngineOptions) -> Callable[[], int]:
            return lambda: self.count_thinking_tokens(lengths, Sage(max_steps=steps), engine)

        return {
            "hf_tts": run_ours,
            **{f"hf_tts, {name.replace('_', ' ')}": create_variant(engine) for name, engine in engines.items()},
            "padded rows": run_padded,
            "repeated generate_batch": run_batched,
            "one plain sample": lambda: peers.generate_plain(self.model, self.encode_inputs(lengths), 64),
        }

    def get_budget_contenders(self, lengths: list[int], tokens: int) -> Contenders:
        """A thought of exactly `tokens` tokens for each prompt."""
        model, budget = self.model, {"min_thinking_tokens": tokens, "max_thinking_tokens": tokens}
        method, inputs = BudgetForcing(**budget), self.encode_inputs(lengths)
        processor = BudgetForcingLogitsProcessor(self.tokenizer, **budget)

        def run_bound() -> int:
            loop = method.bind(self.tokenizer, max_answer_tokens=1, engine=self.engine)
            model.generate(**inputs, custom_generate=loop, max_new_tokens=tokens + 8, **UNIFORM)
            return tokens * len(lengths)

        return {
            "hf_tts.generate": lambda: self.count_thinking_tokens(lengths, method),
            "custom_generate": run_bound,
            "row executor": lambda: self.count_thinking_tokens(lengths, method, EngineOptions(executor="rows")),
            "the processor in generate": lambda: peers.generate_plain(
                model, inputs, tokens, logits_processor=[processor]
            ),
            "generate, no budget": lambda: peers.generate_plain(model, inputs, tokens),
            "static cache and compile, no budget": lambda: peers.generate_plain(
                model, inputs, tokens, cache_implementation="static"
            ),
            "generate_batch, no budget": lambda: self.batcher.generate_plain(self.encode_prompts(lengths), tokens),
            "stop and resume": lambda: peers.stop_and_resume(
                model, inputs, tokens, 2, self.tokenizer.convert_tokens_to_ids("Wait")
            ),
        }


def exclude_contenders(contenders: Contenders, *prefixes: str) -> Contenders:
    return {name: contender for name, contender in contenders.items() if not name.startswith(prefixes)}
