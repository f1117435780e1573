"""The padded runner: exact for each kind of cache layer, with one pass a step, within its memory."""

import pytest

from hf_tts import Sage
from hf_tts.engine.backends.local import padded_runner
from hf_tts.engine.backends.local.padded_runner import PaddedModelRunner
from tests import tiny
from tests.engine_helpers import METHODS, SEARCH, record_pass_sizes, run_method, summarize


@pytest.mark.parametrize("name", ["qwen3_5", "nemotron_h", "gpt_oss", "gemma4", "glm4_moe_lite", "gpt2"])
def test_merged_rows_equal_the_shared_kv_cache(tokenizer, name):
    model, method = tiny.model(name, tokenizer), Sage(num_chains=2, max_steps=3, max_step_tokens=8)
    expected = summarize(run_method(model, tokenizer, method, tiny.QUESTIONS[:2]))
    assert summarize(run_method(model, tokenizer, method, tiny.QUESTIONS[:2], executor="rows")) == expected


@pytest.mark.parametrize("method", METHODS[:3], ids=lambda method: type(method).__name__)
def test_all_running_rows_share_one_pass(tokenizer, method):
    model, pass_counts = tiny.model("qwen3_5", tokenizer), {}
    for executor in ("tree", "rows"):
        with record_pass_sizes(model) as sizes:
            run_method(model, tokenizer, method, executor=executor, look_ahead=False)
        pass_counts[executor] = len(sizes)
    assert pass_counts["rows"] <= 1.2 * pass_counts["tree"]


def test_recurrent_state_counts_against_the_memory_limit(tokenizer, monkeypatch):
    model = tiny.model("qwen3_5", tokenizer, linear_key_head_dim=128, linear_value_head_dim=128)
    expected = summarize(run_method(model, tokenizer, SEARCH, tiny.QUESTIONS[:2], executor="rows"))
    state_bytes, row_counts, execute_model = 2 * 4 * 128 * 128 * 4, [], PaddedModelRunner.execute_model

    def count_rows(runner, scheduled, tree, sampler_output):
        output = execute_model(runner, scheduled, tree, sampler_output)
        row_counts.append(
            sum(len(batch.mask) for batch in {each.runner_state.batch for each in tree if each.runner_state})
        )
        return output

    monkeypatch.setattr(PaddedModelRunner, "execute_model", count_rows)
    monkeypatch.setattr(padded_runner, "get_cache_bytes", lambda model: 12 * state_bytes)
    assert summarize(run_method(model, tokenizer, SEARCH, tiny.QUESTIONS[:2], executor="rows")) == expected
    assert 1 < max(row_counts) <= 6
