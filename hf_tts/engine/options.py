"""How the local backend runs. No option changes a result beyond floating-point rounding."""

from dataclasses import dataclass
from typing import Literal

from hf_tts.checks import check_choice, check_count


@dataclass(frozen=True, kw_only=True)
class EngineOptions:
    """Pass one as `engine=` to `generate`, `evaluate` or `Method.bind`, or as `options=` to `Engine`.

    Args:
        executor: `tree` shares keys and values between branches, and `rows` gives each a row of the model's own
            cache. `auto` selects the tree wherever it is known to be exact.
        max_kv_tokens: How many tokens the KV cache may hold. By default, what 70% of the free memory holds.
        max_rows: The most sequences in a decode step. By default 128 on a CPU and 512 otherwise.
        max_packed_bytes: On a CPU with AVX-512 bf16, how much of the weights to copy into a layout that multiplies
            faster. By default all of them, up to half the free memory.
        look_ahead: Start a search's likely next steps early. None does so in the unused token budget, where they are
            nearly free, and True in any row.
        speculative_decoding: Verify draft tokens, taken from the text so far, in the same step. None does so in the
            unused token budget, and True in any row.
        fused: On CUDA, use the Triton kernels and CUDA graphs. None does so wherever they are correct, and False
            selects plain PyTorch.
        compile: Where a model's own modules run in CUDA graphs, also compile its decoder layers.
        overlap: Start each step before reading the previous one's tokens. By default, on with the Triton kernels.
    """

    executor: Literal["auto", "tree", "rows"] = "auto"
    max_kv_tokens: int | None = None
    max_rows: int | None = None
    max_packed_bytes: int | None = None
    look_ahead: bool | None = None
    speculative_decoding: bool | None = None
    fused: bool | None = None
    compile: bool = False
    overlap: bool | None = None

    def __post_init__(self) -> None:
        check_choice("executor", self.executor, ("auto", "tree", "rows"))
        check_count("max_kv_tokens", self.max_kv_tokens, minimum=1, optional=True)
        check_count("max_rows", self.max_rows, minimum=1, optional=True)
        check_count("max_packed_bytes", self.max_packed_bytes, optional=True)
        for name in ("look_ahead", "speculative_decoding", "fused", "compile", "overlap"):
            if getattr(self, name) not in (None, True, False):
                raise ValueError(f"`{name}` must be True, False or None, but is {getattr(self, name)!r}")
        if self.compile and self.fused is False:
            raise ValueError("`compile` has no effect with `fused=False`")
