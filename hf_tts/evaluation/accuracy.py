"""The grader as a metric of the `evaluate` library."""

from statistics import fmean
from typing import Any

from hf_tts.answers import grade
from hf_tts.checks import import_optional


def accuracy_metric(**options: Any) -> Any:
    r"""An `evaluate.Metric` whose predictions are answers and whose references are gold answers. It needs no Hub.

    Example:
        >>> accuracy_metric().compute(predictions=[r"\boxed{1/2}"], references=["0.5"])
        {'accuracy': 1.0}
    """
    evaluate, datasets = import_optional("evaluate", "eval"), import_optional("datasets", "eval")

    class ReasoningAccuracy(evaluate.Metric):  # type: ignore[name-defined]
        def _info(self) -> Any:
            features = datasets.Features(dict.fromkeys(("predictions", "references"), datasets.Value("string")))
            return evaluate.MetricInfo("The fraction of answers that equal their gold answer.", "", features)

        def _compute(self, predictions: list[str], references: list[str]) -> dict[str, float]:
            return {"accuracy": fmean(map(grade, predictions, references))}

    return ReasoningAccuracy(**options)
