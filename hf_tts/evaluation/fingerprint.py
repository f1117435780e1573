"""Fingerprints of functions and objects, which change with their behavior and not with their location.

Users' code is identified by its bytecode and by all that it refers to: closures, defaults, globals and attributes.
Library code is identified by its name, so that a library upgrade changes no fingerprint.
"""

import dis
import re
import site
import sys
import sysconfig
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import fields, is_dataclass
from enum import Enum
from functools import cached_property, partial
from pathlib import Path
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

from hf_tts.evaluation.digest import compute_digest
lazy from hf_tts.evaluation.model_fingerprint import get_tokenizer_fingerprint, get_weights_fingerprint

_LIBRARY_DIRECTORIES = [
    Path(directory).resolve()
    for directory in (sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages())
] + [Path(__file__).resolve().parent.parent]
_BEHAVIORAL_DUNDERS = {"__call__", "__init__", "__post_init__"}
_VOLATILE_ATTRIBUTES = {"device", "initial_timestamp"}  # of library objects, such as `MaxTimeCriteria`
_INITIAL_FINGERPRINTS: dict[str, str] = {}  # an object's fingerprint after use, and the one before


def get_fingerprint(value: Any) -> str:
    """The digest of a method, a function, a logits processor or any other object. It is the same in every process."""
    fingerprint = compute_digest(_Serializer().serialize(value))
    return _INITIAL_FINGERPRINTS.get(fingerprint, fingerprint)


@contextmanager
def ignore_state_changes(*values: Any) -> Iterator[None]:
    """Keep the fingerprints of `values` if they mutate themselves inside the block, as a call counter or a log does."""
    initial_fingerprints = [get_fingerprint(value) for value in values]
    try:
        yield
    finally:
        for value, initial in zip(values, initial_fingerprints):
            with suppress(RuntimeError):  # an interrupted grader's thread can still be mutating it
                _INITIAL_FINGERPRINTS.setdefault(compute_digest(_Serializer().serialize(value)), initial)


def is_library_code(value: type | FunctionType | ModuleType) -> bool:
    """Whether it is defined in the standard library, in an installed package or in hf_tts."""
    if isinstance(value, FunctionType):
        namespace = value.__globals__
    else:
        namespace = getattr(
            value if isinstance(value, ModuleType) else sys.modules.get(value.__module__), "__dict__", {}
        )
    name, file = namespace.get("__name__") or "", namespace.get("__file__")
    if name == "__main__" or not file:
        return name.partition(".")[0] in sys.stdlib_module_names - {"__main__"}
    return any(map(Path(file).resolve().is_relative_to, _LIBRARY_DIRECTORIES))


