"""Methods, calls and probes that the engine's tests share."""

from contextlib import contextmanager

from hf_tts import BudgetForcing, EngineOptions, Rebase, Sage, TSearch, generate
from hf_tts.engine.backends.local.backend import LocalBackend
from tests import tiny

SEARCH = Sage(num_chains=2, max_steps=6, max_step_tokens=12)
METHODS = [
    BudgetForcing(num_waits=2, max_thinking_tokens=40, temperature=1.0, top_p=0.9),
    SEARCH,
    TSearch(num_chains=2, tolerance=0.25, max_thinking_tokens=12),
    Rebase(width=4, max_step_tokens=5, max_thinking_tokens=20),
]


def get_settings(tokenizer):
    """With these, a random model rarely ends its thought."""
    stop_ids = tokenizer.convert_tokens_to_ids(["</think>", "<|im_end|>"])
    return {"max_answer_tokens": 4, "sequence_bias": [[[token_id], -3.0] for token_id in stop_ids]}


def run_method(model, tokenizer, method, questions=tiny.QUESTIONS, seed=0, **options):
    settings = get_settings(tokenizer)
    return generate(model, tokenizer, questions, method, seed=seed, engine=EngineOptions(**options), **settings)


def summarize(results):
    """Everything in the results that must not depend on scheduling."""
    return [
        (
            [(completion.token_ids, completion.forced) for completion in result.completions],
            result.generated_tokens,
            result.details,
            result.tree and [(node.text, node.fate, node.parent) for node in result.tree.nodes],
        )
        for result in results
    ]


def get_token_ids(results):
    return [result.best.token_ids for result in results]


@contextmanager
def record_backends():
    """Collects each `LocalBackend` that is created."""
    backends, init = [], LocalBackend.__init__
    LocalBackend.__init__ = lambda self, *args: backends.append(self) or init(self, *args)
    try:
        yield backends
    finally:
        LocalBackend.__init__ = init


@contextmanager
def record_pass_sizes(model):
    """Collects the number of tokens in each forward pass."""
    sizes = []
    with model.register_forward_pre_hook(lambda _, args, kw: sizes.append(kw["input_ids"].numel()), with_kwargs=True):
        yield sizes
