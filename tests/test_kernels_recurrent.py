"""The recurrent state kernels against their reference implementation, on the GPU or in the interpreter."""

import pytest
import torch

from hf_tts.kernels.recurrent import StateRows

recurrent_triton = pytest.importorskip("hf_tts.kernels.recurrent_triton")

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
pytestmark = [pytest.mark.cuda] if DEVICE == "cuda" else []


def create_rows(shape, dtype=torch.float32):
    """Two rows that fork from one state, a row that is updated in place, and for the kernel a padding row."""
    torch.manual_seed(0)
    expected = [torch.randn(shape, dtype=dtype, device=DEVICE) for _ in range(4)]
    actual = [state.clone() for state in expected]
    pairs = [(0, 1), (0, 2), (3, 3)]
    table = [[actual[index].data_ptr() for index in pair] * 2 for pair in pairs] + [[0] * 4]
    addressed = recurrent_triton.AddressedStateRows(torch.tensor(table, device=DEVICE)[:, 2:], shape, dtype)
    return StateRows(*([expected[index] for index in side] for side in zip(*pairs))), addressed, expected, actual


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_gather_and_scatter(dtype):
    reference, addressed, expected, actual = create_rows((700, 4), dtype)
    states = addressed.gather()
    assert torch.equal(states[:3], reference.gather())
    assert not states[3].any()
    states = torch.randn_like(states)
    addressed.scatter(states)
    reference.scatter(states[:3])
    torch.testing.assert_close(actual, expected, atol=0, rtol=0)


@pytest.mark.parametrize(("key_dim", "value_dim"), [(12, 40), (128, 128)])
def test_the_delta_rule(key_dim, value_dim):
    reference, addressed, expected, actual = create_rows((2, key_dim, value_dim))
    query, key = torch.nn.functional.normalize(torch.randn(2, 4, 2, key_dim, device=DEVICE), dim=-1)
    inputs = query, key, torch.randn(4, 2, value_dim, device=DEVICE), *torch.rand(2, 4, 2, device=DEVICE)
    output = addressed.apply_delta_rule(*inputs)
    torch.testing.assert_close(output[:3], reference.apply_delta_rule(*(tensor[:3] for tensor in inputs)))
    torch.testing.assert_close(actual, expected)
