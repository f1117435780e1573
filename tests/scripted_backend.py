"""A backend with no model: the next token is a function of the tokens so far and of the position's random number."""

import itertools
import sys

from hf_tts.engine.backend import BackendCapabilities, Distribution, SequenceOutput, StepOutput
from hf_tts.engine.rng import get_uniform


class ScriptedBackend:
    capabilities = BackendCapabilities(sys.maxsize, max_top_logprobs=20, supports_logits_processors=False)

    def __init__(self, rank_tokens):
        """`rank_tokens(token_ids)` lists the next tokens, best first. Sampling chooses between the top two."""
        self.rank_tokens, self.sequences, self.decodes, self.ids = rank_tokens, {}, {}, itertools.count()

    def has_capacity(self, prompt_length):
        return True

    def create_sequence(self, token_ids):
        self.sequences[sequence_id := next(self.ids)] = list(token_ids)
        return sequence_id

    def fork_sequence(self, sequence_id, length):
        return self.create_sequence(self.sequences[sequence_id][:length])

    def append_tokens(self, sequence_id, token_ids):
        self.sequences[sequence_id] += token_ids

    def free_sequence(self, sequence_id):
        del self.sequences[sequence_id]
        self.decodes.pop(sequence_id, None)
        return 0

    def submit_decode(self, request):
        self.decodes[request.sequence_id] = request

    def update_decode(self, request):
        self.decodes[request.sequence_id] = request

    def step(self, timeout):
        """Runs each request to its end, so the frontend gets tokens past those at which it stops."""
        decodes, self.decodes = self.decodes, {}
        return StepOutput([output for request in decodes.values() for output in self.decode(request)])

    def decode(self, request):
        sequence, token_ids, logprobs = self.sequences[request.sequence_id], [], []
        for position in itertools.count(request.position):
            ranked = [(token_id, -1.0 - rank) for rank, token_id in enumerate(self.rank_tokens(sequence))]
            allowed = [pair for pair in ranked if pair[0] not in request.banned_token_ids]
            distribution = Distribution(allowed[: request.num_top_logprobs], entropy=1.0)
            stop_argmax = ranked[0] if request.max_tokens and ranked[0][0] in request.stop_argmax_ids else None
            if stop_argmax or not request.max_tokens:
                yield SequenceOutput(request.sequence_id, token_ids, logprobs, True, stop_argmax, distribution)
                return
            takes_second = request.sampling_params.temperature > 0 and get_uniform(request.rng_key, position) > 0.7
            token_id, logprob = allowed[takes_second]
            sequence.append(token_id), token_ids.append(token_id), logprobs.append(logprob)
            is_finished = token_id in request.stop_token_ids or position + 1 == request.position + request.max_tokens
            if is_finished or request.report_token_ids is None or token_id in request.report_token_ids:
                yield SequenceOutput(request.sequence_id, token_ids, logprobs, is_finished, None, distribution)
                token_ids, logprobs = [], []
            if is_finished:
                return

    def close(self):
        self.sequences.clear()
