"""What every method has."""

import re
from collections.abc import Container, Iterator, Sequence
from dataclasses import dataclass, fields
from typing import Any, ClassVar, Literal, NoReturn

from transformers import PreTrainedTokenizerBase

from hf_tts.engine import Branch, EngineOptions
from hf_tts.engine.backend import check_sampling_params
from hf_tts.engine.binding import BoundMethod
from hf_tts.thinking.budget import Budget
from hf_tts.thinking.formats import FormatLike
from hf_tts.thinking.records import Completion

type SamplingMode = Literal["always", "on_request", "never"]


@dataclass(frozen=True, kw_only=True)
class Method:
    """A way to spend thinking tokens. Subclass it as a frozen dataclass and override `run`.

    Each field becomes a command-line flag, with its line under `Args:` as the help.

    Args:
        temperature: Replaces the call's and the model's, and turns sampling on. 0 is greedy.
        top_p: Replaces the call's and the model's, and turns sampling on.
        top_k: Replaces the call's and the model's, and turns sampling on. 0 disables it.
        name: The method's label in reports. By default, the method as one would type it.

    Attributes:
        BUDGET_FIELDS: The fields that set how much is spent. Methods that differ only in these lie on one curve. A
            class that does not declare it has all its own numeric fields as budget fields.
        CURVE_COST: What the curve's x axis measures.
        SAMPLING: Whether it samples always, only when the call or its own fields ask for it, or never.
        SHARES_THOUGHT: Whether instances with equal sampling settings share one thought, and so are run as a sweep.
    """

    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    name: str | None = None

    BUDGET_FIELDS: ClassVar[tuple[str, ...]] = ()
    CURVE_COST: ClassVar[Literal["thinking_tokens", "generated_tokens"]] = "thinking_tokens"
    SAMPLING: ClassVar[SamplingMode] = "on_request"
    SHARES_THOUGHT: ClassVar[bool] = False

    def __post_init__(self) -> None:
        check_sampling_params(**self.sampling)
        if self.name is not None and not (isinstance(self.name, str) and self.name.strip()):
            raise ValueError(f"`name` must be a string that is not empty, but is {self.name!r}")

    async def run(self, root: Branch) -> list[Completion]:
        """Grow the prompt's branch into completions, best first."""
        raise NotImplementedError(f"{type(self).__name__} must override `run`")

    def get_budget(self) -> Budget | None:
        """The budget that `run` will think under, if it is known, so that it can be validated before any work."""
        return None

    @property
    def sampling(self) -> dict[str, Any]:
        """The sampling options that this method sets, for `Branch.sample`."""
        options = {"temperature": self.temperature, "top_p": self.top_p, "top_k": self.top_k}
        return {name: value for name, value in options.items() if value is not None}

    @property
    def instruction(self) -> str:
        """Text that follows the question, after a blank line."""
        return ""

    @property
    def num_outputs(self) -> int:
        """How many separate completions one run gives, which `num_return_sequences` can ask for."""
        return 1

    @property
    def token_range(self) -> tuple[int, int | None]:
        """The minimum and maximum thinking tokens that the user asked for, by which Control is measured."""
        return getattr(self, "min_thinking_tokens", 0), getattr(self, "max_thinking_tokens", None)

    @property
    def label(self) -> str:
        """`name`, or else the method as one would type it, without the fields that have their default."""
        return self.name or self._format_fields(omit=(), attribute="label")

    @property
    def curve_label(self) -> str:
        """The label of its scaling curve, which omits the budget fields."""
        return self.format_curve_label()

    def format_curve_label(self, *swept_fields: str) -> str:
        """`curve_label`, without `swept_fields` too."""
        omitted_fields = {"name", *swept_fields, *self._iterate_budget_fields()}
        return self._format_fields(omit=omitted_fields, attribute="curve_label")

    def bind(
        self,
        tokenizer: PreTrainedTokenizerBase,
        *,
        streamer: Any = None,
        seed: int | None = None,
        max_answer_tokens: int | None = None,
        answer_processors: Sequence[Any] = (),
        format: FormatLike = None,
        engine: EngineOptions | None = None,
    ) -> BoundMethod:
        """This method as `model.generate`'s loop. The arguments are those of `hf_tts.generate`.

        A streamer must be given here, because transformers does not pass its own on.

        Example:
            >>> ids = model.generate(**inputs, custom_generate=Sage(width=2).bind(tokenizer), max_new_tokens=4096)
        """
        if self.instruction:
            raise ValueError(f"{self.label} adds to the question, but `bind` gets only ids. Use hf_tts.generate")
        return BoundMethod(self, tokenizer, streamer, seed, max_answer_tokens, answer_processors, format, engine)

    def __call__(self, *args: Any, **kwargs: Any) -> NoReturn:
        """transformers ignores a `custom_generate` that is not callable, and would decode without the method."""
        raise TypeError(
            f"`custom_generate` needs a bound method: pass {self._format_fields((), 'label')}.bind(tokenizer)"
        )

    def _iterate_budget_fields(self) -> Iterator[str]:
        inherited: set[str] = set()
        for cls in reversed(type(self).__mro__):
            own = vars(cls).get("__dataclass_fields__", {}).keys() - inherited
            yield from vars(cls).get(
                "BUDGET_FIELDS", [name for name in own if type(getattr(self, name)) in (int, float)]
            )
            inherited |= own

    def _format_fields(self, omit: Container[str], attribute: str) -> str:
        values = {field.name: getattr(self, field.name) for field in fields(self) if field.name not in omit}
        texts = (
            f"{name}={getattr(value, attribute) if isinstance(value, Method) else get_stable_repr(value)}"
            for name, value in values.items()
            if value != self.__dataclass_fields__[name].default
        )
        return f"{type(self).__name__}({', '.join(texts)})"


def check_methods(methods: Method | Sequence[Method]) -> list[Method]:
    listed = list(methods) if isinstance(methods, list | tuple) else [methods]
    if not listed or not all(isinstance(method, Method) for method in listed):
        raise ValueError(f"`method` must be an instance such as BudgetForcing() or Sage(), but is {methods!r:.200}")
    return listed  # type: ignore[return-value]


def get_stable_repr(value: Any) -> str:
    """A setting as text that is the same in every process, so without the address of any object."""
    if isinstance(value, Method):
        return value.label
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(get_stable_repr, value))}]"
    if type(value).__module__ == "torch" and hasattr(value, "tolist"):
        return repr(value.tolist())
    if type(value).__repr__ is not object.__repr__:
        return getattr(value, "__qualname__", None) or re.sub(r" at 0x\w+", "", repr(value))
    # A user's object may count its calls or keep a log, so only its strings and floats are taken for settings.
    kinds = object if type(value).__module__.startswith("transformers.") else str | float
    settings = ((k, v) for k, v in getattr(value, "__dict__", {}).items() if isinstance(v, kinds) and k[0] != "_")
    return f"{type(value).__name__}({', '.join(f'{name}={get_stable_repr(item)}' for name, item in settings)})"
