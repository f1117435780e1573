"""One rank's shard of an evaluation: generate the missing samples, and store and grade each as it finishes."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from itertools import count, islice
from typing import Any

from hf_tts.engine import EngineOptions
from hf_tts.evaluation.distributed import DistributedContext
from hf_tts.evaluation.grading import GradingQueue, iter_replies
from hf_tts.evaluation.records import Failure, Sample, build_reply
from hf_tts.evaluation.request import EvaluationRequest, get_sweep_key
from hf_tts.evaluation.schema import StoredProblem, StoredRun, get_occurrence_index
from hf_tts.evaluation.storage import RunWriter
from hf_tts.methods import Method
from hf_tts.thinking.records import Result

_SAMPLE_INDEX_STRIDE = 1 << 32  # for each repeat of a question. It is constant, so that `samples` can grow


class ShardRunner:
    """Reads `run`, which is equal on all ranks, and collects this rank's new replies, grades and failures.

    Attributes:
        first_error: The exception of the first sample that failed.
    """

    def __init__(
        self,
        request: EvaluationRequest,
        run: StoredRun,
        writer: RunWriter,
        context: DistributedContext,
        *,
        engine: EngineOptions | None,
        progress: bool,
        keep_results: bool,
    ) -> None:
        self._request, self._run, self._writer, self._context = request, run, writer, context
        self._engine, self._progress, self._keep_results = engine, progress and context.rank == 0, keep_results
        self._outcomes = StoredRun(run.settings, [])
        self._problems_by_id: dict[str, list[StoredProblem]] = defaultdict(list)
        for problem in run.problems:
            if problem.requested:
                self._problems_by_id[problem.id].append(problem)
        self.first_error: Exception | None = None

    def grade_stored_replies(self) -> None:
        with GradingQueue(self._request.grader, self._outcomes, self._writer) as queue:
            queue.put(self._select_shard(iter_replies(self._run, ungraded_only=True)))

    def generate_replies(self) -> StoredRun:
        sweeps = defaultdict(list)
        for method in self._request.methods:
            sweeps[get_sweep_key(method)].append(method)
        with GradingQueue(self._request.grader, self._outcomes, self._writer) as queue:
            for sweep in sweeps.values():
                self._run_sweep({method.label: method for method in sweep}, queue)
        self._writer.check_exists()
        return self._outcomes

    def _run_sweep(self, sweep: dict[str, Method], queue: GradingQueue) -> None:
        running: dict[tuple[int, int], Sample] = {}

        def iter_requests() -> Iterator[tuple[Any, list[Method], int]]:
            request_indices, last_problem_id, prompt_state = count(), None, None
            instruction = next(iter(sweep.values())).instruction
            for problem_id, sample, labels in self._select_shard(self._iter_missing(list(sweep))):
                if problem_id != last_problem_id:
                    last_problem_id, prompt_state = problem_id, self._build_prompt_state(problem_id, instruction)
                samples = [Sample(method=label, problem_id=problem_id, sample=sample) for label in labels]
                if isinstance(prompt_state, Exception):
                    for each in samples:
                        self._store_outcome(each, prompt_state, queue)
                    continue
                request_index = next(request_indices)
                running.update({(request_index, index): each for index, each in enumerate(samples)})
                sample_index = get_occurrence_index(problem_id) * _SAMPLE_INDEX_STRIDE + sample
                yield prompt_state, [sweep[label] for label in labels], sample_index

        def on_result(request_index: int, method_index: int, outcome: Result | Exception) -> None:
            self._store_outcome(running.pop((request_index, method_index)), outcome, queue)

        if total := len(range(self._context.rank, self._count_missing(sweep), self._context.world_size)):
            self._request.adapter.run_requests(
                iter_requests(),
                self._request.seed,
                self._engine,
                total=total,
                progress=self._progress,
                on_result=on_result,
            )

    def _iter_missing(self, labels: list[str]) -> Iterator[tuple[str, int, list[str]]]:
        """Each problem id and sample number, with the methods that have no reply for it."""
        for problem_id in self._problems_by_id:
            for sample in range(self._request.samples):
                if missing := [label for label in labels if (label, problem_id, sample) not in self._run.replies]:
                    yield problem_id, sample, missing

    def _count_missing(self, sweep: dict[str, Method]) -> int:
        """The length of `_iter_missing`, in time that does not depend on `samples`."""
        reply_counts = Counter(
            (problem_id, sample)
            for label, problem_id, sample in self._run.replies
            if label in sweep and problem_id in self._problems_by_id and sample < self._request.samples
        )
        return len(self._problems_by_id) * self._request.samples - list(reply_counts.values()).count(len(sweep))

    def _select_shard[Item](self, items: Iterator[Item]) -> Iterator[Item]:
        return islice(items, self._context.rank, None, self._context.world_size)

    def _build_prompt_state(self, problem_id: str, instruction: str) -> Any:
        """The prompt state, or the exception that building it raised."""
        problem = self._problems_by_id[problem_id][0]
        try:
            return self._request.build_prompt_state(problem.to_problem(), instruction, problem.prompts.get(instruction))
        except Exception as error:
            return error

    def _store_outcome(self, sample: Sample, outcome: Result | Exception, queue: GradingQueue) -> None:
        if isinstance(outcome, Exception):
            self.first_error = self.first_error or outcome
            failure = Failure(**vars(sample), error=f"{type(outcome).__name__}: {outcome}")
            self._writer.append(failure)
            self._outcomes.failures[sample.key] = failure
            return
        reply = build_reply(sample, outcome, self._keep_results)
        self._writer.append(reply)
        self._outcomes.replies[sample.key] = reply
        queue.put((reply, problem) for problem in self._problems_by_id[sample.problem_id])
