"""Reads rows of reasoning traces, in any supported layout, into one set of columns."""

import json
from collections.abc import Iterable, Sequence
from itertools import chain
from pathlib import Path
from typing import Any

from hf_tts.evaluation.sources import Row, find_column, read_rows
from hf_tts.evaluation.tasks import QUESTION_COLUMNS, get_cell_text, make_header_predicate, require_column
from hf_tts.evaluation.tasks.cells import check_cell, decode_collection, is_empty_cell
from hf_tts.evaluation.tasks.layout import CHAT_COLUMNS
from hf_tts.training.traces.chats import Turn, is_chat, parse_chat
from hf_tts.training.traces.questions import QuestionReader
from hf_tts.training.traces.splitting import (
    OPENTHOUGHTS_DELIMITERS,
    ends_inside_box,
    is_reasoning_reply,
    split_at_delimiters,
    split_reply,
)

TRUNCATED = "has a trace that was cut short"
_HUB_IDS = {"s1k": "simplescaling/s1K", "s1k-1.1": "simplescaling/s1K-1.1"}
_COLUMN_NAMES = {
    "question": QUESTION_COLUMNS,
    "chat": CHAT_COLUMNS,
    "system": ("system", "system_prompt"),
    "history": ("history",),
    "thinking": (
        *("thinking", "deepseek_thinking_trajectory", "thinking_trajectories", "deepseek_reasoning"),
        *("reasoning_content", "reasoning", "thought"),
    ),
    "attempt": ("attempt", "deepseek_attempt", "deepseek_solution", "response", "output"),
    "trace": ("trace", "model_answer", "generation", "completion"),
    "generations": ("generations",),
    "solution": ("solution", "ground_truth_solution"),
    "final_answer": ("answer", "final_answer", "expected_answer", "gold", "ground_truth"),
    **{name: (name,) for name in ("domain", "solved", "finish_reason", "trace_issue")},
}
_LIMO_COLUMNS = {"question", "solution", "answer"}


def load_traces(
    source: Any,
    *,
    question_column: str | None = None,
    answer_column: str | None = None,
    trace_column: str | None = None,
    skip_bad_rows: bool = False,
    has_teacher: bool = False,
    **source_options: Any,
) -> list[Row]:
    """The source's rows, each with these columns, which are empty where the source lacks them.

    `question`, `thinking` and `attempt` (the trace's answer) are the example. `history` lists the chat messages before
    the question. `solution` and `final_answer` are the reference. `trace_issue` says why a trace is unusable. `domain`
    and `solved` are for curation. Unrecognized columns are kept.

    Args:
        question_column, answer_column, trace_column: The question, the reference, and a complete reply. By default
            they are found by name.
        skip_bad_rows: A line that cannot be parsed gives a row with a `trace_issue`, and not an error.
        has_teacher: Take `solution` as the trace only if most solutions read as a reasoning model's replies.
        **source_options: `config` and `split`, for a Hub dataset.
    """
    source = _HUB_IDS.get(source.lower(), source) if isinstance(source, str) else source
    bad_rows: list[Row] = []
    if skip_bad_rows and isinstance(source, str | Path):
        source_options["on_bad_row"] = lambda location, reason: bad_rows.append(
            {"trace_issue": f"could not be read ({location}: {reason})"}
        )
    rows = [*read_rows(source, make_header_predicate(question_column), **source_options), *bad_rows]
    if not all(isinstance(row, dict) for row in rows):
        raise ValueError("each row of the data must be a dict from column names to values")
    if not (rows := [row for row in rows if not all(map(is_empty_cell, row.values()))]):
        raise ValueError("the data has no rows")
    column_names = list(dict.fromkeys(chain.from_iterable(rows)))
    columns = _find_columns(column_names, answer_column, trace_column)
    questions = QuestionReader(rows, question_column, columns["solution" if answer_column else "final_answer"])
    columns["explicit_question"] = [questions.column] if question_column else []
    if questions.column not in columns["chat"]:
        columns["question"] = [questions.column, *columns["question"]]
    cells = [{field: _get_first_cell(row, names) for field, names in columns.items()} for row in rows]
    if not answer_column:
        _use_solutions_as_traces(cells, is_limo=not has_teacher and set(column_names) == _LIMO_COLUMNS)
    if columns["thinking"] and not columns["attempt"]:  # as in question, reasoning, answer
        cells = [row_cells | {"attempt": row_cells["final_answer"]} for row_cells in cells]
    used_columns = set(chain(questions.prompt_columns, *columns.values()))
    return [
        {name: value for name, value in row.items() if name not in used_columns}
        | _read_trace(row, row_cells, questions)
        for row, row_cells in zip(rows, cells)
    ]


