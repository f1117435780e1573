"""The engine on CUDA, against itself on the CPU. Without a GPU, the tests that are not marked `cuda` use `MockGpu`."""

import copy
import gc
import logging
import threading
from contextlib import nullcontext
from unittest.mock import patch

import pytest
import torch
from accelerate import Accelerator
from peft import LoraConfig, get_peft_model

from hf_tts import BudgetForcing, Engine, Sage, generate, release
from hf_tts.engine.backends import _IDLE_WORKERS, resolve_model
from hf_tts.engine.backends.local import cuda_graphs, kv_cache
from tests import tiny
from tests.engine_helpers import METHODS, get_settings, run_method, summarize
from tests.mock_gpu import MockGpu, reset_accelerate_state

pytest.importorskip("triton")

HAS_GPU = torch.cuda.is_available()
pytestmark = [pytest.mark.cuda] if HAS_GPU else []
FUSED_DECODER, MODULES_IN_GRAPHS = "the fused decoder in CUDA graphs", "the model's own modules and Triton kernels in"
NO_GRAPHS, PLAIN_PYTORCH, PADDED_ROWS = "Triton kernels without CUDA graphs", "plain PyTorch", "padded cache rows"
# The tier that each key of `tiny.ARCHITECTURES` gets in float32. None accepts any.
FAMILY_TIERS = {
    **dict.fromkeys(["qwen2", "qwen3_window", "smollm3", "gemma3_text", "phi3"], MODULES_IN_GRAPHS),
    **dict.fromkeys(["qwen3_5", "gemma2", "gemma4", "ministral3"], MODULES_IN_GRAPHS),
    **dict.fromkeys(["gpt2", "qwen3_moe"], None),
}
SEARCH = Sage(num_chains=2, max_steps=3, max_step_tokens=5)
THOUGHT = BudgetForcing(min_thinking_tokens=10, max_thinking_tokens=10, temperature=1.0)
QUESTIONS = tiny.QUESTIONS[:2]


@pytest.fixture(autouse=True)
def gpu(caplog):
    """Also fails a test in which the engine logs a fallback, unless the test clears the log."""
    with nullcontext() if HAS_GPU else MockGpu() as mock_gpu:
        yield mock_gpu
    records = [record for record in caplog.get_records("call") if record.name.startswith("hf_tts")]
    assert not [record.getMessage() for record in records if record.levelno >= logging.WARNING]


def get_runner(model):
    return _IDLE_WORKERS[resolve_model(model)].runner


def get_graphs(model):
    return dict(get_runner(model).graph_runner.graphs)


def create_model_pair(tokenizer, name="llama"):
    """The same model on the CPU and on the GPU."""
    return tiny.model(name, tokenizer), tiny.model(name, tokenizer).cuda()


def create_half_model(tokenizer, name="qwen2", dtype=torch.bfloat16, seed=0):
    sizes = {"hidden_size": 256, "intermediate_size": 320, "head_dim": 64, "initializer_range": 0.06}
    return tiny.model(name, tokenizer, seed, **sizes).to("cuda", dtype)


def assert_same_results(on_cpu, on_gpu, tokenizer, tier, method=SEARCH, questions=QUESTIONS, **options):
    expected = summarize(run_method(on_cpu, tokenizer, method, questions))
    assert summarize(run_method(on_gpu, tokenizer, method, questions, **options)) == expected
    assert get_runner(on_gpu).description.startswith(tier or ""), get_runner(on_gpu).description


def assert_near_teacher_forcing(model, tokenizer, tier, method=SEARCH, questions=QUESTIONS, tolerance=0.1):
    results = run_method(model, tokenizer, method, questions)
    assert get_runner(model).description.startswith(tier), get_runner(model).description
    assert get_graphs(model)
    for question, result in zip(questions, results):
        prompt, best = tiny.prompt_ids(tokenizer, question), result.best
        with torch.no_grad():
            logits = model(torch.tensor([prompt + best.token_ids]).cuda()).logits[0, len(prompt) - 1 : -1].float().cpu()
        expected = logits.log_softmax(-1)[range(len(logits)), best.token_ids] * ~torch.tensor(best.forced)
        assert best.logprobs == pytest.approx(expected.tolist(), abs=tolerance)


@pytest.mark.parametrize(("name", "tier"), FAMILY_TIERS.items(), ids=list(FAMILY_TIERS))
def test_each_family_equals_the_cpu(tokenizer, name, tier):
    assert_same_results(*create_model_pair(tokenizer, name), tokenizer, tier)


