"""From questions and chats to `PromptState`s: the chat template, tokenization and length validation."""

from collections.abc import Sequence
from dataclasses import replace
from numbers import Integral
from typing import Any

from transformers import PreTrainedTokenizerBase

from hf_tts.engine.backends import check_generation_params, get_model_info, resolve_model
from hf_tts.engine.generation_params import GenerationParams
from hf_tts.engine.images import extract_images, get_tokenizer, process_images
from hf_tts.engine.logits_processors import Processor
from hf_tts.engine.prompt_state import PromptSettings, PromptState, create_prompt_state
from hf_tts.thinking.delimiters import Delimiters, Prompt, to_messages
from hf_tts.thinking.formats import FormatLike
from hf_tts.thinking.messages import to_parts

type PromptInput = Prompt | Sequence[int]

_CHARACTERS_PER_TOKEN = 8  # a text longer than this many for each token of the context is measured in parts first


class InputProcessor:
    """A model, a tokenizer and generation settings, validated. See `hf_tts.generate` and `PromptSettings`."""

    def __init__(
        self,
        model: Any,
        tokenizer: PreTrainedTokenizerBase,
        *,
        max_answer_tokens: int | None = None,
        format: FormatLike = None,
        chat_template_kwargs: dict[str, Any] | None = None,
        tools: Sequence[Any] | None = None,
        answer_processors: Sequence[Processor] = (),
        box_on_cut: bool = False,
        strict_budgets: bool = False,
        **generation_settings: Any,
    ) -> None:
        self.model = resolve_model(model)
        params = GenerationParams.from_arguments(get_model_info(self.model, tokenizer), generation_settings)
        self.params = replace(params, answer_processors=check_answer_processors(answer_processors))
        check_generation_params(self.model, self.params)
        self.delimiters = Delimiters(get_tokenizer(tokenizer), format, self.params.eos_token_id)
        self.max_answer_tokens, self._tokenizer_or_processor = max_answer_tokens, tokenizer
        self.template_kwargs = (chat_template_kwargs or {}) | ({"tools": tools} if tools else {})
        self._settings = PromptSettings(
            delimiters=self.delimiters,
            params=self.params,
            max_answer_tokens=max_answer_tokens,
            box_on_cut=box_on_cut,
            strict_budgets=strict_budgets,
        )

    def render_prompt(self, prompt: Prompt, instruction: str = "") -> str:
        """The prompt's text, with `instruction` added to its last question."""
        messages = to_messages(prompt)
        if instruction:
            index = _find_last_question(messages)
            content, suffix = messages[index]["content"], f"\n\n{instruction}"
            messages[index] = messages[index] | {
                "content": content + (suffix if isinstance(content, str) else to_parts(suffix))
            }
        return self.delimiters.render_prompt(messages, **self.template_kwargs)

    def build_prompt_state(self, prompt: Prompt, text: str) -> PromptState:
        """The state of `prompt`, which was rendered as `text`."""
        self._check_text_length(text, "the prompt")
        [token_ids] = self.delimiters.encode_texts([text])
        return PromptState(token_ids, self._settings, question=_get_question(prompt))

    def build_prompt_states(
        self, prompts: Sequence[PromptInput], instructions: Sequence[str]
    ) -> list[PromptState | ValueError]:
        """Render and tokenize a batch. A prompt that is too long gives its error, and a malformed one raises."""
        names = [f"prompts[{index}]" for index in range(len(prompts))] if len(prompts) > 1 else ["the prompt"]
        outcomes: dict[int, Any] = {}
        texts: dict[int, str] = {}
        prompts, images = zip(*map(extract_images, prompts, names)) if prompts else ((), ())
        for index, (prompt, instruction) in enumerate(zip(prompts, instructions)):
            if not is_token_ids(prompt):
                texts[index] = self.render_prompt(prompt, instruction)  # type: ignore[arg-type]
            elif instruction:
                raise ValueError(f"the method adds to the question, but {names[index]} is a list of token ids")
        for index, text in list(texts.items()):
            try:
                self._check_text_length(text, names[index])
            except ValueError as error:
                outcomes[index] = error
                del texts[index]
        for index in [index for index in texts if images[index]]:
            arguments = self.model, self._tokenizer_or_processor, texts.pop(index), images[index], names[index]
            token_ids, inputs = process_images(*arguments)
            options = {"question": _get_question(prompts[index]), "name": names[index], "images": inputs}  # type: ignore[arg-type]
            outcomes[index] = create_prompt_state(token_ids, self._settings, **options)
        encoded = dict(zip(texts, self.delimiters.encode_texts(list(texts.values()))))
        for index, prompt in enumerate(prompts):
            if index not in outcomes:
                token_ids = encoded[index] if index in encoded else list(map(int, prompt))  # type: ignore[arg-type]
                question = _get_question(prompt) if index in encoded else None  # type: ignore[arg-type]
                outcomes[index] = create_prompt_state(token_ids, self._settings, question=question, name=names[index])
        return [outcomes[index] for index in range(len(prompts))]

    def _check_text_length(self, text: str, name: str) -> None:
        """Reject a huge text without tokenizing all of it."""
        max_model_len = self.params.max_model_len
        length = _CHARACTERS_PER_TOKEN * max_model_len
        while length < len(text):
            if len(self.delimiters.encode_texts([text[:length]])[0]) > max_model_len:
                raise ValueError(
                    f"{name} is too long: the first {length} of its {len(text)} characters exceed max_model_len "
                    f"({max_model_len} tokens)"
                )
            length *= 2


def is_token_ids(prompt: Any) -> bool:
    return isinstance(prompt, Sequence) and len(prompt) > 0 and all(isinstance(item, Integral) for item in prompt)


def check_answer_processors(processors: Any) -> tuple[Processor, ...]:
    if not isinstance(processors or (), list | tuple) or not all(map(callable, processors or ())):
        raise ValueError(f"`answer_processors` must be a list of logits processors, but is {processors!r:.200}")
    return tuple(processors or ())


def _find_last_question(messages: list[dict[str, Any]]) -> int:
    return max((index for index, message in enumerate(messages) if message["role"] == "user"), default=0)


def _get_question(prompt: Prompt) -> str:
    messages = to_messages(prompt)
    return _get_text(messages[_find_last_question(messages)])


def _get_text(message: dict[str, Any]) -> str:
    content = message.get("content") or ""
    return content if isinstance(content, str) else "".join(part.get("text", "") for part in content)
