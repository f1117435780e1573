"""`VLLMServer`: a server's address and credentials, and the checks that it must pass before it is used."""

import logging
import math
from array import array
from contextlib import closing
from functools import cached_property
from typing import Any
from urllib.parse import urlsplit
from weakref import WeakKeyDictionary

import torch
from transformers import GenerationConfig, PreTrainedTokenizerBase

from hf_tts.engine.backend import SamplingParams
from hf_tts.engine.backends.vllm_server.parameters import StreamParams
from hf_tts.engine.backends.vllm_server.stream import CompletionStream, Sample, StreamLimits
from hf_tts.engine.generation_params import ModelInfo
from hf_tts.http_client import HttpClient, HttpSettings

logger = logging.getLogger("hf_tts.engine")

_PROBE_TEXT = "1, 2, 3, 1, 2, 3, 1, 2,"  # repetitive, so that a server with speculative decoding accepts drafts
_PROBE_TOKENS = 6


class VLLMServer:
    """A model behind `vllm serve`. Pass it in place of a model to `generate`, `sweep`, `Engine` or `evaluate`.

    Its first use checks that the server has the tokenizer's vocabulary, and returns token ids and raw
    log-probabilities.

    Args:
        url: As in `http://localhost:8000`, with or without `/v1`.
        model: The served model's name or path. It is needed only if the server has several.
        api_key: Sent to `url` only. By default `OPENAI_API_KEY` if `url` is `OPENAI_BASE_URL`, and otherwise none.
        generation_config: The defaults of generation settings. By default, the one saved beside the tokenizer.
        http: Timeouts and retries.

    Example:
        >>> [result] = generate(VLLMServer("http://localhost:8000"), tokenizer, ["Is 91 prime?"], Sage(width=2))
    """

    def __init__(
        self,
        url: str,
        model: str | None = None,
        *,
        api_key: str | None = None,
        generation_config: GenerationConfig | None = None,
        http: HttpSettings | None = None,
    ) -> None:
        parts = urlsplit(url)
        base_url = parts._replace(path=f"{parts.path.rstrip('/').removesuffix('/v1')}/v1").geturl()
        self._client_arguments = base_url, api_key, http
        self._model, self._generation_config = model, generation_config
        self._model_infos: WeakKeyDictionary[Any, tuple[int, ModelInfo]] = WeakKeyDictionary()
        with closing(self.open_client()) as client:
            self.url = client.url

    def __repr__(self) -> str:
        return f"VLLMServer({self.url!r}, {self._model!r})"

    @property
    def served_name(self) -> str:
        return self._model_card["id"]

    @property
    def name_or_path(self) -> str:
        """The Hub id or the directory from which the server loaded the model."""
        return self._model_card.get("root") or self.served_name

    @property
    def max_model_len(self) -> int:
        return self._model_card["max_model_len"]

    def open_client(self) -> HttpClient:
        return HttpClient(*self._client_arguments)

    def get_fingerprint_state(self) -> dict[str, Any]:
        """A server does not expose its weights. Its address is omitted, so that a run can resume at another."""
        return {"backend": "vllm", "name_or_path": self.name_or_path, "parent": self._model_card.get("parent")}

    def get_model_info(self, tokenizer: PreTrainedTokenizerBase) -> ModelInfo:
        """Raises ValueError if the server fails a check. The checks run once for each tokenizer and size."""
        vocab_size, info = self._model_infos.get(tokenizer, (0, None))
        if info is None or vocab_size != len(tokenizer):
            with closing(self.open_client()) as client:
                self._check_vocabulary(client, tokenizer)
                self._check_logprobs(client, tokenizer)
            config = self._generation_config or _load_generation_config(tokenizer.name_or_path)
            info = ModelInfo(generation_config=config, max_model_len=self.max_model_len, device=torch.device("cpu"))
            self._model_infos[tokenizer] = len(tokenizer), info
        return info

    @cached_property
    def _model_card(self) -> dict[str, Any]:
        with closing(self.open_client()) as client:
            cards = {card["id"]: card for card in client.request_json("models").get("data", ())}
        matches = [card for card in cards.values() if self._model in (None, card.get("root"))]
        if self._model in cards:
            matches = [cards[self._model]]
        if len({card.get("root") for card in matches}) != 1:
            raise ValueError(f"`model` must be one of those at {self.url}, {list(cards)}, but is {self._model!r}")
        card = cards.get(matches[0].get("parent"), {}) | {key: value for key, value in matches[0].items() if value}
        if not card.get("max_model_len"):
            raise ValueError(f"{self.url} is not a vLLM server: its list of models has no `max_model_len`")
        return card

    def _check_vocabulary(self, client: HttpClient, tokenizer: PreTrainedTokenizerBase) -> None:
        """Decode every token id on both sides."""
        token_ids = sorted(set(tokenizer.get_vocab().values()))
        actual = client.request_json("../detokenize", {"model": self.served_name, "tokens": token_ids})["prompt"]
        if actual != (expected := tokenizer.decode(token_ids)):
            start = next((i for i, pair in enumerate(zip(actual, expected)) if pair[0] != pair[1]), len(actual))
            raise ValueError(
                f"the tokenizer's vocabulary differs from that of {self.served_name} at {self.url}: it has "
                f"{expected[start : start + 20]!r} where the server has {actual[start : start + 20]!r}. Load the "
                f"tokenizer of {self.name_or_path}"
            )

    def _check_logprobs(self, client: HttpClient, tokenizer: PreTrainedTokenizerBase) -> None:
        """Raw log-probabilities are normalized, and do not change with the temperature or `top_k`."""
        prompt_ids = array("i", tokenizer.encode(_PROBE_TEXT, add_special_tokens=False))
        greedy = self._request_samples(client, prompt_ids, SamplingParams(), _PROBE_TOKENS)
        [sampled] = self._request_samples(client, prompt_ids, SamplingParams(temperature=0.25, top_k=1), 1)
        is_normalized = all(
            1 / len(tokenizer) <= sum(math.exp(min(value, 1)) for _, value in sample.top_logprobs) <= 1.01
            for sample in greedy
        )
        first, second = (sample.top_logprobs[-1][1] for sample in (greedy[0], sampled))
        if not is_normalized or not math.isclose(first, second, rel_tol=0.2, abs_tol=0.2):  # bf16 varies with the batch
            raise ValueError(
                f"{self.url} does not return raw log-probabilities, which Φ and the budget rule need. Start it with "
                "`--logprobs-mode raw_logprobs`, and without speculative decoding"
            )

    def _request_samples(
        self, client: HttpClient, prompt_ids: array, sampling_params: SamplingParams, max_tokens: int
    ) -> list[Sample]:
        params = StreamParams(sampling_params, num_top_logprobs=5)
        stream = CompletionStream(client, self.served_name, prompt_ids, params, StreamLimits(max_tokens))
        stream.read()
        if stream.error:
            raise stream.error
        return stream.samples


def _load_generation_config(name_or_path: str) -> GenerationConfig:
    try:
        return GenerationConfig.from_pretrained(name_or_path) if name_or_path else GenerationConfig()
    except OSError:
        logger.info("%s has no generation config, so decoding is greedy by default", name_or_path)
        return GenerationConfig()
