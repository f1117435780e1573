"""Times contenders in turn within one run, and prints how they compare."""

import platform
import time
from collections.abc import Callable, Container
from statistics import median
from typing import Any

import torch
import transformers


def describe_machine() -> None:
    where = torch.cuda.get_device_name() if torch.cuda.is_available() else f"{torch.get_num_threads()} CPU threads"
    print(
        f"{where}, {platform.machine()}, torch {torch.__version__}, transformers {transformers.__version__}", flush=True
    )


def measure_seconds(work: Callable[[], Any]) -> tuple[float, Any]:
    wait = torch.cuda.synchronize if torch.cuda.is_available() else lambda: None
    wait()
    start = time.perf_counter()
    value = work()
    wait()
    return time.perf_counter() - start, value


def compare(
    title: str,
    contenders: dict[str, Callable[[], int]],
    repeats: int = 3,
    *,
    warm_up: bool = False,
    once: Container[str] = (),
) -> dict[str, float]:
    """Each contender does its work and returns how many tokens that was worth. Ratios are to the first contender.

    With `warm_up`, a first run is left out, and what it took beyond the others is shown as start-up time.
    Contenders in `once` are too slow to repeat. Returns each contender's median seconds.
    """
    print(f"\n{title}", flush=True)
    runs: dict[str, list[tuple[float, int]]] = {name: [] for name in contenders}
    peaks = {}
    for _ in range(repeats + warm_up):
        for name in [name for name in runs if not (name in once and len(runs[name]) > warm_up)]:
            if torch.cuda.is_available():
                torch.cuda.reset_peak_memory_stats()
            try:
                runs[name].append(measure_seconds(contenders[name]))
            except Exception as error:  # one peer that cannot run here must not cost the others their figures
                print(f"  {name:<44} failed: {error!r:.200}", flush=True)
                del runs[name]
            if torch.cuda.is_available():
                peaks[name] = torch.cuda.max_memory_allocated()
    seconds, first = {}, None
    for name, each in runs.items():
        rates = [tokens / taken for taken, tokens in each[warm_up:]]
        seconds[name], first = median(taken for taken, _ in each[warm_up:]), first or median(rates)
        line = f"  {name:<44}{median(rates):9.1f} tokens/s ({min(rates):.1f} to {max(rates):.1f})"
        line += f"{seconds[name]:8.2f} s   first is {first / median(rates):.2f}x"
        line += f"   start-up {max(0, each[0][0] - seconds[name]):.1f} s" if warm_up else ""
        print(line + (f"   peak {peaks[name] / 2**30:.1f} GiB" if name in peaks else ""), flush=True)
    return seconds


def measure_bandwidth(device: str) -> float:
    """The bytes a second at which a large tensor can be read."""
    tensor = torch.ones(1 << (29 if device == "cuda" else 27), device=device)
    return tensor.nbytes / min(measure_seconds(tensor.sum)[0] for _ in range(5))


def get_weight_bytes(model: transformers.PreTrainedModel) -> int:
    """What a decoding pass has to read: every weight, except an embedding table that is only looked into."""
    unread = 0 if model.config.tie_word_embeddings else model.get_input_embeddings().weight.nbytes
    return sum(parameter.nbytes for parameter in model.parameters()) - unread
