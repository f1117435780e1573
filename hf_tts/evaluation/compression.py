"""Token ids and whole results as short strings for a JSONL line: Zstandard, then Base64."""

import base64
import json
from compression import zstd
from dataclasses import fields
from typing import Any

import numpy as np

from hf_tts.thinking.records import Completion, Node, Probe, Result, SearchTree

_LOGPROB_DIGITS = 3


def encode_token_ids(token_ids: list[int]) -> str:
    return _compress(np.array(token_ids, "<i4").tobytes())


def decode_token_ids(text: str) -> np.ndarray:
    return np.frombuffer(_decompress(text), "<i4")


def encode_result(result: Result) -> str:
    """All of `result` except `details` and `seconds`, which a record has. Log-probabilities are rounded."""
    completions = [
        _get_fields(completion)
        | {"logprobs": completion.logprobs and [round(value, _LOGPROB_DIGITS) for value in completion.logprobs]}
        for completion in result.completions
    ]
    values = _get_fields(result) | {"completions": completions, "details": {}, "seconds": 0.0}
    return _compress(json.dumps(values, default=_get_fields, separators=(",", ":")).encode())


def decode_result(text: str, details: dict[str, Any], seconds: float) -> Result:
    values = json.loads(_decompress(text)) | {"details": details, "seconds": seconds}
    values["completions"] = [
        Completion(**completion | {"probes": [Probe(**probe) for probe in completion.get("probes", ())]})
        for completion in values["completions"]
    ]
    if tree := values["tree"]:
        values["tree"] = SearchTree([Node(**node) for node in tree["nodes"]], tree["winning_path"])
    return Result(**values)


def _get_fields(value: Any) -> Any:
    if hasattr(value, "tolist"):  # a NumPy or torch value from a user's method
        return value.tolist()
    return {field.name: getattr(value, field.name) for field in fields(value)}


def _compress(data: bytes) -> str:
    return base64.b64encode(zstd.compress(data)).decode()


def _decompress(text: str) -> bytes:
    return zstd.decompress(base64.b64decode(text))
