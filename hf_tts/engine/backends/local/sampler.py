"""Samples the next token of many sequences from one forward pass's logits."""

import logging
import math
import struct
from array import array
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch

from hf_tts.engine.backend import DecodeRequest, Distribution
from hf_tts.engine.backends.local.model_runner import ModelOutput
from hf_tts.engine.backends.local.runner_selection import is_triton_error
from hf_tts.engine.backends.local.sequence import Decode, SequenceRef
from hf_tts.engine.logits_processors import can_share_batch
from hf_tts.engine.rng import get_uniform
from hf_tts.kernels import sampling
from hf_tts.kernels.transfer import async_tensor_h2d

logger = logging.getLogger("hf_tts.engine")

# One `SamplingMetadata` row. Its logits index is filled in at each step, and its uniform holds the RNG key until then.
_PARAMS = struct.Struct("=6dQ")

type DraftSample = tuple[int, Decode, int]  # a draft's logits index, the request that may reach it, and its depth


class AsyncSamplerOutput:
    """Tokens that are being sampled on the device. Nothing waits for them until `get_output`."""

    def __init__(self, on_device: torch.Tensor) -> None:
        self.on_device = on_device
        self.errors: dict[SequenceRef, Exception] = {}  # raised by logits processors
        self.distributions: dict[SequenceRef, Distribution] = {}
        self._on_host = on_device.to("cpu", non_blocking=on_device.is_cuda)
        self._copied = torch.cuda.current_stream(on_device.device).record_event() if on_device.is_cuda else None

    def get_output(self) -> sampling.SamplerOutput:
        """Each field is a list, with an entry for each sequence and then for each draft."""
        if self._copied:
            self._copied.synchronize()
        columns = self._on_host.numpy().T
        (token_ids, argmax_ids), (logprobs, argmax_logprobs) = columns[::2].astype(int).tolist(), columns[1::2].tolist()
        return sampling.SamplerOutput(token_ids, logprobs, argmax_ids, argmax_logprobs)


class Sampler:
    # With Triton, sampling at every draft in one launch is cheaper than a synchronization for each accepted one.
    samples_all_drafts = False

    def __init__(self, *, use_triton: bool) -> None:
        self.sample_tokens: Callable[..., torch.Tensor] = sampling.sample_tokens
        if use_triton:
            from hf_tts.kernels import sampling_triton

            self.sample_tokens = partial(self._sample_with_fallback, sampling_triton.sample_tokens)
            self.samples_all_drafts = True
        self._merges_duplicates = not use_triton
        self._mask_indices: dict[frozenset[int], int] = {}
        self._masks = torch.empty(0)

    def pack_params(self, request: DecodeRequest) -> bytes:
        mask_index = self._mask_indices.setdefault(request.banned_token_ids, len(self._mask_indices))
        return _PARAMS.pack(0, mask_index, *request.sampling_params, request.rng_key)

    def sample(
        self, output: ModelOutput, refs: list[SequenceRef], drafts: list[DraftSample], *, has_extras: bool
    ) -> AsyncSamplerOutput:
        """`has_extras` says whether any request may have logits processors or ask for its distribution."""
        logits = output.logits.cpu() if output.logits.is_mps else output.logits  # which has no float64
        if len(self._masks) < len(self._mask_indices):
            self._add_masks(logits)
        decodes: list[Any] = [ref.decode for ref in refs]
        indices, positions = [ref.sequence.logits_index for ref in refs], [decode.position for decode in decodes]
        for logits_index, decode, depth in drafts:
            decodes.append(decode)
            indices.append(logits_index)
            positions.append(decode.position + depth)
        metadata = np.frombuffer(bytearray().join([decode.packed_params for decode in decodes])).reshape(
            len(decodes), -1
        )
        metadata[:, 0] = indices if output.rows is None else list(map(output.rows.__getitem__, indices))
        if len(decodes) == 1:  # cheaper without NumPy
            metadata[0, -1] = get_uniform(decodes[0].request.rng_key, positions[0])
        else:
            metadata[:, -1] = get_uniform(metadata[:, -1].view(np.uint64), np.array(positions, np.uint64))

        errors: dict[SequenceRef, Exception] = {}
        scores, distributions = logits, {}
        if has_extras:
            if any(decode.request.logits_processors for decode in decodes):
                logits, scores, errors = _apply_processors(logits, refs, metadata)
            distributions = self._get_distributions(logits, scores, refs, metadata)
        if self._merges_duplicates and len(set(indices)) < len(indices):  # a sweep's methods sample the same token
            metadata, inverse_indices = np.unique(metadata, axis=0, return_inverse=True)
            sampled = AsyncSamplerOutput(
                self.sample_tokens(logits, scores, self._masks, metadata)[inverse_indices.tolist()]
            )
        else:
            sampled = AsyncSamplerOutput(self.sample_tokens(logits, scores, self._masks, metadata))
        sampled.errors, sampled.distributions = errors, distributions
        return sampled

    def _sample_with_fallback(self, sample_tokens: Callable[..., torch.Tensor], *args: Any) -> torch.Tensor:
        try:
            return sample_tokens(*args)
        except Exception as error:
            if not is_triton_error(error):
                raise
            logger.warning("Sampling in plain PyTorch, because a Triton kernel failed: %s", error)
        self.sample_tokens = sampling.sample_tokens
        return self.sample_tokens(*args)

    def _add_masks(self, logits: torch.Tensor) -> None:
        banned_sets, vocab_size = list(self._mask_indices)[len(self._masks) :], logits.shape[-1]
        masks = np.zeros((len(banned_sets), vocab_size), bool)
        for mask, token_ids in zip(masks, banned_sets):
            mask[[token_id for token_id in token_ids if token_id < vocab_size]] = True
        added = async_tensor_h2d(masks, logits.device)
        self._masks = torch.cat([self._masks, added]) if len(self._masks) else added

    def _get_distributions(
        self, logits: torch.Tensor, scores: torch.Tensor, refs: list[SequenceRef], metadata: np.ndarray
    ) -> dict[SequenceRef, Distribution]:
        counts = {i: count for i, ref in enumerate(refs) if (count := ref.decode.request.num_top_logprobs)}  # type: ignore[union-attr]
        if not counts:
            return {}
        rows, mask_indices = async_tensor_h2d(metadata[list(counts), :2].T.astype(np.int64), logits.device)
        allowed = scores[rows].float().masked_fill_(self._masks[mask_indices], -math.inf)
        top_scores, token_ids = allowed.topk(min(max(counts.values()), allowed.shape[-1]))
        logprobs = logits[rows].float().log_softmax(-1)
        columns = top_scores, token_ids, logprobs.gather(1, token_ids), torch.special.entr(logprobs.exp()).sum(-1)
        distributions = {}
        for (index, count), (*top, entropy) in zip(counts.items(), zip(*(column.tolist() for column in columns))):
            finite = [(token_id, logprob) for score, token_id, logprob in zip(*top) if score > -math.inf]
            distributions[refs[index]] = Distribution(finite[:count], entropy)
        return distributions