class _Serializer:
    """Converts an object graph to JSON-serializable values."""

    def __init__(self) -> None:
        self._digests: dict[int, tuple[Any, str]] = {}  # holds each object, so that its id is not reused

    def serialize(self, value: Any) -> Any:
        if isinstance(value, float) and value.is_integer():
            return int(value)
        if value is None or isinstance(value, str | int | float):
            return value
        if id(value) not in self._digests:
            self._digests[id(value)] = value, "cycle"
            self._digests[id(value)] = value, compute_digest(self._serialize_object(value))
        return self._digests[id(value)][1]

    def _serialize_object(self, value: Any) -> Any:
        match value:
            case list() | tuple() | deque():
                return [self.serialize(item) for item in list(value)]
            case set() | frozenset():
                return sorted(repr(self.serialize(item)) for item in list(value))
            case dict():
                return sorted(repr((self.serialize(key), self.serialize(item))) for key, item in list(value.items()))
            case ModuleType():
                return value.__name__
            case Enum():
                return value.name
            case type():
                return self._serialize_class(value)
            case FunctionType():
                return self._serialize_function(value)
            case CodeType():
                return [(op.opname, self.serialize(op.argval)) for op in dis.get_instructions(value)]
            case MethodType():
                return self.serialize([value.__func__, value.__self__])
            case partial():
                return self.serialize([value.func, value.args, value.keywords])
            case property():
                return self.serialize(value.fget)
            case cached_property():
                return self.serialize(value.func)
        return self._serialize_instance(value)

    def _serialize_function(self, function: FunctionType) -> Any:
        closure = []
        for cell in function.__closure__ or ():
            with suppress(ValueError):  # the variable is unbound
                closure.append(cell.cell_contents)
        if is_library_code(function):
            return [function.__qualname__, self.serialize(closure)]
        code, namespace = function.__code__, function.__globals__
        global_values = {name: namespace[name] for name in _get_names(code, "LOAD_GLOBAL") if name in namespace}
        modules = [
            v for v in [*global_values.values(), *closure] if isinstance(v, ModuleType) and not is_library_code(v)
        ]
        attributes = _get_names(code, "LOAD_ATTR") if modules else set()
        members = [{name: vars(module)[name] for name in attributes & vars(module).keys()} for module in modules]
        return self.serialize([code, function.__defaults__, function.__kwdefaults__, closure, global_values, members])

    def _serialize_class(self, cls: type) -> Any:
        if is_library_code(cls):
            return cls.__qualname__
        generated = {"__init__", *(field.name for field in fields(cls))} if is_dataclass(cls) else set()
        members = {
            name: member
            for name, member in vars(cls).items()
            if name in _BEHAVIORAL_DUNDERS or not name.startswith(("__", "_abc_"))
            if name not in generated
        }
        return self.serialize([cls.__bases__, members])

    def _serialize_instance(self, value: Any) -> Any:
        cls = type(value)
        if hasattr(cls, "get_fingerprint_state"):  # the object says what determines its behavior
            return self.serialize(value.get_fingerprint_state())
        base_names = {base.__name__ for base in cls.__mro__}  # by name, so that regrading does not import torch
        if "PreTrainedTokenizerBase" in base_names:
            return get_tokenizer_fingerprint(value)
        if "Module" in base_names and hasattr(value, "named_parameters"):
            attributes = {} if is_library_code(cls) else get_public_attributes(value)
            attributes.pop("training", None)
            return self.serialize([cls, get_weights_fingerprint(value), attributes])
        if hasattr(cls, "tolist"):
            return value.tolist()
        if "DataFrame" in base_names and hasattr(value, "to_csv"):
            return value.to_csv()
        if "Dataset" in base_names and hasattr(value, "_fingerprint"):
            return value._fingerprint
        if "__wrapped__" in dir(value):  # staticmethod, classmethod, functools.cache
            return self.serialize(value.__wrapped__)
        if is_dataclass(value):
            return self.serialize([cls, self._get_field_values(value)])
        if not is_library_code(cls):
            return self.serialize([cls, object.__getstate__(value)])
        if cls.__module__.partition(".")[0] not in sys.stdlib_module_names and hasattr(value, "__dict__"):
            return self.serialize([cls, get_public_attributes(value)])
        return re.sub(r"0x[0-9a-f]+", "", repr(value))

    def _get_field_values(self, instance: Any) -> dict[str, Any]:
        """Omit values that equal a library's default, so that a library can add fields."""
        library_classes = [cls for cls in type(instance).__mro__ if is_dataclass(cls) and is_library_code(cls)]
        defaults = {field.name: field.default for cls in reversed(library_classes) for field in fields(cls)}
        values = {field.name: getattr(instance, field.name, None) for field in fields(instance)}
        return {
            name: value
            for name, value in values.items()
            if name not in defaults or self.serialize(value) != self.serialize(defaults[name])
        }


def get_public_attributes(instance: Any) -> dict[str, Any]:
    return {
        name: value for name, value in vars(instance).items() if name[0] != "_" and name not in _VOLATILE_ATTRIBUTES
    }


def _get_names(code: CodeType, opname: str) -> set[str]:
    """The arguments of the instruction `opname` in `code` and in the functions nested in it."""
    nested = (_get_names(constant, opname) for constant in code.co_consts if isinstance(constant, CodeType))
    return {op.argval for op in dis.get_instructions(code) if op.opname == opname}.union(*nested)
