"""The decoding settings that a report states: each method's sampling, and the call's processors and criteria."""

from typing import Any

from hf_tts.evaluation.fingerprint import get_public_attributes, is_library_code
from hf_tts.methods import MajorityVote, Method

GREEDY = "greedy"


def describe_sampling(method: Method, do_sample: bool, sampling: dict[str, Any]) -> str:
    """`GREEDY` if all samples of a prompt are certain to be equal, or else the settings as text."""
    do_sample = do_sample or bool(method.sampling) or method.SAMPLING == "always"
    sampling = sampling | method.sampling
    values = ", ".join(f"{name}={value}" for name, value in sampling.items())
    if not is_library_code(type(method).run):  # type: ignore[arg-type]
        return f"{values if do_sample else f'greedy, or {values}'}, unless the method's code sets them"
    if isinstance(method, MajorityVote):
        return describe_sampling(method.method, True, sampling)
    is_argmax = sampling["temperature"] == 0 or sampling["top_k"] == 1 or sampling["top_p"] == 0
    return GREEDY if is_argmax or method.SAMPLING == "never" or not do_sample else values


def describe_callback(callback: Any) -> str:
    """The name of a logits processor or a stopping criterion, with its numeric settings if it is a library's."""
    if name := getattr(callback, "__name__", None):
        return name
    has_settings = is_library_code(type(callback)) and hasattr(callback, "__dict__")
    attributes = get_public_attributes(callback) if has_settings else {}
    settings = ", ".join(f"{key}={value}" for key, value in attributes.items() if type(value) in (int, float))
    return type(callback).__name__ + f"({settings})" * bool(settings)
