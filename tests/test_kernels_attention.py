"""Each attention implementation against the reference, and the reference against SDPA over each sequence."""

import math

import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention

from hf_tts.kernels import attention, attention_bmm
from hf_tts.kernels.attention import AttentionCosts, TreeAttention
from hf_tts.kernels.reference import attend_reference
from tests.kernel_inputs import (
    DEVICE,
    build_descriptor,
    build_metadata,
    build_random_trees,
    import_triton_module,
    to_device,
)

NUM_SLOTS = 700
OPTIONS = [{}, {"window": 20}, {"softcap": 2.0}, {"sinks": True, "window": 7}]


def build_inputs(metadata, num_heads, num_kv_heads, dim, value_dim, dtype=torch.float32, num_slots=NUM_SLOTS):
    """Unused slots and padding queries hold NaN."""
    torch.manual_seed(0)
    query = torch.randn(metadata.queries.shape[1], num_heads, dim)
    query[metadata.queries[0] == 0] = math.nan
    caches = [torch.full((num_kv_heads, num_slots, size), math.nan) for size in (dim, value_dim)]
    for cache in caches:
        cache[:, metadata.columns[0]] = torch.randn_like(cache)[:, metadata.columns[0]]
    return [tensor.to(DEVICE, dtype) for tensor in (query, *caches)]


def build_options(options, num_heads):
    sinks = torch.linspace(-1, 4, num_heads, device=DEVICE) if options.get("sinks") else None
    return {"window": 0, "softcap": 0.0} | options | {"sinks": sinks}


@pytest.mark.parametrize("window", [0, 20])
def test_reference_equals_sdpa_over_each_sequence(window):
    groups = build_random_trees(0, NUM_SLOTS)
    metadata = build_metadata(groups)
    query, keys, values = build_inputs(metadata, 6, 2, 8, 12, torch.float64)
    contexts = [
        slots[: len(slots) - offset][-window:]
        for sequences in groups
        for slots, query_count in sequences
        for offset in reversed(range(query_count))
    ]
    expected = [
        scaled_dot_product_attention(row[:, None], keys[:, slots], values[:, slots], scale=0.3, enable_gqa=True)[:, 0]
        for row, slots in zip(query, contexts, strict=True)
    ]
    torch.testing.assert_close(attend_reference(query, keys, values, metadata, 0.3, window), torch.stack(expected))


def test_reference_softcap_and_sink_match_a_hand_calculation():
    ones, metadata = torch.ones(1, 2, 1), build_metadata([[([1], 1)]])
    output = attend_reference(100 * ones[:, :1], ones, ones, metadata, 1.0, softcap=math.log(3), sinks=torch.zeros(1))
    assert output.item() == pytest.approx(3 / 4)


@pytest.mark.parametrize("options", OPTIONS, ids=str)
@pytest.mark.parametrize("shape", [(6, 2, 24, 16), (7, 1, 16, 16)], ids=str)
@pytest.mark.parametrize(("exclusive", "sequence_count"), [(False, 6), (True, 6), (False, 1)])
def test_pytorch_attention_equals_the_reference(shape, options, exclusive, sequence_count, monkeypatch):
    monkeypatch.setattr(attention, "MAX_EAGER_SCORE_COUNT", 10000)
    groups = build_random_trees(1, NUM_SLOTS, (500,) if exclusive else (150, 9), sequence_count)
    metadata, options = build_metadata(groups, padding=2), build_options(options, shape[0])
    query, keys, values = build_inputs(metadata, *shape)
    if exclusive:
        keys, values = keys.nan_to_num(), values.nan_to_num()
    expected = attend_reference(query, keys, values, metadata, 0.3, **options)
    tree_attention = TreeAttention(metadata, query, keys, options.pop("window"), exclusive)
    output = tree_attention(query, keys, values, 0.3, **options)
    torch.testing.assert_close(output[:-2].double(), expected[:-2], atol=1e-5, rtol=0)


@pytest.mark.parametrize("sequence_count", [1, 6])
def test_float16_attention_equals_the_reference(sequence_count):
    metadata = build_metadata(build_random_trees(1, NUM_SLOTS, (150, 9), sequence_count))
    query, keys, values = build_inputs(metadata, 6, 2, 16, 16, torch.float16)
    output = TreeAttention(metadata, query, keys, 0, exclusive=False)(query, keys, values, 0.25)
    expected = attend_reference(query, keys, values, metadata, 0.25)
    torch.testing.assert_close(output, expected.half(), atol=2e-3, rtol=0)


