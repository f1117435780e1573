"""Which of an evaluation's methods lie on one scaling curve."""

from collections.abc import Sequence
from dataclasses import fields

from hf_tts.evaluation.fingerprint import is_library_code
from hf_tts.methods.base import Method, get_stable_repr


def get_curve_label(method: Method, all_methods: Sequence[Method]) -> str:
    """`method.curve_label`, except that instances of a user's class that differ in any one field share a label."""
    cls = type(method)
    if is_library_code(cls):
        return method.curve_label
    instances = [other for other in all_methods if type(other) is cls]
    swept_fields = [
        field.name
        for field in fields(cls)
        if field.name != "name" and len({get_stable_repr(getattr(each, field.name)) for each in instances}) > 1
    ]
    return method.format_curve_label(*swept_fields) if len(swept_fields) == 1 else method.curve_label