@pytest.mark.parametrize(
    ("options", "tier"),
    [
        ({"overlap": False, "look_ahead": False, "speculative_decoding": False}, MODULES_IN_GRAPHS),
        ({"look_ahead": True, "speculative_decoding": True}, MODULES_IN_GRAPHS),
        ({"max_kv_tokens": 140, "max_rows": 3}, MODULES_IN_GRAPHS),
        ({"fused": False}, PLAIN_PYTORCH),
        ({"fused": False, "overlap": True}, PLAIN_PYTORCH),
        ({"executor": "rows"}, PADDED_ROWS),
    ],
    ids=lambda value: str(value) if isinstance(value, dict) else "",
)
def test_each_option_equals_the_cpu(tokenizer, options, tier):
    models = create_model_pair(tokenizer)
    for method in METHODS if HAS_GPU else [SEARCH]:
        assert_same_results(*models, tokenizer, tier, method, **options)


@pytest.mark.cuda
def test_long_prompts_and_a_large_batch_equal_the_cpu(tokenizer):
    models, long_questions = create_model_pair(tokenizer), ["a tree " * 200, "a tree " * 201, "is it " * 250]
    assert_same_results(*models, tokenizer, MODULES_IN_GRAPHS, SEARCH, long_questions)
    assert_same_results(*models, tokenizer, MODULES_IN_GRAPHS, THOUGHT, [f"a{' ' * count}" for count in range(140)])


@pytest.mark.parametrize(
    ("name", "dtype"),
    [(name, torch.bfloat16) for name in ("llama", "qwen2", "qwen3_window", "smollm3", "mistral")]
    + [("qwen2", torch.float16)],
    ids=str,
)
def test_the_fused_decoder_is_near_teacher_forcing(tokenizer, name, dtype):
    questions = ["a tree " * (200 if HAS_GPU else 3), "is it"]
    assert_near_teacher_forcing(create_half_model(tokenizer, name, dtype), tokenizer, FUSED_DECODER, SEARCH, questions)


def test_graphs_survive_weight_updates_and_cache_growth(tokenizer):
    model = create_half_model(tokenizer)
    run_method(model, tokenizer, THOUGHT, QUESTIONS, max_kv_tokens=100)
    graphs = get_graphs(model)
    model.load_state_dict(create_half_model(tokenizer, seed=1).state_dict())
    torch.cuda.empty_cache()
    cache = get_runner(model).kv_cache
    cache._growth_factor, cache._min_growth_slots = 1, 2
    assert_near_teacher_forcing(model, tokenizer, FUSED_DECODER, THOUGHT)
    assert graphs
    assert graphs.items() <= get_graphs(model).items()
    assert not cache.layers


def test_graphs_are_discarded_when_a_weight_is_reallocated(tokenizer):
    models = create_model_pair(tokenizer)
    run_method(models[1], tokenizer, THOUGHT, QUESTIONS)
    for model in models:
        model.model.norm.weight.data = model.model.norm.weight.data * -2
    assert_same_results(*models, tokenizer, MODULES_IN_GRAPHS, THOUGHT)


def test_lora_runs_in_graphs_that_follow_its_switches(tokenizer):
    config = LoraConfig(target_modules=["q_proj", "down_proj"], init_lora_weights=False)
    on_cpu = get_peft_model(tiny.model("llama", tokenizer), config)
    on_gpu = copy.deepcopy(on_cpu).cuda()
    assert_same_results(on_cpu, on_gpu, tokenizer, MODULES_IN_GRAPHS, THOUGHT)
    with on_cpu.disable_adapter(), on_gpu.disable_adapter():
        assert_same_results(on_cpu, on_gpu, tokenizer, MODULES_IN_GRAPHS, THOUGHT)
    assert_near_teacher_forcing(
        get_peft_model(create_half_model(tokenizer), config).eval(), tokenizer, MODULES_IN_GRAPHS
    )


def test_hooks_that_are_added_or_replaced_run_at_every_step(tokenizer):
    on_cpu, on_gpu = models = create_model_pair(tokenizer)
    norms = [model.model.norm for model in models]

    def negate_norm_output(module, args, output):
        return -output if module in norms else output

    for register_hook, tier in [
        (lambda norm: nullcontext(), MODULES_IN_GRAPHS),
        (lambda norm: torch.nn.modules.module.register_module_forward_pre_hook(lambda *_: None), NO_GRAPHS),
        (lambda norm: norm.register_forward_hook(negate_norm_output), NO_GRAPHS),
        (lambda norm: norm.register_forward_hook(lambda _, args, output: output * float(output.any()) * 3), NO_GRAPHS),
        (lambda norm: norm.register_forward_pre_hook(lambda _, args: args[0].flip(-1)), NO_GRAPHS),
    ]:
        with register_hook(norms[0]), register_hook(norms[1]):
            assert_same_results(on_cpu, on_gpu, tokenizer, tier, THOUGHT)


