"""SAGE(2,1) after a prompt of 2,048 tokens, against the same search on padded rows, for each model family.

Weights are random. A model keeps one repetition of its layer pattern, and a vocabulary that is reduced with it, so that
the output layer does not dominate. The CPU runs float32, and CUDA runs bf16 with the layer sizes of real checkpoints.
"""

import argparse
import gc
import logging
import time
from typing import Any

import torch
from transformers import CONFIG_MAPPING, AutoConfig, AutoModelForCausalLM

from benchmarks import peers
from benchmarks.suite import Suite
from benchmarks.timing import describe_machine, measure_seconds
from hf_tts import BudgetForcing, EngineOptions, Sage, release

CONTEXT_LENGTH, VOCAB_SIZE = 2048, 40960
LINEAR, FULL, SLIDING = "linear_attention", "full_attention", "sliding_attention"


def describe_layers(
    layer_types: list[str], hidden_size: int, mlp_size: int, num_heads: int, num_kv_heads: int, head_dim: int
) -> dict[str, Any]:
    sizes = {"hidden_size": hidden_size, "intermediate_size": mlp_size, "num_hidden_layers": len(layer_types)}
    heads = {"num_attention_heads": num_heads, "num_key_value_heads": num_kv_heads, "head_dim": head_dim}
    return sizes | heads | {"layer_types": layer_types}


QWEN_LAYERS, GEMMA_LAYERS = [LINEAR] * 3 + [FULL], [SLIDING] * 4 + [FULL]
# The model type and its settings. What is not set has the default of the config class, which is a real checkpoint's.
CPU_MODELS = {
    "qwen3.5-0.8b": (
        "qwen3_5_text",
        describe_layers(QWEN_LAYERS, 1024, 3584, 8, 2, 256) | {"linear_num_value_heads": 16},
    ),
    "gpt-oss-small": ("gpt_oss", describe_layers([SLIDING, FULL], 768, 768, 16, 2, 64) | {"num_local_experts": 8}),
    "gemma4-small": (
        "gemma4_text",
        describe_layers(GEMMA_LAYERS * 2, 512, 2048, 8, 1, 256)
        | {"num_kv_shared_layers": 5, "vocab_size_per_layer_input": VOCAB_SIZE},
    ),
}
CUDA_MODELS = {
    "qwen3.5-9b": ("qwen3_5_text", describe_layers(QWEN_LAYERS, 4096, 12288, 16, 4, 256)),
    "gpt-oss-20b": ("gpt_oss", describe_layers([SLIDING, FULL], 2880, 2880, 64, 8, 64) | {"num_local_experts": 32}),
    "qwen3.5-35b-a3b": ("qwen3_5_moe_text", {"layer_types": QWEN_LAYERS, "num_hidden_layers": 4}),
    "gemma4-e2b": (
        "gemma4_text",
        describe_layers(GEMMA_LAYERS * 2, 1536, 6144, 8, 1, 256)
        | {"num_kv_shared_layers": 5, "vocab_size_per_layer_input": VOCAB_SIZE},
    ),
    "nemotron-3-nano": (
        "nemotron_h",
        {"layers_block_type": [LINEAR, "moe", FULL, "moe"], "hidden_size": 2688, "num_key_value_heads": 2}
        | {"mamba_num_heads": 64, "n_routed_experts": 128, "num_experts_per_tok": 6}
        | {"moe_intermediate_size": 1856, "moe_shared_expert_intermediate_size": 3712},
    ),
    "glm-4.7-flash": ("glm4_moe_lite", {"num_hidden_layers": 3}),
    "qwen3-next-80b-a3b": ("qwen3_next", {"layer_types": QWEN_LAYERS, "num_hidden_layers": 4}),
    "ministral3-8b": ("ministral3", {"num_hidden_layers": 4}),
    "gemma2-2b": ("gemma2", {"num_hidden_layers": 4}),
}


def run_family(model_type: str, settings: dict[str, Any], device: str, num_steps: int, seed: int) -> None:
    config = AutoConfig.for_model(model_type, vocab_size=VOCAB_SIZE, pad_token_id=1, **settings)
    torch.manual_seed(0)
    with torch.device(device):
        model = AutoModelForCausalLM.from_config(config, dtype=torch.float32 if device == "cpu" else torch.bfloat16)
    suite, lengths = Suite(model.eval(), EngineOptions(), seed), [CONTEXT_LENGTH]
    try:
        if device == "cpu":
            suite.run([16], Sage(max_thinking_tokens=2))
        else:  # compiles the kernels and captures the graphs
            print(f"  first call: {measure_seconds(lambda: suite.run(lengths, Sage(max_steps=num_steps)))[0]:.1f} s")
            peers.generate_plain(model, suite.encode_inputs(lengths), 2)
        contenders = suite.get_search_contenders(lengths, num_steps)
        (tree_seconds, num_tokens), (padded_seconds, _) = (
            measure_seconds(contenders[name]) for name in ("hf_tts", "padded rows")
        )
        tree_prefill, _ = measure_seconds(lambda: suite.run(lengths, BudgetForcing(max_thinking_tokens=0)))
        padded_prefill, _ = measure_seconds(lambda: peers.generate_plain(model, suite.encode_inputs(lengths), 1))
    finally:
        release(model)
    print(f"  hf_tts       {tree_seconds:7.2f} s, of which prefill {tree_prefill:.2f} s ({num_tokens} chain tokens)")
    print(f"  padded rows  {padded_seconds:7.2f} s, of which prefill {padded_prefill:.2f} s")
    decode_speedup = (padded_seconds - padded_prefill) / (tree_seconds - tree_prefill)
    print(f"  {padded_seconds / tree_seconds:.2f}x padded rows, and {decode_speedup:.2f}x without the prefill")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(CPU_MODELS | CUDA_MODELS))
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu")
    parser.add_argument("--steps", type=int, help="of the search (default: 3 on the CPU, 2 on CUDA)")
    parser.add_argument("--seed", type=int, default=1, help="another seed gives other step lengths")
    parser.add_argument("--timeout", type=float, help="start no family after this many seconds (default: 70 on CUDA)")
    args = parser.parse_args()
    is_cpu, logger = args.device == "cpu", logging.getLogger("hf_tts")
    logger.setLevel(logging.INFO)  # names each model's runner
    logger.addHandler(logging.StreamHandler())
    describe_machine()
    deadline = time.monotonic() + (args.timeout or (float("inf") if is_cpu else 70))
    for name in args.names or (CPU_MODELS if is_cpu else CUDA_MODELS):
        model_type, settings = (CPU_MODELS | CUDA_MODELS)[name]
        print(f"\n{name}", flush=True)
        if model_type not in CONFIG_MAPPING or time.monotonic() > deadline:
            print(
                f"  skipped: {'--timeout has passed' if model_type in CONFIG_MAPPING else 'not in this transformers'}"
            )
            continue
        try:
            run_family(model_type, settings, args.device, args.steps or (3 if is_cpu else 2), args.seed)
        except Exception as error:  # the other families still run
            print(f"  failed: {error!r:.300}")
        gc.collect()


if __name__ == "__main__":
    main()
