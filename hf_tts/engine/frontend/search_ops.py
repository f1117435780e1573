"""Operations on several branches: ranking, pruning, and expansion by token or by reasoning step."""

from collections.abc import Callable, Iterable

from hf_tts.engine.frontend.branch import Branch
from hf_tts.engine.frontend.decoding_sequence import DecodingSequence
from hf_tts.engine.frontend.stop_conditions import StepBoundaryDetector, StopCondition
from hf_tts.engine.frontend.tasks import Waiter

MAX_SPECULATIVE_ROUNDS = 4  # each further round saves fewer steps, and wastes more tokens

type SelectionFn = Callable[[list[Branch]], list[Branch]]


def best(branches: Iterable[Branch], count: int, by: Callable[[Branch], float] = lambda b: b.phi) -> list[Branch]:
    """The top `count` branches, by Φ unless `by` is given. Ties go to the earlier branch.

    Branches with the same tokens tie, even if rounding, which varies with the batch, has made their scores differ.
    """
    scores: dict[int, float] = {}
    return sorted(branches, key=lambda branch: -scores.setdefault(branch.sequence.prefix_hash, by(branch)))[:count]


def drop(branches: Iterable[Branch], *, keep: Iterable[Branch] = ()) -> None:
    """Drop every branch that is not in `keep`."""
    kept = set(keep)
    for branch in list(branches):
        if branch not in kept:
            branch.drop()


class _NoTokens(StopCondition):
    max_tokens = 0


async def propose(beams: list[Branch], count: int) -> list[list[Branch]]:
    """For each beam, a fork for each of its `count` top-scoring next tokens, best first."""
    if beams:
        beams[0].sequence.check_num_top_logprobs(count)
    waiter = Waiter()
    for sequence in (beam.sequence for beam in beams):
        sequence.distribution, sequence.on_stop = None, waiter.notify
        sequence.start_decoding(_NoTokens(), num_top_logprobs=count)
    while any(beam.sequence.stop_condition for beam in beams):
        await waiter.wait()

    children = []
    for beam in beams:
        top_logprobs = beam.sequence.distribution.top_logprobs[:count] if beam.sequence.distribution else []
        children.append([beam.fork() for _ in top_logprobs])
        for child, (token_id, logprob) in zip(children[-1], top_logprobs):
            child.sequence.append_sampled_token(token_id, logprob)
    return children


async def expand(
    beams: list[Branch],
    count: int,
    *,
    max_tokens: int = 512,
    survivors: SelectionFn | None = None,
    later_rounds: int | None = None,
) -> list[Branch]:
    """Fork each beam `count` times and decode one reasoning step in each fork. Returns the forks in order.

    A round lasts as long as its longest step. Meanwhile the top candidates so far start their own children in the
    unused token budget. A child's tokens depend on its RNG key alone, so this changes no result.

    Args:
        survivors: Selects the live candidates that the caller would expand next, in the same way. A candidate that it
            rejects must also be rejected among more candidates: unless it is complete, it may be dropped early.
        later_rounds: The most rounds that can follow this one. Speculation stops there.
    """
    waiter = Waiter()
    candidates = [Branch(child) for beam in beams for child in _accept_children(beam.sequence, count, max_tokens)]
    engine = beams[0].sequence.run.engine if beams else None
    running = [candidate.sequence for candidate in candidates]

    def is_running() -> bool:
        while running and not running[-1].stop_condition:
            running.pop()
        return bool(running)

    def on_stop() -> None:  # a full batch has no room to speculate, so only the round's end matters
        if (engine and engine.unused_token_budget) or not is_running():
            waiter.notify()

    for sequence in running:
        sequence.on_stop = on_stop
    num_rounds = MAX_SPECULATIVE_ROUNDS if later_rounds is None else min(MAX_SPECULATIVE_ROUNDS, later_rounds)
    while is_running():
        if survivors:
            top_candidates = _prune_candidates(candidates, survivors)
            if num_rounds and engine and engine.unused_token_budget:
                _speculate(candidates, top_candidates, count, max_tokens, survivors, num_rounds, waiter)
        await waiter.wait()
    return candidates


def _start_children(parent: DecodingSequence, count: int, max_tokens: int, priority: int) -> None:
    if (len(parent.speculative_children), parent.speculative_max_tokens) == (count, max_tokens):
        for child in parent.speculative_children:
            child.set_priority(priority)
        return
    parent.free_speculative_children()
    parent.apply_forced_tokens(None)
    children = [parent.fork(parent.num_forks + index) for index in range(count)]
    parent.speculative_children, parent.speculative_max_tokens = children, max_tokens
    for child in children:
        child.priority = priority
        if child.is_thinking:
            child.start_decoding(StepBoundaryDetector(parent.prompt.delimiters.vocabulary, max_tokens))


def _accept_children(parent: DecodingSequence, count: int, max_tokens: int) -> list[DecodingSequence]:
    """The parent's next children, with whatever tokens speculation has already given them."""
    _start_children(parent, count, max_tokens, priority=0)
    children, parent.speculative_children = parent.speculative_children, []
    parent.num_forks += count
    for child in children:
        child.node_index, child.num_recorded_tokens = parent.node_index, parent.num_recorded_tokens
        parent.run.stats.accept_speculative_tokens(len(child.token_ids) - len(parent.token_ids))
    return children


def _get_finished(candidates: list[Branch]) -> list[Branch]:
    return [each for each in candidates if each.sequence.is_alive and not each.sequence.stop_condition]


def _prune_candidates(candidates: list[Branch], survivors: SelectionFn) -> list[Branch]:
    """Drop the finished candidates that can no longer be selected, and return the selected ones."""
    finished = _get_finished(candidates)
    selected = survivors(finished) if finished else []
    drop([candidate for candidate in finished if not candidate.is_complete], keep=selected)
    return selected


def _speculate(
    generation: list[Branch],
    top_candidates: list[Branch],
    count: int,
    max_tokens: int,
    survivors: SelectionFn,
    num_rounds: int,
    waiter: Waiter,
) -> None:
    """Start the top candidates' children. The nearest round has the first priority, and in it the best parent."""
    priority = 0
    for _ in range(num_rounds):
        parents = [branch for branch in top_candidates if branch.is_thinking]
        for branch in generation:
            if branch not in parents:
                branch.sequence.free_speculative_children()
        generation = []
        for parent in parents:
            _start_children(parent.sequence, count, max_tokens, priority := priority + 1)
            children = [Branch(child) for child in parent.sequence.speculative_children]
            for child in children:
                child.sequence.on_stop = waiter.notify
            _prune_candidates(children, survivors)  # only among siblings, as other parents may yet be rejected
            generation += children
        if not (finished := _get_finished(generation)):
            return
        top_candidates = survivors(finished)
