"""Early exit: end a thought once its intermediate answers are consistent (Dynasor) and confident (DEER)."""

from dataclasses import dataclass

from hf_tts.answers import group_answers, require_grader
from hf_tts.checks import check_count, check_number
from hf_tts.engine import Branch, answer_with_probes, run_in_thread
from hf_tts.methods.sampling import CappedMethod
from hf_tts.thinking.records import Completion, Probe


@dataclass(frozen=True, kw_only=True)
class EarlyExit(CappedMethod):
    """Think as `Sampling` does, probe for an answer at step ends, and exit once the probes agree with confidence.

    The answer is then the last probe's, and `stop_reason` is `confident`. `Completion.probes` lists the probes.

    Args:
        probe_interval: Probe at the first step end that is at least this many tokens after the previous probe.
        num_consistent_probes: How many consecutive probes must give equal answers.
        confidence_threshold: The minimum confidence of the last probe, from 0 to 1.
    """

    probe_interval: int = 128
    num_consistent_probes: int = 3
    confidence_threshold: float = 0.95

    BUDGET_FIELDS = ("probe_interval", "num_consistent_probes", "confidence_threshold")
    SHARES_THOUGHT = True

    def __post_init__(self) -> None:
        super().__post_init__()
        check_count("probe_interval", self.probe_interval, minimum=1)
        check_count("num_consistent_probes", self.num_consistent_probes, minimum=1)
        check_number("confidence_threshold", self.confidence_threshold, 0, 1)

    async def run(self, root: Branch) -> list[Completion]:
        if self.num_consistent_probes > 1:
            require_grader()
        self.start_thinking(root)
        return [await answer_with_probes(root, self.probe_interval, self._should_exit)]

    async def _should_exit(self, probes: list[Probe]) -> bool:
        answers = [probe.answer for probe in probes[-self.num_consistent_probes :] if probe.answer is not None]
        if len(answers) < self.num_consistent_probes or (probes[-1].confidence or 0) < self.confidence_threshold:
            return False
        if len(set(answers)) == 1:
            return True
        groups = await run_in_thread(group_answers, [f"\\boxed{{{answer}}}" for answer in answers])
        return list(map(len, groups)) == [len(answers)]
