"""Times `benchmarks.host`'s cases on the hf_tts in the working directory: this one, or release 0.1.0."""

import json
import sys
import time
from collections.abc import Callable
from contextlib import ExitStack
from importlib.util import find_spec
from unittest.mock import patch

import numpy as np
import torch

from benchmarks import workload
from benchmarks.suite import Suite
from hf_tts import BudgetForcing, EngineOptions, Sage

NUM_TAGS = 9  # the first ids of the workload's tokenizer, which are never sampled
NUM_STEPS = 300
PREFILL_TOKENS = 8192  # in one step on CUDA
VOCAB_SIZE = workload.SHAPES["toy"][-1]

samples: list[tuple[float, int]] = []  # the thread's CPU time and the batch size of each step


def create_sampler_stub(output_size: int, argmax_column: int) -> Callable[..., torch.Tensor]:
    def sample_tokens(logits: object, scores: object, banned: object, metadata: np.ndarray) -> torch.Tensor:
        samples.append((time.thread_time(), len(metadata)))
        output = np.zeros((len(metadata), output_size))
        output[:, 0] = output[:, argmax_column] = (NUM_TAGS + metadata[:, 6] * (VOCAB_SIZE - NUM_TAGS)) // 1
        return torch.from_numpy(output)

    return sample_tokens


def stub_device(stack: ExitStack) -> Suite:
    from hf_tts.engine.backends.local import model_worker, triton_runner
    from hf_tts.kernels import sampling_triton

    runner_class = triton_runner.TritonModelRunner

    def create_runner(model: torch.nn.Module, options: EngineOptions) -> object:
        runner = runner_class(model, compile=False)
        runner.use_graphs, runner.graph_runner.run = True, lambda *_: None
        runner.max_num_batched_tokens = PREFILL_TOKENS
        return runner

    stack.enter_context(patch.object(model_worker, "create_runner", create_runner))
    stack.enter_context(patch.object(runner_class, "run_pass", lambda *_: None))
    stack.enter_context(patch.object(triton_runner, "expand_segments", lambda *_, **__: None))
    stack.enter_context(patch.object(torch.Tensor, "pin_memory", torch.Tensor.clone))
    stack.enter_context(patch.object(sampling_triton, "sample_tokens", create_sampler_stub(4, 2)))
    return Suite(workload.create_random_model("toy", "cpu"), EngineOptions())


def stub_baseline_device(stack: ExitStack) -> Suite:
    from hf_tts.engine import fused, scheduler, tree
    from hf_tts.kernels import attention, phi

    suite, logits = Suite(workload.random_model("toy", "cpu"), EngineOptions(fused=True)), torch.zeros(1, VOCAB_SIZE)
    suite.run([64], Sage(max_steps=1))  # creates the cache's layers
    stack.enter_context(patch.object(phi, "draw", create_sampler_stub(5, 3)))
    stack.enter_context(patch.object(tree, "forward", lambda *_: logits))
    stack.enter_context(patch.object(fused.FusedStep, "_run", lambda *_: logits))
    stack.enter_context(patch.object(attention.Costs, "on", return_value=attention.Costs.on(torch.device("cuda"))))
    stack.enter_context(patch.object(scheduler, "_CPU_ROWS", scheduler._GPU_ROWS))
    return suite


def measure_steady_state(suite: Suite, method_name: str, count: int, length: int) -> tuple[float, float]:
    """Only steps that every prompt takes part in count, which leaves out the prefill and the last stragglers."""
    num_steps = NUM_STEPS + count * length // PREFILL_TOKENS + (700 if count == 1 else 0)
    plain = BudgetForcing(min_thinking_tokens=num_steps, max_thinking_tokens=num_steps)
    samples.clear()
    suite.run([length] * count, Sage(max_steps=num_steps // 60) if method_name == "sage" else plain)
    times, sizes = np.array(samples).T
    full_steps = np.flatnonzero(sizes >= count)
    first, last = max(full_steps[0], count * length // PREFILL_TOKENS) + 2, full_steps[-1]
    return sizes[first:last].mean(), (times[last] - times[first]) / (last - first) * 1e3


if __name__ == "__main__":
    torch.set_num_threads(1)
    with ExitStack() as stack:
        stubbed_suite = stub_device(stack) if find_spec("hf_tts.engine.core") else stub_baseline_device(stack)
        print(json.dumps([measure_steady_state(stubbed_suite, *case) for case in json.loads(sys.argv[1])]))
