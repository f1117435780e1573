"""Reasoning evaluation inside a Trainer."""

import math
import re
import warnings
from collections.abc import Sequence
from itertools import count
from pathlib import Path
from typing import Any

from transformers import TrainerCallback
lazy from transformers import Trainer

from hf_tts.checks import check_count
from hf_tts.engine.backends import release
from hf_tts.evaluation import Report, evaluate
from hf_tts.evaluation.distributed import DistributedContext
from hf_tts.evaluation.resume import SettingsMismatchError
from hf_tts.evaluation.runner import build_request, check_evaluation
from hf_tts.evaluation.task_sets import load_tasks
from hf_tts.methods import Method
from hf_tts.training.eval_logging import log_completion_table, write_notebook_row
from hf_tts.training.evaluate_wrapper import EvaluateWrapper
from hf_tts.training.model_access import unwrap_model_for_generation

# Each logged metric, and its key in a report's row.
_METRICS = {"accuracy": "accuracy", "accuracy_low": "low", "accuracy_high": "high"} | {
    name: name for name in ("pass_at_k", "thinking_tokens", "answer_tokens", "token_efficiency", "cut", "truncated")
}


def add_reasoning_eval(
    trainer: Any,
    task: Any,
    method: Method | Sequence[Method],
    *,
    every: int | None = None,
    name: str | None = None,
    log_completions: bool | None = None,
    num_completions_to_print: int | None = 4,
    **evaluate_options: Any,
) -> ReasoningEval:
    """Evaluate `method` on `task` whenever the trainer evaluates. The trainer needs no `eval_dataset`.

    This adds `eval_reasoning_accuracy` and other metrics for the logs, `metric_for_best_model` and early stopping.
    They are the first method's, averaged over tasks. Further methods, and each of several tasks, have their names after
    `eval_reasoning_`.

    Args:
        task: Anything that `load_task` takes, or a list of those, or a dict of them by name.
        every: Also evaluate every so many steps. With neither this nor an `eval_strategy`, evaluate at each checkpoint.
        name: Follows `eval_reasoning_` in each metric. A trainer's second call has its task's name by default.
        log_completions: Print completions, and write all to Parquet, W&B and Trackio. By default the trainer's setting.
        num_completions_to_print: None prints all.
        **evaluate_options: For `hf_tts.evaluate`. `tokenizer` is by default the trainer's `processing_class`, and
            `out` gets a directory for each step.
    """
    check_count("every", every, minimum=1, optional=True)
    check_count("num_completions_to_print", num_completions_to_print, optional=True)
    if log_completions is None:
        log_completions = getattr(trainer.args, "log_completions", False)
    callback = ReasoningEval(
        trainer, task, method, evaluate_options, every, name, log_completions, num_completions_to_print
    )
    # Early stopping and the notebook table read the metrics, so they must come later.
    trainer.callback_handler.callbacks.insert(0, callback)
    return callback


