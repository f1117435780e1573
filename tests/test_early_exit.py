"""Answer probes, tracked distributions, `EarlyExit`, and votes that stop early."""

import json
import math
from dataclasses import replace
from itertools import count

import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st

from hf_tts import Budget, EarlyExit, Engine, EngineOptions, MajorityVote, Sampling, evaluate, generate
from hf_tts.cli import build_parser, main
from hf_tts.cli.methods import build_methods
from hf_tts.evaluation import Report
from hf_tts.evaluation.compression import decode_result, encode_result
from hf_tts.thinking.records import Completion, Probe
from tests import tiny
from tests.engine_helpers import summarize
from tests.mock_vllm import serve_mock_vllm
from tests.test_frontend import MODEL, TOKENIZER, VOCABULARY, create_method, run

EVERY_STEP = EarlyExit(probe_interval=1, num_consistent_probes=2, confidence_threshold=0)
SETTINGS = {"max_answer_tokens": 30, "seed": 0}


def get_token_id(text):
    return TOKENIZER.encode(text)[0]


def create_script(*box_texts):
    """Thinks one step for each of `box_texts`, and continues a box that follows step i with `box_texts[i]`."""

    def rank_tokens(token_ids):
        thought, is_closed, answer = VOCABULARY.decode(token_ids).partition("<think>")[2].partition("</think>")
        _, is_boxed, content = answer.partition("\\boxed{")
        if is_boxed:
            texts = [box_texts[thought.count(".") - 1][len(content) :][:1] or TOKENIZER.eos_token]
        elif is_closed:
            texts = [TOKENIZER.eos_token if answer.strip() else "9"] * 2
        elif thought.endswith(("xx", "y")):
            texts = [".\n\n"] * 2
        else:
            texts = ["</think>"] * 2 * (thought.count(".") >= len(box_texts))
        return [get_token_id(text) for text in [*texts, "x", "y", "z"]]

    return rank_tokens


def run_script(*methods, box_texts):
    return run(*methods, script=create_script(*box_texts), max_answer_tokens=60)


@pytest.mark.parametrize(
    ("box_texts", "num_probes", "expected"),
    [
        (["1}", "2}", "2}", "3}"], 3, "2"),
        (["0.5}", "\\frac{1}{2}}", "3}"], 2, "\\frac{1}{2}"),
        (["2}", "2", "2}", "2}", "3}"], 4, "2"),
        (["}", "}", "1" * 20 + "}", "1" * 20 + "}", "1" * 19 + "}", "1" * 19 + "}", "3}"], 6, "1" * 19),
    ],
    ids=["identical", "equal", "unclosed", "empty or too long"],
)
def test_the_thought_ends_at_the_first_consistent_probes(box_texts, num_probes, expected):
    best = run_script(EVERY_STEP, box_texts=box_texts).best
    assert (best.stop_reason, best.finished, best.thinking.count(".")) == ("confident", True, num_probes)
    assert best.answer == f"**Final Answer:** $\\boxed{{{expected}}}"
    assert len(best.probes) == num_probes
    assert (best.probes[-1].answer, best.probes[-1].confidence) == (expected, pytest.approx(math.exp(-1)))
    for index, probe in enumerate(best.probes, 1):
        text = VOCABULARY.decode(best.token_ids[: probe.position])
        assert (text.count("."), text[-2:]) == (index, "\n\n")
        assert (probe.answer is None) == (probe.confidence is None)


@pytest.mark.parametrize(("threshold", "expected"), [(0.36, "confident"), (0.37, "stop")])
def test_the_last_probe_must_reach_the_threshold(threshold, expected):
    method = replace(EVERY_STEP, num_consistent_probes=1, confidence_threshold=threshold)
    assert run_script(method, box_texts=["1}", "1}"]).best.stop_reason == expected


@pytest.mark.parametrize("max_thinking_tokens", [None, 7, 0])
def test_a_thought_that_never_exits_is_that_of_sampling(max_thinking_tokens):
    methods = (replace(each, max_thinking_tokens=max_thinking_tokens) for each in (EVERY_STEP, Sampling()))
    probed, sampled = run_script(*methods, box_texts=["1}", "2}", "3}", "4}"])
    assert replace(probed.best, probes=[]) == sampled.best
    probe_length = len(TOKENIZER.encode("\n</think>\n\n")) + len(TOKENIZER.encode("**Final Answer:** $\\boxed{")) + 2
    assert probed.generated_tokens == sampled.generated_tokens + probe_length * len(probed.best.probes)


def test_probes_follow_the_interval_and_rolled_back_tokens_are_speculative():
    result = run_script(replace(EVERY_STEP, probe_interval=4, temperature=0), box_texts=["1}"] * 8)
    first, second = (probe.position for probe in result.best.probes)
    assert (result.best.thinking.count("."), second - first) == (4, 6)  # a step has 3 tokens
    assert result.generated_tokens == len(result.best.token_ids) + len(result.best.token_ids[second:])
    assert result.speculative_tokens > 0
    assert decode_result(encode_result(result), {}, 0.0).best.probes == result.best.probes


