"""What the sequences of one method on one prompt have in common."""

from dataclasses import dataclass, field
from typing import Any

from hf_tts.engine.backend import Backend
from hf_tts.engine.frontend.stats import EngineClock, RequestStats
from hf_tts.engine.frontend.tasks import TaskLoop
from hf_tts.engine.prompt_state import PromptState
from hf_tts.thinking.records import Completion, Node, SearchTree


@dataclass(eq=False)
class EngineContext:
    """Shared by all requests of an engine."""

    backend: Backend
    loop: TaskLoop = field(default_factory=TaskLoop)
    clock: EngineClock = field(default_factory=EngineClock)
    decoding: dict[int, Any] = field(default_factory=dict)  # the `SequenceState` of each running decode request
    unused_token_budget: int = 0


@dataclass(eq=False)
class RunContext:
    engine: EngineContext
    prompt: PromptState
    stats: RequestStats
    is_streaming: bool = False  # every token must then be reported
    sequences: dict[Any, None] = field(default_factory=dict)  # the live `SequenceState`s
    nodes: list[tuple[tuple[int, ...], Node]] = field(default_factory=list)  # each with its task's lineage
    answers: list[tuple[Completion, Any]] = field(default_factory=list)  # each with its `SequenceState`

    def build_search_tree(self, best: Completion) -> SearchTree | None:
        """The recorded nodes, in an order that does not depend on how concurrent searches were scheduled."""
        if not self.nodes:
            return None
        order = sorted(range(len(self.nodes)), key=lambda i: (self.nodes[i][1].depth, self.nodes[i][0]))
        new_indices: dict[int | None, int | None] = {None: None} | {old: new for new, old in enumerate(order)}  # type: ignore[assignment]
        nodes = [
            Node(new_indices[node.parent], node.depth, node.text, node.num_tokens, node.phi, node.fate)
            for node in (self.nodes[index][1] for index in order)
        ]
        index = new_indices[next((sequence.node_index for answer, sequence in self.answers if answer is best), None)]
        winning_path = []
        while index is not None:
            winning_path.append(index)
            index = nodes[index].parent
        return SearchTree(nodes, winning_path[::-1])
