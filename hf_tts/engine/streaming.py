"""Turns a completion's tokens into chunks of thought and answer text, without the delimiters."""

import codecs
from collections.abc import Iterable, Iterator
from typing import Literal, NamedTuple

from hf_tts.engine.prompt_state import PromptState
from hf_tts.thinking.parsing import split_completion
from hf_tts.thinking.phases import Phase, advance_parser, get_initial_parser_state
from hf_tts.thinking.records import Completion

type PhaseName = Literal["thinking", "answer"]


class Chunk(NamedTuple):
    """A piece of text. The chunks of a phase add up to the completion's `thinking` or `answer`."""

    phase: PhaseName
    text: str


class ChunkStream:
    """Holds back trailing whitespace, and text that may be the start of the end delimiter.

    The full parser runs only where a phase starts or ends, so a token costs the same however long the completion is.
    """

    def __init__(self, prompt: PromptState) -> None:
        self._delimiters, self._prefix = prompt.delimiters, prompt.assistant_prefix
        self._token_ids: list[int] = []
        self._state = get_initial_parser_state(self._delimiters)
        self._lengths: dict[PhaseName, int] = {"thinking": 0, "answer": 0}  # of the text emitted so far
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._held_text: str | None = None  # None until the phase has text

    def add_tokens(self, token_ids: Iterable[int]) -> Iterator[Chunk]:
        for token_id in token_ids if self._token_ids else [*self._prefix, *token_ids]:
            previous, self._state = self._state, advance_parser(self._delimiters, self._state, token_id)
            self._token_ids.append(token_id)
            text = self._decoder.decode(self._delimiters.vocabulary[token_id])
            if self._state.phase is not previous.phase:
                self._held_text = None
            if self._state.phase is Phase.THINKING:
                yield from self._add_text("thinking", text, self._state.end_match)
            elif self._state.phase is Phase.ANSWER:
                yield from self._add_text("answer", text, 0)

    def finish(self, completion: Completion) -> Iterator[Chunk]:
        yield from self._emit("thinking", completion.thinking[self._lengths["thinking"] :])
        yield from self._emit("answer", (completion.answer or "")[self._lengths["answer"] :])

    def _add_text(self, phase: PhaseName, text: str, num_held: int) -> Iterator[Chunk]:
        if self._held_text is None:
            parsed = split_completion(self._delimiters, self._token_ids, 0)
            if phase == "answer":
                yield from self._emit("thinking", parsed.thinking[self._lengths["thinking"] :])
            if not (parsed_text := getattr(parsed, phase)) or self._decoder.getstate()[0]:
                return
            self._held_text, text = "", parsed_text + text[len(text.rstrip()) :]
        text = self._held_text + text
        ready = text[: max(0, len(text) - num_held)].rstrip()
        self._held_text = text[len(ready) :]
        yield from self._emit(phase, ready)

    def _emit(self, phase: PhaseName, text: str) -> Iterator[Chunk]:
        if text:
            self._lengths[phase] += len(text)
            yield Chunk(phase, text)
