"""`answer_processors=` with a real grammar library, through the processor in docs/structured-answers.md."""

import json
import re

import pytest

from hf_tts import BudgetForcing, Engine, EngineOptions, Sage, generate
from tests import tiny

pytest.importorskip("llguidance")

TOKENIZER = tiny.tokenizer(all_bytes=True)
MODEL = tiny.model("llama", TOKENIZER)
METHODS = [
    BudgetForcing(max_thinking_tokens=12, num_waits=1, temperature=1.0),
    Sage(num_chains=2, max_steps=3, max_step_tokens=4),
]


@pytest.fixture(scope="module")
def processor():
    code = re.search(r"```python\n(.*?)question =", (tiny.ROOT / "docs/structured-answers.md").read_text(), re.DOTALL)[
        1
    ]
    exec(code, namespace := {"model": MODEL, "tokenizer": TOKENIZER, "__name__": "example"})
    return namespace["processor"]


def assert_fits_schema(completion):
    answer = json.loads(completion.answer)
    assert completion.finished
    assert {name: type(value) for name, value in answer.items()} == {"is_prime": bool, "factor": int}
    assert 1 <= answer["factor"] <= 99


@pytest.mark.parametrize("method", METHODS, ids=lambda method: type(method).__name__)
@pytest.mark.parametrize("end_bias", [0.0, 6.0], ids=["cut", "ended_by_the_model"])
def test_the_thought_is_free_and_the_answer_fits_the_schema(processor, method, end_bias):
    options = {"seed": 0, "sequence_bias": [[TOKENIZER.encode("</think>"), end_bias]], "max_answer_tokens": 60}
    engine = EngineOptions(overlap=True, look_ahead=True)
    results = generate(
        MODEL, TOKENIZER, tiny.QUESTIONS, method, answer_processors=[processor], engine=engine, **options
    )
    for completion in (completion for result in results for completion in result.completions):
        assert_fits_schema(completion)
    assert any((result.best.stop_reason == "budget") != bool(end_bias) for result in results)
    unconstrained = generate(MODEL, TOKENIZER, tiny.QUESTIONS, method, **options | {"max_answer_tokens": 1})
    assert [result.best.thinking for result in results] == [result.best.thinking for result in unconstrained]


def test_bind_and_engine_take_answer_processors(processor):
    bound, inputs = METHODS[1].bind(TOKENIZER, answer_processors=[processor]), tiny.inputs(TOKENIZER, ["a", "a tree"])
    results = MODEL.generate(**inputs, custom_generate=bound, max_new_tokens=99, return_dict_in_generate=True).results
    with Engine(MODEL, TOKENIZER) as engine:
        results.append(engine.submit("a", METHODS[0], answer_processors=[processor]).result(timeout=60))
    for result in results:
        assert_fits_schema(result.best)
