"""Runs a batch of requests in the caller's thread, on the model's implicit engine."""

from collections.abc import Callable, Iterable
from contextlib import closing
from functools import partial
from typing import Any

import torch
from tqdm.auto import tqdm

from hf_tts.checks import check_count
from hf_tts.engine.backends import open_implicit_backend
from hf_tts.engine.core import EngineCore
from hf_tts.engine.options import EngineOptions
from hf_tts.engine.request import Request, RequestInput, TokenCallback
from hf_tts.thinking.records import Result


def run_requests(
    model: Any,
    requests: Iterable[RequestInput],
    seed: int | None,
    options: EngineOptions | None,
    *,
    on_result: Callable[[int, int, Result | Exception], None],
    on_tokens: TokenCallback | None = None,
    total: int | None = None,
    progress: bool = False,
) -> None:
    """`requests` is read only as capacity frees up.

    Args:
        on_result: Gets the indices of a request and of its method, and that method's result or exception, as soon as
            it is done. The other requests go on.
        total: The number of requests, for the progress bar.
    """
    seed, pending = resolve_seed(seed), enumerate(requests)
    bar_options = {"unit": "prompt", "delay": 3, "mininterval": 1, "miniters": 0, "smoothing": 0}

    def report(index: int, unfinished: set[int], method_index: int, outcome: Result | Exception) -> None:
        on_result(index, method_index, outcome)
        unfinished.remove(method_index)
        bar.update(not unfinished)

    with (
        open_implicit_backend(model, options) as backend,
        closing(EngineCore(backend)) as core,
        tqdm(total=total, disable=not progress, **bar_options) as bar,
        torch.no_grad(),
    ):
        while True:
            core.admit_waiting()
            if not core.waiting and (item := next(pending, None)):
                index, request = item
                callback = partial(report, index, set(range(len(request.methods))))
                core.waiting.append(Request(request, seed, callback, on_tokens))
                continue
            if core.is_idle:
                return
            core.step()
            if progress:
                bar.set_postfix_str(f"{core.num_sampled_tokens:,} tokens", refresh=False)
                bar.update(0)


def resolve_seed(seed: int | None) -> int:
    """With no seed, torch's generator supplies one, so that `torch.manual_seed` makes a call reproducible."""
    check_count("seed", seed, optional=True)
    return int(torch.randint(1 << 62, ())) if seed is None else seed
