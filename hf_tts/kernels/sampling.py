"""From logits to a sampled token and its log-probability, in PyTorch. `sampling_triton` computes the same."""

import math
from typing import Any, NamedTuple

import numpy as np
import torch

from hf_tts.kernels.transfer import async_tensor_h2d


class SamplingMetadata(NamedTuple):
    """The parameters of one sample, or a column of them. Several samples may read the same row of logits."""

    logits_index: Any  # row of `logits` and `scores`
    mask_index: Any  # row of `banned`
    temperature: Any  # 0 is greedy
    top_k: Any  # 0 disables it
    top_p: Any
    min_p: Any
    uniform: Any  # in [0, 1): the argument of the inverse CDF, with tokens in vocabulary order


class SamplerOutput(NamedTuple):
    """The columns of the output. Log-probabilities are those of the raw logits."""

    token_id: int  # -1 if no allowed token has a finite score, or the logits contain NaN
    logprob: float
    argmax_token_id: int  # the token with the highest score, banned or not
    argmax_logprob: float


def sample_tokens(
    logits: torch.Tensor, scores: torch.Tensor, banned: torch.Tensor, metadata: np.ndarray
) -> torch.Tensor:
    """Mask the banned tokens, apply temperature, top-k, top-p and min-p in transformers' order, and sample.

    Tokens that tie with the last one that top-k or top-p keeps are kept too.

    Args:
        logits: The model's output, `(rows, vocab_size)`.
        scores: `logits` after the caller's processors, or the same tensor if there are none.
        banned: Boolean, `(masks, vocab_size)`.
        metadata: Float64, `(samples, 7)`, with the columns of `SamplingMetadata`.

    Returns:
        Float64, `(samples, 4)`, with the columns of `SamplerOutput`.
    """
    host = SamplingMetadata(*metadata.T)  # selects the work to skip without a device synchronization
    params = SamplingMetadata(*async_tensor_h2d(metadata, logits.device)[:, :, None].unbind(1))
    logits_index, mask_index = params.logits_index.long(), params.mask_index.long()
    raw_logits = logits.float()
    allowed = (raw_logits if scores is logits else scores.float()).index_select(0, logits_index[:, 0])
    argmax = allowed.argmax(-1, keepdim=True)
    allowed.masked_fill_(banned.index_select(0, mask_index[:, 0]), -math.inf)
    if np.all(host.temperature):
        max_score, token_ids = allowed.amax(-1, keepdim=True), argmax
    else:
        max_score, token_ids = allowed.max(-1, keepdim=True)
    if np.any(host.temperature):
        sampled = _sample_inverse_cdf(allowed, max_score, params, host)
        token_ids = torch.where(params.temperature > 0, sampled, token_ids)

    lse = raw_logits.logsumexp(-1)[logits_index].double()
    logprob, argmax_logprob = (raw_logits[logits_index, ids] - lse for ids in (token_ids, argmax))
    token_ids = token_ids.masked_fill(~(max_score + lse).isfinite(), -1)
    return torch.cat([token_ids, logprob, argmax, argmax_logprob], dim=1)


def _sample_inverse_cdf(
    scores: torch.Tensor, max_score: torch.Tensor, params: SamplingMetadata, host: SamplingMetadata
) -> torch.Tensor:
    """Overwrites `scores`. Probabilities are unnormalized: the largest is 1."""
    scores = scores.sub_(max_score).div_(params.temperature.float().clamp(min=1e-20))
    min_prob, candidate_ids = params.min_p.float(), None
    is_truncated = (host.top_k > 0) | (host.top_p < 1)
    if is_truncated.any():
        threshold, top_ids = _get_truncation_threshold(scores, params, host)
        min_prob = torch.maximum(min_prob, threshold)
        if np.all(is_truncated | (host.temperature == 0)):  # no other token can be sampled
            candidate_ids = top_ids.sort().values
            scores = scores.gather(1, candidate_ids)
    probs = scores.exp_()
    if is_truncated.any() or host.min_p.any():
        probs.masked_fill_(probs < min_prob, 0)
    # The CPU accumulates in float64 anyway. A GPU's float32 scan could give a banned token a nonzero interval.
    cdf = probs.cumsum_(-1) if probs.is_cpu else probs.cumsum(-1, dtype=torch.float64)
    total = cdf[:, -1:]
    target = torch.minimum((params.uniform * total).to(total.dtype), total.nextafter(torch.zeros_like(total)))
    indices = torch.searchsorted(cdf, target, right=True).clamp_(max=probs.shape[-1] - 1)
    return indices if candidate_ids is None else candidate_ids.gather(1, indices)


def _get_truncation_threshold(
    log_probs: torch.Tensor, params: SamplingMetadata, host: SamplingMetadata
) -> tuple[torch.Tensor, torch.Tensor]:
    """The smallest probability that top-k and top-p keep, and top token ids that include all the kept ones."""
    vocab_size = log_probs.shape[-1]
    top_k, top_p = params.top_k.long().clamp(max=vocab_size), params.top_p
    needs_total = np.any((host.top_k == 0) & (host.top_p < 1))
    total = log_probs.exp().sum(-1, keepdim=True) if needs_total else 0
    count = max(int(host.top_k.max()) + 16, 128 * int(needs_total))
    while True:
        values, top_ids = log_probs.topk(min(count, vocab_size))
        top_probs = values.exp()
        kth_prob = torch.where(top_k > 0, top_probs.gather(1, (top_k - 1).clamp(min=0)), 0)
        mass = top_p * torch.where(top_k > 0, (top_probs * (top_probs >= kth_prob)).sum(-1, keepdim=True), total)
        last_index = (top_probs.cumsum(-1, dtype=torch.float64) < mass).sum(-1, keepdim=True)
        last_prob = top_probs.gather(1, last_index.clamp(max=top_ids.shape[-1] - 1))
        threshold = torch.maximum(kth_prob, last_prob * (top_p < 1))
        is_incomplete = (top_probs[:, -1:] >= threshold) & (threshold > 0) & (params.temperature > 0)
        if count >= vocab_size or not is_incomplete.any():
            return threshold * (1 - 1e-6), top_ids  # rounding must not drop the token that set the threshold
        count *= 16
