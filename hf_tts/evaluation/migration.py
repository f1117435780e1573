"""Decides whether a call continues a run of format 1, by computing that format's own digests."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from hf_tts.evaluation.digest import compute_digest
from hf_tts.evaluation.engine_adapter import EngineAdapter
from hf_tts.evaluation.resume import SettingsMismatchError, check_same_settings
from hf_tts.evaluation.schema import WITHHELD, StoredProblem, StoredRun

_DEFAULT_TOP_K, _DEFAULT_MAX_ANSWER_TOKENS = 50, 1024  # of hf_tts 0.1
_LENGTH_LIMITS = ("max_new_tokens", "max_length")


def migrate_run(stored: StoredRun, request: StoredRun, adapter: EngineAdapter, directory: Path) -> StoredRun:
    """`stored` with the fingerprints of `request`. Raises ValueError if their settings differ."""
    assert stored.settings.format_1
    old, new = stored.settings.format_1, request.settings.generation
    old_generation = old["generation"] | {"system": None, "box_on_cut": False, "answer_processors": []}
    old_generation |= {name: adapter.normalize_length_limit(old_generation[name]) for name in _LENGTH_LIMITS}
    current = new | {
        "dtype": str(adapter.model.dtype),
        "weights": _compute_weights_digest(adapter.model),
        "format": {name: new["format"].get(name) for name in old["format"]},
        **adapter.describe_as_format_1(),
    }
    names = ("dtype", "weights", "chat_template", "chat_template_kwargs", "format", "seed", "instruction")
    check_same_settings({name: old[name] for name in names}, {name: current[name] for name in names}, directory)

    problems = _identify_problems(stored, request, directory)
    changed_defaults = {}  # each keyword that continues the run, with its flag
    if old_generation["top_k"] == _DEFAULT_TOP_K != new["top_k"]:
        changed_defaults["top_k=50"] = "--default-top-k 50"
    if (limit := old_generation["max_new_tokens"]) and new["max_new_tokens"] is None:  # it can be the checkpoint's
        changed_defaults[f"max_new_tokens={limit}"] = f"--max-new-tokens {limit}"
    if old_generation["max_answer_tokens"] is None:
        limit = old_generation["max_answer_tokens"] = _get_default_answer_limit(problems, old_generation, adapter)
        if new["max_answer_tokens"] != limit:
            changed_defaults[f"max_answer_tokens={limit}"] = f"--max-answer-tokens {limit}"
    if new["box_on_cut"]:
        changed_defaults["box_on_cut=False"] = "--no-box-on-cut"
    if changed_defaults:
        raise SettingsMismatchError(
            f"{directory} was stored by hf_tts 0.1, whose defaults were different. To continue it, pass "
            f"{', '.join(changed_defaults)} (on the command line: {' '.join(changed_defaults.values())}). "
            "Otherwise use another directory"
        )
    check_same_settings(old_generation, {name: current[name] for name in old_generation}, directory)

    ids = {old_problem.id: problem.id for old_problem, problem in zip(stored.problems, problems)}
    replies = (replace(reply, problem_id=ids[reply.problem_id]) for reply in stored.replies.values())
    settings = replace(stored.settings, generation=new, format_1=None)
    return StoredRun(settings, problems, {reply.key: reply for reply in replies}, stored.grades)


def _identify_problems(stored: StoredRun, request: StoredRun, directory: Path) -> list[StoredProblem]:
    """The stored problems, with the id and the question of each gated one taken from the task that it belongs to."""
    assert stored.settings.format_1
    indices = {problem.format_1_index for problem in stored.problems if problem.gated} - {None}
    if not indices:
        return stored.problems
    for task in {problem.task for problem in request.problems}:
        prefix = [problem for problem in request.problems if problem.task == task][: len(indices)]
        if compute_digest([(each.question, each.answer) for each in prefix]) == stored.settings.format_1["problems"]:
            return [
                old if (i := old.format_1_index) is None else replace(old, id=prefix[i].id, question=prefix[i].question)
                for old in stored.problems
            ]
    raise SettingsMismatchError(
        f"{directory} holds a run with different settings: `problems` have changed. Use another directory"
    )


def _get_default_answer_limit(problems: list[StoredProblem], generation: dict[str, Any], adapter: EngineAdapter) -> int:
    """hf_tts 0.1 allowed a quarter of the tokens that can follow the prompt, up to 1,024. This is the largest value."""
    old_problems = (problem for problem in problems if problem.format_1_index is not None)
    prompts = (text.replace(WITHHELD, each.question) for each in old_problems for text in each.prompts.values())
    prompt_length = min(len(adapter.tokenizer.encode(text, add_special_tokens=False)) for text in prompts)
    max_length = min(adapter.max_model_len, generation["max_length"] or adapter.max_model_len)
    limit = min(max_length - prompt_length, generation["max_new_tokens"] or max_length)
    return max(1, min(_DEFAULT_MAX_ANSWER_TOKENS, limit // 4))


def _compute_weights_digest(model: Any) -> str:
    tensors = [p.detach().flatten() for p in model.parameters() if p.is_floating_point() and not p.is_meta]
    return compute_digest([tensor[:: len(tensor) // 256 + 1].tolist() for tensor in tensors])
