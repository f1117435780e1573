"""The CPU's linear layers equal PyTorch's up to rounding, follow the weights, and leave the model unmodified."""

import pytest
import torch
from torch import nn

from hf_tts import EngineOptions, Sage, generate
from hf_tts.engine.backends.local import cpu_linear
from hf_tts.engine.backends.local.cpu_linear import CpuLinears, create_step_cost_function, get_memory_bound_batch_size
from hf_tts.engine.backends.local.model_copy import copy_model
from hf_tts.kernels import linear_cpu
from tests import tiny

pytestmark = pytest.mark.skipif(not linear_cpu.is_kernel_available(), reason="needs Linux, AVX2 and llvmlite")
SEARCH = Sage(max_steps=1, max_step_tokens=3, temperature=1e9)  # samples are uniform, so rounding changes none


@pytest.fixture
def packed_sizes(monkeypatch):
    """Selects prepacking, and records the bytes of each packed weight. Without AVX-512 bf16, oneDNN is emulated."""
    sizes, pack_weight = [], torch.ops.mkldnn._reorder_linear_weight
    if not cpu_linear.cpu_supports_bf16_matmul():

        def pack_weight(weight, batch_size):
            return weight.clone()

        def multiply(rows, weight, bias, *_):
            assert len(rows) > 1
            return nn.functional.linear(rows, weight, bias)

        monkeypatch.setattr(cpu_linear, "cpu_supports_bf16_matmul", lambda: True)
        monkeypatch.setattr(torch.ops.mkldnn._linear_pointwise, "default", multiply)

    def record_size(weight, batch_size):
        sizes.append(weight.nbytes)
        return pack_weight(weight, batch_size)

    monkeypatch.setattr(torch.ops.mkldnn, "_reorder_linear_weight", record_size)
    return sizes


@pytest.fixture(params=["jit", "upcast", "prepacked"])
def product(request, monkeypatch):
    if request.param == "prepacked":
        request.getfixturevalue("packed_sizes")
    else:
        monkeypatch.setattr(cpu_linear, "cpu_supports_bf16_matmul", lambda: False)
        monkeypatch.setattr(linear_cpu, "is_kernel_available", lambda: request.param == "jit")


def compute_phis(model, tokenizer, **options):
    engine = EngineOptions(**options)
    results = generate(model, tokenizer, tiny.QUESTIONS, SEARCH, seed=0, max_answer_tokens=1, engine=engine)
    return [node.phi for result in results for node in result.tree.nodes]


def assert_matches_pytorch(model, tokenizer, **options):
    actual = compute_phis(model, tokenizer, **options)
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(CpuLinears, "apply", lambda *_: None)
        assert actual == pytest.approx(compute_phis(model, tokenizer, **options), abs=0.05)
    return actual


@pytest.mark.parametrize("multiply", [linear_cpu.multiply_jit, linear_cpu.multiply_upcast])
@pytest.mark.parametrize("dtype", linear_cpu.WEIGHT_DTYPES)
@pytest.mark.parametrize("shape", [(1, 8), (2, 24), (13, 40), (301, 8200)])
def test_products_match_float64(multiply, dtype, shape):
    weight = torch.randn(shape).to(dtype)
    for num_rows in (0, 1, 2, 3, 4, 5, 11):
        input = torch.randn(1, shape[1], num_rows).to(dtype).mT  # not contiguous
        expected = input.double() @ weight.double().T
        torch.testing.assert_close(multiply(input, weight), expected.float(), rtol=1e-5, atol=1e-5 * shape[1] ** 0.5)


def test_jit_product_is_independent_of_batch_size_and_thread_count():
    input, weight, num_threads = torch.randn(7, 512), torch.randn(1001, 512).bfloat16(), torch.get_num_threads()
    expected = torch.stack([linear_cpu.multiply_jit(row, weight) for row in input])
    torch.set_num_threads(3)
    try:
        assert torch.equal(linear_cpu.multiply_jit(input, weight), expected)
    finally:
        torch.set_num_threads(num_threads)