def get_trace_issue(trace: Row) -> str | None:
    """Why a row of `load_traces` cannot be trained on, or None."""
    if trace["trace_issue"]:
        return trace["trace_issue"]
    if ends_inside_box(trace["attempt"]):
        return TRUNCATED
    return next((f"has no {name!r}" for name in ("question", "thinking", "attempt") if not trace[name]), None)


def _find_columns(column_names: list[str], answer_column: str | None, trace_column: str | None) -> dict[str, list[str]]:
    """For each field, the columns that may hold it, in order of preference."""
    columns = {
        field: [column for name in names if (column := find_column(column_names, [name]))]
        for field, names in _COLUMN_NAMES.items()
    }
    if answer_column:
        columns["solution"] = [require_column("the data", column_names, "answer_column", answer_column, ())]
        columns["final_answer"] = []
    if trace_column:
        column = require_column("the data", column_names, "trace_column", trace_column, ())
        columns = {field: [name for name in names if name != column] for field, names in columns.items()}
        columns |= {"thinking": [], "attempt": [], "generations": [], "trace": [column]}
    return columns


def _get_first_cell(row: Row, columns: Iterable[str]) -> Any:
    return next((row[column] for column in columns if not is_empty_cell(row.get(column))), None)


def _use_solutions_as_traces(cells: list[Row], is_limo: bool) -> None:
    """LIMO keeps the trace in `solution`, where a problem set keeps a reference solution."""
    candidates = [
        row
        for row in cells
        if row["solution"] is not None and row["final_answer"] is not None
        if all(row[field] is None for field in ("thinking", "attempt", "trace", "generations", "chat"))
    ]
    if is_limo or 2 * sum(is_reasoning_reply(get_cell_text(row["solution"])) for row in candidates) >= len(candidates):
        for row in candidates:
            row["trace"], row["solution"] = row["solution"], None


def _read_trace(row: Row, cells: Row, questions: QuestionReader) -> Row:
    trace: Row = {"question": "", "history": [], "thinking": "", "attempt": ""}
    trace |= {field: get_cell_text(cells[field]) for field in ("final_answer", "domain", "solved", "trace_issue")}
    trace["solution"] = get_cell_text(cells["solution"]) or trace["final_answer"]
    if isinstance(cells["final_answer"], list):  # several accepted answers
        trace["final_answer"] = json.dumps(list(map(get_cell_text, cells["final_answer"])))
    try:
        history, question, chat_reply = _read_chat(cells)
        if cells["chat"] is None and not is_empty_cell(row.get(questions.column)):  # a chat holds its whole prompt
            question, letter = questions.read_question(row)
            trace |= {"solution": letter, "final_answer": letter} if letter else {}
        check_cell(question, "question", check_escapes=False)
        trace["question"] = question
        trace["history"] = [{"role": turn.role, "content": turn.content} for turn in history]
        trace["thinking"], trace["attempt"] = _read_reply(row, cells, chat_reply)
        for field in ("thinking", "attempt"):
            check_cell(trace[field], field, check_escapes=False)
    except ValueError as error:
        trace["trace_issue"] = str(error)
    return trace


