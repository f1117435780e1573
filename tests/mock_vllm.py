"""A mock of `vllm serve` on 127.0.0.1, which computes each token with a plain forward pass of a tiny model."""

import threading
from contextlib import contextmanager

import torch
import transformers

from hf_tts import VLLMServer
from hf_tts.http_client import HttpSettings
from tests.mock_server import serve

FAST_RETRIES = HttpSettings(initial_backoff=0.0, max_retries=3)


class MockVLLM:
    """`intercept(body, events)` may replace the response to a completion request."""

    def __init__(self, model, tokenizer):
        self.model, self.tokenizer, self.name = model, tokenizer, "tiny"
        self.logprobs_mode, self.intercept = "raw_logprobs", lambda body, events: events
        self.num_sampled_tokens, self._lock = 0, threading.Lock()

    def create_server(self, **options):
        return VLLMServer(self.url, **{"http": FAST_RETRIES} | options)

    def get_completion_bodies(self):
        return [request.body for request in self.requests if request.path == "/v1/completions"]

    def respond(self, body):
        if body is None:
            return {"data": [{"id": self.name, "root": self.name, "max_model_len": 512}]}
        if "tokens" in body:
            return {"prompt": self.tokenizer.decode(body["tokens"])}
        return self.intercept(body, self.generate_events(body))

    def generate_events(self, body):
        token_ids, generator = list(body["prompt"]), torch.Generator().manual_seed(body.get("seed", 0))
        for index in range(body["max_tokens"]):
            with self._lock, torch.no_grad():
                self.num_sampled_tokens += 1
                token_id, logprobs = self.sample(body, torch.tensor([token_ids]), generator)
            token_ids.append(token_id)
            top_ids = [token_id, *logprobs.topk(min(body["logprobs"], len(logprobs))).indices.tolist()]
            top = {f"token_id:{each}": max(logprobs[each].item(), -9999.0) for each in top_ids}
            reason = "length" if index + 1 == body["max_tokens"] else None
            reason = "stop" if token_id in body["stop_token_ids"] else reason
            logprobs = {"token_logprobs": [top[f"token_id:{token_id}"]], "top_logprobs": [top]}
            yield {"choices": [{"text": "?", "token_ids": [token_id], "logprobs": logprobs, "finish_reason": reason}]}
            if reason:
                return

    def sample(self, body, input_ids, generator):
        logits = self.model(input_ids).logits[:, -1]
        scores = logits.clone()
        for token_id, bias in (body["logit_bias"] or {}).items():
            scores[0, int(token_id)] += bias
        scores = transformers.RepetitionPenaltyLogitsProcessor(body["repetition_penalty"])(input_ids, scores)
        token_id = scores.argmax().item()
        if body["temperature"]:
            scores = transformers.TopKLogitsWarper(body["top_k"] or scores.shape[1])(None, scores / body["temperature"])
            scores = transformers.TopPLogitsWarper(body["top_p"])(None, scores)
            token_id = torch.multinomial(scores.softmax(-1), 1, generator=generator).item()
        modes = {
            "raw_logprobs": logits.log_softmax(-1),
            "processed_logprobs": scores.log_softmax(-1),
            "raw_logits": logits,
            "zeros": torch.zeros_like(logits),
        }
        return token_id, modes[self.logprobs_mode][0]


@contextmanager
def serve_mock_vllm(model, tokenizer):
    mock = MockVLLM(model, tokenizer)
    with serve(mock.respond) as http_server:
        mock.url, mock.requests = http_server.url, http_server.requests
        yield mock
