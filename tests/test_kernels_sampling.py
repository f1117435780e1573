"""The PyTorch sampler against transformers' warpers, and the Triton sampler against the PyTorch one."""

import math

import numpy as np
import pytest
import torch
import transformers
from scipy.stats import chisquare

from hf_tts.kernels import sampling
from hf_tts.kernels.sampling import SamplerOutput, SamplingMetadata
from tests.kernel_inputs import DEVICE, import_triton_module

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # NumPy's, for infinities in the interpreter
SAMPLING_PARAMS = [  # temperature, top_k, top_p, min_p
    (1.0, 0, 1.0, 0.0),
    (0.6, 0, 0.9, 0.0),
    (1.3, 7, 1.0, 0.0),
    (0.8, 20, 0.8, 0.0),
    (1.0, 0, 1.0, 0.1),
    (2.0, 0, 0.99, 0.0),
]


@pytest.fixture(params=["pytorch", "triton"])
def sample_tokens(request):
    return (sampling if request.param == "pytorch" else import_triton_module("kernels.sampling_triton")).sample_tokens


def test_four_token_distribution_matches_a_hand_calculation(sample_tokens):
    probs = [0.1, 0.4, 0.2, 0.3]
    logits = torch.tensor([probs], device=DEVICE).log() + 5
    banned = torch.tensor([[0, 0, 0, 0], [0, 1, 0, 0]], dtype=torch.bool, device=DEVICE)
    cases = [
        (SamplingMetadata(0, 0, 0, 0, 1, 0, 0.99), 1),  # greedy
        (SamplingMetadata(0, 1, 0, 0, 1, 0, 0.99), 3),  # greedy, with the argmax banned
        (SamplingMetadata(0, 0, 1, 0, 1, 0, 0.09), 0),  # the CDF is 0.1, 0.5, 0.7, 1
        (SamplingMetadata(0, 0, 1, 0, 1, 0, 0.69), 2),
        (SamplingMetadata(0, 0, 1, 2, 1, 0, 0.56), 1),  # top-k 2 leaves 4/7 and 3/7
        (SamplingMetadata(0, 0, 1, 0, 0.65, 0, 0.58), 3),  # and so does top-p 0.65
        (SamplingMetadata(0, 0, 0.5, 0, 1, 0, 0.55), 1),  # the CDF is 1/30, 17/30, 21/30, 1
        (SamplingMetadata(0, 0, 1, 0, 1, 0.3, 0.0), 1),  # min-p 0.3 removes token 0
    ]
    output = sample_tokens(logits, logits, banned, np.array([metadata for metadata, _ in cases], np.float64))
    for (_, token_id), row in zip(cases, output.tolist(), strict=True):
        assert row == pytest.approx(SamplerOutput(token_id, math.log(probs[token_id]), 1, math.log(0.4)), abs=1e-5)


@pytest.mark.parametrize("params", [(0, 0, 1, 0), (1, 2, 0.9, 0)], ids=str)
def test_invalid_distributions_give_token_id_minus_one(sample_tokens, params):
    logits = torch.tensor([[0, 1, 2], [0, math.nan, 2], [-math.inf] * 3, [0, math.inf, 2]], device=DEVICE)
    banned = torch.tensor([[0, 0, 0], [0, 1, 0], [1, 1, 1]], dtype=torch.bool, device=DEVICE)
    indices = [(0, 2), (1, 0), (1, 1), (2, 0), (3, 0)]
    metadata = np.array([(*pair, *params, 0.5) for pair in indices], np.float64)
    assert sample_tokens(logits, logits, banned, metadata)[:, 0].tolist() == [-1] * 5
    assert sample_tokens(logits[:1], logits[1:2], banned, metadata[:1] * [1, 0, 1, 1, 1, 1, 1])[0, 0] == -1


