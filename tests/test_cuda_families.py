"""Hybrids, sinks, shared keys and mixtures of experts in CUDA graphs: on the GPU if there is one, else on its mock."""

import pytest
import torch

from tests import tiny
from tests.test_cuda import (  # noqa: F401
    MODULES_IN_GRAPHS,
    assert_near_teacher_forcing,
    assert_same_results,
    create_model_pair,
    get_graphs,
    gpu,
    pytestmark,
)

MIXTURES = ["qwen3_5_moe", "qwen3_next", "nemotron_h", "gpt_oss", "gemma4_moe", "glm4_moe_lite"]


@pytest.mark.parametrize("name", MIXTURES)
def test_a_mixture_of_experts_in_graphs_equals_the_cpu(tokenizer, name):
    on_cpu, on_gpu = create_model_pair(tokenizer, name)
    assert_same_results(on_cpu, on_gpu, tokenizer, MODULES_IN_GRAPHS)
    assert get_graphs(on_gpu)


def test_the_graphs_of_a_hybrid_survive_between_calls_and_preemption(tokenizer):
    on_cpu, on_gpu = (tiny.model("qwen3_5", tokenizer, multimodal=True) for _ in range(2))
    assert_same_results(on_cpu, on_gpu.cuda(), tokenizer, MODULES_IN_GRAPHS)
    graphs = get_graphs(on_gpu)
    assert_same_results(on_cpu, on_gpu, tokenizer, MODULES_IN_GRAPHS, max_kv_tokens=80)
    assert graphs
    assert graphs.items() <= get_graphs(on_gpu).items()


@pytest.mark.cuda
@pytest.mark.parametrize("name", [*MIXTURES, "qwen3_5", "gemma2", "gemma4", "ministral3"])
def test_bfloat16_in_graphs_is_near_teacher_forcing(tokenizer, name):
    model = tiny.model(name, tokenizer, multimodal=name in tiny.MULTIMODAL, initializer_range=0.05)
    assert_near_teacher_forcing(model.to("cuda", torch.bfloat16), tokenizer, MODULES_IN_GRAPHS, tolerance=0.15)
