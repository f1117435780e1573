"""What the frontend relies on in every backend."""

from contextlib import closing

import pytest

from hf_tts import EngineOptions
from hf_tts.engine.backend import DecodeRequest, SamplingParams
from hf_tts.engine.backends import create_backend
from tests import tiny
from tests.scripted_backend import ScriptedBackend

PROMPT = [3, 4, 5, 6, 7] * 4


class BackendContract:
    """A subclass provides the `backend` fixture."""

    def decode(self, backend, sequence_id, max_tokens=8, *, position=0, temperature=0.0, **options):
        """All outputs of one decode request."""
        request = DecodeRequest(sequence_id, SamplingParams(temperature), 7, position, max_tokens, **options)
        backend.submit_decode(request)
        outputs = []
        while not outputs or not outputs[-1].is_finished:
            outputs += [output for output in backend.step(1.0).outputs if output.sequence_id == sequence_id]
        assert outputs[-1].error is None
        return outputs

    def generate(self, backend, prompt=PROMPT, max_tokens=8, **options):
        outputs = self.decode(backend, backend.create_sequence(prompt), max_tokens, **options)
        return [token_id for output in outputs for token_id in output.token_ids]

    def test_max_tokens_and_logprobs(self, backend):
        assert backend.has_capacity(len(PROMPT))
        [output] = self.decode(backend, backend.create_sequence(PROMPT))
        assert len(output.token_ids) == len(output.logprobs) == 8
        assert all(logprob < 0 for logprob in output.logprobs)

    def test_sampled_tokens_stay_in_the_sequence(self, backend):
        sequence_id = backend.create_sequence(PROMPT)
        [first], [second] = self.decode(backend, sequence_id, 3), self.decode(backend, sequence_id, 5, position=3)
        assert first.token_ids + second.token_ids == self.generate(backend)

    def test_a_shorter_fork_is_a_rollback_and_outlives_its_source(self, backend):
        sequence_id = backend.create_sequence(PROMPT)
        [output] = self.decode(backend, sequence_id)
        fork_id = backend.fork_sequence(sequence_id, len(PROMPT) + 2)
        backend.free_sequence(sequence_id)
        backend.append_tokens(fork_id, [9, 10])
        expected = self.generate(backend, [*PROMPT, *output.token_ids[:2], 9, 10])
        assert self.decode(backend, fork_id)[0].token_ids == expected

    def test_a_stop_token_is_kept_and_a_stop_argmax_is_not(self, backend):
        expected = self.generate(backend)
        index = expected.index(expected[3])
        assert self.generate(backend, stop_token_ids=frozenset({expected[3]})) == expected[: index + 1]
        sequence_id, stop_ids = backend.create_sequence(PROMPT), frozenset({expected[3]})
        [output] = self.decode(backend, sequence_id, banned_token_ids=stop_ids, stop_argmax_ids=stop_ids)
        assert (output.token_ids, output.stop_argmax[0]) == (expected[:index], expected[3])
        assert self.decode(backend, sequence_id, 8 - index, position=index)[0].token_ids == expected[index:]

    def test_banned_tokens_are_never_sampled(self, backend):
        banned = frozenset(self.generate(backend, max_tokens=2))
        assert not banned & set(self.generate(backend, max_tokens=20, temperature=1.0, banned_token_ids=banned))

    def test_an_output_ends_at_each_report_token(self, backend):
        expected = self.generate(backend)
        outputs = self.decode(backend, backend.create_sequence(PROMPT), report_token_ids=None)
        assert [output.token_ids for output in outputs] == [[token_id] for token_id in expected]
        outputs = self.decode(backend, backend.create_sequence(PROMPT), report_token_ids=frozenset({expected[2]}))
        assert outputs[0].token_ids == expected[: expected.index(expected[2]) + 1]

    def test_top_logprobs_are_raw_and_append_nothing(self, backend):
        sequence_id = backend.create_sequence(PROMPT)
        [output] = self.decode(backend, sequence_id, 0, num_top_logprobs=3)
        first, second, _ = output.distribution.top_logprobs
        assert output.token_ids == []
        [output] = self.decode(backend, sequence_id, 1, banned_token_ids=frozenset({first[0]}))
        assert (output.token_ids[0], output.logprobs[0]) == pytest.approx(second, abs=1e-4)

    def test_freeing_a_sequence_aborts_only_its_request(self, backend):
        sequence_id = backend.create_sequence(PROMPT)
        fork_id = backend.fork_sequence(sequence_id, len(PROMPT))
        backend.submit_decode(DecodeRequest(fork_id, SamplingParams(), 0, 0, 100))
        backend.free_sequence(fork_id)
        assert self.decode(backend, sequence_id)[0].token_ids == self.generate(backend)
        assert not backend.step(0.0).outputs


class TestScriptedBackend(BackendContract):
    @pytest.fixture
    def backend(self):
        return ScriptedBackend(lambda token_ids: [(sum(token_ids) + 3 * rank) % 20 for rank in range(20)])


class TestLocalBackend(BackendContract):
    @pytest.fixture(params=[{}, {"overlap": True}, {"executor": "rows"}], ids=str)
    def backend(self, request, tokenizer):
        with closing(create_backend(tiny.model("llama", tokenizer), EngineOptions(**request.param), 4)) as backend:
            yield backend