@pytest.mark.parametrize("params", SAMPLING_PARAMS, ids=str)
def test_samples_follow_the_distribution_of_transformers_warpers(params):
    temperature, top_k, top_p, min_p = params
    logits, sample_count = 2 * torch.randn(1, 300, generator=torch.Generator().manual_seed(0)), 20000
    warpers = [transformers.TemperatureLogitsWarper(temperature), transformers.TopKLogitsWarper(top_k or 300)]
    warpers += [transformers.TopPLogitsWarper(top_p), transformers.MinPLogitsWarper(min_p)]
    expected = transformers.LogitsProcessorList(warpers)(None, logits).double().softmax(-1)[0] * sample_count
    metadata = np.array([(0, 0, *params, uniform) for uniform in np.random.default_rng(0).random(sample_count)])
    token_ids = sampling.sample_tokens(logits, logits, torch.zeros(1, 300, dtype=torch.bool), metadata)[:, 0].long()
    observed, is_frequent = token_ids.bincount(minlength=300).double(), expected >= 5
    assert observed[expected == 0].sum() == 0
    bins = [np.append(counts[is_frequent], counts[~is_frequent].sum() + 1e-9) for counts in (observed, expected)]
    assert chisquare(*bins).pvalue > 0.001


def assert_triton_equals_pytorch(logits, scores, banned, metadata):
    output = import_triton_module("kernels.sampling_triton").sample_tokens(logits, scores, banned, metadata)
    torch.testing.assert_close(output, sampling.sample_tokens(logits, scores, banned, metadata), atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("vocab_size", "dtype", "is_processed"),
    [
        (37, torch.float16, True),
        (1500, torch.float16, False),
        (700, torch.bfloat16, False),
        pytest.param(50257, torch.float32, False, marks=pytest.mark.cuda),
        pytest.param(151936, torch.bfloat16, False, marks=pytest.mark.cuda),
        pytest.param(262144, torch.bfloat16, True, marks=pytest.mark.cuda),
    ],
)
def test_triton_sampler_equals_pytorch(vocab_size, dtype, is_processed, monkeypatch):
    if vocab_size < 2000:  # several programs, and more tokens than candidates
        monkeypatch.setattr(import_triton_module("kernels.sampling_triton"), "MAX_LANES", 512)
    torch.manual_seed(vocab_size)
    logits = (3 * torch.randn(3, vocab_size) - torch.tensor([[0], [30], [-5]])).to(DEVICE, dtype)
    scores = logits.float() + torch.randn(3, vocab_size).to(DEVICE) if is_processed else logits
    banned = (torch.rand(2, vocab_size) < 0.2).to(DEVICE)
    params = [(0.0, 0, 1.0, 0.0), (1.0, 10**6, 1.0, 0.0), (1.0, 0, 0.0, 0.0), (3.0, 500, 0.9, 0.0), *SAMPLING_PARAMS]
    uniforms = np.random.default_rng(vocab_size).random(len(params))
    metadata = np.array([(index % 3, index % 2, *params[index], uniform) for index, uniform in enumerate(uniforms)])
    assert_triton_equals_pytorch(logits, scores, banned, metadata)


@pytest.mark.parametrize("collision_count", [2, 3])
def test_triton_sampler_finds_top_tokens_in_one_lane(collision_count, monkeypatch):
    monkeypatch.setattr(import_triton_module("kernels.sampling_triton"), "MAX_LANES", 256)
    torch.manual_seed(collision_count)
    logits = torch.randn(1, 900).to(DEVICE, torch.float16)
    logits[0, 5::256][:collision_count] = torch.tensor([7, 6.5, 6])[:collision_count]
    params = [(1.0, 3, 1.0, 0.0), (1.0, 0, 0.5, 0.0)]
    metadata = np.array([(0, 0, *each, uniform) for each in params for uniform in (0, 0.6, 1 - 1e-12)])
    assert_triton_equals_pytorch(logits, logits, torch.zeros_like(logits, dtype=torch.bool), metadata)


def test_a_forced_token_is_sampled_under_top_k_and_top_p(sample_tokens):
    logits = torch.zeros(1, 300, device=DEVICE)
    scores = torch.full_like(logits, -math.inf).index_fill_(1, torch.tensor([123], device=DEVICE), 0)
    metadata = np.array([(0, 0, 0.6, 50, 0.95, 0, uniform) for uniform in (0, 1 - 1e-12)])
    output = sample_tokens(logits, scores, torch.zeros_like(logits, dtype=torch.bool), metadata)
    assert output[:, 0].tolist() == [123, 123]
