"""Forward passes for each token of the returned chain, in real SAGE(2,1) searches on SmolLM3-3B."""

import argparse

from transformers import AutoModelForCausalLM, AutoTokenizer

from benchmarks.results import MODEL
from hf_tts import EngineOptions, Sage, generate
from hf_tts.evaluation import load_task
from hf_tts.evaluation.runner import INSTRUCTION
from hf_tts.evaluation.tasks import build_prompt


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--task", default="math500")
    parser.add_argument("--limit", type=int, default=4)
    parser.add_argument("--steps", type=int, default=6)
    args = parser.parse_args()
    model, tokenizer = (
        AutoModelForCausalLM.from_pretrained(MODEL, device_map="auto"),
        AutoTokenizer.from_pretrained(MODEL),
    )
    prompts = [build_prompt(problem, INSTRUCTION) for problem in load_task(args.task).subset(args.limit, shuffle=True)]
    options = {"seed": 0, "max_answer_tokens": 1, "engine": EngineOptions(look_ahead=True)}
    passes = without = tokens = 0
    for result in generate(model, tokenizer, prompts, Sage(max_steps=args.steps), **options):
        assert result.tree
        longest: dict[int, int] = {}  # without look-ahead, a round takes as many passes as its longest step has tokens
        for node in result.tree.nodes:
            longest[node.depth] = max(longest.get(node.depth, 0), node.num_tokens)
        passes, without, tokens = (
            passes + result.forward_passes,
            without + sum(longest.values()),
            tokens + result.best.thinking_tokens,
        )
        print(
            f"{result.best.thinking_tokens} chain tokens, {result.forward_passes} passes, "
            f"{result.generated_tokens} tokens generated, {result.speculative_tokens} in vain"
        )
    print(f"passes for each chain token: {passes / tokens:.2f} with look-ahead, {without / tokens:.2f} without")


if __name__ == "__main__":
    main()