def test_jit_product_rejects_another_feature_count():
    with pytest.raises(ValueError, match="16 features"):
        linear_cpu.multiply_jit(torch.ones(2, 8), torch.ones(4, 16))


@pytest.mark.parametrize("dtype", linear_cpu.WEIGHT_DTYPES)
@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("layout", ["aligned", "unaligned", "transposed"])
def test_layer_matches_pytorch(product, dtype, autocast, layout):
    layer = nn.Linear(257 if layout == "unaligned" else 256, 260, dtype=dtype)
    if layout == "transposed":
        layer.weight.data = layer.weight.data.T.contiguous().T
    layer_copy = copy_model(layer)
    CpuLinears(None).apply(layer_copy)
    assert "forward" in vars(layer_copy)
    for num_rows in (1, 5, 130):
        input = torch.randn(1, num_rows, layer.in_features, dtype=torch.float32 if autocast else dtype)
        with torch.no_grad(), torch.autocast("cpu", torch.bfloat16, enabled=autocast):
            actual, expected = layer_copy(input), layer(input)
        tolerance = 1e-5 if expected.dtype == torch.float32 else 0.02
        torch.testing.assert_close(actual, expected, rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize(("name", "executor"), [("qwen2", "tree"), ("qwen3_moe", "tree"), ("gpt_neox", "rows")])
def test_results_follow_the_weights(tokenizer, product, name, executor):
    model = tiny.model(name, tokenizer).bfloat16()
    before = compute_phis(model, tokenizer, executor=executor)
    for parameter in model.parameters():  # including the biases, which start at zero
        parameter.data += 0.2 * torch.randn_like(parameter)
    assert assert_matches_pytorch(model, tokenizer, executor=executor) != pytest.approx(before, abs=0.05)
    assert not any("forward" in vars(module) for module in model.modules())


@torch.no_grad()
def test_an_edit_of_one_element_is_detected(product):
    layer, cpu_linears = nn.Linear(64, 64, bias=False, dtype=torch.bfloat16), CpuLinears(None)
    for value in (2.0, 3.0):
        layer.weight.data[5, 1] = value
        cpu_linears.apply(layer_copy := copy_model(layer))
        assert layer_copy(torch.eye(64, dtype=torch.bfloat16))[1, 5] == value


def test_adapters_and_hooks_apply(tokenizer, product):
    peft = pytest.importorskip("peft")
    model = tiny.model("llama", tokenizer).bfloat16()
    before = compute_phis(model, tokenizer)
    model = peft.get_peft_model(model, peft.LoraConfig(target_modules=["v_proj"], init_lora_weights=False))
    model.get_output_embeddings().register_forward_hook(lambda module, inputs, output: -output)
    assert assert_matches_pytorch(model, tokenizer) != pytest.approx(before, abs=0.05)


def test_autocast_inside_the_model_applies(tokenizer, product):
    """As after Accelerate's mixed precision, on a model whose norms were kept in float32."""
    model = tiny.model("llama", tokenizer).bfloat16()
    model.model.norm.float()
    model.forward = torch.autocast("cpu", torch.bfloat16)(model.forward)
    assert_matches_pytorch(model, tokenizer)


def test_weights_are_packed_once_and_within_max_packed_bytes(tokenizer, packed_sizes):
    model = tiny.model("llama", tokenizer).bfloat16()
    compute_phis(model, tokenizer, max_packed_bytes=0)
    assert not packed_sizes
    for _ in range(2):
        compute_phis(model, tokenizer, max_packed_bytes=5000)
        assert 2500 < sum(packed_sizes) <= 5000


def test_step_cost_is_flat_while_memory_bound(product):
    model = nn.Linear(8, 8, dtype=torch.bfloat16)
    batch_size = get_memory_bound_batch_size(model)
    get_step_cost = create_step_cost_function(model)
    assert get_step_cost(1) == 1
    assert get_step_cost(batch_size) < 1.5
    assert 8 < get_step_cost(10 * batch_size) < 11
