"""The names under which hf_tts 0.1 cached a callable's outputs. They are a stored format, and must not change."""

import re
from dataclasses import fields
from typing import Any
from urllib.parse import urlsplit

import torch

from hf_tts.methods import Method
from hf_tts.thinking.formats import ThinkingFormat
from hf_tts.training.curation.endpoint import Endpoint
from hf_tts.training.curation.judging import ModelJudge, ModelLabeller
from hf_tts.training.curation.responders import LocalModel

_FORMAT_FIELDS = ("opener", "closer", "answer_prefix", "template_kwargs")


def get_v1_name(value: Any) -> str:
    match value:
        case Method():
            changed = [field.name for field in fields(value) if getattr(value, field.name) != field.default]
            return _format_call(value, {name: get_v1_name(getattr(value, name)) for name in changed})
        case list() | tuple():
            return f"[{', '.join(map(get_v1_name, value))}]"
        case torch.Tensor():
            return repr(value.tolist())
    if type(value).__repr__ is not object.__repr__:
        return getattr(value, "__qualname__", None) or re.sub(r" at 0x\w+", "", _get_v1_repr(value))
    types = object if type(value).__module__.startswith("transformers.") else str | float
    attributes = getattr(value, "__dict__", {}).items()
    return _format_call(value, {k: get_v1_name(v) for k, v in attributes if isinstance(v, types) and k[0] != "_"})


def _get_v1_repr(value: Any) -> str:
    match value:
        case Endpoint():
            return f"Endpoint({value.model!r}, {urlsplit(value.url).hostname!r}, {value.options})"
        case LocalModel():
            options = get_v1_name(sorted(value.options.items()))
            return f"LocalModel({value.model.name_or_path!r}, {get_v1_name(value.method)}, {options})"
        case ModelJudge() | ModelLabeller():
            return _format_call(value, {"responder": _get_v1_repr(value.responder)})
        case ThinkingFormat():
            return _format_call(value, {name: repr(getattr(value, name)) for name in _FORMAT_FIELDS})
    return repr(value)


def _format_call(value: Any, arguments: dict[str, str]) -> str:
    return f"{type(value).__name__}({', '.join(f'{name}={text}' for name, text in arguments.items())})"
