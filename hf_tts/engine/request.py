"""A prompt with the methods to run on it, and the state that the engine keeps for it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from hf_tts.engine.frontend.method_run import MethodFn, MethodRun
from hf_tts.engine.prompt_state import PromptState
from hf_tts.thinking.records import Result

type TokenCallback = Callable[[list[tuple[int, bool]]], None]  # token ids, each with whether it was forced


class RequestInput(NamedTuple):
    """Each method comes with a sample index. Equal indices give equal random numbers, so a sweep thinks once."""

    prompt: PromptState
    methods: Sequence[tuple[MethodFn, int]]


@dataclass(eq=False)
class Request:
    input: RequestInput
    seed: int
    on_result: Callable[[int, Result | Exception], None]  # takes the index of the method
    on_tokens: TokenCallback | None = None  # streams the best completion of a request with one method
    runs: dict[MethodRun, int] = field(default_factory=dict)  # the unfinished ones, each with its method's index
    num_streamed_tokens: int = 0
