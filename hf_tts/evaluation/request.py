"""A call of `evaluate` in the schema of a stored run, before anything is generated."""

from contextlib import suppress
from dataclasses import dataclass
from importlib.metadata import version
from itertools import islice
from typing import Any

import hf_tts
from hf_tts.evaluation.curves import get_curve_label
from hf_tts.evaluation.digest import compute_digest
from hf_tts.evaluation.engine_adapter import EngineAdapter
from hf_tts.evaluation.fingerprint import get_fingerprint
from hf_tts.evaluation.grading import Grader, bind_columns, get_grader_fingerprint, get_grader_name
from hf_tts.evaluation.sampling import GREEDY, describe_callback, describe_sampling
from hf_tts.evaluation.schema import MethodSettings, RunSettings, StoredProblem, StoredRun, get_problem_ids
from hf_tts.evaluation.tasks import Problem, Task, build_prompt
from hf_tts.methods import Method

_REPORTED_SETTINGS = ("max_new_tokens", "max_length", "max_answer_tokens", "stop_strings", "box_on_cut")


@dataclass(frozen=True, kw_only=True)
class EvaluationRequest:
    """The arguments of `evaluate`. `tasks` are whole and already shuffled, and `limit` applies to each."""

    adapter: EngineAdapter
    tasks: dict[str, Task]
    limit: int | None
    methods: list[Method]
    samples: int
    seed: int
    grader: Grader
    instruction: str
    system: str | None

    def check(self) -> None:
        """Raise the error of a setting that is invalid for every problem. One problem's own error is only recorded."""
        problems = [problem for task in self.tasks.values() for problem in islice(task, self.limit)]
        for problem in problems:
            bind_columns(self.grader, problem)
        for method in self.methods:
            if self.samples > 1 and self._describe_sampling(method) == GREEDY:
                raise ValueError(
                    f"`samples` is {self.samples}, but {method.label} decodes greedily, so all samples of a problem "
                    "would be equal. Set `temperature` above 0, or set `samples` to 1"
                )
            first_error = None
            for problem in problems:
                try:
                    self.adapter.check_budget(self.build_prompt_state(problem, method.instruction), method)
                    break
                except Exception as error:
                    first_error = first_error or error
            else:
                assert first_error
                raise first_error

    def build_prompt_state(self, problem: Problem, method_instruction: str, text: str | None = None) -> Any:
        return self.adapter.build_prompt_state(
            build_prompt(problem, self.instruction, self.system), text or self._render(problem, method_instruction)
        )

    def build_run(self, with_fingerprints: bool) -> StoredRun:
        """A run with no outcomes. Fingerprints are needed only to store it."""
        generation = {"seed": self.seed, "instruction": self.instruction, "system": self.system or None}
        generation |= self.adapter.get_settings()
        reported = [f"{name}={generation[name]}" for name in _REPORTED_SETTINGS if generation[name] not in (None, [])]
        settings = RunSettings(
            model=self.adapter.model_name,
            seed=self.seed,
            methods=[self._build_method_settings(method, with_fingerprints) for method in self.methods],
            grader=get_grader_name(self.grader),
            grader_fingerprint=get_grader_fingerprint(self.grader) if with_fingerprints else "",
            generation=(self.adapter.get_fingerprints() if with_fingerprints else {}) | generation,
            description=", ".join([*reported, *map(describe_callback, self.adapter.callbacks)]),
            versions={"hf_tts": hf_tts.__version__}
            | {name: version(name) for name in ("torch", "transformers", "math-verify")},
        )
        problems = [
            self._build_stored_problem(problem_id, name, problem, requested=index < (self.limit or len(task)))
            for name, task in self.tasks.items()
            for index, (problem, problem_id) in enumerate(zip(task, get_problem_ids(task)))
        ]
        return StoredRun(settings, problems)

    def _build_method_settings(self, method: Method, with_fingerprint: bool) -> MethodSettings:
        return MethodSettings(
            label=method.label,
            curve_label=get_curve_label(method, self.methods),
            curve_cost=method.CURVE_COST,
            token_range=method.token_range,
            samples=self.samples,
            sampling=self._describe_sampling(method),
            sweep=get_sweep_key(method),
            fingerprint=get_fingerprint(method) if with_fingerprint else None,
        )

    def _build_stored_problem(self, problem_id: str, task: str, problem: Problem, requested: bool) -> StoredProblem:
        prompts = {}
        for instruction in sorted({method.instruction for method in self.methods}) if requested else ():
            with suppress(Exception):  # generation renders it again, and records the error as a failure
                prompts[instruction] = self._render(problem, instruction)
        return StoredProblem(
            id=problem_id,
            task=task,
            question=problem.question,
            answer=problem.answer,
            metadata=problem.metadata,
            messages=list(problem.messages),
            accepted_answers=list(problem.accepted_answers),
            columns=problem.columns,
            prompts=prompts,
            gold_digest=compute_digest([problem.accepted_answers, problem.metadata, problem.columns]),
            gated=self.tasks[task].gated,
            requested=requested,
        )

    def _render(self, problem: Problem, method_instruction: str) -> str:
        return self.adapter.render_prompt(build_prompt(problem, self.instruction, self.system), method_instruction)

    def _describe_sampling(self, method: Method) -> str:
        return describe_sampling(method, self.adapter.do_sample, self.adapter.sampling)


def get_sweep_key(method: Method) -> str:
    """Methods that can share a thought have equal keys and run together. Others run apart, each with its own time."""
    return (
        f"{type(method).__name__} {method.sampling} {method.instruction!r}" if method.SHARES_THOUGHT else method.label
    )
