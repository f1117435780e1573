"""Methods and the frontend, on a scripted backend."""

import asyncio
import threading
from dataclasses import dataclass
from types import SimpleNamespace

import pytest

import hf_tts
from hf_tts import Budget, BudgetForcing, MajorityVote, Method, RejectionSampling, Sage, Sampling, methods
from hf_tts.engine import gather, run_in_thread
from hf_tts.engine.core import EngineCore
from hf_tts.engine.frontend.stop_conditions import StepBoundaryDetector
from hf_tts.engine.input_processor import InputProcessor
from hf_tts.engine.request import Request, RequestInput
from hf_tts.thinking.vocabulary import Vocabulary
from tests import tiny
from tests.scripted_backend import ScriptedBackend

TOKENIZER = tiny.tokenizer(all_bytes=True)
MODEL = tiny.model("llama", TOKENIZER)  # only for its generation config and context length
VOCABULARY = Vocabulary.from_tokenizer(TOKENIZER)


def rank_tokens(token_ids):
    """Thinks in three steps of `x` or `y`, and answers 42."""
    _, is_closed, answer = VOCABULARY.decode(token_ids).partition("</think>")
    thought = VOCABULARY.decode(token_ids).partition("<think>")[2]
    if is_closed:
        texts = {"": ["4"], "4": ["2"]}.get(answer.strip(), [TOKENIZER.eos_token])
    elif thought.endswith(("xx", "y")):
        texts = [".\n\n"]
    else:
        texts = ["</think>"] if thought.count(".") >= 3 else []
    return [TOKENIZER.encode(text)[0] for text in [*texts, "x", "y", "z", "w"]]


def run(*method_list, script=rank_tokens, **settings):
    """Each method's outcome, with all in one request."""
    backend, outcomes = ScriptedBackend(script), {}
    core = EngineCore(backend)
    processor = InputProcessor(MODEL, TOKENIZER, **{"max_answer_tokens": 8} | settings)
    [prompt] = processor.build_prompt_states(["q"], [method_list[0].instruction])
    core.waiting.append(Request(RequestInput(prompt, [(each.run, 0) for each in method_list]), 0, outcomes.__setitem__))
    while core.admit_waiting() or not core.is_idle:
        core.step()
    assert not backend.sequences
    return outcomes[0] if len(method_list) == 1 else [outcomes[index] for index in range(len(method_list))]


def create_method(run_function):
    return type("Custom", (Method,), {"run": lambda self, root: run_function(root)})()


REQUIRED_FIELDS = {
    "TokenConditional": {"tokens": 50},
    "StepConditional": {"steps": 5},
    "ClassConditional": {"length": "short"},
    "RejectionSampling": {"max_thinking_tokens": 50},
}


@pytest.mark.parametrize("name", sorted(set(methods.__all__) - {"Method", "RewardModel"}))
def test_every_method_runs_on_the_scripted_backend(name):
    method = getattr(hf_tts, name)(**REQUIRED_FIELDS.get(name, {}))
    result = run(method)
    assert result.best.thinking.count(".") >= 3
    assert result.best.stop_reason == "stop"
    assert result.best.answer
    assert result.generated_tokens >= len(result.best.token_ids)


def test_budget_forcing_as_worked_out_on_paper():
    capped, waiting = run(BudgetForcing(max_thinking_tokens=4), BudgetForcing(num_waits=1))
    assert (capped.best.thinking, capped.best.answer, capped.best.stop_reason) == ("xx.\n\nx", "42", "budget")
    assert (waiting.best.thinking, waiting.best.num_waits) == ("xx.\n\n" * 3 + "Waitx", 1)
    assert waiting.best.phi == pytest.approx((10 * -1 - 2) / 11)  # every token is the best but the one after Wait


def test_tokens_past_a_callbacks_stop_are_rolled_back():
    async def force_after_two(root):
        root.think(Budget())
        await root.extend(until=lambda branch: branch.thinking_tokens == 2)
        root.force("y")
        await root.finish_thinking()
        return [await root.answer()]

    assert run(create_method(force_after_two)).best.thinking.startswith("xxy.\n\nxx.")


