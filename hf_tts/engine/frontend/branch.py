"""The handle through which a method grows a completion."""

import math
from collections.abc import Callable, Sequence

from hf_tts.checks import check_count
from hf_tts.engine.backend import Distribution, SamplingParams, check_sampling_params
from hf_tts.engine.frontend.answer_probe import decode_probe
from hf_tts.engine.frontend.decoding_sequence import DecodingSequence
from hf_tts.engine.frontend.stop_conditions import Callback, EndOfThinking, StepBoundaryDetector, StopCondition
from hf_tts.thinking.budget import Budget, ForcedTokens
from hf_tts.thinking.records import Completion, Node, NodeStatus, Probe


class Branch:
    """One completion in progress. It always obeys its budget: the cap closes its thought, and Waits are forced."""

    def __init__(self, sequence: DecodingSequence) -> None:
        self.sequence = sequence  # for the engine

    @property
    def alive(self) -> bool:
        """Whether it can be forked and extended, which ends when it is dropped or has answered."""
        return self.sequence.is_alive

    @property
    def is_thinking(self) -> bool:
        """Whether the thought is still open."""
        return self.sequence.is_thinking

    @property
    def was_cut(self) -> bool:
        """Whether the budget closed the thought before the model did."""
        return self.sequence.budget_state.cut is not None

    @property
    def is_complete(self) -> bool:
        """Whether the model ended the thought itself."""
        return not self.sequence.is_thinking and self.sequence.budget_state.cut is None

    @property
    def thinking_tokens(self) -> int:
        """The length of the open thought."""
        return self.sequence.num_thinking_tokens

    @property
    def phi(self) -> float:
        """Φ: the mean raw log-probability of the thought's sampled tokens, or -inf before the first."""
        sequence = self.sequence
        return sequence.logprob_sum / sequence.num_sampled_tokens if sequence.num_sampled_tokens else -math.inf

    @property
    def logprob(self) -> float:
        """The raw log-probability of the last sampled token."""
        return self.sequence.last_logprob

    @property
    def entropy(self) -> float:
        """The entropy in nats of the last raw distribution, or NaN before the first. See `track_distribution`."""
        if not self.sequence.run.engine.backend.capabilities.supports_entropy:
            raise ValueError("this backend does not support `Branch.entropy`. Use `Branch.top_logprobs`")
        return self._get_distribution("entropy").entropy

    @property
    def top_logprobs(self) -> list[tuple[int, float]]:
        """The last distribution's top allowed token ids with their raw log-probabilities. See `track_distribution`."""
        return self._get_distribution("top_logprobs").top_logprobs[: self.sequence.num_tracked_logprobs]

    @property
    def details(self) -> dict[str, int | float | str]:
        """Becomes `Result.details`. Forks share it, unless they are assigned their own."""
        return self.sequence.details

    @details.setter
    def details(self, details: dict[str, int | float | str]) -> None:
        self.sequence.details = details

    @property
    def question(self) -> str:
        """The user's last message, or the prompt's text if only its ids were given."""
        return self.sequence.prompt.question

    def sample(self, **options: float) -> None:
        """Sample from here on, even if the call is greedy.

        `temperature` (0 is greedy), `top_k`, `top_p` and `min_p` replace the call's, in this branch and its forks.
        """
        check_sampling_params(**options)
        sequence = self._prepare_change()
        sequence.sampling_params = sequence.sampling_options = sequence.sampling_options._replace(**options)  # type: ignore[arg-type]
        sequence.restart_decoding()

    def track_distribution(self, num_top_logprobs: int = 5) -> None:
        """Compute `entropy` and `top_logprobs` for the tokens decoded from here on, in this branch and its forks."""
        check_count("num_top_logprobs", num_top_logprobs, minimum=1)
        sequence = self._prepare_change()
        sequence.check_num_top_logprobs(num_top_logprobs)
        sequence.num_tracked_logprobs = num_top_logprobs
        sequence.restart_decoding()

    def think(self, budget: Budget, *, allow_sampled_eos: bool = False) -> None:
        """Open the thought under `budget`. With `allow_sampled_eos`, a sampled EOS ends it, not only an argmax EOS."""
        self._prepare_change().set_budget(budget, allow_sampled_eos=allow_sampled_eos)
        self._force(None)

    def check_thinking_enabled(self, method_name: str) -> None:
        """Raise ValueError if the prompt has already closed its thought, so that the method could do nothing."""
        if self.sequence.budget_state.thinking_disabled:
            raise self.sequence.prompt.create_closed_thought_error(method_name)

    def fork(self) -> "Branch":
        """A branch that shares all tokens so far, and samples its own from here."""
        sequence = self._prepare_change()
        sequence.num_forks += 1
        return Branch(sequence.fork(sequence.num_forks - 1))

    async def extend(self, until: Callable[["Branch"], bool] | None = None) -> None:
        """Decode until `until(branch)` holds after a token, or the completion ends."""
        await self._decode(Callback(lambda: until(self)) if until else StopCondition())

    async def finish_thinking(self, stop_at: int | None = None) -> None:
        """Decode until the thought closes, or has `stop_at` tokens. It is faster than `extend` with a callback."""
        self._force(None)
        if self.is_thinking:
            await self._decode(EndOfThinking(self.thinking_tokens, stop_at))

    async def step(self, max_tokens: int | None = 512) -> None:
        """Decode one reasoning step: up to a blank line, the end of the thought, or `max_tokens`."""
        if self.is_thinking:
            vocabulary = self.sequence.prompt.delimiters.vocabulary
            await self._decode(StepBoundaryDetector(vocabulary, max_tokens or StopCondition.max_tokens))

    def force(self, text: str | Sequence[int]) -> None:
        """Append text or token ids that the model did not choose. If they would exceed the cap, cut the thought."""
        self._force(None)
        token_ids = self.sequence.prompt.delimiters.encode(text) if isinstance(text, str) else tuple(text)
        if self.is_thinking and self.thinking_tokens + len(token_ids) > self.sequence.rule.max_thinking_tokens:
            self.cut()
        else:
            self._force(ForcedTokens(token_ids))

    def cut(self) -> None:
        """Close the thought, if it is open, as the cap would."""
        self._force(None)
        if self.is_thinking:
            self._force(self.sequence.rule.get_cut_tokens(self.sequence.budget_state))

    async def answer(self, *, greedy: bool = False) -> Completion:
        """Cut the thought if it is open, decode the answer, and drop the branch."""
        self.cut()
        if greedy:
            self.sequence.sampling_params = SamplingParams()
        await self.extend()
        completion = self.completion()
        self.sequence.run.answers.append((completion, self.sequence))
        self.drop()
        return completion

    async def probe_answer(self) -> Probe:
        """The boxed answer that the model would give if the open thought ended here. The branch does not change."""
        if not self.is_thinking:
            raise ValueError("`probe_answer` needs an open thought, but `is_thinking` is False")
        probe, fork = await decode_probe(self.sequence)
        fork.free()
        return probe

    def drop(self) -> None:
        """Free what only this branch holds. It can still be read."""
        self.sequence.free()

    def mark(self, fate: NodeStatus) -> None:
        """Record the tokens since the last mark, its own or an ancestor's, as a node of `Result.tree`."""
        sequence, run = self.sequence, self.sequence.run
        token_ids, parent = sequence.token_ids[sequence.num_recorded_tokens :], sequence.node_index
        depth = 0 if parent is None else run.nodes[parent][1].depth + 1
        text, phi = (
            run.prompt.delimiters.vocabulary.decode(token_ids),
            self.phi if sequence.num_sampled_tokens else None,
        )
        task = run.engine.loop.current_task
        sequence.node_index, sequence.num_recorded_tokens = len(run.nodes), len(sequence.token_ids)
        run.nodes.append((task.lineage if task else (), Node(parent, depth, text, len(token_ids), phi, fate)))

    def completion(self) -> Completion:
        """The completion so far."""
        return self.sequence.build_completion()

    def _prepare_change(self) -> DecodingSequence:
        self.sequence.free_speculative_children()
        return self.sequence

    def _force(self, forced: ForcedTokens | None) -> None:
        sequence = self._prepare_change()
        sequence.apply_forced_tokens(forced)
        sequence.restart_decoding()

    async def _decode(self, stop_condition: StopCondition) -> None:
        await self._prepare_change().decode(stop_condition)

    def _get_distribution(self, attribute: str) -> Distribution:
        if not self.sequence.num_tracked_logprobs:
            raise ValueError(f"`Branch.{attribute}` is computed only on request. Call `track_distribution()` first")
        return self.sequence.distribution or Distribution([], math.nan)
