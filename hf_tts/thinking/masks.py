"""Applies bans and forced tokens to a batch of scores on the device, with no device-to-host synchronization."""

import math
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np
import torch

from hf_tts.kernels.transfer import async_tensor_h2d

NOT_FORCED = -1


class RowConstraints(NamedTuple):
    """What happens to one row of scores."""

    forced_token_id: int = NOT_FORCED
    banned_token_ids: frozenset[int] = frozenset()
    overrides: tuple[tuple[frozenset[int], int], ...] = ()  # argmax tokens, and the token that they force


def apply_constraints(scores: torch.Tensor, rows: Sequence[RowConstraints]) -> tuple[torch.Tensor, torch.Tensor | None]:
    """Return new scores, and each row's argmax before bans if an override depends on it. `scores` is not modified."""
    vocab_size, device = scores.shape[-1], scores.device
    rows = rows[:1] if len(set(rows)) == 1 else rows  # one row is broadcast
    mask = argmax_ids = forced_ids = None
    if any(row.banned_token_ids for row in rows):
        mask = _stack([_get_ban_mask(row.banned_token_ids, vocab_size, device) for row in rows])
    if any(row.overrides for row in rows):
        argmax_ids = scores.argmax(-1, keepdim=True)
        table = _stack([_get_override_table(row.forced_token_id, row.overrides, vocab_size, device) for row in rows])
        forced_ids = table.expand(len(scores), -1).gather(1, argmax_ids)
    elif any(row.forced_token_id != NOT_FORCED for row in rows):
        forced_ids = async_tensor_h2d(np.array([[row.forced_token_id] for row in rows], np.int32), device)

    if forced_ids is None:
        return scores if mask is None else scores.masked_fill(mask, -math.inf), None
    is_forced = forced_ids != NOT_FORCED
    scores = scores.masked_fill(is_forced if mask is None else mask | is_forced, -math.inf)
    # A forced token gets a finite score, even if an earlier processor banned it.
    return scores.masked_fill_(_get_token_ids(vocab_size, device) == forced_ids, 0.0), argmax_ids


def _stack(rows: list[torch.Tensor]) -> torch.Tensor:
    return rows[0] if len(rows) == 1 else torch.cat(rows)


@lru_cache(maxsize=8)
def _get_token_ids(vocab_size: int, device: torch.device) -> torch.Tensor:
    return _copy_for_all_streams(np.arange(vocab_size, dtype=np.int32), device)


@lru_cache(maxsize=64)
def _get_ban_mask(token_ids: frozenset[int], vocab_size: int, device: torch.device) -> torch.Tensor:
    mask = np.zeros(vocab_size, np.bool_)
    mask[[token_id for token_id in token_ids if token_id < vocab_size]] = True
    return _copy_for_all_streams(mask, device)


@lru_cache(maxsize=64)
def _get_override_table(
    default: int, overrides: tuple[tuple[frozenset[int], int], ...], vocab_size: int, device: torch.device
) -> torch.Tensor:
    """Return the token that is forced for each possible argmax."""
    table = np.full(vocab_size, default, np.int32)
    for token_ids, forced_token_id in reversed(overrides):
        table[[token_id for token_id in token_ids if token_id < vocab_size]] = forced_token_id
    return _copy_for_all_streams(table, device)


def _copy_for_all_streams(row: np.ndarray, device: torch.device) -> torch.Tensor:
    """Copy a row that is cached. The copy blocks, once, so that it is complete before any stream reads it."""
    return torch.from_numpy(row)[None].to(device)
