"""The engine runs a copy of the model's modules, which follows the model between calls and does not keep it alive."""

import gc
import weakref
from contextlib import nullcontext

import peft
import pytest
import torch
from accelerate import Accelerator
from transformers import AutoModelForCausalLM, AutoTokenizer, BitsAndBytesConfig

from hf_tts import BudgetForcing, Engine, release
from hf_tts.engine.backends import _IDLE_WORKERS
from tests import tiny
from tests.engine_helpers import run_method
from tests.mock_gpu import MockGpu, reset_accelerate_state

THOUGHT = BudgetForcing(min_thinking_tokens=8, max_thinking_tokens=8, temperature=1.0)


def assert_matches_teacher_forcing(model, tokenizer, tolerance=1e-4, best=None):
    """Returns the log-probabilities."""
    prompt, best = tiny.prompt_ids(tokenizer, "a"), best or run_method(model, tokenizer, THOUGHT, ["a"])[0].best
    with torch.no_grad():
        logits = model(torch.tensor([prompt + best.token_ids])).logits[0, len(prompt) - 1 : -1].float()
    expected = logits.log_softmax(-1)[range(len(logits)), best.token_ids] * ~torch.tensor(best.forced)
    assert best.logprobs == pytest.approx(expected.tolist(), abs=tolerance)
    return tuple(best.logprobs)


def create_lora_model(tokenizer):
    config = peft.LoraConfig(target_modules="all-linear", init_lora_weights=False, modules_to_save=["norm"])
    model = peft.get_peft_model(tiny.model("llama", tokenizer), config)
    model.add_adapter("second", config)
    return model.eval()


def test_peft_switches_between_calls_are_followed(tokenizer):
    model = create_lora_model(tokenizer)
    outputs = [assert_matches_teacher_forcing(model, tokenizer)]
    with model.disable_adapter():
        outputs.append(assert_matches_teacher_forcing(model, tokenizer))
    model.set_adapter("second")
    outputs.append(assert_matches_teacher_forcing(model, tokenizer))
    assert len(set(outputs)) == 3
    for switch in (model.merge_adapter, model.unmerge_adapter):
        switch()
        assert assert_matches_teacher_forcing(model, tokenizer) == pytest.approx(outputs[-1], abs=1e-3)


def test_an_idle_engine_follows_peft_switches(tokenizer):
    model = create_lora_model(tokenizer)
    with Engine(model, tokenizer) as engine:
        for create_context in (nullcontext, model.disable_adapter, nullcontext):
            with create_context():
                result = engine.submit("a", THOUGHT, max_answer_tokens=2).result(timeout=60)
                assert_matches_teacher_forcing(model, tokenizer, best=result.best)


def test_hooks_run_and_receive_the_original_module(tokenizer):
    model, modules = tiny.model("llama", tokenizer), set()
    plain, mlp = assert_matches_teacher_forcing(model, tokenizer), model.model.layers[0].mlp
    with (
        mlp.register_forward_hook(
            lambda module, args, kwargs, output: modules.add(module) or -output, with_kwargs=True
        ),
        model.lm_head.register_forward_pre_hook(lambda module, args: modules.add(module) or args[0] * 2),
    ):
        assert assert_matches_teacher_forcing(model, tokenizer) != plain
    assert modules == {mlp, model.lm_head}
    assert assert_matches_teacher_forcing(model, tokenizer) == plain


def test_a_forward_that_wraps_the_original_runs_with_the_engines_attention(tokenizer):
    model = tiny.model("llama", tokenizer)
    layer_forward = model.model.layers[0].forward
    model.model.layers[0].forward = lambda *args, **kwargs: layer_forward(*args, **kwargs) * 0.5
    assert_matches_teacher_forcing(model, tokenizer)


def test_a_forward_that_wraps_the_original_through_an_attribute_is_exact(tokenizer):
    model = tiny.model("llama", tokenizer)
    layer = model.model.layers[0]
    layer.unwrapped_forward = layer.forward
    layer.forward = lambda *args, **kwargs: layer.unwrapped_forward(*args, **kwargs) * 0.5
    assert_matches_teacher_forcing(model, tokenizer)


