"""Lets `Trainer.evaluate` run with no `eval_dataset`, and tells callbacks what it was called with."""

from dataclasses import dataclass, replace
from functools import update_wrapper
from typing import Any

from transformers import IntervalStrategy


@dataclass(frozen=True)
class EvaluateCall:
    """A running call of `Trainer.evaluate`.

    Attributes:
        is_scheduled: The training loop made the call.
        is_reasoning_only: It follows the schedule of `start_schedule`, and computes no loss.
        is_last_dataset: False for all but the last of a dict of datasets.
    """

    metric_key_prefix: str
    is_scheduled: bool
    is_reasoning_only: bool
    is_last_dataset: bool = True


class EvaluateWrapper:
    """Replaces `evaluate` on one trainer. A callback alone can neither skip the dataset nor see the prefix."""

    def __init__(self, trainer: Any) -> None:
        self._evaluate = trainer.evaluate
        update_wrapper(self, self._evaluate)
        self._trainer = trainer
        self._owns_schedule = False
        self._last_dataset_prefix = ""
        self.current_call: EvaluateCall | None = None

    @classmethod
    def install(cls, trainer: Any) -> EvaluateWrapper:
        if not isinstance(trainer.evaluate, cls):
            trainer.evaluate = cls(trainer)
        return trainer.evaluate

    @property
    def has_trainer_schedule(self) -> bool:
        """Whether the user has set an `eval_strategy`."""
        return self._trainer.args.eval_strategy != IntervalStrategy.NO and not self._owns_schedule

    def start_schedule(self, interval: int | None) -> None:
        """Evaluate every `interval` steps, or each epoch. Early stopping and the best checkpoint need a schedule."""
        self._owns_schedule = True
        self._trainer.args.eval_strategy = IntervalStrategy.STEPS if interval else IntervalStrategy.EPOCH
        self._trainer.state.eval_steps = interval

    def end_schedule(self) -> None:
        if self._owns_schedule:
            self._owns_schedule = False
            self._trainer.args.eval_strategy = IntervalStrategy.NO

    def __call__(
        self, eval_dataset: Any = None, ignore_keys: Any = None, metric_key_prefix: str = "eval", **options: Any
    ) -> dict[str, float]:
        trainer, outer_call = self._trainer, self.current_call
        datasets = trainer.eval_dataset if eval_dataset is None else eval_dataset
        if outer_call:  # the trainer calls itself for each of a dict's datasets
            call = replace(outer_call, is_last_dataset=metric_key_prefix == self._last_dataset_prefix)
        else:
            is_scheduled = trainer.is_in_train and trainer.control.should_evaluate
            call = EvaluateCall(metric_key_prefix, is_scheduled, is_reasoning_only=is_scheduled and self._owns_schedule)
            if isinstance(datasets, dict) and datasets:
                self._last_dataset_prefix = f"{metric_key_prefix}_{list(datasets)[-1]}"
        self.current_call = call
        try:
            if datasets is not None and not call.is_reasoning_only:
                return self._evaluate(
                    eval_dataset=eval_dataset, ignore_keys=ignore_keys, metric_key_prefix=metric_key_prefix, **options
                )
            metrics: dict[str, float] = {}
            trainer.control = trainer.callback_handler.on_evaluate(
                trainer.args, trainer.state, trainer.control, metrics
            )
            return metrics
        finally:
            self.current_call = outer_call
