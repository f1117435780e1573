"""s1's supervised fine-tuning, on TRL's `SFTTrainer`."""

import warnings
from typing import Any

from transformers import PreTrainedTokenizerBase

from hf_tts.answers import split_steps
from hf_tts.checks import check_choice, check_count, import_optional
from hf_tts.engine.backends.local.model_spec import get_max_model_len
from hf_tts.evaluation.sources import Row
from hf_tts.evaluation.tasks import Problem, build_prompt
from hf_tts.methods import StepConditional, TokenConditional
from hf_tts.thinking.delimiters import Delimiters
from hf_tts.thinking.formats import FormatLike, ThinkingFormat, resolve_format
from hf_tts.training.recipes import create_config, create_trainer
from hf_tts.training.traces import get_trace_issue, load_traces

RECIPE = {
    "num_train_epochs": 5,
    "learning_rate": 1e-5,
    "lr_scheduler_type": "cosine",
    "warmup_steps": 0.05,
    "adam_beta1": 0.9,
    "adam_beta2": 0.95,
    "weight_decay": 1e-4,
    "save_strategy": "epoch",
    "save_total_limit": 1,
}
_LORA_LEARNING_RATE = 2e-4
_MAX_LENGTH = 32768
_IGNORE_INDEX = -100
_MAX_REPORTED_ISSUES = 3


def sft_trainer(
    model: Any,
    tokenizer: PreTrainedTokenizerBase,
    data: Any = "s1k",
    *,
    format: FormatLike = None,
    control: str | None = None,
    max_length: int | None = None,
    drop_long: bool = False,
    skip_bad_rows: bool = False,
    batch_size: int = 16,
    lora_rank: int | None = None,
    **config: Any,
) -> Any:
    """An `SFTTrainer` with s1's recipe. Call its `train`. What it saves carries the format.

    Trainable weights in half precision are converted to float32, in place.

    Args:
        data, format, control, drop_long, skip_bad_rows: See `sft_dataset`.
        max_length: By default 32,768, or the model's context if that is less.
        batch_size: Sequences in an update, over all processes.
        lora_rank: Train a LoRA adapter of this rank, at a learning rate of 2e-4.
        **config: `SFTConfig` options, which replace the paper's.
    """
    trl, format = import_optional("trl", "train"), get_training_format(tokenizer, format)
    check_count("batch_size", batch_size, minimum=1)
    if config.get("packing"):
        raise ValueError("`packing` is not supported, because it can truncate an answer")
    settings = RECIPE | ({"learning_rate": _LORA_LEARNING_RATE} if lora_rank else {}) | config | {"max_length": None}
    args = create_config(trl.SFTConfig, batch_size, settings)
    max_length = min(_MAX_LENGTH, get_max_model_len(model)) if max_length is None else max_length
    dataset = sft_dataset(
        data,
        tokenizer,
        format=format,
        control=control,
        max_length=max_length,
        drop_long=drop_long,
        skip_bad_rows=skip_bad_rows,
    )
    format.save_to(tokenizer)
    return create_trainer(
        trl.SFTTrainer, model, lora_rank, args=args, train_dataset=dataset, processing_class=tokenizer
    )


