"""The `task` argument of an evaluation: one task, a list of tasks, or a dict of tasks by name."""

from pathlib import Path
from typing import Any

from hf_tts.evaluation.sources import find_column
from hf_tts.evaluation.summary import MEAN_TASK
from hf_tts.evaluation.tasks import QUESTION_COLUMNS, Task, load_task


def load_tasks(tasks: Any, seed: int = 0, **options: Any) -> dict[str, Task]:
    """Each task by its name. `options` are for `load_task`."""
    if _is_task_dict(tasks):
        named = [(str(name), load_task(task, seed=seed, **options)) for name, task in tasks.items()]
    else:
        is_task_list = isinstance(tasks, list | tuple) and tasks and all(map(_is_task_source, tasks))
        loaded = [load_task(task, seed=seed, **options) for task in (tasks if is_task_list else [tasks])]
        named = [(task.name, task) for task in loaded]
    names = [name for name, _ in named]
    for name, task in named:
        if len(names) > 1 and (names.count(name) > 1 or name == MEAN_TASK):
            raise ValueError(
                f"Tasks need distinct names other than {MEAN_TASK!r}, but are named {', '.join(map(repr, names))}. "
                "Rename a file, or pass a dict of tasks by name"
            )
        if not task:
            raise ValueError(f"the task {name!r} has no problems")
    return dict(named)


def _is_task_dict(value: Any) -> bool:
    """Whether `value` is a dict of tasks, and not a dict of columns or a `DatasetDict`."""
    if type(value) is not dict or not value:
        return False
    has_question_column = find_column(list(map(str, value)), QUESTION_COLUMNS)
    return not has_question_column or any(isinstance(item, Task) for item in value.values())


def _is_task_source(value: Any) -> bool:
    """Whether an item of a list is a task, and not a row."""
    is_row_list = isinstance(value, list) and not any(isinstance(item, str) for item in value)
    return is_row_list or isinstance(value, str | Path | Task) or hasattr(value, "column_names")
