"""The boundary between the frontend (methods, the budget rule) and a backend (memory, batching, sampling)."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

from hf_tts.checks import check_count, check_number

NO_TOKENS: frozenset[int] = frozenset()


class SamplingParams(NamedTuple):
    """How to choose a token from the logits. The default is greedy."""

    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0


def check_sampling_params(
    temperature: object = None, top_k: object = None, top_p: object = None, min_p: object = None
) -> None:
    check_number("temperature", temperature, 0, optional=True)
    check_count("top_k", top_k, optional=True)
    check_number("top_p", top_p, 0, 1, optional=True)
    check_number("min_p", min_p, 0, 1, optional=True)


class DecodeHorizon(NamedTuple):
    """Where a series of consecutive decode requests will end at the latest. A remote backend decodes that far ahead."""

    max_tokens: int
    stop_token_ids: frozenset[int]


class DecodeRequest(NamedTuple):
    """Sample tokens and append them to a sequence until a stop condition holds.

    The sets are interned, so a backend can cache one mask for each.
    """

    sequence_id: int
    sampling_params: SamplingParams
    rng_key: int  # the token at index i of the completion is sampled at `get_uniform(rng_key, i)`
    position: int  # the index in the completion of the first token to sample
    max_tokens: int  # 0 samples nothing, and reports only the next distribution
    banned_token_ids: frozenset[int] = NO_TOKENS
    stop_token_ids: frozenset[int] = NO_TOKENS  # finish after sampling one of these
    stop_argmax_ids: frozenset[int] = NO_TOKENS  # finish without sampling if the argmax before bans is one of these
    report_token_ids: frozenset[int] | None = NO_TOKENS  # end an output with one of these and continue; None is all
    logits_processors: tuple[Callable[..., Any], ...] = ()
    num_top_logprobs: int = 0  # above 0, each output has the `Distribution` of its last position
    priority: int = 0  # above 0: speculative, scheduled only in the unused token budget, lowest first
    horizon: DecodeHorizon | None = None  # a hint: outputs still follow the fields above


class Distribution(NamedTuple):
    """The next-token distribution at one position."""

    top_logprobs: list[tuple[int, float]]  # the top allowed tokens, best first, each with its raw log-probability
    entropy: float  # of the raw distribution, in nats


class SequenceOutput(NamedTuple):
    """The tokens sampled since the sequence's previous output. Only the last can be a stop or report token."""

    sequence_id: int
    token_ids: list[int]
    logprobs: list[float]  # raw: before processors, bans, temperature and truncation
    is_finished: bool  # whether the decode request has ended
    stop_argmax: tuple[int, float] | None = None  # the token in `stop_argmax_ids` that ended it, and its logprob
    distribution: Distribution | None = None
    error: Exception | None = None
    num_accepted_drafts: int = 0  # of the positions sampled, those that needed no forward pass of their own


class StepOutput(NamedTuple):
    outputs: list[SequenceOutput]
    num_forward_passes: int = 1  # 0 if the step sampled from logits that an earlier pass computed
    unused_token_budget: int = 0  # how many speculative sequences a step has room for


class ImageInputs(NamedTuple):
    """The images of one prompt."""

    model_inputs: dict[str, Any]  # for `forward`, with the first `end` tokens
    end: int  # one past the last image token
    position_offset: int  # RoPE's position of each later token, minus its index
    digest: bytes  # 16 bytes. Prompts share keys and values only if theirs are equal


class BackendCapabilities(NamedTuple):
    """Checked when a request is submitted, so that what a backend cannot do is rejected by name."""

    max_kv_tokens: int  # the longest sequence that fits in memory by itself
    max_top_logprobs: int
    supports_logits_processors: bool = True
    supports_entropy: bool = True  # False if only the top tokens are known: `Distribution.entropy` is then NaN
    supports_images: bool = False  # whether it is an `ImageBackend`


class Backend(Protocol):
    """Holds sequences of token ids, and extends them. All calls come from one thread."""

    capabilities: BackendCapabilities

    def has_capacity(self, prompt_length: int) -> bool:
        """Whether another prompt can start now. It must be true when the backend holds no sequence."""

    def create_sequence(self, token_ids: Sequence[int]) -> int:
        """Add a prompt, and return its sequence id."""

    def fork_sequence(self, sequence_id: int, length: int) -> int:
        """Add a sequence with the first `length` tokens of another, and return its id."""

    def append_tokens(self, sequence_id: int, token_ids: Sequence[int]) -> None:
        """Extend a sequence that has no running decode request."""

    def free_sequence(self, sequence_id: int) -> int:
        """Remove a sequence and abort its decode request. Returns how many sampled tokens were never reported."""

    def submit_decode(self, request: DecodeRequest) -> None:
        """Start decoding a sequence that has no running decode request."""

    def update_decode(self, request: DecodeRequest) -> None:
        """Change the `priority` and `report_token_ids` of the sequence's decode request, if it is still running."""

    def step(self, timeout: float | None) -> StepOutput:
        """Make progress on the running decode requests, waiting at most `timeout` seconds for a remote server."""

    def close(self) -> None:
        """Free all sequences and their memory."""


class ImageBackend(Backend, Protocol):
    def create_sequence(self, token_ids: Sequence[int], images: ImageInputs | None = None) -> int:
        """Add a prompt with its images, and return its sequence id."""