def test_a_step_ends_at_a_blank_line_however_it_is_tokenized():
    cases = [(["a", ".\n\n", "a"], 1), (["a", "\n", "\n", "a"], 2), (["\n\n", " ", "\n\n", "a", "\n\n"], 4)]
    for texts, expected in [*cases, (["a", "\n", "a", "\n", "a", "a", "a"], 5)]:
        detector, token_ids = StepBoundaryDetector(VOCABULARY, max_tokens=6), [TOKENIZER.encode(t)[0] for t in texts]
        sequences = [SimpleNamespace(token_ids=[token_id], is_thinking=True) for token_id in token_ids]
        assert next(i for i, sequence in enumerate(sequences) if detector.is_met(sequence, [])) == expected
        assert token_ids[expected] in detector.report_token_ids or expected == 5


def test_run_in_thread_does_not_stall_other_methods():
    other_finished = threading.Event()

    async def verify(root):
        root.details["verified"] = await run_in_thread(other_finished.wait, timeout=30)
        return [await root.answer()]

    async def think(root):
        completions = await BudgetForcing().run(root)
        other_finished.set()
        return completions

    assert run(create_method(verify), create_method(think))[0].details == {"verified": True}


def test_an_error_cancels_its_siblings_and_can_be_caught():
    async def fail():
        await run_in_thread(int, "x")

    async def recover(root):
        root.think(Budget())
        with pytest.raises(ValueError, match="invalid literal"):
            await gather([fail(), root.extend(until=lambda branch: False)])
        return [await root.answer()]

    assert run(create_method(recover)).best.answer == "42"


async def return_without_await(root):
    return [root.answer()]


async def await_asyncio(root):
    await asyncio.sleep(0)


async def extend_dropped(root):
    root.drop()
    await root.extend()


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (return_without_await, "`await` is missing"),
        (await_asyncio, "Await only"),
        (extend_dropped, "was dropped"),
        (lambda root: [], "async def"),
    ],
)
def test_a_faulty_method_fails_alone_with_a_clear_error(function, message):
    error, result = run(create_method(function), BudgetForcing())
    assert message in str(error)
    assert result.best.answer == "42"


def test_a_backend_rejects_what_it_cannot_do_by_name():
    assert "RepetitionPenaltyLogitsProcessor" in str(run(BudgetForcing(), repetition_penalty=1.2))
    assert "max_top_logprobs is 20" in str(run(hf_tts.TSearch(width=11)))


def test_logprob_follows_the_answer():
    async def record(root):
        root.cut()
        await root.extend(until=lambda branch: True)
        root.details["logprob"] = root.logprob
        return [await root.answer()]

    assert run(create_method(record)).details == {"logprob": -1.0}


def test_each_voter_has_its_own_details():
    @dataclass(frozen=True, kw_only=True)
    class Measured(Sampling):
        async def run(self, root):
            [completion] = await Sampling.run(self, root)
            root.details["length"] = len(completion.token_ids)
            return [completion]

    result = run(MajorityVote(method=Measured(), samples=8))
    assert len({len(completion.token_ids) for completion in result.completions}) > 1
    assert result.details["length"] == len(result.best.token_ids)
    assert "tries" in run(MajorityVote(method=RejectionSampling(max_thinking_tokens=9))).details


def test_sage_ranks_by_a_custom_score():
    def count_y(sign):
        return run(Sage(score=lambda branch: sign * branch.completion().thinking.count("y"))).best.thinking.count("y")

    assert count_y(1) > count_y(-1) == 0


def test_a_deadline_cuts_the_thought_and_the_answer_follows():
    for method in (BudgetForcing(max_thinking_seconds=1e-9), Sage(max_thinking_seconds=1e-9)):
        best = run(method).best
        assert (best.thinking_tokens, best.stop_reason, best.answer) == (0, "budget", "42")


def test_labels_and_curves():
    @dataclass(frozen=True, kw_only=True)
    class Knockout(Sampling):
        entrants: int = 4
        rule: str = "phi"

    assert Sage(width=3, name="wide").label == "wide"
    assert Sage(width=3, max_steps=2, name="wide").curve_label == "Sage(max_steps=2)"
    assert Knockout(entrants=8, rule="length", max_thinking_tokens=5).curve_label == "Knockout(rule='length')"
    assert MajorityVote(method=Sage(width=3), samples=2).label == "MajorityVote(method=Sage(width=3), samples=2)"
    assert MajorityVote(method=Sage(width=3), samples=2).curve_label == "MajorityVote(method=Sage())"
