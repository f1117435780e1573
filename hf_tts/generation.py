"""Questions in, results out."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from transformers import PreTrainedTokenizerBase

from hf_tts.engine.collection import Outcomes, collect_results
from hf_tts.engine.input_processor import InputProcessor, PromptInput, is_token_ids
from hf_tts.methods.base import Method, check_methods
from hf_tts.thinking.records import Result, ResultList

_RUN_OPTIONS = ("seed", "engine", "streamer", "progress", "num_return_sequences")


def generate(
    model: Any,
    tokenizer: PreTrainedTokenizerBase,
    prompts: PromptInput | Sequence[PromptInput],
    method: Method | Sequence[Method],
    **options: Any,
) -> list[Result]:
    """Run a method on each prompt, and return one `Result` for each.

    If some prompts fail, the others still finish. The first error is then raised with all results in `error.results`,
    where a failed prompt has None.

    Args:
        prompts: Each is a question, a list of chat messages, or a list of token ids.
        method: One for all prompts, or a list with one for each.

    Keyword Args:
        seed: With one, a prompt gets the same random numbers in any batch. By default torch's generator supplies it.
        max_answer_tokens: By default the answer may use whatever the thought leaves, and is reserved the smaller of
            1,024 tokens and a quarter of the length limit.
        answer_processors: Logits processors that act on the answer only, such as a JSON grammar.
        format: A `ThinkingFormat` or a preset's name. By default the tokenizer's.
        streamer: A transformers streamer, for one prompt. A search streams text once all its beams share it.
        progress: Show a bar for a long batch. By default, when there are several prompts.
        chat_template_kwargs: For the chat template. Thinking is switched on unless they say otherwise.
        tools: For the chat template.
        engine: `EngineOptions`.
        **generation_settings: As for `model.generate`, and `presence_penalty`. With no length set, the limit is the
            model's context.

    Example:
        >>> [result] = generate(model, tokenizer, ["How many r in raspberry?"], BudgetForcing(num_waits=1), seed=0)
        >>> result.best.answer
    """
    prompt_list, methods = _to_prompt_list(prompts), check_methods(method)
    if isinstance(method, Method):
        methods *= len(prompt_list)
    elif len(methods) != len(prompt_list):
        raise ValueError(
            f"`method` has {len(methods)} methods for {len(prompt_list)} prompts. Give one method, or one for each "
            "prompt. To run several methods on every prompt, use hf_tts.sweep"
        )
    outcomes = _run(model, tokenizer, prompt_list, [[each] for each in methods], options)
    return ResultList(outcomes.get_results(flatten=True))


def sweep(
    model: Any,
    tokenizer: PreTrainedTokenizerBase,
    prompts: PromptInput | Sequence[PromptInput],
    methods: Sequence[Method],
    **options: Any,
) -> list[list[Result]]:
    """`generate` for several methods at once: for each prompt, the result of each method.

    The results are those of separate calls, but tokens on which methods agree are computed once. So budgets that
    differ in their cap or their Waits share one thought.
    """
    prompt_list, methods = _to_prompt_list(prompts), check_methods(methods)
    if len({method.instruction for method in methods}) > 1:
        raise ValueError("`methods` add different instructions to the question, so they cannot share a prompt")
    outcomes = _run(model, tokenizer, prompt_list, [methods] * len(prompt_list), options)
    return ResultList(map(ResultList, outcomes.get_results(flatten=False)))


def _run(
    model: Any,
    tokenizer: PreTrainedTokenizerBase,
    prompts: list[PromptInput],
    methods: list[list[Method]],
    options: dict[str, Any],
) -> Outcomes:
    run_options = {name: options.pop(name) for name in _RUN_OPTIONS if name in options}
    processor = InputProcessor(model, tokenizer, **options)
    states = processor.build_prompt_states(prompts, [own[0].instruction for own in methods])
    outcomes = collect_results(processor.model, states, methods, **run_options)
    for state, own_methods, row in zip(states, methods, outcomes.rows):
        for index, (method, outcome) in enumerate(zip(own_methods, row)):
            if isinstance(outcome, Result) and not isinstance(state, Exception):
                row[index] = replace(outcome, question=state.question, method=method.label)
    return outcomes


def _to_prompt_list(prompts: Any) -> list[PromptInput]:
    if isinstance(prompts, str):
        return [prompts]
    prompts = prompts.tolist() if hasattr(prompts, "tolist") else list(prompts)
    return [prompts] if is_token_ids(prompts) or (prompts and isinstance(prompts[0], dict)) else prompts
