"""The runs of docs/results.md on SmolLM3-3B. Each resumes if it is interrupted."""

import argparse

from transformers import AutoModelForCausalLM, AutoTokenizer

from hf_tts import BudgetForcing, Sage, Sampling, evaluate

MODEL = "HuggingFaceTB/SmolLM3-3B"
RUNS = {
    "curve": ("math500", 32, [BudgetForcing(max_thinking_tokens=n) for n in (0, 64, 128, 256, 512, 1024)]),
    "search": ("gsm8k", 16, [method(max_thinking_tokens=1536) for method in (Sampling, Sage)]),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", choices=RUNS)
    parser.add_argument("--task", help="a local copy of the task")
    args = parser.parse_args()
    task, limit, methods = RUNS[args.run]
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    model = AutoModelForCausalLM.from_pretrained(MODEL, device_map="auto")
    options = {"max_answer_tokens": 640, "top_k": 50, "out": f"runs/{args.run}"}
    print(evaluate(model, tokenizer, args.task or task, methods, limit=limit, shuffle=True, **options))


if __name__ == "__main__":
    main()