class SynchronizingNorm(torch.nn.RMSNorm):
    def forward(self, hidden):
        return super().forward(hidden) * float(hidden.abs().sum() > 0)


def test_a_forward_that_synchronizes_is_not_captured(tokenizer):
    models = create_model_pair(tokenizer)
    for model in models:
        model.model.norm = SynchronizingNorm(model.config.hidden_size, device=model.device)
    assert_same_results(*models, tokenizer, f"{NO_GRAPHS}, because forward() performs", THOUGHT)


def test_graphs_are_discarded_when_the_tf32_flag_changes(tokenizer):
    models = create_model_pair(tokenizer)
    torch.set_float32_matmul_precision("high")
    try:
        run_method(models[1], tokenizer, THOUGHT, QUESTIONS)
    finally:
        torch.set_float32_matmul_precision("highest")
    graphs = get_graphs(models[1])
    assert_same_results(*models, tokenizer, MODULES_IN_GRAPHS, THOUGHT)
    assert not graphs.items() & get_graphs(models[1]).items()


def patch_capture(callback):
    """`callback` runs inside each capture, after the forward pass."""
    capture = cuda_graphs.capture_graph
    return patch.object(cuda_graphs, "capture_graph", lambda run, pool: capture(lambda: (run(), callback()), pool))


def test_another_thread_may_use_the_gpu_during_a_capture(tokenizer):
    models, totals = create_model_pair(tokenizer), []

    def run_other_thread():
        thread = threading.Thread(target=lambda: totals.append(torch.ones(1 << 22, device="cuda").sum().item()))
        thread.start()
        thread.join()

    with patch_capture(run_other_thread):
        assert_same_results(*models, tokenizer, MODULES_IN_GRAPHS)
    assert totals == [1 << 22] * len(get_graphs(models[1])) != []


def raise_out_of_memory(*args):
    raise torch.OutOfMemoryError("CUDA out of memory")


@pytest.mark.parametrize(
    "fail", [raise_out_of_memory, lambda: torch.ones(1, device="cuda").item()], ids=["oom", "sync"]
)
def test_a_failed_capture_runs_eagerly_and_the_next_call_captures(tokenizer, caplog, fail):
    models = create_model_pair(tokenizer)
    run_method(models[1], tokenizer, THOUGHT, ["a"], speculative_decoding=False)
    graphs = get_graphs(models[1])
    with patch_capture(fail):
        assert_same_results(*models, tokenizer, MODULES_IN_GRAPHS)
    assert "capture failed" in caplog.text
    assert get_graphs(models[1]) == graphs
    caplog.clear()
    assert torch.rand(1, device="cuda") < 1  # raises if the generator is still in capture mode
    assert_same_results(*models, tokenizer, MODULES_IN_GRAPHS)
    assert len(get_graphs(models[1])) > len(graphs)


@pytest.mark.parametrize("failing_call", [3, 6])
def test_running_out_of_memory_while_the_cache_grows_is_recovered(tokenizer, caplog, failing_call):
    models = create_model_pair(tokenizer)
    expected = summarize(run_method(models[1], tokenizer, THOUGHT, QUESTIONS))
    cache, allocate, calls = get_runner(models[1]).kv_cache, kv_cache.KVCache._allocate, iter(range(1, 10**6))
    cache._growth_factor, cache._min_growth_slots = 1, 2
    cache._allocate = lambda *args: (raise_out_of_memory if next(calls) == failing_call else allocate)(*args)
    assert summarize(run_method(models[1], tokenizer, THOUGHT, QUESTIONS)) == expected
    assert "Out of memory" in caplog.text
    caplog.clear()
    assert_same_results(*models, tokenizer, MODULES_IN_GRAPHS, THOUGHT)


def test_graphs_are_captured_again_when_the_static_buffers_grow(tokenizer):
    models = create_model_pair(tokenizer)
    with patch("hf_tts.engine.backends.local.triton_runner._MIN_BUFFER_SIZE", 1):
        for questions in (["a"], ["a tree " * 60, "is"]):
            assert_same_results(*models, tokenizer, MODULES_IN_GRAPHS, THOUGHT, questions)


def test_a_call_in_inference_mode_does_not_affect_the_next(tokenizer):
    models = create_model_pair(tokenizer)
    for mode, method in ((True, THOUGHT), (False, SEARCH)):
        with torch.inference_mode(mode):
            assert_same_results(*models, tokenizer, MODULES_IN_GRAPHS, method)
    models[1](torch.tensor([[1, 2]]).cuda()).logits.sum().backward()


