"""Replays real reasoning traces, to count the tokens that a step yields with n-gram drafts. It needs no model.

A trace file is a JSON list of objects with the text in `model_answer`. Its even entries are the tuning half, and its
odd entries are held out.
"""

import argparse
import json
import time
from pathlib import Path

from transformers import AutoTokenizer

from hf_tts.engine.backends.local.ngram_proposer import NgramProposer


def load_traces(path: Path, tokenizer_name: str, *, held_out: bool) -> list[list[int]]:
    texts = [row["model_answer"] for row in json.loads(path.read_text())[held_out::2]]
    return AutoTokenizer.from_pretrained(tokenizer_name)(texts, add_special_tokens=False)["input_ids"]


def count_steps(proposer: NgramProposer, token_ids: list[int], num_drafts: int) -> int:
    length, num_steps = 1, 0
    while length < len(token_ids):
        drafts = proposer.propose([token_ids[max(0, length - 16) : length]], [num_drafts], lambda *_: 0.002)
        indices, parent, start = {(draft.parent, draft.token_id): i for i, draft in enumerate(drafts)}, -1, length
        while length < len(token_ids) and parent is not None:
            parent, length = indices.get((parent, token_ids[length])), length + 1
        proposer.learn(token_ids, start, length)
        num_steps += 1
    return num_steps


def measure_tokens_per_step(traces: list[list[int]], num_drafts: int, *, shares_table: bool) -> float:
    shared = NgramProposer()
    num_steps = sum(count_steps(shared if shares_table else NgramProposer(), trace, num_drafts) for trace in traces)
    return sum(len(trace) - 1 for trace in traces) / num_steps


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("traces", nargs="+", type=Path)
    parser.add_argument("--tokenizer", required=True)
    parser.add_argument("--tuning", action="store_true", help="use the tuning half")
    parser.add_argument("--drafts", type=int, nargs="+", default=[3, 7, 15, 31])
    args = parser.parse_args()
    for path in args.traces:
        traces = load_traces(path, args.tokenizer, held_out=not args.tuning)
        print(f"{path.stem}: {len(traces)} traces, {sum(map(len, traces)):,} tokens")
        for name, shares_table in (("each alone", False), ("in one call", True)):
            start = time.process_time()
            figures = [f"{n}: {measure_tokens_per_step(traces, n, shares_table=shares_table):.2f}" for n in args.drafts]
            print(f"  {name:<12} {'  '.join(figures)}  ({time.process_time() - start:.0f} s)", flush=True)


if __name__ == "__main__":
    main()
