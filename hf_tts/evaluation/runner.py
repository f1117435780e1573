"""`evaluate`: run methods on tasks, in one process or several, and report on them."""

import inspect
import warnings
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import Any

from transformers import PreTrainedTokenizerBase

from hf_tts.answers import grade
from hf_tts.checks import check_count
from hf_tts.engine import EngineOptions
from hf_tts.evaluation.distributed import DistributedContext
from hf_tts.evaluation.engine_adapter import EngineAdapter, check_generation_options
from hf_tts.evaluation.fingerprint import ignore_state_changes
from hf_tts.evaluation.grading import Grader, check_grader
from hf_tts.evaluation.migration import migrate_run
from hf_tts.evaluation.report import Report
from hf_tts.evaluation.request import EvaluationRequest
from hf_tts.evaluation.resume import merge_runs
from hf_tts.evaluation.runs import build_runs
from hf_tts.evaluation.schema import StoredRun
from hf_tts.evaluation.shard import ShardRunner
from hf_tts.evaluation.storage import RunWriter, is_run_directory, read_run
from hf_tts.evaluation.task_sets import load_tasks
from hf_tts.methods.base import Method, check_methods

INSTRUCTION = r"Please reason step by step, and put your final answer within \boxed{}."


def evaluate(
    model: Any,
    tokenizer: PreTrainedTokenizerBase,
    task: Any,
    methods: Method | Sequence[Method],
    *,
    limit: int | None = None,
    shuffle: bool = False,
    samples: int = 1,
    seed: int = 0,
    grader: Grader = grade,
    instruction: str = INSTRUCTION,
    system: str | None = None,
    box_on_cut: bool | None = None,
    out: str | Path | None = None,
    keep_results: bool = True,
    engine: EngineOptions | None = None,
    progress: bool = True,
    distributed: bool = True,
    **options: Any,
) -> Report:
    r"""Evaluate each method on one task or several. Budgets that differ in their cap or their Waits share one thought.

    A sample that raises is listed in `Report.failures`, and the others go on. If none succeeds, its error is raised.

    Args:
        task: Anything that `load_task` takes, or a list of those, or a dict of them by name.
        limit: Take only this many problems of each task: the first, or with `shuffle` a random sample by `seed`.
        samples: Replies to each problem from each method.
        grader: Takes a reply's answer, the gold answer, and any of the row's columns by name, and returns a boolean.
            It runs in a thread, beside generation.
        instruction: Follows each question, after a blank line.
        system: The system message.
        box_on_cut: After a thought is cut, open a `\boxed{` and end the answer where it closes, so that the reasoning
            cannot go on in the answer. By default, on if `instruction` or `system` asks for a box.
        out: A directory to store the run in. A later call computes only the samples that it lacks.
        keep_results: Keep each method's whole `Result` as `Record.result`.
        distributed: Under `accelerate launch`, divide the work. Every process must then make this call.
        **options: `max_answer_tokens`, `format`, `chat_template_kwargs` and generation settings, as for `generate`.
    """
    options |= {"limit": limit, "shuffle": shuffle, "samples": samples, "seed": seed, "grader": grader}
    options |= {"instruction": instruction, "system": system, "box_on_cut": box_on_cut, "engine": engine}
    request = build_request(model, tokenizer, task, methods, options)

    directory, context = None if out is None else Path(out).expanduser(), DistributedContext(distributed)
    with (
        ignore_state_changes(grader, *request.methods, *request.adapter.callbacks),
        closing(RunWriter(directory, context.rank)) as writer,
    ):
        run, *other_runs = context.gather(lambda: _open_run(request, writer))
        for other in other_runs:  # machines need not share the directory
            run.add_outcomes(other)
        shard = ShardRunner(request, run, writer, context, engine=engine, progress=progress, keep_results=keep_results)
        context.gather(shard.grade_stored_replies)  # first, so that a grader that raises replaces no verdicts
        context.gather(lambda: writer.write_manifest(run) if context.rank == 0 else None)
        context.gather(lambda: writer.write_manifest(run) if context.rank > 0 else None)  # if it is not shared
        for outcomes in context.gather(shard.generate_replies):
            run.add_outcomes(outcomes)
        if directory and context.rank == 0 and context.world_size > 1:
            _store_remote_outcomes(run, read_run(directory), writer)

    report = Report(build_runs(run, str(out or ", ".join(request.tasks)), requested_only=True))
    if report.failures and not report.records:
        raise shard.first_error or ValueError(report.failures[0].error)
    if report.failures:
        warnings.warn(f"{len(report.failures)} samples failed. The first: {report.failures[0].error}", stacklevel=2)
    return report