def test_graphs_under_autocast_follow_the_weights(tokenizer):
    model = create_half_model(tokenizer, dtype=torch.float32)
    assert_near_teacher_forcing(model, tokenizer, MODULES_IN_GRAPHS, THOUGHT, tolerance=1e-3)
    for seed in (1, 2):
        model.load_state_dict(create_half_model(tokenizer, seed=seed).state_dict())
        with torch.autocast("cuda", torch.bfloat16):
            assert_near_teacher_forcing(model, tokenizer, MODULES_IN_GRAPHS, THOUGHT)


@pytest.mark.parametrize(("dtype", "tier"), [(torch.float32, MODULES_IN_GRAPHS), (torch.bfloat16, FUSED_DECODER)])
def test_accelerator_prepare_between_two_calls(tokenizer, dtype, tier):
    model = create_half_model(tokenizer, dtype=dtype)
    run_method(model, tokenizer, THOUGHT, QUESTIONS)
    reset_accelerate_state()
    try:
        model = Accelerator(mixed_precision="bf16").prepare(model)
        forward = model.forward
        assert_near_teacher_forcing(model, tokenizer, tier, THOUGHT)
        assert model.forward == forward
    finally:
        reset_accelerate_state()


def test_an_engine_thread_equals_the_cpu_while_the_model_is_in_use(tokenizer):
    on_cpu, on_gpu = create_model_pair(tokenizer)
    input_ids, methods = torch.tensor([[1, 2, 3]]), [SEARCH, THOUGHT]
    with Engine(on_gpu, tokenizer) as engine:
        requests = [engine.submit(*pair, seed=0, **get_settings(tokenizer)) for pair in zip(QUESTIONS, methods)]
        for _ in range(5):
            torch.testing.assert_close(
                on_gpu(input_ids.cuda()).logits.cpu(), on_cpu(input_ids).logits, atol=1e-3, rtol=0
            )
        results = [request.result(timeout=120) for request in requests]
        assert engine._thread.backend._worker.runner.graph_runner.graphs
    assert summarize(results) == summarize(run_method(on_cpu, tokenizer, methods, QUESTIONS))


def test_a_nested_call_does_not_corrupt_the_outer_call(tokenizer):
    on_cpu, on_gpu = create_model_pair(tokenizer)
    nested_results = []

    def run_nested_call(input_ids, scores):
        if len(nested_results) < 2:
            nested_results.append(summarize(run_method(on_gpu, tokenizer, THOUGHT, ["is it"])))
        return scores

    options = {"seed": 0, **get_settings(tokenizer)}
    results = generate(on_gpu, tokenizer, QUESTIONS, THOUGHT, logits_processor=[run_nested_call], **options)
    assert summarize(results) == summarize(generate(on_cpu, tokenizer, QUESTIONS, THOUGHT, **options))
    assert nested_results == [summarize(run_method(on_cpu, tokenizer, THOUGHT, ["is it"]))] * 2


@pytest.mark.cuda
def test_compile_handles_windowed_and_full_layers(tokenizer):
    layers = {"num_hidden_layers": 10, "layer_types": ["sliding_attention", "full_attention"] * 5}
    on_cpu = tiny.model("qwen3_window", tokenizer, initializer_range=0.1, **layers)
    assert_same_results(on_cpu, copy.deepcopy(on_cpu).cuda(), tokenizer, MODULES_IN_GRAPHS, compile=True)


def get_allocated_bytes():
    gc.collect()
    return torch.cuda.memory_allocated()


@pytest.mark.cuda
def test_no_cache_outlives_a_call_and_no_workspace_outlives_release(tokenizer):
    model, after_release = create_half_model(tokenizer), []
    for _ in range(4):
        run_method(model, tokenizer, SEARCH, ["a tree " * 200])
        assert not get_runner(model).kv_cache.layers
        after_call = get_allocated_bytes()
        release(model)
        after_release.append(get_allocated_bytes())
        assert after_call - after_release[-1] < 64 << 20
    assert after_release[-1] <= after_release[0] + (1 << 20)


@pytest.mark.cuda
def test_graphs_stay_valid_after_other_graphs_and_the_cublas_workspaces_are_freed(tokenizer):
    first, second = create_half_model(tokenizer, dtype=torch.float32), create_half_model(tokenizer, dtype=torch.float32)
    results = [summarize(run_method(model, tokenizer, SEARCH)) for model in (first, second)]
    release(first)
    torch._C._cuda_clearCublasWorkspaces()  # as torch.compile's CUDA graphs do
    torch.cuda.empty_cache()
    assert summarize(run_method(second, tokenizer, SEARCH)) == results[0] == results[1]


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_a_model_need_not_be_on_the_current_device(tokenizer):
    on_cpu, on_gpu = create_model_pair(tokenizer)
    assert_same_results(on_cpu, on_gpu.cuda(1), tokenizer, MODULES_IN_GRAPHS)
