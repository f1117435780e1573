"""Times vLLM with one set of engine arguments. `vllm_peer` runs this script with the Python of vLLM's environment.

Its arguments are the path of a JSON job, and that of a file to which it appends a JSON line for each workload.
"""

import json
import sys
import time
from itertools import count
from pathlib import Path
from typing import Any

from vllm import LLM, SamplingParams

_REQUEST_IDS = count()


def run_workload(llm: LLM, workload: dict[str, Any], sampling: dict[str, Any]) -> dict[str, float] | None:
    """Each round extends sequences of the previous one by given lengths. Returns None at the workload's timeout."""
    engine, sequences, prefill_seconds, num_tokens = llm.llm_engine, workload["prompts"], None, 0
    llm.reset_prefix_cache()
    start = time.perf_counter()
    for candidates in workload["rounds"]:
        requests = {str(next(_REQUEST_IDS)): (sequences[parent], length) for parent, length in candidates}
        for request_id, (token_ids, length) in requests.items():
            options = {"max_tokens": length, "logprobs": 0 if workload["needs_logprobs"] else None}
            params = SamplingParams(ignore_eos=True, detokenize=False, **options, **sampling)
            engine.add_request(request_id, {"prompt_token_ids": token_ids}, params)
        completions = {}
        while engine.has_unfinished_requests():
            completions |= {output.request_id: list(output.outputs[0].token_ids) for output in engine.step()}
            seconds = time.perf_counter() - start
            if prefill_seconds is None and len(completions) == len(requests):
                prefill_seconds = seconds
            if seconds > workload["timeout"]:
                engine.abort_request(list(requests))
                return None
        sequences = [token_ids + completions[request_id] for request_id, (token_ids, _) in requests.items()]
        num_tokens += sum(map(len, completions.values()))
    return {"seconds": time.perf_counter() - start, "prefill_seconds": prefill_seconds, "num_tokens": num_tokens}


def warm_up(llm: LLM, sampling: dict[str, Any]) -> None:
    """vLLM compiles its samplers on first use, and again for the next batch sizes. A repeated token triggers drafts."""
    for batch_size, logprobs, token_ids in ((1, None, [1]), (1, 0, None), (2, 0, [1]), (3, 0, None)):
        options = {"max_tokens": 4 if token_ids else 1, "logprobs": logprobs, "allowed_token_ids": token_ids}
        params = SamplingParams(ignore_eos=True, **options, **sampling)
        llm.generate([{"prompt_token_ids": [1, 1]}] * batch_size, params, use_tqdm=False)


def main() -> None:
    job_path, output_path = map(Path, sys.argv[1:])
    job = json.loads(job_path.read_text())
    llm = LLM(**job["engine_arguments"])
    warm_up(llm, job["sampling"])
    for name, workload in job["workloads"].items():
        timing = run_workload(llm, workload, job["sampling"])
        with output_path.open("a") as file:
            print(json.dumps([name, timing]), file=file)


if __name__ == "__main__":
    main()
