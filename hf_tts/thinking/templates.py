"""A tokenizer's chat template: rendering a prompt, and the markers that the template puts around a turn."""

import re
from contextlib import suppress
from typing import Any, NamedTuple

from jinja2 import UndefinedError
from transformers import GenerationConfig, PreTrainedTokenizerBase

from hf_tts.thinking.formats import ThinkingFormat
from hf_tts.thinking.messages import Message, Prompt, format_assistant_message, to_messages, to_parts
from hf_tts.thinking.vocabulary import Vocabulary, is_mistral_common

_SENTINEL = "\u2063text\u2063"
_TOOL_CALL_MARKERS = (
    "<tool_call>",
    "<|tool_call>",
    "<|tool_call|>",
    "<seed:tool_call>",
    "<function_calls>",
    "<｜tool▁calls▁begin｜>",
    "[TOOL_CALLS]",
)
# The model ends its turn with one of these to wait for a tool result.
_TOOL_STOP_MARKERS = ("<|tool_response>", "<|call|>", "<|observation|>")
# After one of these, the assistant continues with no new header.
_TOOL_RESULT_END_MARKERS = ("<tool_response|>", "[/TOOL_RESULTS]", "<｜tool▁outputs▁end｜>", "<｜tool▁output▁end｜>")


class TurnMarkers(NamedTuple):
    """What marks the start and the end of the assistant's turn."""

    header: bytes
    tool_result_ends: tuple[bytes, ...]
    assistant_prefixes: tuple[str, ...]  # what the template writes after the header: by default, and with thinking on
    end_of_turn_ids: frozenset[int]
    tool_call_ids: frozenset[int]


class _EncodedText(str):
    """A mistral-common prompt with its tokens, since text does not distinguish special tokens from a user's text."""

    token_ids: list[int]


