"""Argument validation with uniform messages, and the import of optional libraries."""

import importlib
import math
from collections.abc import Collection
from numbers import Integral, Real
from types import ModuleType


def check_count(name: str, value: object, *, minimum: int = 0, optional: bool = False) -> None:
    """Raise ValueError unless `value` is an integer of at least `minimum`."""
    if value is None and optional:
        return
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < minimum:
        raise ValueError(f"`{name}` must be an integer of at least {minimum}, but is {value!r}")


def check_number(name: str, value: object, low: float, high: float = math.inf, *, optional: bool = False) -> None:
    """Raise ValueError unless `value` is a finite number from `low` to `high`."""
    if value is None and optional:
        return
    if isinstance(value, bool) or not isinstance(value, Real) or math.isinf(value) or not low <= float(value) <= high:
        bounds = f"of at least {low}" if math.isinf(high) else f"from {low} to {high}"
        raise ValueError(f"`{name}` must be a number {bounds}, but is {value!r}")


def check_choice(name: str, value: object, choices: Collection[str]) -> None:
    if not isinstance(value, str) or value not in choices:
        raise ValueError(f"`{name}` must be one of {', '.join(choices)}, but is {value!r}")


def import_optional(module: str, extra: str) -> ModuleType:
    """Import an optional library, or raise an error that names the extra that installs it."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            f'{error.name} is not installed. In the hf_tts checkout, run: pip install ".[{extra}]"', name=error.name
        ) from error
