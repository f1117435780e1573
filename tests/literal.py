"""The papers' algorithms as they are written: no cache, no batch, one full forward pass for each token."""

from dataclasses import dataclass, field, replace

import torch

from hf_tts.engine.rng import get_child_key, get_root_key, get_uniform
from tests.tiny import prompt_ids


@dataclass
class Chain:
    tokens: list
    key: int = 0
    logprobs: list = field(default_factory=list)
    closed: bool = False

    @property
    def phi(self):
        return sum(self.logprobs) / len(self.logprobs)


class Literal:
    def __init__(self, model, tokenizer, question):
        self.model, self.tokenizer, self.prompt = model, tokenizer, prompt_ids(tokenizer, question)
        self.opener, self.closer = self.encode("<think>\n"), self.encode("\n</think>\n\n")
        self.think, self.stop, self.eos = self.opener[0], self.closer[1], tokenizer.eos_token_id

    def encode(self, text):
        return self.tokenizer.encode(text, add_special_tokens=False)

    @torch.no_grad()
    def logprobs(self, tokens):
        return self.model(torch.tensor([self.prompt + tokens]), use_cache=False).logits[0, -1].double().log_softmax(-1)

    def greedy(self, tokens, banned=()):
        return int(self.logprobs(tokens).index_fill(0, torch.tensor(banned, dtype=torch.long), -torch.inf).argmax())

    def answer(self, tokens, length):
        """One line break right after the closer is not part of the answer."""
        tokens = list(tokens)
        while length and tokens[-1] != self.eos:
            tokens.append(self.greedy(tokens, [self.think, self.stop]))
            length -= tokens[-2] != self.stop or bool(self.tokenizer.decode(tokens[-1]).strip("\n"))
        return tokens

    def budget_forcing(self, cap, waits, answer_tokens):
        """Generate until the model stops or the cap is reached, append "Wait" in place of the stop, and resume."""
        thought, wait, just_waited = [], self.encode("Wait"), False
        while len(thought) < cap:
            token = self.greedy(self.opener + thought, [self.stop, self.eos] * just_waited)
            just_waited = False
            if token not in (self.stop, self.eos):
                thought.append(token)
            elif not waits:
                return self.answer(
                    self.opener + thought + ([token] if token == self.stop else self.closer), answer_tokens
                )
            elif len(thought) + len(wait) < cap:
                thought, waits, just_waited = thought + wait, waits - 1, True
            else:
                break
        return self.answer(self.opener + thought + self.closer, answer_tokens)

    def extended(self, chain, token, logprob):
        added = self.closer if token == self.eos else [token]
        closed = token in (self.stop, self.eos)
        return Chain(chain.tokens + added, chain.key, [*chain.logprobs, float(logprob)], closed)

    def sample_step(self, chain, max_tokens):
        start = len(chain.tokens)
        while True:
            logprobs = self.logprobs(chain.tokens)
            token = int(
                torch.searchsorted(logprobs.exp().cumsum(0), get_uniform(chain.key, len(chain.tokens)), right=True)
            )
            chain = self.extended(chain, token, logprobs[token])
            step = chain.tokens[start:]
            if chain.closed or len(step) == max_tokens or "\n\n" in self.tokenizer.decode(step).lstrip():
                return chain

    def sage(self, m, r, max_steps, max_step_tokens, seed, answer_tokens):
        beams, completed = [Chain(self.opener, get_root_key(seed, self.prompt, 0))], []
        for _ in range(max_steps):
            forks = [replace(beam, key=get_child_key(beam.key, i)) for beam in beams for i in range(2 * m)]
            candidates = [self.sample_step(fork, max_step_tokens) for fork in forks]
            completed += [chain for chain in candidates if chain.closed]
            beams = sorted((chain for chain in candidates if not chain.closed), key=lambda c: -c.phi)[:m]
            if len(completed) >= r:
                break
        return self.best(completed, beams, r, answer_tokens)

    def tsearch(self, m, r, tolerance, score, cap, answer_tokens):
        beams, completed = [Chain(self.opener)], []
        for _ in range(cap):
            candidates = []
            for beam in beams:
                for rank, (logprob, token) in enumerate(zip(*self.logprobs(beam.tokens).topk(2 * m)), start=1):
                    chain = self.extended(beam, int(token), logprob)
                    if not chain.closed:
                        candidates.append(chain)
                    elif rank <= tolerance * 2 * m:
                        completed.append(chain)
            beams = sorted(candidates, key=lambda c: -c.phi if score == "cumulative" else -c.logprobs[-1])[:m]
            if len(completed) >= r:
                break
        return self.best(completed, beams, r, answer_tokens)

    def best(self, completed, beams, r, answer_tokens):
        """Each chain's tokens with its answer, and its Φ."""
        chains = [chain for group in (completed, beams) for chain in sorted(group, key=lambda c: -c.phi)][:r]
        return [(self.answer(c.tokens + self.closer * (not c.closed), answer_tokens), c.phi) for c in chains]