def _apply_processors(
    logits: torch.Tensor, refs: list[SequenceRef], metadata: np.ndarray
) -> tuple[torch.Tensor, torch.Tensor, dict[SequenceRef, Exception]]:
    """Logits and scores with a row for each sequence and set of processors. It updates `metadata` to index them."""
    refs_by_row: dict[tuple[int, int], list[SequenceRef]] = {}
    keys = [(int(row), id(ref.decode.request.logits_processors)) for row, ref in zip(metadata[:, 0], refs)]  # type: ignore[union-attr]
    for key, ref in zip(keys, refs):
        refs_by_row.setdefault(key, []).append(ref)
    row_indices = {key: index for index, key in enumerate(refs_by_row)}
    metadata[:, 0] = [row_indices[key] for key in keys]
    logits = logits[async_tensor_h2d(np.array([index for index, _ in refs_by_row]), logits.device)]
    scores, rows = logits.to(torch.float32, copy=True), list(refs_by_row.values())

    batches: dict[object, list[int]] = {}
    for index, (ref, *_) in enumerate(rows):
        if processors := ref.decode.request.logits_processors:  # type: ignore[union-attr]
            batches.setdefault(processors if can_share_batch(processors) else index, []).append(index)
    errors: dict[SequenceRef, Exception] = {}
    for indices in batches.values():
        input_ids = _pad_with_first_token([rows[index][0].sequence.token_ids for index in indices], logits.device)
        selection = async_tensor_h2d(np.array(indices), logits.device)
        try:
            processed = scores[selection]
            for processor in rows[indices[0]][0].decode.request.logits_processors:  # type: ignore[union-attr]
                processed = processor(input_ids, processed)
            scores[selection] = processed.float()
        except Exception as error:
            errors |= {ref: error for index in indices for ref in rows[index]}
    return logits, scores, errors


def _pad_with_first_token(sequences: list[array], device: torch.device) -> torch.Tensor:
    input_ids = np.empty((len(sequences), max(map(len, sequences))), np.int64)
    for row, token_ids in zip(input_ids, sequences):
        row[: len(token_ids)], row[len(token_ids) :] = token_ids, token_ids[0]
    return async_tensor_h2d(input_ids, device)