def sft_dataset(
    data: Any,
    tokenizer: PreTrainedTokenizerBase,
    *,
    format: FormatLike = None,
    control: str | None = None,
    max_length: int = _MAX_LENGTH,
    drop_long: bool = False,
    skip_bad_rows: bool = False,
) -> Any:
    """A `Dataset` of `input_ids` and `labels`, with loss on the thinking and the answer only.

    The reply is assembled from the same tokens that budget forcing uses, not by the chat template, which may strip
    the thinking. Nothing is ever truncated.

    Args:
        data: `s1k`, `s1k-1.1`, curated data, or any source that `load_traces` reads.
        format: By default the tokenizer's, or s1's if it has none.
        control: `tokens` or `steps` adds that conditional baseline's instruction, for the next power of two.
        drop_long: Leave out rows longer than `max_length`, which are otherwise an error.
        skip_bad_rows: Leave out rows with a missing or truncated trace, which are otherwise an error.
    """
    check_count("max_length", max_length, minimum=1)
    if control is not None:
        check_choice("control", control, ("tokens", "steps"))
    delimiters = Delimiters(tokenizer, get_training_format(tokenizer, format))
    traces = _select_usable_traces(load_traces(data, skip_bad_rows=skip_bad_rows), delimiters, skip_bad_rows)
    examples = [_build_example(trace, delimiters, control) for trace in traces]
    kept_examples = [example for example in examples if len(example["input_ids"]) <= max_length]
    if long_count := len(examples) - len(kept_examples):
        longest = max(len(example["input_ids"]) for example in examples)
        message = (
            f"{long_count} of {len(examples)} rows are longer than `max_length` ({max_length}), up to {longest} tokens"
        )
        if not (drop_long and kept_examples):
            raise ValueError(f"{message}, and truncation would remove their answers. Raise it, or set `drop_long`")
        warnings.warn(f"{message}, and were left out", stacklevel=2)
    return import_optional("datasets", "train").Dataset.from_list(kept_examples)


def get_training_format(tokenizer: PreTrainedTokenizerBase, format: FormatLike) -> ThinkingFormat:
    return resolve_format(tokenizer, format or ThinkingFormat.from_tokenizer(tokenizer, default="s1"))


def _select_usable_traces(traces: list[Row], delimiters: Delimiters, skip_bad_rows: bool) -> list[Row]:
    format, usable_traces, issues = delimiters.format, [], []
    for row_number, trace in enumerate(traces, start=1):
        thinking = trace["thinking"].removeprefix(format.opener.strip()).removesuffix(format.closer.strip()).strip()
        if issue := get_trace_issue(trace):
            issues.append(f"row {row_number} {issue}")
        elif delimiters.end_bytes in thinking.encode():
            issues.append(f"row {row_number} has the end delimiter of `format`, {format.closer!r}, inside its thinking")
        else:
            usable_traces.append(trace | {"thinking": thinking})
    if issues:
        summary = f"{len(issues)} of {len(traces)} rows cannot be trained on"
        examples = "; ".join(issues[:_MAX_REPORTED_ISSUES])
        if not usable_traces:
            raise ValueError(f"{summary}: {examples}. If one column holds each whole reply, set `trace_column`")
        if not skip_bad_rows:
            raise ValueError(f"{summary}: {examples}. Set `skip_bad_rows` to leave them out")
        warnings.warn(f"{summary}, and were left out: {examples}", stacklevel=3)
    return usable_traces


def _build_example(trace: Row, delimiters: Delimiters, control: str | None) -> dict[str, list[int]]:
    format, thinking, answer, instruction = delimiters.format, trace["thinking"], trace["attempt"], ""
    if control == "tokens":
        instruction = TokenConditional(tokens=_round_up_to_power_of_two(len(delimiters.encode(thinking)))).instruction
    elif control == "steps":
        method = StepConditional(steps=_round_up_to_power_of_two(len(steps := split_steps(thinking))))
        instruction = method.instruction
        thinking = "\n\n".join(method.format_countdown(method.steps - index) + step for index, step in enumerate(steps))

    problem = Problem(trace["question"], answer, messages=trace["history"])
    messages = build_prompt(problem, instruction)
    prompt, prompt_ids = delimiters.render_prompt(messages), delimiters.encode_prompt(messages)
    start_ids = () if prompt.rstrip().endswith(format.opener.strip()) else delimiters.start_ids
    answer = answer if format.closer[-1].isspace() or format.opener else f" {answer}"
    completion_ids = [*start_ids, *delimiters.encode(thinking), *delimiters.end_ids, *delimiters.encode(answer)]
    completion_ids.append(delimiters.tokenizer.eos_token_id)
    return {"input_ids": prompt_ids + completion_ids, "labels": [_IGNORE_INDEX] * len(prompt_ids) + completion_ids}


def _round_up_to_power_of_two(count: int) -> int:
    return 1 << max(0, count - 1).bit_length()