def test_probe_answer_leaves_the_branch_unchanged():
    probes = []

    async def think(root, is_probed):
        root.sample()
        await root.step()
        if is_probed:
            before = root.completion()
            probes.append(await root.probe_answer())
            assert root.completion() == before
        fork = root.fork()
        await root.finish_thinking(), await fork.finish_thinking()
        with pytest.raises(ValueError, match="needs an open thought"):
            await root.probe_answer()
        return [await root.answer(), await fork.answer()]

    methods = create_method(lambda root: think(root, True)), create_method(lambda root: think(root, False))
    probed, plain = run_script(*methods, box_texts=["7}"] * 12)
    assert probed.completions == plain.completions
    assert [probe.answer for probe in probes] == ["7"]


@pytest.mark.parametrize(
    "options", [{"probe_interval": 0}, {"num_consistent_probes": 0}, {"confidence_threshold": 95}], ids=str
)
def test_invalid_fields_are_rejected_by_name(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        EarlyExit(**options)


def get_biased_settings():
    """With these, a random model writes short steps, and fills a box with a few digits."""
    biases = {"1": 20.0, "2": 20.0, ".\n\n": 19.0, "x": 20.0}
    token_ids = {text: get_token_id(text) for text in [*biases, "{", "}"]}
    pairs = [[[token_ids["{"], token_ids[digit]], 5.0] for digit in "12"]
    pairs += [[[token_ids["{"], token_ids[digit], token_ids["}"]], 40.0] for digit in "12"]
    return SETTINGS | {"sequence_bias": [[[token_ids[text]], bias] for text, bias in biases.items()] + pairs}


LOCAL_METHOD = replace(EVERY_STEP, probe_interval=3, max_thinking_tokens=60)


def test_scheduling_and_streaming_change_no_result():
    def run_engine(**options):
        engine = EngineOptions(**options)
        return generate(MODEL, TOKENIZER, tiny.QUESTIONS[:2], LOCAL_METHOD, engine=engine, **get_biased_settings())

    serial = run_engine(look_ahead=False, speculative_decoding=False)
    concurrent = run_engine(look_ahead=True, overlap=True, speculative_decoding=False)
    assert "confident" in [result.best.stop_reason for result in serial]
    assert concurrent[0].speculative_tokens > serial[0].speculative_tokens
    assert concurrent[0].forward_passes < serial[0].forward_passes
    for results in (concurrent, run_engine(max_rows=1), run_engine(look_ahead=True, speculative_decoding=True)):
        assert summarize(results) == summarize(serial)

    with Engine(MODEL, TOKENIZER, options=EngineOptions(look_ahead=True)) as engine:
        request = engine.submit(tiny.QUESTIONS[0], LOCAL_METHOD, **get_biased_settings())
        chunks = list(request)
    assert summarize([request.result()]) == summarize(serial[:1])
    assert "".join(chunk.text for chunk in chunks) == serial[0].best.thinking + serial[0].best.answer


def test_answer_processors_apply_to_the_answer_and_not_to_probes():
    def grammar(input_ids, scores):
        token_id = TOKENIZER.eos_token_id if input_ids[0, -1] == get_token_id("a") else get_token_id("a")
        return torch.full_like(scores, -math.inf).index_fill(1, torch.tensor(token_id), 0)

    method = replace(LOCAL_METHOD, num_consistent_probes=1)
    [result] = generate(MODEL, TOKENIZER, "q", method, answer_processors=[grammar], **get_biased_settings())
    assert (result.best.stop_reason, result.best.answer) == ("confident", "a")


def test_a_server_exits_or_gives_the_completion_of_sampling():
    biases = {"1": 20.0, "}": 20.0, ".\n\n": 20.0}  # a server takes only biases of single tokens
    options = SETTINGS | {"sequence_bias": [[[get_token_id(text)], bias] for text, bias in biases.items()]}
    baseline = Sampling(max_thinking_tokens=28)
    never_exits = EarlyExit(probe_interval=3, confidence_threshold=1, max_thinking_tokens=28)
    exits = replace(never_exits, num_consistent_probes=1, confidence_threshold=0)
    with serve_mock_vllm(MODEL, TOKENIZER) as mock:
        server = mock.create_server()
        sampled, probed, exited = (
            generate(server, TOKENIZER, "q", method, **options)[0].best for method in (baseline, never_exits, exits)
        )
    assert len(probed.probes) > 1
    assert probed.token_ids == sampled.token_ids
    position = exited.probes[-1].position
    assert (exited.stop_reason, exited.token_ids[:position]) == ("confident", sampled.token_ids[:position])


def create_tracking_method(read_branch):
    async def track(root):
        with pytest.raises(ValueError, match="track_distribution"):
            _ = root.top_logprobs
        root.track_distribution(3)
        root.think(Budget())
        await root.extend(until=lambda branch: read_branch(branch) or branch.thinking_tokens >= 3)
        return [await root.answer()]

    return create_method(track)


def test_entropy_and_top_logprobs_are_those_of_the_model():
    readings = []
    method = create_tracking_method(
        lambda branch: readings.append((branch.completion().token_ids, branch.entropy, branch.top_logprobs))
    )
    generate(MODEL, TOKENIZER, "q", method, max_answer_tokens=2)
    assert len(readings) >= 3
    for token_ids, entropy, top_logprobs in readings:
        logits = MODEL(torch.tensor([tiny.prompt_ids(TOKENIZER, "q") + token_ids[:-1]])).logits[0, -1].detach()
        assert entropy == pytest.approx(torch.distributions.Categorical(logits=logits).entropy().item(), abs=1e-4)
        values, indices = logits.log_softmax(-1).topk(3)
        assert dict(top_logprobs) == pytest.approx(dict(zip(indices.tolist(), values.tolist())), abs=1e-4)


def test_a_server_has_top_logprobs_and_rejects_entropy_by_name():
    lengths = []
    with serve_mock_vllm(MODEL, TOKENIZER) as mock:
        method = create_tracking_method(lambda branch: lengths.append(len(branch.top_logprobs)))
        generate(mock.create_server(), TOKENIZER, "q", method, max_answer_tokens=2)
        assert set(lengths) == {3}
        with pytest.raises(ValueError, match=r"does not support `Branch\.entropy`"):
            method = create_tracking_method(lambda branch: branch.entropy)
            generate(mock.create_server(), TOKENIZER, "q", method, max_answer_tokens=2)


def run_vote(samples, **options):
    """A vote whose sample i gives the answer and the Φ in `samples[i]`, and has i as its thought."""
    indices = count()

    async def answer(_):
        text, phi = samples[index := next(indices)]
        values = {"token_ids": [], "token_texts": [], "thinking_tokens": 0, "answer_start": 0, "finished": True}
        reply = text and f"\\boxed{{{text}}}"
        return [Completion(thinking=str(index), answer=reply, phi=phi, stop_reason="stop", **values)]

    return run(MajorityVote(method=create_method(answer), samples=len(samples), **options))


ANSWERS = st.sampled_from(["1", "1.0", "2", "50", "0.5", "50\\%", None])  # 50% equals both 50 and 0.5
PHIS = st.sampled_from([None, 0.0, math.log(0.5), -1000.0]) | st.floats(-3, 0)


@settings(max_examples=120, deadline=None, derandomize=True, database=None)
@given(st.lists(st.tuples(ANSWERS, PHIS), min_size=1, max_size=9), st.booleans())
@example([("1", 0.0), ("2", 0.0), ("2", 0.0), ("1", 0.0)], False)
@example([("1", -2.0), ("1", -2.0), ("2", 0.0)], True)
def test_a_vote_that_stops_early_has_the_winner_of_the_full_vote(samples, weighted):
    def get_winner(result):
        """The first sample that gave the winning answer."""
        return min((int(c.thinking) for c in result.completions[: result.details["votes"]]), default=None)

    full, early = (run_vote(samples, weighted=weighted, early_stopping=each) for each in (False, True))
    assert get_winner(early) == get_winner(full)
    assert sorted(int(c.thinking) for c in early.completions) == list(range(len(early.completions)))


@pytest.mark.parametrize(("answers", "expected"), [("11111111", 4), ("12111111", 5), ("12222111", 8), ("12345678", 8)])
def test_a_vote_runs_no_sample_that_cannot_change_the_winner(answers, expected):
    assert len(run_vote([(answer, 0.0) for answer in answers], early_stopping=True).completions) == expected


def test_a_vote_that_stops_early_has_the_first_samples_of_the_full_vote():
    votes = (MajorityVote(method=EVERY_STEP, early_stopping=each) for each in (False, True))
    full, early = run_script(*votes, box_texts=["1}"] * 4)
    assert len(early.completions) == early.details["votes"] == 4
    assert all(completion in full.completions for completion in early.completions)
    assert early.generated_tokens < full.generated_tokens


def test_the_command_line_has_both(saved, capsys):
    flags = ["--method", "early-exit", "--probe-interval", "2", "--votes", "8", "--early-stopping"]
    expected = MajorityVote(method=EarlyExit(probe_interval=2), samples=8, early_stopping=True)
    assert build_methods(build_parser().parse_args(["run", "q", *flags])) == [expected]
    lengths = ["--max-thinking-tokens", "12", "--max-answer-tokens", "4"]
    assert not main(["run", "q", "--model", saved, *flags, *lengths, "--json"])
    assert '"probes"' in json.dumps(json.loads(capsys.readouterr().out))


def test_bind_and_a_stored_run_keep_the_probes(tmp_path):
    options, method = get_biased_settings(), replace(LOCAL_METHOD, num_consistent_probes=1)
    bound = method.bind(TOKENIZER, **SETTINGS)
    output = MODEL.generate(
        **tiny.inputs(TOKENIZER, ["q"]),
        custom_generate=bound,
        sequence_bias=options["sequence_bias"],
        max_new_tokens=100,
        return_dict_in_generate=True,
    )
    assert isinstance(output.results[0].best.probes[0], Probe)
    evaluate(MODEL, TOKENIZER, [{"question": "q", "answer": "1"}], [method], out=tmp_path, **options)
    assert Report.load(tmp_path).to_pandas().stop_reason.tolist() == ["confident"]