def _read_chat(cells: Row) -> tuple[list[Turn], str, Turn | None]:
    """The turns before the question, the question, and the assistant's reply to it if the row has a chat."""
    if cells["chat"] is not None:
        turns = parse_chat(cells["chat"])
    elif is_chat(cells["question"]):
        turns = parse_chat(cells["question"])
    else:
        turns = parse_chat(cells["history"]) if is_chat(cells["history"]) else []
        turns.append(Turn("user", get_cell_text(cells["question"])))
    turns += parse_chat(cells["trace"]) if is_chat(cells["trace"]) else []
    reply = turns.pop() if turns[-1].role == "assistant" else None
    if not turns or turns[-1].role != "user":
        raise ValueError("has a chat that does not end with a user message and at most one reply")
    *history, question = turns
    if cells["system"] is not None and all(turn.role != "system" for turn in history):
        history.insert(0, Turn("system", get_cell_text(cells["system"])))
    if reply and reply.content.startswith(OPENTHOUGHTS_DELIMITERS[0]):  # its system prompt asks for these delimiters
        history = [turn for turn in history if turn.role != "system"]
    history = [_remove_thinking(turn) for turn in history if turn.content]
    explicit_question = None if is_chat(cells["explicit_question"]) else cells["explicit_question"]
    return history, get_cell_text(explicit_question) or question.content, reply


def _remove_thinking(turn: Turn) -> Turn:
    parts = turn.role == "assistant" and split_at_delimiters(turn.content)
    return Turn(turn.role, parts[1]) if parts else turn


def _read_reply(row: Row, cells: Row, chat_reply: Turn | None) -> tuple[str, str]:
    """The thinking and the answer. Raises ValueError with the reason if the row's trace is unusable."""
    if get_cell_text(cells["finish_reason"]).lower() in ("length", "max_tokens"):
        raise ValueError(TRUNCATED)
    thinking = cells["thinking"][0] if isinstance(cells["thinking"], list) else cells["thinking"]
    thinking, attempt = get_cell_text(thinking), get_cell_text(cells["attempt"])
    if (parts := split_at_delimiters(attempt)) and (not thinking or attempt.startswith(("<", "["))):
        return _require_answer(parts[0] or thinking, parts[1])
    if thinking and attempt:
        parts = split_at_delimiters(thinking)
        return parts[0] if parts and not parts[1] else thinking, attempt
    if cells["trace"] is not None and not is_chat(cells["trace"]):
        reply = get_cell_text(cells["trace"])
    elif isinstance(generations := decode_collection(cells["generations"]), list):
        reply = _select_generation(row, generations, chat_reply)
    elif chat_reply and chat_reply.reasoning:
        return _require_answer(chat_reply.reasoning, (split_at_delimiters(chat_reply.content) or chat_reply)[1])
    else:
        reply = chat_reply.content if chat_reply else ""
    if not reply:
        return thinking, attempt
    if thinking and not split_at_delimiters(reply):
        return thinking, reply
    parts = split_reply(reply)
    if not parts[1] and not split_at_delimiters(reply):
        raise ValueError("has a reply that was cut short, or has neither thinking delimiters nor a final answer")
    return _require_answer(*parts)


def _require_answer(thinking: str, answer: str) -> tuple[str, str]:
    if not answer:
        raise ValueError(TRUNCATED)
    return thinking, answer


def _select_generation(row: Row, generations: Sequence[Any], chat_reply: Turn | None) -> str:
    """OpenR1-Math's first generation that is complete and verified, preferring the one in its chat."""

    def get_flags(column: str) -> dict[int, Any]:
        return dict(enumerate(flags)) if isinstance(flags := decode_collection(row.get(column)), list) else {}

    verdicts = [flags for column in row if str(column).startswith("correctness_") and (flags := get_flags(column))]
    usable = [
        text
        for index, text in enumerate(map(get_cell_text, generations))
        if get_flags("is_reasoning_complete").get(index, True) and get_flags("finish_reasons").get(index) != "length"
        if split_reply(text)[1] and (not verdicts or any(flags.get(index) for flags in verdicts))
    ]
    if not usable:
        raise ValueError("has no generation that is complete and correct")
    return chat_reply.content if chat_reply and chat_reply.content in usable else usable[0]
