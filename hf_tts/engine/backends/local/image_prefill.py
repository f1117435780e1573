"""Computes a prompt's tokens up to its last image in one pass, which also runs the vision encoder."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch
from torch.nn.functional import scaled_dot_product_attention
from transformers import PreTrainedModel

from hf_tts.engine.backends.local.kv_cache import KVCache
from hf_tts.engine.backends.local.model_forward import run_forward
from hf_tts.engine.backends.local.scheduler import ScheduledSequence, SchedulerOutput
from hf_tts.engine.backends.local.sequence import Sequence
from hf_tts.kernels.transfer import async_tensor_h2d

_MAX_STATIC_TOKENS = 1024  # at least the largest pass in a CUDA graph


def run_image_prefill(model: PreTrainedModel, sequence: Sequence, kv_cache: KVCache, device: torch.device) -> None:
    assert sequence.images
    end = sequence.images.end
    token_ids, slots = (
        async_tensor_h2d(np.array(ids[:end], np.int64), device) for ids in (sequence.token_ids, sequence.slots)
    )
    blocks = None
    if getattr(model.config.get_text_config(), "use_bidirectional_attention", None) == "vision":
        blocks = (token_ids != model.config.image_token_id).cumsum(0) * 2 + (token_ids == model.config.image_token_id)
    inputs = {
        name: value.to(device, model.dtype if value.is_floating_point() else None) if torch.is_tensor(value) else value
        for name, value in sequence.images.model_inputs.items()
    }
    attention = partial(_attend, kv_cache, slots, blocks)
    run_forward(model, token_ids, torch.arange(end, device=device), attention, 1, **inputs)


def prefill_scheduled_images(scheduled: SchedulerOutput, run_pass: Callable[[Sequence], None]) -> SchedulerOutput:
    """Run the image prefill of each sequence whose slots now reach its last image. Returns what is left to compute."""

    def skip_images(chunks: list[ScheduledSequence]) -> Iterator[ScheduledSequence]:
        for sequence, start, end, common in chunks:
            image_end = sequence.images.end if sequence.images else 0
            if start < image_end <= end:
                run_pass(sequence)
            if end > image_end:
                yield sequence, max(start, image_end), end, common

    return scheduled._replace(
        decodes=list(skip_images(scheduled.decodes)), prefills=list(skip_images(scheduled.prefills))
    )


class RopeOffsets:
    """With Qwen3.5's M-RoPE an image takes fewer positions than tokens, which shifts the text after it."""

    def __init__(self, device: torch.device) -> None:
        self._offsets = torch.zeros(_MAX_STATIC_TOKENS, dtype=torch.long, device=device)

    def attach(self, model_copy: Any) -> None:
        rotary = model_copy.base_model.language_model.rotary_emb
        vars(rotary)["forward"] = partial(self._forward, rotary.forward)

    @contextmanager
    def apply(self, chunks: list[ScheduledSequence]) -> Iterator[None]:
        """Shift the positions of the forward pass inside, which computes `chunks`."""
        static_offsets = self._offsets
        offsets = [sequence.images.position_offset if sequence.images else 0 for sequence, *_ in chunks]
        counts = [end - start for _, start, end, _ in chunks]
        by_token = async_tensor_h2d(np.repeat(offsets, counts), static_offsets.device)
        if len(by_token) <= _MAX_STATIC_TOKENS:
            static_offsets[: len(by_token)] = by_token
        else:
            self._offsets = by_token
        try:
            yield
        finally:
            self._offsets = static_offsets.zero_()

    def _forward(self, forward: Callable[..., Any], hidden_states: torch.Tensor, position_ids: torch.Tensor) -> Any:
        if (count := position_ids.shape[-1]) <= len(self._offsets):
            position_ids = position_ids + self._offsets[:count].to(position_ids.device)
        return forward(hidden_states, position_ids)


def _attend(
    kv_cache: KVCache,
    slots: torch.Tensor,
    blocks: torch.Tensor | None,
    module: Any,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    scale: float,
    window: int,
    softcap: float,
    sinks: torch.Tensor | None,
) -> torch.Tensor:
    """An `AttentionFn` for one whole sequence. In a sliding window, tokens with equal `blocks` see each other."""
    assert (softcap, sinks) == (0, None)
    kv_cache.store(module.layer_idx, slots.to(value.device), key, value)
    mask = None
    if window:
        mask = torch.ones(len(query), len(query), dtype=torch.bool, device=query.device).tril_()
        if blocks is not None:
            mask |= (blocks[:, None] == blocks).to(mask.device)
        mask = mask.triu_(1 - window)
    key, value = (tensor.repeat_interleave(query.shape[1] // key.shape[1], dim=1) for tensor in (key, value))
    query, key, value = (tensor.transpose(0, 1)[None] for tensor in (query, key, value))
    output = scaled_dot_product_attention(query, key, value, mask, is_causal=mask is None, scale=scale)
    return output[0].transpose(0, 1)
