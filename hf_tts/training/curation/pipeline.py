"""The stages of a curation, cheapest first."""

from collections.abc import Iterable, Sequence
from contextlib import closing
from pathlib import Path
from typing import Any

from transformers import PreTrainedTokenizerBase

from hf_tts.checks import check_choice, check_count
from hf_tts.engine.backends import VLLMServer
from hf_tts.evaluation import Task, load_task
from hf_tts.evaluation.sources import Row, find_column
from hf_tts.evaluation.tasks import BENCHMARKS
from hf_tts.training.curation.cache import ResponseCache
from hf_tts.training.curation.filters import NgramIndex, get_quality_issue, normalize_question
from hf_tts.training.curation.judging import Judge, Labeller, judge_by_answer
from hf_tts.training.curation.model_stages import distill_traces, drop_solved_rows, label_domains
from hf_tts.training.curation.responders import CompletionFn, resolve_responder
from hf_tts.training.curation.results import CACHE_FILE, Curation, check_output_directory
from hf_tts.training.curation.rows import get_column, get_prompt_text, parse_boolean
from hf_tts.training.curation.selection import SELECTIONS, select_indices
from hf_tts.training.traces import load_traces

_OUTPUT_COLUMNS = ("row", "question", "thinking", "attempt", "solution", "domain")
_WITHHELD = "[withheld: it overlaps a gated benchmark]"


def curate(
    source: Any,
    *,
    size: int = 1000,
    selection: str = "s1",
    benchmarks: Iterable[Any] = tuple(BENCHMARKS),
    teacher: CompletionFn | VLLMServer | None = None,
    weak_models: Sequence[CompletionFn | VLLMServer] = (),
    judge: Judge = judge_by_answer,
    labeller: Labeller | None = None,
    trusted: str | None = None,
    tokenizer: PreTrainedTokenizerBase | None = None,
    seed: int = 0,
    batch_size: int = 64,
    out: str | Path | None = None,
    **source_options: Any,
) -> Curation:
    """Select `size` traces as s1K was selected. A row that already has a stage's column skips that stage's model.

    Args:
        source, **source_options: See `load_traces`.
        selection: `s1`, or the ablation `random`, `diverse` or `longest`. The ablations ignore difficulty.
        benchmarks: Tasks that no selected question may overlap. By default all the built-in ones, of which
            `gpqa_diamond` is gated on the Hub.
        teacher: Gives the `thinking` and the `attempt` of each question.
        weak_models: A question that any of them has `solved`, according to `judge`, is too easy.
        labeller: Gives the `domain` of each question. Without domains, all rows count as one.
        trusted: A column that is true for the rows to start the selection with.
        tokenizer: Measures traces in tokens. By default they are measured in words.
        batch_size: Rows for each call of a model. An interruption loses one call at most.
        out: A directory for `data.jsonl`, `dropped.jsonl` and the models' replies, from which the same call resumes.
    """
    check_count("size", size, minimum=1)
    check_count("batch_size", batch_size, minimum=1)
    check_choice("selection", selection, SELECTIONS)
    benchmarks = [benchmarks] if isinstance(benchmarks, str | Path | Task) else list(benchmarks)
    if output_directory := None if out is None else Path(out).expanduser():
        check_output_directory(output_directory, [source, *benchmarks])
    traces = load_traces(source, has_teacher=teacher is not None, **source_options)
    rows = [trace | {"row": row_number} for row_number, trace in enumerate(traces, start=1)]
    if trusted and not (trusted := find_column({name for row in rows for name in row}, [trusted])):
        raise ValueError("`trusted` must name a column of the data")
    if not teacher and not any(row["thinking"] for row in rows):
        cause = f" (row 1 {rows[0]['trace_issue']})" if rows[0]["trace_issue"] else ""
        raise ValueError(f"the data has no traces{cause}, so it needs a `teacher` or a `trace_column`")
    if selection == "diverse" and not labeller and not any(row["domain"] for row in rows):
        raise ValueError("the data has no domains, so a diverse selection needs a `labeller`")
    for row in rows:  # before any model runs
        row["is_solved"] = selection == "s1" and parse_boolean(row, "solved")
        row["is_trusted"] = bool(trusted and parse_boolean(row, trusted))

    curation = Curation(rows)
    _apply_text_filters(curation, NgramIndex(map(_load_benchmark, benchmarks)))
    with closing(ResponseCache(output_directory and output_directory / CACHE_FILE, batch_size)) as cache:
        distill_traces(curation, resolve_responder(teacher) if teacher else None, cache)
        if selection == "s1":
            drop_solved_rows(curation, list(map(resolve_responder, weak_models)), judge, cache)
        if labeller and selection in ("s1", "diverse"):
            label_domains(curation, labeller, cache)
        _select_rows(curation, selection, size, tokenizer, seed)
        if output_directory:
            curation.save(output_directory)
    return curation


def _load_benchmark(benchmark: Any) -> Task:
    try:
        return load_task(benchmark)
    except OSError as error:
        if not (isinstance(benchmark, str) and benchmark in BENCHMARKS):
            raise
        access = ""
        if benchmark == "gpqa_diamond":
            access = " It is gated: accept its terms on the Hub and run `hf auth login`."
        others = " ".join(name for name in BENCHMARKS if name != benchmark)
        raise OSError(
            f"decontamination needs {benchmark}.{access} To omit it, set `benchmarks` to {others}. The cause: {error}"
        ) from error


def _apply_text_filters(curation: Curation, benchmark_index: NgramIndex) -> None:
    first_row_numbers: dict[str, int] = {}

    def find_duplicate(row: Row) -> str | None:
        first = first_row_numbers.setdefault(normalize_question(get_prompt_text(row)), row["row"])
        return None if first == row["row"] else f"repeats row {first}"

    def find_overlap(row: Row) -> str | None:
        task = benchmark_index.find_overlap(get_prompt_text(row))
        return None if task is None else f"overlaps {task.name}"

    curation.drop_rows("source", lambda row: None if row["question"] else row["trace_issue"] or "has no question")
    curation.drop_rows("deduplicate", find_duplicate)
    curation.drop_rows("decontaminate", find_overlap)
    for dropped_row in curation.dropped:
        if (task := benchmark_index.find_overlap(dropped_row["question"])) and task.gated:
            dropped_row["question"] = _WITHHELD
    curation.drop_rows("quality", lambda row: get_quality_issue(row["question"]))


def _select_rows(curation: Curation, selection: str, size: int, tokenizer: Any, seed: int) -> None:
    rows, split_text = curation.rows, tokenizer.tokenize if tokenizer else str.split
    domains, lengths = get_column(rows, "domain"), [len(split_text(row["thinking"])) for row in rows]
    trusted_indices = [index for index, row in enumerate(rows) if row["is_trusted"]]
    selected = [rows[index] for index in select_indices(selection, size, domains, lengths, seed, trusted_indices)]
    row_numbers, domain_count = set(get_column(selected, "row")), len(set(get_column(selected, "domain")) - {""})
    note = f"{selection}, {domain_count or 'no'} domains" + (f", short of {size:,}" if len(selected) < size else "")
    curation.drop_rows("select", lambda row: None if row["row"] in row_numbers else "was not drawn", note)
    columns = (*_OUTPUT_COLUMNS, "history") if any(get_column(selected, "history")) else _OUTPUT_COLUMNS
    curation.rows = [{name: row[name] for name in columns} for row in selected]
