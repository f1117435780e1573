"""The fused decoder's kernels against their references, at sizes that are not multiples of a tile."""

import pytest
import torch

from hf_tts.kernels import reference
from tests.kernel_inputs import DEVICE, HALF_DTYPES, build_descriptor, get_relative_error, import_triton_module

pytestmark = pytest.mark.parametrize("dtype", HALF_DTYPES, ids=str)


@pytest.fixture
def randn(dtype):
    torch.manual_seed(0)
    return lambda *shape: torch.randn(shape).to(DEVICE, dtype)


def assert_within_rounding(actual, expected, dtype):
    assert actual.shape == expected.shape
    assert get_relative_error(actual, expected) < torch.finfo(dtype).eps


@pytest.mark.parametrize("num_rows", [3, 70, 600])
@pytest.mark.parametrize(("sizes", "in_features"), [((72, 24, 24), 200), ((50,), 333)], ids=str)
def test_linear_equals_the_reference(randn, dtype, num_rows, sizes, in_features):
    x, weights = randn(num_rows, in_features), [randn(size, in_features) for size in sizes]
    partials = import_triton_module("kernels.linear_triton").apply_linear(x, weights)
    assert_within_rounding(partials.sum(0), reference.apply_linear_reference(x, weights), dtype)


@pytest.mark.parametrize("force_cublas", [False, True])
def test_gated_linear_equals_the_reference(randn, dtype, force_cublas):
    inputs = randn(35, 100), randn(90, 100), randn(90, 100)
    output = import_triton_module("kernels.linear_triton").apply_gated_linear(*inputs, force_cublas=force_cublas)
    assert_within_rounding(output, reference.apply_gated_linear_reference(*inputs), dtype)


@pytest.mark.parametrize("num_splits", [0, 3])
def test_add_rms_norm_equals_the_reference(randn, dtype, num_splits):
    partials, residual, weight = randn(num_splits, 5, 72).float(), randn(5, 72), randn(72)
    expected_residual, expected = reference.add_rms_norm_reference(partials, residual, weight, 0.1)
    kernels = import_triton_module("kernels.layers_triton")
    output = kernels.add_rms_norm(partials if num_splits else None, residual, weight, 0.1)
    assert_within_rounding(output, expected, dtype)
    assert_within_rounding(residual, expected_residual, dtype)


@pytest.mark.parametrize(("has_bias", "has_norm", "use_rope"), [(0, 0, True), (1, 1, True), (1, 0, False)])
def test_rope_and_cache_equals_the_reference(randn, dtype, has_bias, has_norm, use_rope):
    inputs = randn(2, 3, 10 * 24).float(), randn(3, 12).repeat(1, 2), randn(3, 12).repeat(1, 2)
    options = {"num_kv_heads": 2, "use_rope": use_rope, "eps": 0.1}
    options |= {"biases": (randn(6 * 24), randn(2 * 24), randn(2 * 24))} if has_bias else {}
    options |= {"norm_weights": (randn(24), randn(24))} if has_norm else {}
    caches, slots = randn(2, 2, 8, 24).zero_(), torch.tensor([7, 2, 3], dtype=torch.int32, device=DEVICE)
    kernels = import_triton_module("kernels.layers_triton")
    query = kernels.apply_rope_and_cache(*inputs, slots, build_descriptor(*caches), **options)
    expected_query, *expected_kv = reference.apply_rope_reference(*inputs, **options)
    expected_caches = torch.zeros_like(caches, dtype=torch.float64)
    expected_caches[:, :, slots] = torch.stack(expected_kv).transpose(1, 2)
    assert_within_rounding(query, expected_query, dtype)
    assert_within_rounding(caches, expected_caches, dtype)
