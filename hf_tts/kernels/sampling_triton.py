"""`sampling.sample_tokens` in two launches, with no sort.

The first kernel divides a sample's vocabulary into interleaved lanes, across several programs. It masks the banned
tokens, reduces the log-sum-exp and the argmax, and keeps the two highest scores of each lane as candidates. The second
has one program for each sample. Top-k and top-p each reduce to a search for a threshold on the scores. The candidates
suffice for it unless hundreds of tokens are kept, and then each iteration scans the masked scores.
"""

import numpy as np
import torch
import triton
import triton.language as tl

from hf_tts.kernels.launch_triton import ceil_div, next_power_of_2
from hf_tts.kernels.sampling import SamplerOutput, SamplingMetadata
from hf_tts.kernels.threshold_triton import NUM_STAGES, find_threshold, get_probs, sum_probs
from hf_tts.kernels.transfer import async_tensor_h2d

MAX_LANES = 4096
LANES_PER_PROGRAM = 256
ZERO_BITS = {torch.bfloat16: 16, torch.float16: 13}  # the low bits that are zero after conversion to float32
METADATA_SIZE = tl.constexpr(len(SamplingMetadata._fields))
OUTPUT_SIZE = tl.constexpr(len(SamplerOutput._fields))
NUM_SEGMENTS = tl.constexpr(64)  # contiguous ranges of the vocabulary, the first level of the inverse CDF
INF = tl.constexpr(float("inf"))
MIN_LOG_PROB = tl.constexpr(-60.0)  # relative to the top token; far below the resolution of a float64 `uniform`
LOG2_E = tl.constexpr(1.4426950408889634)


@triton.jit
def _reduce_argmax(values: tl.tensor, token_ids: tl.tensor) -> tuple:
    """The maximum, and the lowest token id that has it."""
    maximum = tl.max(values)
    return maximum, tl.min(tl.where(values == maximum, token_ids, 1 << 30))


@triton.jit
def _reduce_logsumexp(maxima: tl.tensor, sums: tl.tensor) -> tuple:
    maximum = tl.max(maxima)
    return maximum, tl.sum(sums * tl.exp(maxima - maximum))