@pytest.mark.parametrize(("spread", "offset"), [(1, 0), (4, 0), (2, 300), (2, -300)])
def test_bmm_attention_is_precise_with_large_scores(spread, offset, monkeypatch):
    """A bias in queries and keys, as in Qwen2, shifts all scores to where bfloat16 cannot distinguish them."""
    monkeypatch.setattr(attention, "supports_bmm_attention", lambda query: True)
    monkeypatch.setattr(attention_bmm, "MAX_SCORE_COUNT", 2000)
    monkeypatch.setattr(attention_bmm, "MIN_BLOCK_ROWS", 4)
    monkeypatch.setattr(AttentionCosts, "for_device", lambda device: AttentionCosts(3, 10, 4096))
    metadata = build_metadata(build_random_trees(0, NUM_SLOTS))
    query, keys, values = build_inputs(metadata, 6, 2, 16, 8)
    query *= spread
    query[..., 0], keys[..., 0] = 4, offset
    query, keys, values = query.bfloat16(), keys.bfloat16(), values.bfloat16()
    output = TreeAttention(metadata, query, keys, 0, exclusive=True)(query, keys, values, 0.25)
    expected = attend_reference(query, keys, values, metadata, 0.25)
    assert (output - expected).norm() < 0.01 * expected.norm()


def assert_triton_equals_reference(groups, shape, options, dtype, num_slots=NUM_SLOTS):
    kernels = import_triton_module("kernels.attention_triton")
    (num_heads, num_kv_heads, _, value_dim), metadata = shape, build_metadata(groups, padding=1)
    query, keys, values = build_inputs(metadata, *shape, dtype, num_slots)
    options = build_options(options, num_heads)
    expected = attend_reference(query, keys, values, metadata, 0.2, **options)
    max_group_size, metadata = int(metadata.groups[:, 1].max()), to_device(metadata)
    metadata = metadata._replace(columns=metadata.columns.repeat(1, 2)[:, : metadata.columns.shape[1]])
    options |= {"num_kv_heads": num_kv_heads, "scale": 0.2, "value_dim": value_dim}
    output = kernels.attend(query, build_descriptor(keys, values), metadata, max_group_size, **options)
    torch.testing.assert_close(output.double(), expected, atol=max(2e-5, 4 * torch.finfo(dtype).eps), rtol=0)


@pytest.mark.parametrize(
    ("shape", "options", "num_sms"),
    [
        ((6, 2, 24, 16), {}, 1),
        ((7, 1, 8, 8), {"window": 20}, 12),
        ((2, 2, 16, 40), {"softcap": 2.0}, 12),
        ((4, 1, 16, 16), {"sinks": True, "window": 7}, 1),
        ((1, 1, 16, 16), {"sinks": True}, 27),
    ],
    ids=str,
)
def test_triton_attention_equals_the_reference(shape, options, num_sms, monkeypatch):
    kernels = import_triton_module("kernels.attention_triton")
    limits = kernels.get_device_limits(torch.device(DEVICE))._replace(num_sms=num_sms)  # sets the number of splits
    monkeypatch.setattr(kernels, "get_device_limits", lambda device: limits)
    assert_triton_equals_reference(build_random_trees(2, NUM_SLOTS), shape, options, torch.float32)


@pytest.mark.parametrize("window", [0, 50])
def test_triton_prefill_attention_equals_the_reference(window):
    groups = [[(list(range(1, 200)), 130)], [(list(range(200, 240)), 40)]]
    assert_triton_equals_reference(groups, (3, 1, 16, 16), {"window": window}, torch.float16)


@pytest.mark.cuda
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize(
    ("shape", "options"),
    [
        ((28, 4, 128, 128), {}),
        ((32, 2, 80, 80), {"window": 1100}),
        ((4, 4, 192, 96), {"sinks": True}),
        ((4, 1, 256, 256), {"softcap": 5.0}),
        ((8, 2, 512, 512), {}),
    ],
    ids=str,
)
@pytest.mark.parametrize("is_prefill", [False, True])
def test_triton_attention_equals_the_reference_at_real_sizes(shape, options, dtype, is_prefill):
    prefill_groups = [[(list(range(1, 2500)), 1300)], [(list(range(2500, 3000)), 500)]]
    groups = prefill_groups if is_prefill else build_random_trees(3, 4000, (3000, 40), 10)
    assert_triton_equals_reference(groups, shape, options, dtype, num_slots=4000)


def test_store_kv_accepts_any_strides_and_follows_the_descriptor():
    kernels = import_triton_module("kernels.attention_triton")
    key = torch.randn(2, 3, 136, device=DEVICE).transpose(0, 1)
    value = torch.randn(3, 2, 48, device=DEVICE)[..., ::2]
    slots = torch.tensor([4, 1, 2], dtype=torch.int32, device=DEVICE)
    for num_slots in (5, 9):
        caches = [torch.zeros(2, num_slots, dim, device=DEVICE) for dim in (136, 24)]
        kernels.store_kv(key, value, build_descriptor(*caches), slots)
        for cache, source in zip(caches, (key, value)):
            assert torch.equal(cache, torch.zeros_like(cache).index_copy_(1, slots.long(), source.transpose(0, 1)))
