"""hf_tts with default options, in bf16, against vLLM at the best of several settings, on a CPU.

hf_tts runs first. vLLM then gets the same prompt ids and sampling settings, and samples as many tokens in each
sequence. Each runs in a process of its own, one at a time. Start-up and a short warm-up are not timed.

    .ci/install-vllm vllm-env
    python -m benchmarks.vllm_peer vllm-env/bin/python math500.jsonl
"""

import argparse
import json
import math
import multiprocessing
import os
import subprocess
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple
from unittest.mock import patch

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from benchmarks.peers import get_rounds
from benchmarks.timing import describe_machine, measure_seconds
from hf_tts import Completion, Result, Sage, Sampling, generate
from hf_tts.engine import Branch
from hf_tts.engine.backends.local.sampler import Sampler
from hf_tts.evaluation import load_task
from hf_tts.kernels.attention_bmm import cpu_supports_bf16_matmul

MODEL = "HuggingFaceTB/SmolLM3-3B"
SAMPLING = {"temperature": 0.6, "top_p": 0.95}
SYSTEM_MESSAGE = "Think step by step."  # SmolLM3's default has 250 tokens, whose prefill would dominate the run
SECTIONS = ("one_prompt", "sage", "batch")

_NGRAM = {"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_min": 2, "prompt_lookup_max": 4}
# float32 takes twice the memory, but is vLLM's fastest dtype for several rows on a CPU without bf16 instructions.
VLLM_SETTINGS = {
    "-".join(filter(None, (dtype, mode, speculation))): {
        "dtype": dtype,
        "enforce_eager": mode == "eager",
        "speculative_config": _NGRAM if speculation else None,
    }
    for dtype in ("bfloat16", "float32")
    for mode in ("eager", "compiled")
    for speculation in ("", "ngram")
}


class Timing(NamedTuple):
    seconds: float
    prefill_seconds: float  # until every prompt has its first token
    num_tokens: int

    @property
    def decode_seconds(self) -> float:
        return self.seconds - self.prefill_seconds


@dataclass(frozen=True, kw_only=True)
class ThinkingOnly(Sampling):
    """Samples a thought's first tokens. Ending it would cost a forward pass that vLLM's requests do not have."""

    num_tokens: int

    async def run(self, root: Branch) -> list[Completion]:
        self.start_thinking(root)
        await root.finish_thinking(stop_at=self.num_tokens)
        return [root.completion()]


def get_default_settings() -> list[str]:
    """The likely fastest first, because a later one is stopped once it cannot win."""
    if cpu_supports_bf16_matmul():
        return ["bfloat16-compiled", "bfloat16-compiled-ngram", "bfloat16-eager", "bfloat16-eager-ngram"]
    return ["float32-eager", "float32-eager-ngram", "bfloat16-compiled"]


def load_questions(path: Path) -> list[str]:
    """The first 17 that have 60 to 120 characters, which keeps the prefill short."""
    questions = [problem.question for problem in load_task(path).problems if 60 <= len(problem.question) <= 120]
    if len(questions) < 17:
        raise ValueError(f"{path} has {len(questions)} questions of 60 to 120 characters, but 17 are needed")
    return questions[:17]


def run_hf_tts(args: argparse.Namespace, questions: list[str]) -> dict[str, tuple[Timing, dict[str, Any]]]:
    """Each section's timing, and the workload that `vllm_worker` needs to sample as many tokens."""
    model = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.bfloat16)
    tokenizer = AutoTokenizer.from_pretrained(args.model)
    chats = [[{"role": "system", "content": SYSTEM_MESSAGE}, {"role": "user", "content": q}] for q in questions]
    prompts = tokenizer.apply_chat_template(chats, add_generation_prompt=True, enable_thinking=True)["input_ids"]
    options = {"seed": args.seed, "max_answer_tokens": 1, "progress": False, "format": args.format}
    options |= {"do_sample": True, "top_k": 0} | SAMPLING
    sections = {
        "one_prompt": (prompts[:1], ThinkingOnly(num_tokens=args.tokens)),
        "sage": (prompts[:1], Sage(max_steps=args.sage_steps, max_step_tokens=args.step_tokens)),
        "batch": (prompts[1:], ThinkingOnly(num_tokens=args.batch_tokens)),
    }
    generate(model, tokenizer, prompts[:1], ThinkingOnly(num_tokens=2), **options)
    outcomes = {}
    for name in args.sections:
        section_prompts, method = sections[name]
        sample_times: dict[int, float] = {}
        with patch.object(Sampler, "sample", _record_first_samples(sample_times)):
            start = time.perf_counter()
            seconds, results = measure_seconds(lambda: generate(model, tokenizer, section_prompts, method, **options))  # noqa: B023
        rounds = _get_workload_rounds(results)
        num_tokens = sum(length for candidates in rounds for _, length in candidates)
        timing = Timing(seconds, max(sample_times.values()) - start, num_tokens)
        outcomes[name] = timing, {"prompts": section_prompts, "rounds": rounds, "needs_logprobs": name == "sage"}
        print_timing(name, "hf_tts", timing, f", {results[0].tokens_per_step:.2f} tokens a step")
    return outcomes