@triton.jit
def reduce_scores_kernel(
    logits: tl.tensor, scores: tl.tensor, banned: tl.tensor, metadata: tl.tensor, masked_scores: tl.tensor,
    statistics: tl.tensor, VOCAB_SIZE: tl.constexpr, PADDED_SIZE: tl.constexpr, LANES: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """A row of `statistics` gets `2 * LANES` candidates, then seven values for each program."""
    sample, PROGRAMS = tl.program_id(0).to(tl.int64), LANES // BLOCK
    row_offset = tl.load(metadata + sample * METADATA_SIZE).to(tl.int64) * VOCAB_SIZE
    banned += tl.load(metadata + sample * METADATA_SIZE + 1).to(tl.int64) * VOCAB_SIZE
    lanes = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    max_logit, exp_sum = tl.full([BLOCK], -1e30, tl.float32), tl.zeros([BLOCK], tl.float32)
    max_score = tl.full([BLOCK], -INF, tl.float32)
    first, second, third, argmax, allowed_argmax = max_score, max_score, max_score, lanes, lanes
    for start in tl.range(0, PADDED_SIZE, LANES, num_stages=2 * NUM_STAGES):
        token_ids = start + lanes
        in_range = token_ids < VOCAB_SIZE
        x = tl.where(in_range, tl.load(logits + row_offset + token_ids, in_range, 0.0).to(tl.float32), -INF)
        ratio = tl.exp(-tl.abs(x - max_logit))
        max_logit, exp_sum = tl.maximum(max_logit, x), tl.where(x > max_logit, exp_sum * ratio + 1, exp_sum + ratio)
        if scores is not None:
            x = tl.where(in_range, tl.load(scores + row_offset + token_ids, in_range, 0.0).to(tl.float32), -INF)
            x = tl.where(x == x, x, INF)  # a NaN score invalidates the sample, as an infinite one does
        max_score, argmax = tl.maximum(max_score, x), tl.where(x > max_score, token_ids, argmax)
        x = tl.where(tl.load(banned + token_ids, in_range, 0) != 0, -INF, x)
        tl.store(masked_scores + sample * PADDED_SIZE + token_ids, x.to(masked_scores.dtype.element_ty))
        second, third = tl.maximum(second, tl.minimum(first, x)), tl.maximum(third, tl.minimum(second, x))
        first, allowed_argmax = tl.maximum(first, x), tl.where(x > first, token_ids, allowed_argmax)

    statistics += sample * (3 * LANES)
    tl.store(statistics + lanes, first)
    tl.store(statistics + LANES + lanes, second)
    reduced = _reduce_logsumexp(max_logit, exp_sum) + _reduce_argmax(max_score, argmax)
    reduced += _reduce_argmax(first, allowed_argmax) + (tl.max(third),)  # noqa: RUF005 (Triton has no `*` in tuples)
    for index in tl.static_range(7):
        tl.store(statistics + 2 * LANES + index * PROGRAMS + tl.program_id(1), reduced[index].to(tl.float32))


@triton.jit
def _search_cdf(probs: tl.tensor, target: tl.tensor) -> tuple:
    """The last index of nonzero probability whose interval starts at or before `target`, and that start."""
    indices, starts = tl.arange(0, probs.shape[0]), tl.cumsum(probs, 0) - probs
    index = tl.max(tl.where((probs > 0) & (starts <= target), indices, 0))
    return index, tl.sum(tl.where(indices == index, starts, 0.0))


@triton.jit
def _invert_cdf(
    row: tl.tuple, threshold: tl.tensor, scale: tl.tensor, uniform: tl.tensor,
    PADDED_SIZE: tl.constexpr, SEGMENT_BLOCK: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    masked_scores, first, _, _, max_score = row
    SEGMENT_SIZE: tl.constexpr = PADDED_SIZE // NUM_SEGMENTS
    WIDTH: tl.constexpr = first.shape[0] // NUM_SEGMENTS
    tile = masked_scores + tl.arange(0, NUM_SEGMENTS)[:, None] * SEGMENT_SIZE + tl.arange(0, WIDTH)[None, :]
    sums = tl.zeros([NUM_SEGMENTS, WIDTH], tl.float32)
    for start in tl.range(0, SEGMENT_SIZE, WIDTH, num_stages=NUM_STAGES):
        sums += get_probs(tl.load(tile + start).to(tl.float32), threshold, max_score, scale)
    segment_probs = tl.sum(sums.to(tl.float64), 1)
    target = uniform * tl.sum(segment_probs)
    segment, segment_start = _search_cdf(segment_probs, target)
    offsets = tl.arange(0, SEGMENT_BLOCK)
    x = tl.load(masked_scores + segment * SEGMENT_SIZE + offsets, offsets < SEGMENT_SIZE, -INF).to(tl.float32)
    offset, _ = _search_cdf(get_probs(x, threshold, max_score, scale).to(tl.float64), target - segment_start)
    return segment * SEGMENT_SIZE + offset


@triton.jit
def sample_kernel(
    logits: tl.tensor, metadata: tl.tensor, masked_scores: tl.tensor, statistics: tl.tensor, output: tl.tensor,
    VOCAB_SIZE: tl.constexpr, PADDED_SIZE: tl.constexpr, LANES: tl.constexpr, PROGRAMS: tl.constexpr,
    SEGMENT_BLOCK: tl.constexpr, SHIFT: tl.constexpr,
) -> None:  # fmt: skip
    sample = tl.program_id(0).to(tl.int64)
    metadata += sample * METADATA_SIZE
    statistics += sample * (3 * LANES)
    reduced = statistics + 2 * LANES + tl.arange(0, PROGRAMS)
    max_logit, exp_sum = _reduce_logsumexp(tl.load(reduced), tl.load(reduced + PROGRAMS))
    lse = max_logit + tl.log(exp_sum)
    _, argmax = _reduce_argmax(tl.load(reduced + 2 * PROGRAMS), tl.load(reduced + 3 * PROGRAMS).to(tl.int32))
    max_score, token_id = _reduce_argmax(tl.load(reduced + 4 * PROGRAMS), tl.load(reduced + 5 * PROGRAMS).to(tl.int32))
    is_valid = (tl.abs(max_score) < INF) & (tl.abs(lse) < INF)

    if is_valid & (tl.load(metadata + 2) > 0):
        temperature = tl.maximum(tl.load(metadata + 2).to(tl.float32), 1e-20)
        top_k, top_p = tl.load(metadata + 3).to(tl.float32), tl.load(metadata + 4).to(tl.float32)
        candidates, max_other_score = statistics + tl.arange(0, LANES), tl.max(tl.load(reduced + 6 * PROGRAMS))
        masked_scores += sample * PADDED_SIZE
        row = masked_scores, tl.load(candidates), tl.load(candidates + LANES), max_other_score, max_score
        scale, threshold = LOG2_E / temperature, tl.maximum(max_score + temperature * MIN_LOG_PROB, -1e38)
        threshold = tl.minimum(threshold, max_score)
        if (top_k > 0) & (top_k < VOCAB_SIZE):
            threshold = find_threshold(row, threshold, 0.0, top_k, 1.0 * VOCAB_SIZE, PADDED_SIZE, SHIFT)
        if top_p < 1:
            thresholds = threshold, threshold, threshold
            total = sum_probs(row, thresholds, scale, threshold <= max_other_score, PADDED_SIZE)[0]
            target = tl.maximum(top_p * total, 1.0)  # the highest score has a probability of 1, and is always kept
            # The tokens below this have too little mass between them to be kept.
            threshold = tl.maximum(threshold, max_score + temperature * tl.log((total - target) / VOCAB_SIZE))
            threshold = find_threshold(row, threshold, scale, target, total, PADDED_SIZE, SHIFT)
        min_p = tl.load(metadata + 5).to(tl.float32)
        if min_p > 0:
            threshold = tl.maximum(threshold, max_score + temperature * tl.log(min_p))
        token_id = _invert_cdf(row, threshold, scale, tl.load(metadata + 6), PADDED_SIZE, SEGMENT_BLOCK)

    logits += tl.load(metadata).to(tl.int64) * VOCAB_SIZE
    output += sample * OUTPUT_SIZE
    tl.store(output, tl.where(is_valid, token_id, -1).to(tl.float64))
    tl.store(output + 1, tl.load(logits + token_id).to(tl.float32).to(tl.float64) - lse.to(tl.float64))
    tl.store(output + 2, argmax.to(tl.float64))
    tl.store(output + 3, tl.load(logits + argmax).to(tl.float32).to(tl.float64) - lse.to(tl.float64))


def sample_tokens(
    logits: torch.Tensor, scores: torch.Tensor, banned: torch.Tensor, metadata: np.ndarray
) -> torch.Tensor:
    """See `sampling.sample_tokens`."""
    num_samples, vocab_size = len(metadata), logits.shape[1]
    lanes = max(LANES_PER_PROGRAM, min(MAX_LANES, next_power_of_2(vocab_size)))
    padded_size, programs = ceil_div(vocab_size, lanes) * lanes, lanes // LANES_PER_PROGRAM
    device_metadata = async_tensor_h2d(np.ascontiguousarray(metadata), logits.device)
    masked_scores = scores.new_empty(num_samples, padded_size)
    statistics = logits.new_empty(num_samples, 3 * lanes, dtype=torch.float32)
    output = logits.new_empty(num_samples, OUTPUT_SIZE.value, dtype=torch.float64)
    logits, processed_scores = logits.contiguous(), None if scores is logits else scores.contiguous()
    with torch.cuda.device_of(logits):
        reduce_scores_kernel[num_samples, programs](
            logits, processed_scores, banned.contiguous().view(torch.uint8), device_metadata, masked_scores, statistics,
            vocab_size, padded_size, lanes, LANES_PER_PROGRAM, num_warps=2,
        )  # fmt: skip
        sample_kernel[(num_samples,)](
            logits, device_metadata, masked_scores, statistics, output, vocab_size, padded_size, lanes, programs,
            next_power_of_2(padded_size // NUM_SEGMENTS.value), ZERO_BITS.get(scores.dtype, 0), num_warps=16,
        )  # fmt: skip
    return output
