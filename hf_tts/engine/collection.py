"""Runs methods on a list of prompts and collects the results, for `generate`, `sweep` and `bind`."""

import itertools
import logging
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Protocol

import torch

from hf_tts.checks import check_count
from hf_tts.engine.batch import run_requests
from hf_tts.engine.frontend.branch import Branch
from hf_tts.engine.options import EngineOptions
from hf_tts.engine.prompt_state import PromptState
from hf_tts.engine.request import RequestInput, TokenCallback
from hf_tts.thinking.budget import Budget
from hf_tts.thinking.records import Completion, Result

logger = logging.getLogger("hf_tts.engine")


class MethodLike(Protocol):
    """What the engine uses of an `hf_tts.Method`."""

    @property
    def instruction(self) -> str: ...

    @property
    def num_outputs(self) -> int: ...

    def get_budget(self) -> Budget | None: ...

    async def run(self, root: Branch) -> list[Completion]: ...


@dataclass
class Outcomes:
    rows: list[list[Result | Exception]]  # for each prompt, the outcome of each of its methods

    def get_results(self, *, flatten: bool) -> list[Any]:
        """If a prompt failed, raise its error, with the results in `error.results` and None for the failed ones."""
        rows = [[outcome if isinstance(outcome, Result) else None for outcome in row] for row in self.rows]
        results = [result for (result,) in rows] if flatten else rows
        errors = {i: outcome for i, row in enumerate(self.rows) for outcome in row if isinstance(outcome, Exception)}
        if not errors:
            return results
        index, error = next(iter(errors.items()))
        vars(error)["results"] = results
        if len(rows) > 1:
            if len(error.args) == 1 and isinstance(error.args[0], str) and f"[{index}]" not in error.args[0]:
                error.args = (f"prompts[{index}]: {error.args[0]}",)
            failed = ", ".join(f"prompts[{index}]" for index in itertools.islice(errors, 10))
            error.add_note(f"{len(errors)} of {len(rows)} prompts failed: {failed}. `error.results` has the others")
        raise error


def collect_results(
    model: Any,
    prompts: Sequence[PromptState | Exception],
    methods: Sequence[Sequence[MethodLike]],
    *,
    seed: int | None = None,
    engine: EngineOptions | None = None,
    streamer: Any = None,
    progress: bool | None = None,
    num_return_sequences: int = 1,
) -> Outcomes:
    """Run `methods[i]` on `prompts[i]`. An exception in place of a prompt becomes its outcome."""
    requests: dict[int, RequestInput] = {}
    outcomes: dict[int, dict[int, Result | Exception]] = defaultdict(dict)
    run_counts = [[get_run_count(num_return_sequences, method) for method in own] for own in methods]
    keys = (prompt.token_ids.tobytes() if isinstance(prompt, PromptState) else None for prompt in prompts)
    for index, (prompt, occurrence) in enumerate(zip(prompts, get_occurrence_indices(keys))):
        runs = [
            (method.run, occurrence * count + run)
            for method, count in zip(methods[index], run_counts[index])
            for run in range(count)
        ]
        if isinstance(prompt, Exception):
            outcomes[index] = dict.fromkeys(range(len(runs)), prompt)
        else:
            requests[index] = RequestInput(prompt, runs)
    if requests and outcomes:
        logger.warning("%s. The other prompts are still run.", next(iter(outcomes.values()))[0])

    prompt_indices = list(requests)
    try:
        if requests:
            run_requests(
                model,
                requests.values(),
                seed,
                engine,
                on_result=lambda request, run, outcome: outcomes[prompt_indices[request]].__setitem__(run, outcome),
                on_tokens=None
                if streamer is None
                else _start_streamer(streamer, list(requests.values()), len(prompts)),
                total=len(requests),
                progress=len(requests) > 1 if progress is None else progress,
            )
    finally:
        if hasattr(streamer, "end"):
            streamer.end()
    rows = []
    for index, counts in enumerate(run_counts):
        ordered = (outcome for _, outcome in sorted(outcomes[index].items()))
        rows.append([_merge_results(list(itertools.islice(ordered, count))) for count in counts])
    return Outcomes(rows)


def get_occurrence_indices(prompts: Iterable[Hashable]) -> list[int]:
    """How often each prompt has come before. A prompt that is given twice gets different random numbers."""
    counters: defaultdict[Hashable, Iterator[int]] = defaultdict(itertools.count)
    return [next(counters[prompt]) for prompt in prompts]


def get_run_count(num_return_sequences: int, method: MethodLike) -> int:
    """How many runs of a method give that many completions: one, if a run has several outputs."""
    check_count("num_return_sequences", num_return_sequences, minimum=1)
    if 1 < method.num_outputs < num_return_sequences:
        raise ValueError(
            f"`num_return_sequences` ({num_return_sequences}) exceeds the search's `num_chains` ({method.num_outputs})"
        )
    return num_return_sequences if method.num_outputs == 1 else 1


def _merge_results(runs: list[Any]) -> Result | Exception:
    """Independent runs on one prompt as one result, with the best completion of each."""
    if errors := [run for run in runs if isinstance(run, Exception)]:
        return errors[0]
    if len(runs) == 1:
        return runs[0]
    names = "generated_tokens", "speculative_tokens", "seconds"
    return replace(
        runs[0],
        completions=[run.best for run in runs],
        forward_passes=max(run.forward_passes for run in runs),
        **{name: sum(getattr(run, name) for run in runs) for name in names},
    )


def _start_streamer(streamer: Any, requests: list[RequestInput], num_prompts: int) -> TokenCallback:
    """A streamer that has a `put_forced` method gets the forced tokens through that."""
    if num_prompts != 1 or len(requests[0].methods) != 1:
        raise ValueError("`streamer` follows one completion, so it needs one prompt, one method and one sequence")
    streamer.put(torch.tensor([requests[0].prompt.token_ids]))
    put_forced = getattr(streamer, "put_forced", streamer.put)

    def put_tokens(tokens: list[tuple[int, bool]]) -> None:
        for token_id, is_forced in tokens:
            (put_forced if is_forced else streamer.put)(torch.tensor([token_id]))

    return put_tokens