class ReasoningEval(TrainerCallback):
    """The callback that `add_reasoning_eval` adds. `report` is the latest evaluation's."""

    def __init__(
        self,
        trainer: Any,
        task: Any,
        method: Method | Sequence[Method],
        options: dict[str, Any],
        every: int | None,
        name: str | None,
        log_completions: bool,
        num_completions_to_print: int | None,
    ) -> None:
        self._trainer, self._every = trainer, every
        self._log_completions, self._num_completions_to_print = log_completions, num_completions_to_print
        self._tokenizer = options.pop("tokenizer", trainer.processing_class)
        if self._tokenizer is None:
            raise ValueError("the trainer has no `processing_class`, so pass `tokenizer`")
        out = options.pop("out", None)
        self._methods = check_evaluation(method, options)
        self._tasks = load_tasks(task, options.get("seed", 0))
        self._options: dict[str, Any] = {"progress": not trainer.args.disable_tqdm} | options
        build_request(trainer.model, self._tokenizer, self._tasks, self._methods, self._options)  # validates the values

        others = [other for other in trainer.callback_handler.callbacks if isinstance(other, ReasoningEval)]
        self._name = self._choose_name(name, others)
        self._out: Path | None = None if out is None else Path(out).expanduser().resolve()
        if self._out and any(other._out == self._out for other in others):
            self._out /= self._name
        self._wrapper = EvaluateWrapper.install(trainer)
        self._step_metrics: tuple[int, dict[str, float]] | None = None  # the last scheduled evaluation's
        self._best_step: int | None = None  # set while the model has the best checkpoint's weights
        self.report: Report | None = None

    def measure(self, metric_key_prefix: str = "eval") -> dict[str, float]:
        """Evaluate now, and log the metrics."""
        self.report = self._evaluate()
        rows = {(row["method"], row["task"]): row for row in self.report.table()}
        rows |= {(label, None): row for label, row in self.report.metrics.items()}
        metrics = {
            f"{metric_key_prefix}_{stem}_{name}": rows[key][column] if key in rows else math.nan
            for stem, key in self._get_metric_stems(self._name).items()
            for name, column in _METRICS.items()
        }
        should_log = self._trainer.control.should_log  # `log` resets it, although the step's own log is still to come
        Trainer.log(self._trainer, dict(metrics))  # TRL's override would also flush its training metrics
        self._trainer.control.should_log = should_log
        if self._log_completions and self._trainer.is_world_process_zero():
            table_name = f"{metric_key_prefix}_{self._name}_completions"
            log_completion_table(self._trainer, self.report, table_name, self._num_completions_to_print)
        return metrics

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._step_metrics = self._best_step = None
        if self._has_best_metric(args) and not self._wrapper.has_trainer_schedule:
            self._wrapper.start_schedule(self._get_interval(args, state))

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if self._every:
            is_due = state.global_step % self._every == 0
        else:
            interval = not self._wrapper.has_trainer_schedule and self._get_interval(args, state)
            is_due = bool(interval) and (state.global_step % interval == 0 or state.global_step >= state.max_steps)
        if is_due:
            self._measure_on_schedule(state)

    def on_epoch_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if not self._wrapper.has_trainer_schedule and self._get_interval(args, state) is None:
            self._measure_on_schedule(state)

    def on_evaluate(self, args: Any, state: Any, control: Any, *, metrics: dict[str, float], **kwargs: Any) -> None:
        call = self._wrapper.current_call
        if call is None or not call.is_last_dataset or (call.is_reasoning_only and not self._has_best_metric(args)):
            return
        if call.is_scheduled and self._step_metrics and self._step_metrics[0] == state.global_step:
            metrics.update(self._step_metrics[1])
        else:
            metrics.update(self.measure(call.metric_key_prefix))
        if call.is_scheduled and self._has_best_metric(args) and args.save_strategy != "no":
            value, best = metrics[_get_best_metric_name(args)], state.best_metric
            # The best step needs a checkpoint, whatever the schedule of saves.
            control.should_save |= best is None or (value > best if args.greater_is_better else value < best)

    def on_train_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if args.load_best_model_at_end and state.best_model_checkpoint:
            self._best_step = int(state.best_model_checkpoint.rpartition("-")[2])
        self._wrapper.end_schedule()
        release(self._trainer.model)

    def _measure_on_schedule(self, state: Any) -> None:
        self._step_metrics = state.global_step, self.measure()
        write_notebook_row(self._trainer, self._step_metrics[1])

    def _get_interval(self, args: Any, state: Any) -> int | None:
        """The steps between evaluations if the trainer has no `eval_strategy`, or None for each epoch."""
        return self._every or (args.save_strategy == "steps" and state.save_steps) or None

    def _has_best_metric(self, args: Any) -> bool:
        names = (f"eval_{stem}_{name}" for stem in self._get_metric_stems(self._name) for name in _METRICS)
        return _get_best_metric_name(args) in names

    def _get_metric_stems(self, name: str) -> dict[str, tuple[str, str | None]]:
        """Each metric name's stem, with its method's label and its task. The task None is the mean."""
        stems: dict[str, tuple[str, str | None]] = {}
        for index, method in enumerate(self._methods):
            for task in (None, *self._tasks) if len(self._tasks) > 1 else (None,):
                stem = _to_identifier(f"{name} {method.label if index else ''} {task or ''}")
                stems[f"{stem}_{len(stems)}" if stem in stems else stem] = method.label, task
        return stems

    def _choose_name(self, name: str | None, others: list[ReasoningEval]) -> str:
        used_stems = {stem for other in others for stem in other._get_metric_stems(other._name)}
        task_names = " ".join(self._tasks)
        defaults = ["", task_names, *(f"{task_names} {number}" for number in range(2, len(used_stems) + 2))]
        for candidate in (_to_identifier(f"reasoning {suffix}") for suffix in (defaults if name is None else [name])):
            if used_stems.isdisjoint(self._get_metric_stems(candidate)):
                return candidate
        raise ValueError(f"`name` is {name!r}, which gives the same metric names as an earlier call")

    def _evaluate(self) -> Report:
        step = self._trainer.state.global_step if self._best_step is None else self._best_step
        directory = self._out and self._out / f"step-{step}"
        with unwrap_model_for_generation(self._trainer) as model:
            arguments = model, self._tokenizer, self._tasks, self._methods
            try:
                return evaluate(*arguments, out=directory, **self._options)
            except SettingsMismatchError:  # a resumed or repeated training has reached this step with other weights
                assert directory
                context = DistributedContext(self._options.get("distributed", True))
                context.gather(lambda: _archive_directory(directory) if self._trainer.args.should_save else None)
                return evaluate(*arguments, out=directory, **self._options)


def _get_best_metric_name(args: Any) -> str:
    return f"eval_{(args.metric_for_best_model or '').removeprefix('eval_')}"


def _to_identifier(text: str) -> str:
    return re.sub(r"[\W_]+", "_", text.lower()).strip("_")


def _archive_directory(directory: Path) -> None:
    candidates = (directory.parent / "superseded" / f"{directory.name}.{number}" for number in count(1))
    destination = next(path for path in candidates if not path.exists())
    destination.parent.mkdir(exist_ok=True)
    directory.rename(destination)
    warnings.warn(f"{directory} was computed with other weights or settings, and is now {destination}", stacklevel=2)
