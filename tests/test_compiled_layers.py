"""`EngineOptions(compile=True)` on the CPU runner: Dynamo traces the layers, and no kernel is generated."""

from functools import partial

import pytest
import torch

from hf_tts import Sage
from hf_tts.engine.backends.local import compiled_layers
from hf_tts.engine.backends.local.model_runner import SharedKVModelRunner
from tests import tiny
from tests.engine_helpers import run_method, summarize


@pytest.mark.slow
def test_windowed_and_full_layers_share_a_few_compiled_graphs(tokenizer, monkeypatch, caplog):
    layers = {"num_hidden_layers": 10, "layer_types": ["sliding_attention", "full_attention"] * 5}
    model, method = tiny.model("qwen3_window", tokenizer, initializer_range=0.1, **layers), Sage(max_thinking_tokens=8)
    expected, graphs, attach = summarize(run_method(model, tokenizer, method)), [], SharedKVModelRunner.attach

    def attach_and_compile(runner, model_copy):
        attach(runner, model_copy)
        compiled_layers.compile_layers(model_copy)

    monkeypatch.setattr(SharedKVModelRunner, "attach", attach_and_compile)
    monkeypatch.setattr(
        torch, "compile", partial(torch.compile, backend=lambda graph, _: graphs.append(graph) or graph)
    )
    try:
        assert summarize(run_method(model, tokenizer, method)) == expected
        num_graphs = len(graphs)
        assert summarize(run_method(model, tokenizer, method)) == expected
    finally:
        compiled_layers._get_compiled_functions.cache_clear()
    assert "torch.compile failed" not in caplog.text
    assert 0 < num_graphs == len(graphs) <= 6  # two layer types, each for a static size, any size and one token
    assert all("tree_attention" in graph.code and "silu" in graph.code for graph in graphs)  # no graph break
