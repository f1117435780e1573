"""What a request costs. Counters change only when a sequence starts or stops decoding, not at every step."""

from dataclasses import dataclass


@dataclass
class EngineClock:
    """Totals over all requests, of which each takes its share."""

    num_decoding: int = 0
    forward_passes: int = 0
    seconds_per_sequence: float = 0.0

    def advance(self, forward_passes: int, seconds: float) -> None:
        self.forward_passes += forward_passes
        self.seconds_per_sequence += seconds / max(1, self.num_decoding)


class RequestStats:
    """The cost of one method on one prompt. See `Result` for the counters."""

    def __init__(self, clock: EngineClock) -> None:
        self.generated_tokens = self.speculative_tokens = self.forward_passes = 0
        self.num_sampled_positions = self.num_accepted_drafts = 0
        self.seconds = 0.0
        self._clock, self._num_decoding = clock, 0
        self._last_reading = 0, 0.0

    @property
    def tokens_per_step(self) -> float:
        return max(1.0, self.num_sampled_positions / max(1, self.num_sampled_positions - self.num_accepted_drafts))

    def accept_speculative_tokens(self, count: int) -> None:
        """Move `count` tokens from `speculative_tokens` to `generated_tokens`, or back if it is negative."""
        self.speculative_tokens -= count
        self.generated_tokens += count

    def update_num_decoding(self, change: int) -> None:
        """Charge the time since the previous change, then count `change` more sequences as decoding."""
        clock = self._clock
        if self._num_decoding:
            self.forward_passes += clock.forward_passes - self._last_reading[0]
            self.seconds += (clock.seconds_per_sequence - self._last_reading[1]) * self._num_decoding
        self._last_reading = clock.forward_passes, clock.seconds_per_sequence
        self._num_decoding += change
        clock.num_decoding += change
