"""What the docs' examples take for granted: a model and a tokenizer, data sets that need no Hub, and a server."""

from contextlib import ExitStack

import datasets
import transformers

import hf_tts
from tests.mock_vllm import serve_mock_vllm

SERVERS = ExitStack()  # they run until the example exits


def enter(folder):
    rows = [
        {
            "problem": f"What is {n}+{n}?",
            "answer": str(2 * n),
            "level": n % 2,
            "thinking": "Add.",
            "attempt": str(2 * n),
        }
        for n in range(4)
    ]
    splits = datasets.DatasetDict(test=datasets.Dataset.from_list(rows))
    harness_rows = splits["test"].rename_column("problem", "question")

    def load_dataset(*arguments, split=None, **options):
        if options.get("path") == "openai/gsm8k":  # from lm-evaluation-harness
            return datasets.DatasetDict(train=harness_rows, test=harness_rows)
        return splits[split] if split else splits

    datasets.load_dataset = load_dataset
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    hf_tts.VLLMServer = lambda url: SERVERS.enter_context(serve_mock_vllm(model, tokenizer)).create_server()
    return {"model": model, "tokenizer": tokenizer}