def build_request(
    model: Any,
    tokenizer: PreTrainedTokenizerBase,
    task: Any,
    methods: Method | Sequence[Method],
    options: Mapping[str, Any],
) -> EvaluationRequest:
    """Validate a call of `evaluate`, whose keyword arguments are `options`. It runs no forward pass."""
    methods, defaults = check_evaluation(methods, options), evaluate.__kwdefaults__ or {}
    arguments = defaults | dict(options)
    seed, instruction, system, box_on_cut = (
        arguments[name] for name in ("seed", "instruction", "system", "box_on_cut")
    )
    if box_on_cut is None:
        box_on_cut = any("boxed" in text.lower() for text in (instruction or "", system or ""))
    generation_options = {name: value for name, value in options.items() if name not in defaults}
    tasks = load_tasks(task, seed)
    request = EvaluationRequest(
        adapter=EngineAdapter(model, tokenizer, box_on_cut, generation_options),
        tasks={name: each.subset(None, shuffle=arguments["shuffle"], seed=seed) for name, each in tasks.items()},
        limit=arguments["limit"],
        methods=methods,
        samples=int(arguments["samples"]),
        seed=int(seed),
        grader=arguments["grader"],
        instruction=instruction,
        system=system,
    )
    request.check()
    return request


def check_evaluation(methods: Method | Sequence[Method], options: Mapping[str, Any]) -> list[Method]:
    """Check all that can be checked without a model, and return the methods as a list.

    Args:
        options: Keyword arguments of `evaluate`.
    """
    methods = check_methods(methods)
    if repeated := [label for label, count in Counter(method.label for method in methods).items() if count > 1]:
        raise ValueError(f"`methods` holds {repeated[0]} twice")
    if "num_return_sequences" in options:
        raise ValueError("`num_return_sequences` has no meaning in an evaluation. Set `samples`")
    check_generation_options(options.keys() - inspect.signature(evaluate).parameters.keys())
    check_count("limit", options.get("limit"), minimum=1, optional=True)
    check_count("samples", options.get("samples", 1), minimum=1)
    check_count("seed", options.get("seed", 0))
    check_grader(options.get("grader", grade))
    for name, kind in (("instruction", str), ("system", str), ("engine", EngineOptions)):
        if not isinstance(options.get(name), kind | None):
            raise ValueError(f"`{name}` must be of type {kind.__name__}, but is {options[name]!r:.100}")
    return methods


def _open_run(request: EvaluationRequest, writer: RunWriter) -> StoredRun:
    """Lock the directory, and return its run merged with the request. A run without replies is replaced."""
    writer.open()
    directory = writer.directory
    run = request.build_run(with_fingerprints=directory is not None)
    if directory and is_run_directory(directory) and (stored := read_run(directory)).replies:
        if stored.settings.format_1:
            stored = migrate_run(stored, run, request.adapter, directory)
        return merge_runs(stored, run, directory)
    return replace(run, problems=[problem for problem in run.problems if problem.requested])


def _store_remote_outcomes(run: StoredRun, local_run: StoredRun, writer: RunWriter) -> None:
    """Give rank 0's directory the outcomes of any machine that does not share it."""
    for name in ("replies", "grades", "failures"):
        for key, outcome in getattr(run, name).items():
            if key not in getattr(local_run, name):
                writer.append(outcome)