def test_a_forward_that_wraps_the_original_in_an_object_is_exact(tokenizer):
    class ScaledForward:
        def __init__(self, forward):
            self.forward = forward

        def __call__(self, *args, **kwargs):
            return self.forward(*args, **kwargs) * 0.5

    model = tiny.model("llama", tokenizer)
    model.model.layers[0].forward = ScaledForward(model.model.layers[0].forward)
    assert_matches_teacher_forcing(model, tokenizer)


@pytest.mark.parametrize("bits", [4, 8])
def test_a_quantized_model_can_be_trained_after_a_call(saved, bits):
    pytest.importorskip("bitsandbytes")
    config, tokenizer = BitsAndBytesConfig(**{f"load_in_{bits}bit": True}), AutoTokenizer.from_pretrained(saved)
    model = AutoModelForCausalLM.from_pretrained(saved, quantization_config=config, device_map="cpu")
    model = peft.get_peft_model(model, peft.LoraConfig(target_modules="all-linear")).eval()
    first, second = (assert_matches_teacher_forcing(model, tokenizer, 0.3) for _ in range(2))
    assert first == second
    model.train()(torch.tensor([[1, 2, 3]])).logits.sum().backward()
    assert any(parameter.grad is not None and parameter.grad.any() for parameter in model.parameters())


def test_training_continues_after_a_call_under_autocast(tokenizer):
    model = tiny.model("llama", tokenizer)
    full_precision = assert_matches_teacher_forcing(model, tokenizer)
    with torch.autocast("cpu", torch.bfloat16):
        assert assert_matches_teacher_forcing(model, tokenizer, 0.2) != full_precision
        model(torch.tensor([[1, 2, 3]])).logits.sum().backward()
    assert model.lm_head.weight.grad.any()
    assert assert_matches_teacher_forcing(model, tokenizer) == full_precision


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_accelerates_wrapper_is_applied_and_left_in_place(tokenizer, dtype):
    model = tiny.model("llama", tokenizer, initializer_range=0.1).to(dtype)
    with torch.inference_mode():
        run_method(model, tokenizer, THOUGHT, ["a"])
    reset_accelerate_state()
    try:
        forward = Accelerator(mixed_precision="bf16", cpu=True).prepare(model).forward
        assert_matches_teacher_forcing(model, tokenizer, 0.1)
        assert model.forward == forward
    finally:
        reset_accelerate_state()


@pytest.mark.parametrize("variant", ["float32", "bfloat16", "hook", "rows", "cuda", "engine"])
def test_the_engine_does_not_keep_a_model_alive(tokenizer, variant):
    if variant == "cuda":
        pytest.importorskip("triton")
    with MockGpu() if variant == "cuda" and not torch.cuda.is_available() else nullcontext():
        model = tiny.model("llama", tokenizer).to("cuda" if variant == "cuda" else "cpu")
        if variant in ("bfloat16", "cuda"):
            model.bfloat16()
        if variant == "hook":
            model.register_forward_hook(lambda *args, model=model: None)
        if variant == "engine":
            with Engine(model, tokenizer) as engine:
                engine.submit("a", THOUGHT, max_answer_tokens=1).result(timeout=60)
            del engine
        run_method(model, tokenizer, THOUGHT, ["a"], executor="rows" if variant == "rows" else "auto")
        references = [weakref.ref(each) for each in (model, model.lm_head.weight, _IDLE_WORKERS[model])]
        del model
        gc.collect()
        gc.collect()  # the worker is freed by the model's weak reference callback
        assert [reference() for reference in references] == [None] * 3


def test_release_frees_what_a_call_keeps_through_a_peft_wrapper(tokenizer):
    model = create_lora_model(tokenizer)
    expected = assert_matches_teacher_forcing(model, tokenizer)
    runner = weakref.ref(_IDLE_WORKERS[model.get_base_model()].runner)
    release(model)
    gc.collect()
    assert runner() is None
    assert assert_matches_teacher_forcing(model, tokenizer) == expected
