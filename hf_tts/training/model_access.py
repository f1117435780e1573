"""Generating from a model that is being trained."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from transformers.integrations import is_deepspeed_zero3_enabled


@contextmanager
def unwrap_model_for_generation(trainer: Any) -> Iterator[Any]:
    """The trainer's model with its current weights gathered in this process, in the trainer's precision."""
    if is_deepspeed_zero3_enabled():
        raise ValueError("hf_tts cannot generate under DeepSpeed ZeRO-3. Use ZeRO-2, DDP or FSDP 2")
    try:
        with gather_fsdp_parameters(trainer.model), trainer.accelerator.autocast():
            yield trainer.model
    finally:
        torch.cuda.empty_cache()


@contextmanager
def gather_fsdp_parameters(model: torch.nn.Module) -> Iterator[None]:
    """Gather FSDP's shards once, and suspend its hooks.

    The hooks gather on every forward pass, and processes that run different numbers of passes would hang.
    """
    from torch.distributed.fsdp import FSDPModule, FullyShardedDataParallel

    if any(isinstance(module, FullyShardedDataParallel) for module in model.modules()):
        raise ValueError("hf_tts cannot generate under FSDP 1. Set `fsdp_version` to 2")
    with ExitStack() as stack:
        for module in [module for module in model.modules() if isinstance(module, FSDPModule)]:
            module.unshard()
            stack.callback(module.reshard)
            for name in ("_forward_pre_hooks", "_forward_hooks"):
                hooks = getattr(module, name)
                stack.callback(setattr, module, name, hooks)
                others = ((key, hook) for key, hook in hooks.items() if not _is_fsdp_hook(hook))
                setattr(module, name, type(hooks)(others))
        yield


def _is_fsdp_hook(hook: Any) -> bool:
    return str(getattr(hook, "__module__", "")).startswith("torch.distributed")
