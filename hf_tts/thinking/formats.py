"""How each model family delimits a thinking span, and how the format is detected from a tokenizer."""

from dataclasses import asdict, dataclass, field
from typing import Any

from transformers import PreTrainedTokenizerBase

from hf_tts.checks import check_choice
from hf_tts.thinking.vocabulary import get_added_token_ids

_TOKENIZER_CONFIG_KEY = "thinking_format"


@dataclass(frozen=True)
class ThinkingFormat:
    r"""The delimiters of a thinking span, with the newlines that the model was trained with.

    The end-of-thinking token is the first token of `closer` after any newline. With an empty `opener`, the completion
    starts in the thinking span and EOS is the end-of-thinking token.

    Args:
        opener: The start delimiter, such as `"<think>\n"`.
        closer: The end delimiter, such as `"\n</think>\n\n"`.
        answer_prefix: Follows `closer` when the budget ends thinking, unless the budget has its own.
        template_kwargs: The chat template arguments that switch thinking on.
    """

    opener: str
    closer: str
    answer_prefix: str = ""
    template_kwargs: dict[str, Any] = field(default_factory=dict, hash=False)

    def __post_init__(self) -> None:
        if not self.closer.strip():
            raise ValueError(f"`closer` must contain more than whitespace, but is {self.closer!r}")
        if self.opener and not self.opener.strip():
            raise ValueError(f"`opener` must be empty or contain more than whitespace, but is {self.opener!r}")

    @staticmethod
    def from_tokenizer(tokenizer: PreTrainedTokenizerBase, *, default: str | None = None) -> "ThinkingFormat":
        """The format saved with the tokenizer, else the one its chat template writes, else its added tokens'.

        If nothing shows one, it is the preset named `default`, or an error.
        """
        if saved := tokenizer.init_kwargs.get(_TOKENIZER_CONFIG_KEY):
            return ThinkingFormat(**saved)
        for search_text in (str(tokenizer.chat_template), get_added_token_ids(tokenizer)):
            for marker, name in FORMAT_MARKERS.items():
                if marker in search_text:
                    return PRESETS[name]
        if default:
            return resolve_format(tokenizer, default)
        raise ValueError(
            f"the tokenizer of {tokenizer.name_or_path!r} shows no known way to mark a thought. Set `format` to a "
            f"ThinkingFormat or to one of {', '.join(PRESETS)}; plain suits any model"
        )

    def save_to(self, tokenizer: PreTrainedTokenizerBase) -> None:
        """Make `from_tokenizer` find this format, also after `save_pretrained` and a reload."""
        tokenizer.init_kwargs[_TOKENIZER_CONFIG_KEY] = asdict(self)


PRESETS = {
    "think": ThinkingFormat("<think>\n", "\n</think>\n\n", template_kwargs={"enable_thinking": True}),
    "s1": ThinkingFormat("<|im_start|>think\n", "\n<|im_start|>answer\n", answer_prefix="Final Answer:"),
    "gpt-oss": ThinkingFormat("<|channel|>analysis<|message|>", "<|end|><|start|>assistant<|channel|>final<|message|>"),
    "mistral": ThinkingFormat("[THINK]", "[/THINK]", template_kwargs={"reasoning_effort": "high"}),
    "seed-oss": ThinkingFormat("<seed:think>", "</seed:think>"),
    "gemma4": ThinkingFormat("<|channel>thought\n", "<channel|>", template_kwargs={"enable_thinking": True}),
    "plain": ThinkingFormat("", "\n\nFinal Answer:"),
}

FORMAT_MARKERS = {
    "<|channel|>": "gpt-oss",
    "<|channel>": "gemma4",
    "<seed:think>": "seed-oss",
    "</seed:think>": "seed-oss",
    "[THINK]": "mistral",
    "<think>": "think",
    "</think>": "think",
    "Your name is Phi, an AI math expert": "think",  # Phi-4-mini-reasoning has no tag in its template or vocabulary
}

FormatLike = ThinkingFormat | str | None


def resolve_format(tokenizer: PreTrainedTokenizerBase, format: FormatLike) -> ThinkingFormat:
    """The format that a `format=` argument stands for."""
    if format is None:
        return ThinkingFormat.from_tokenizer(tokenizer)
    if isinstance(format, ThinkingFormat):
        return format
    check_choice("format", format, PRESETS)
    return PRESETS[format]
