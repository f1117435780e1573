"""The grouped matrix product against a product for each expert, on the GPU or in the interpreter."""

import pytest
import torch

experts_triton = pytest.importorskip("hf_tts.kernels.experts_triton")

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
pytestmark = [pytest.mark.cuda] if DEVICE == "cuda" else []


@pytest.mark.parametrize("row_counts", [[3, 0, 20, 1], [0, 70, 5]], ids=["decode", "prefill"])
@pytest.mark.parametrize("is_transposed", [False, True])
def test_the_grouped_product(row_counts, is_transposed):
    torch.manual_seed(0)
    x, weights = torch.randn(sum(row_counts), 80, device=DEVICE), torch.randn(len(row_counts), 80, 72, device=DEVICE)
    weights = weights.mT.contiguous().mT if is_transposed else weights
    offsets = torch.tensor([0, *row_counts], device=DEVICE).cumsum(0)
    expected = torch.cat([rows @ weight for rows, weight in zip(x.split(row_counts), weights)])
    torch.testing.assert_close(experts_triton.apply_grouped_linear(x, weights, offsets), expected, atol=1e-4, rtol=1e-4)
