"""SAGE-RL's hybrid rollouts, and its reward, for TRL's `GRPOTrainer`."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby
from statistics import fmean
from typing import Any

from hf_tts.answers import grade
from hf_tts.engine import EngineOptions
from hf_tts.engine.batch import run_requests
from hf_tts.engine.input_processor import InputProcessor
from hf_tts.engine.request import RequestInput
from hf_tts.evaluation.distributed import DistributedContext
from hf_tts.methods import Method, Sage, Sampling
from hf_tts.thinking.formats import FormatLike
from hf_tts.thinking.records import Completion, Result
from hf_tts.training.model_access import unwrap_model_for_generation

PAPER_SEARCH = Sage(width=2, num_chains=2)


@dataclass(frozen=True)
class SageRollouts:
    """A `rollout_func`: the first r completions of each group come from one search, and the rest are sampled.

    They share the prompt's keys and values in one engine batch. Sampling settings and the length limit are the
    trainer's. Forced tokens take no loss. The trainer's own evaluation gets sampled completions only.

    Reward functions also receive `rollout_answer` (the text after the thought), `rollout_source` (`sage` or
    `sampled`), `rollout_thinking_tokens` and `rollout_answer_tokens`.

    Args:
        search: Its `num_chains` is r. With None, this is plain GRPO.
    """

    search: Method | None = PAPER_SEARCH
    max_answer_tokens: int | None = None
    format: FormatLike = None
    engine: EngineOptions | None = None

    def __call__(self, prompts: list[Any], trainer: Any) -> dict[str, Any]:
        args, training = trainer.args, trainer.model.training
        check_generation_backend(vars(args))
        group_size = trainer.num_generations if training else trainer.num_generations_eval
        chain_count = self.search.num_outputs if self.search and training else 0
        if chain_count > group_size:
            raise ValueError(f"the search's `num_chains` ({chain_count}) exceeds `num_generations` ({group_size})")
        # Prompts arrive repeated, and a group may straddle processes. Sampling is seeded by the index in the whole
        # batch, so two processes that split a group's chains run the same search.
        first_index = trainer.accelerator.process_index * len(prompts)
        groups = [
            list(batch_indices)
            for _, batch_indices in groupby(
                range(first_index, first_index + len(prompts)), lambda index: index // group_size
            )
        ]

        with unwrap_model_for_generation(trainer) as model:
            processor, requests = self._create_input_processor(model, trainer), []
            for batch_indices in groups:
                prompt = prompts[batch_indices[0] - first_index]
                text = prompt if isinstance(prompt, str) else processor.render_prompt(prompt)
                sampled = [(Sampling().run, index) for index in batch_indices if index % group_size >= chain_count]
                searched = (
                    [(self.search.run, batch_indices[0] // group_size * group_size)]
                    if self.search and len(sampled) < len(batch_indices)
                    else []
                )
                requests.append(RequestInput(processor.build_prompt_state(prompt, text), [*searched, *sampled]))
            request_results: list[dict[int, Result]] = [{} for _ in requests]

            def store_result(request_index: int, method_index: int, outcome: Result | Exception) -> None:
                if isinstance(outcome, Exception):
                    raise outcome
                request_results[request_index][method_index] = outcome

            seed = (args.seed << 32) + trainer.state.global_step
            run_requests(processor.model, requests, seed, self.engine, on_result=store_result)

        rows: list[tuple[list[int], Completion, str]] = []
        for batch_indices, request, results in zip(groups, requests, request_results):
            chain_indices, ranked = (
                [index % group_size for index in batch_indices if index % group_size < chain_count],
                results[0].completions,
            )
            prompt_ids = request.prompt.token_ids.tolist()
            rows += [(prompt_ids, ranked[chain_index % len(ranked)], "sage") for chain_index in chain_indices]
            rows += [(prompt_ids, results[index].best, "sampled") for index in range(bool(chain_indices), len(results))]
        return {
            "prompt_ids": [ids for ids, _, _ in rows],
            "completion_ids": [completion.token_ids for _, completion, _ in rows],
            "logprobs": None,
            "env_mask": [[int(not forced) for forced in completion.forced or ()] for _, completion, _ in rows],
            "rollout_source": [source for _, _, source in rows],
            **{
                f"rollout_{name}": [getattr(completion, name) for _, completion, _ in rows]
                for name in ("answer", "thinking_tokens", "answer_tokens")
            },
        }

    def _create_input_processor(self, model: Any, trainer: Any) -> InputProcessor:
        args = trainer.args
        settings = {name: getattr(args, name) for name in ("temperature", "top_p", "top_k", "repetition_penalty")}
        settings |= {"min_p": args.min_p or 0.0, "max_new_tokens": args.max_completion_length}
        return InputProcessor(
            model,
            trainer.processing_class,
            max_answer_tokens=self.max_answer_tokens,
            format=self.format,
            chat_template_kwargs=args.chat_template_kwargs,
            **settings | {"eos_token_id": trainer.eos_token_ids} | (args.generation_kwargs or {}),
        )


def check_generation_backend(config: Mapping[str, Any]) -> None:
    """Raise ValueError if a `GRPOConfig` option asks TRL to generate the rollouts."""
    for name in ("use_vllm", "use_transformers_continuous_batching", "use_transformers_paged"):
        if config.get(name):
            raise ValueError(f"`{name}` must be False, because SageRollouts generates with hf_tts's own engine")


def correctness_reward(
    *,
    answer: Sequence[str],
    rollout_answer: Sequence[str | None],
    accepted_answers: Sequence[Sequence[str]] | None = None,
    **kwargs: Any,
) -> list[float]:
    """1 if the text after the thinking gives the dataset's `answer` or one of its `accepted_answers`, else 0.

    It calls `log_by_source`.
    """
    golds = accepted_answers or [[gold] for gold in answer]
    rewards = [
        float(any(grade(predicted, gold) for gold in accepted)) for predicted, accepted in zip(rollout_answer, golds)
    ]
    log_by_source(rewards, **kwargs)
    return rewards


def log_by_source(
    rewards: Sequence[float],
    *,
    rollout_source: Sequence[str],
    rollout_thinking_tokens: Sequence[int],
    rollout_answer_tokens: Sequence[int],
    log_metric: Callable[[str, float], None],
    **kwargs: Any,
) -> None:
    """Log reward and both lengths under `sage/` and `sampled/`. A reward function passes on its own keywords."""
    local_rows = list(zip(rollout_source, rewards, rollout_thinking_tokens, rollout_answer_tokens))
    rows = sorted(row for shard in DistributedContext().gather(lambda: local_rows) for row in shard)
    for source, group in groupby(rows, lambda row: row[0]):
        _, *columns = zip(*group)
        for name, values in zip(("reward", "thinking_tokens", "answer_tokens"), columns):
            log_metric(f"{source}/{name}", fmean(values))