def _record_first_samples(sample_times: dict[int, float]) -> Any:
    """A `Sampler.sample` that records when each prompt got its first token."""
    sample = Sampler.sample

    def sample_and_record(sampler: Sampler, logits: torch.Tensor, refs: list[Any], *args: Any, **kwargs: Any) -> Any:
        output, now = sample(sampler, logits, refs, *args, **kwargs), time.perf_counter()
        for ref in refs:
            sample_times.setdefault(ref.sequence.prompt_id, now)
        return output

    return sample_and_record


def _get_workload_rounds(results: list[Result]) -> list[list[tuple[int, int]]]:
    """For each round, the parent's index and the length of each sequence. vLLM is spared the forced tokens."""
    if results[0].tree:
        return [list(map(tuple, candidates)) for candidates in get_rounds(results[0])]
    return [[(index, result.best.forced.count(False)) for index, result in enumerate(results)]]


def run_vllm(args: argparse.Namespace, setting: str, workloads: dict[str, Any]) -> dict[str, Timing | None]:
    """A section's timing is None if it reached its timeout, and absent if vLLM failed before it ended."""
    limits = {"max_model_len": 2048, "max_num_seqs": 16, "max_num_batched_tokens": args.vllm_batched_tokens}
    arguments = {"model": args.model, "seed": args.seed, "block_size": 32, "enable_prefix_caching": True} | limits
    job = {"engine_arguments": arguments | VLLM_SETTINGS[setting], "sampling": SAMPLING, "workloads": workloads}
    cores = sorted(os.sched_getaffinity(0))[: torch.get_num_threads()]
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"} | {
        "PATH": f"{args.vllm_python.parent}{os.pathsep}{os.environ['PATH']}",
        "OMP_NUM_THREADS": str(len(cores)),
        "NUMBA_NUM_THREADS": str(len(cores)),  # the n-gram proposer resets OpenMP's thread count to this
        "VLLM_CPU_KVCACHE_SPACE": "1",
        "VLLM_CPU_OMP_THREADS_BIND": ",".join(map(str, cores)),
        "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
        "VLLM_HOST_IP": "127.0.0.1",
        "VLLM_NO_USAGE_STATS": "1",
    }
    with tempfile.TemporaryDirectory() as directory:
        job_path, output_path = Path(directory, "job.json"), Path(directory, "timings.jsonl")
        job_path.write_text(json.dumps(job))
        output_path.touch()
        command = [args.vllm_python, "-P", Path(__file__).with_name("vllm_worker.py"), job_path, output_path]
        process = subprocess.run(command, env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
        if process.returncode:
            print(f"vLLM {setting} exited with status {process.returncode}:\n{process.stdout[-3000:]}", flush=True)
        lines = map(json.loads, output_path.read_text().splitlines())
        return {name: timing and Timing(**timing) for name, timing in lines}


def print_timing(section: str, contender: str, timing: Timing, suffix: str = "") -> None:
    print(
        f"  {section:<12}{contender:<30}{timing.num_tokens:5} tokens in {timing.seconds:6.1f} s, "
        f"{timing.prefill_seconds:5.1f} s to the first, then {timing.num_tokens / timing.decode_seconds:6.1f} tokens/s"
        + suffix,
        flush=True,
    )


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("vllm_python", type=Path, help="the Python of vLLM's environment")
    parser.add_argument("task", type=Path, help="a task file with the questions")
    parser.add_argument("--sections", nargs="+", choices=SECTIONS, default=SECTIONS)
    parser.add_argument("--settings", nargs="+", choices=VLLM_SETTINGS, default=get_default_settings())
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--format", help="the thinking format; plain suits a model that has none")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--tokens", type=int, default=64, help="thinking tokens of the one prompt")
    parser.add_argument("--batch-tokens", type=int, default=24, help="thinking tokens of each of the 16 prompts")
    parser.add_argument("--sage-steps", type=int, default=2)
    parser.add_argument("--step-tokens", type=int, default=24, help="SAGE's max_step_tokens")
    parser.add_argument("--vllm-batched-tokens", type=int, default=256, help="vLLM's max_num_batched_tokens")
    return parser.parse_args()


def main() -> None:
    args = parse_arguments()
    describe_machine()
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as executor:  # its exit frees the weights
        outcomes = executor.submit(run_hf_tts, args, load_questions(args.task)).result()
    vllm_timings: dict[str, dict[str, Timing]] = {name: {} for name in outcomes}
    for setting in args.settings:
        # One prompt always runs to its end: a setting with a slow prefill may still be the fastest after it.
        timeouts = {name: min((t.seconds for t in vllm_timings[name].values()), default=math.inf) for name in outcomes}
        timeouts["one_prompt"] = math.inf
        workloads = {name: workload | {"timeout": timeouts[name]} for name, (_, workload) in outcomes.items()}
        for name, timing in run_vllm(args, setting, workloads).items():
            if timing:
                vllm_timings[name][setting] = timing
                print_timing(name, f"vLLM {setting}", timing)
            else:
                print(f"  {name:<12}{f'vLLM {setting}':<30}stopped at the best time so far", flush=True)

    print("\nhf_tts's speed, relative to vLLM's best setting for each figure")
    for name, (timing, _) in outcomes.items():
        for field, label in (("seconds", "in total"), ("decode_seconds", "after the first token")):
            if seconds := {setting: getattr(other, field) for setting, other in vllm_timings[name].items()}:
                best = min(seconds, key=seconds.__getitem__)
                print(f"  {name:<12}{seconds[best] / getattr(timing, field):5.2f}x {label} ({best})")


if __name__ == "__main__":
    main()