class ChatTemplate:
    """Renders prompts for one tokenizer and thinking format."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase, format: ThinkingFormat, vocabulary: Vocabulary) -> None:
        self._tokenizer, self._format, self._vocabulary = tokenizer, format, vocabulary
        self._is_mistral_common = is_mistral_common(tokenizer)
        self._has_template = self._is_mistral_common or tokenizer.chat_template is not None
        self._source = str(tokenizer.chat_template)

    def encode(self, text: str) -> tuple[int, ...]:
        """Return the tokens of `text` inside a completion: with no BOS, and no space that SentencePiece would add."""
        if not self._is_mistral_common:
            return self._encode_text(text)
        special_ids = self._vocabulary.added_token_ids
        parts = re.split(r"(\[/?[A-Z_]+\]|</?s>)", text)
        encoded = ((special_ids[part],) if part in special_ids else self._encode_text(part) for part in parts)
        return tuple(token_id for token_ids in encoded for token_id in token_ids)

    def render_prompt(self, prompt: Prompt, **template_kwargs: Any) -> str:
        """Return the text of a question or chat, with thinking switched on. A last assistant message is continued."""
        (messages, prefix), kwargs = self._split_prompt(prompt), self._get_kwargs(template_kwargs)
        if not self._is_mistral_common:
            return self._append_prefix(self._render(messages, True, kwargs), prefix)
        token_ids = [*self._encode_mistral_chat(messages, kwargs), *self.encode(prefix)]
        text = _EncodedText(self._vocabulary.decode(token_ids))
        text.token_ids = token_ids
        return text

    def encode_texts(self, texts: list[str]) -> list[list[int]]:
        """Return the tokens of each text that `render_prompt` returned."""
        if self._is_mistral_common or not texts:
            return [list(text.token_ids if isinstance(text, _EncodedText) else self.encode(text)) for text in texts]
        return self._tokenizer(texts, add_special_tokens=False, return_attention_mask=False, verbose=False)["input_ids"]

    def encode_prompt(self, prompt: Prompt, **template_kwargs: Any) -> list[int]:
        """Return the tokens of `render_prompt`."""
        return self.encode_texts([self.render_prompt(prompt, **template_kwargs)])[0]

    def get_turn_markers(self) -> TurnMarkers:
        key = ("turn_markers", self._source, repr(self._format), self._tokenizer.eos_token)
        if key not in self._vocabulary.cache:
            self._vocabulary.cache[key] = self._find_turn_markers()
        return self._vocabulary.cache[key]

    def get_saved_eos_ids(self) -> int | list[int] | None:
        """Return the `eos_token_id` of the generation config that is saved beside the tokenizer."""
        path, cache = self._tokenizer.name_or_path, self._vocabulary.cache
        if path and ("eos", path) not in cache:
            cache["eos", path] = None
            with suppress(OSError):
                cache["eos", path] = GenerationConfig.from_pretrained(path, local_files_only=True).eos_token_id
        return cache.get(("eos", path))

    def _encode_text(self, text: str) -> tuple[int, ...]:
        token_ids = self._tokenizer.encode(text, add_special_tokens=False)
        has_extra_space = token_ids and self._vocabulary[token_ids[0]] == b" " and not text.startswith(" ")
        return tuple(token_ids[1:] if has_extra_space else token_ids)

    def _split_prompt(self, prompt: Prompt) -> tuple[list[Message], str]:
        """Return the messages for the template, and the assistant prefix, whose thinking it would strip."""
        messages = to_messages(prompt)
        if messages[-1]["role"] != "assistant":
            return messages, ""
        if messages[-1].get("tool_calls"):
            raise ValueError("the last message has `tool_calls`, so it cannot be continued. Append the tool's result")
        return messages[:-1], format_assistant_message(messages[-1], self._format)

    def _append_prefix(self, text: str, prefix: str) -> str:
        start, end = self._format.opener.strip(), self._format.closer.strip()
        if not start or not prefix.lstrip().startswith(start):
            return text + prefix
        if text.rstrip().endswith(end):
            raise ValueError(
                "the last assistant message contains thinking, but the chat template has switched thinking off. "
                "Remove the thinking from the message, or the switch from `chat_template_kwargs`"
            )
        return (text.rstrip().removesuffix(start) if text.rstrip().endswith(start) else text) + prefix

    def _get_kwargs(self, template_kwargs: dict[str, Any]) -> dict[str, Any]:
        """Return the format's template arguments that this template takes, overridden by `template_kwargs`."""
        defaults = self._format.template_kwargs
        if self._is_mistral_common:
            tokenizer: Any = self._tokenizer
            if not tokenizer.tokenizer.instruct_tokenizer.tokenizer.version.supports_model_settings:
                defaults = {}
            defaults = {name: value for name, value in defaults.items() if name != "enable_thinking"}
        kwargs = defaults | template_kwargs
        if "enable_thinking" in kwargs and re.search(r"[ (]thinking is (not )?defined", self._source):
            kwargs.setdefault("thinking", kwargs["enable_thinking"])  # DeepSeek V3.1's name for the switch
        return kwargs

    def _render(self, messages: list[Message], add_generation_prompt: bool, kwargs: dict[str, Any]) -> str:
        if self._is_mistral_common:
            return self._vocabulary.decode(self._encode_mistral_chat(messages, kwargs))
        if not self._has_template:
            return self._render_without_template(messages, kwargs)
        if self._requires_parts():
            messages = [message | {"content": to_parts(message["content"])} for message in messages]
        return self._tokenizer.apply_chat_template(  # type: ignore[return-value]
            messages, add_generation_prompt=add_generation_prompt, tokenize=False, **kwargs
        )

    def _requires_parts(self) -> bool:
        """Whether the template drops content that is a string, as those of some multimodal models do."""
        key, cache = ("requires_parts", self._source), self._vocabulary.cache
        if key not in cache:
            try:
                cache[key] = _SENTINEL not in self._tokenizer.apply_chat_template(
                    to_messages(_SENTINEL), tokenize=False
                )
            except UndefinedError:
                cache[key] = True
        return cache[key]

    def _encode_mistral_chat(self, messages: list[Message], kwargs: dict[str, Any]) -> list[int]:
        return self._tokenizer.apply_chat_template(messages, return_dict=False, **kwargs)  # type: ignore[return-value]

    def _render_without_template(self, messages: list[Message], kwargs: dict[str, Any]) -> str:
        """Return a base model's prompt: a single question verbatim, and a longer chat as a transcript."""
        if unused := [name for name in kwargs if name not in self._format.template_kwargs]:
            raise ValueError(f"the tokenizer has no chat template, so it cannot use `{unused[0]}`")
        bos_id = self._tokenizer.bos_token_id
        bos = self._vocabulary.decode([bos_id]) if self._tokenizer.encode("a")[0] == bos_id else ""
        if len(messages) == 1 and messages[0]["role"] == "user":
            return bos + messages[0]["content"]
        turns = (f"{message['role'].capitalize()}: {message['content']}\n\n" for message in messages)
        return f"{bos}{''.join(turns)}Assistant:"

    def _find_turn_markers(self) -> TurnMarkers:
        added_ids = self._vocabulary.added_token_ids
        tool_call_ids = frozenset(added_ids[marker] for marker in _TOOL_CALL_MARKERS if marker in added_ids)
        if not self._has_template:
            return TurnMarkers(b"", (), (), frozenset(), tool_call_ids)
        known = added_ids if self._is_mistral_common else self._source
        tool_result_ends = tuple(marker.encode() for marker in _TOOL_RESULT_END_MARKERS if marker in known)
        end_markers = [self._find_end_of_turn(), *(marker for marker in _TOOL_STOP_MARKERS if marker in known)]
        end_ids = frozenset(added_ids[marker] for marker in end_markers if marker in added_ids)
        header, default_prefix = self._find_generation_prompt({})
        prefixes = default_prefix, self._find_generation_prompt(self._get_kwargs({}))[1]
        header_bytes = self._vocabulary.join(self.encode(header)).strip(b" ")
        return TurnMarkers(header_bytes, tool_result_ends, prefixes, end_ids, tool_call_ids)

    def _find_generation_prompt(self, kwargs: dict[str, Any]) -> tuple[str, str]:
        """Return the assistant header, and what the template writes after it."""
        without_prompt, with_prompt = (
            self._render(to_messages(_SENTINEL), add, kwargs).rpartition(_SENTINEL)[2] for add in (False, True)
        )
        added = with_prompt.removeprefix(without_prompt) or with_prompt
        tags = [tag for tag in (self._format.opener.strip(), self._format.closer.strip()) if tag and tag in added]
        end = min((added.index(tag) for tag in tags), default=len(added))
        return added[:end], added[end:].strip(" ")

    def _find_end_of_turn(self) -> str | None:
        """Return the added token that the template writes after an assistant message."""
        if self._is_mistral_common:
            return self._tokenizer.eos_token
        question = {"role": "user", "content": "question"}
        chat = [question, {"role": "assistant", "content": _SENTINEL}]
        for messages in (chat, [*chat, question]):  # in some templates only the next header ends a message
            if suffix := self._render(messages, False, {}).partition(_SENTINEL)[2].strip():
                markers = [marker for marker in self._vocabulary.added_token_ids if suffix.startswith(marker)]
                marker = max(markers, key=len, default=None)
                return None if marker and marker in self._format.opener + self._format.closer else marker
        return None
