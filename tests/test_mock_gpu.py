"""Every method and entry point on `MockGpu` with default options, and what only a simulated device can observe."""

import json
import logging
from types import SimpleNamespace
from unittest.mock import patch

import pytest
import torch
import transformers

import hf_tts
from hf_tts import BudgetForcing, Sage, evaluate, generate, sweep
from hf_tts.cli import main
from hf_tts.engine.backends.local import cuda_graphs
from hf_tts.engine.backends.local.backend import LocalBackend
from tests import tiny
from tests.engine_helpers import get_settings, summarize
from tests.mock_gpu import CUDA, MockGpu, reset_accelerate_state
from tests.test_cuda import (
    FUSED_DECODER,
    MODULES_IN_GRAPHS,
    PLAIN_PYTORCH,
    QUESTIONS,
    SEARCH,
    THOUGHT,
    assert_near_teacher_forcing,
    assert_same_results,
    create_half_model,
    create_model_pair,
    get_runner,
)

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="the mock replaces torch.cuda's functions")

CAP = {"max_thinking_tokens": 6}
METHODS = [
    hf_tts.BudgetForcing(num_waits=1, temperature=1.0, top_p=0.9, **CAP),
    hf_tts.Sampling(**CAP),
    hf_tts.Sage(max_step_tokens=3, **CAP),
    hf_tts.TSearch(**CAP),
    hf_tts.EarlyExit(probe_interval=1, **CAP),
    hf_tts.Rebase(width=3, max_step_tokens=3, **CAP),
    hf_tts.RejectionSampling(max_tries=2, **CAP),
    hf_tts.MajorityVote(method=hf_tts.Sampling(**CAP), samples=3),
    hf_tts.TokenConditional(tokens=4, enforce=True),
    hf_tts.StepConditional(steps=1, enforce=True, **CAP),
    hf_tts.ClassConditional(length="short", **CAP),
]
TASK = [{"question": "a", "answer": "1"}, {"question": "is it", "answer": "2"}]


@pytest.fixture
def gpu():
    with MockGpu() as mock_gpu:
        yield mock_gpu


@pytest.fixture
def models(gpu, tokenizer):
    return create_model_pair(tokenizer)


def test_the_mock_detects_mixed_devices_synchronizations_and_stale_graphs(gpu):
    source, output, scales = torch.ones(2, device="cuda"), torch.zeros(2, device="cuda"), [2]
    with pytest.raises(RuntimeError, match="same device"):
        source + torch.ones(2)
    graph = cuda_graphs.capture_graph(lambda: output.copy_(source * scales[0]), None)
    scales[0] = 100
    source.add_(2)
    graph.replay()
    assert (output.tolist(), gpu.synchronizations) == ([6, 6], ["tolist"])
    with pytest.raises(RuntimeError, match="during capture"):
        cuda_graphs.capture_graph(lambda: output.sum().item(), None)
    source = None
    with pytest.raises(AssertionError, match="was freed"):
        graph.replay()


def test_every_method_equals_the_cpu(gpu, models, tokenizer):
    exported = {cls for cls in map(vars(hf_tts.methods).get, hf_tts.methods.__all__) if issubclass(cls, hf_tts.Method)}
    assert set(map(type, METHODS)) == exported - {hf_tts.Method}
    assert_same_results(*models, tokenizer, MODULES_IN_GRAPHS, METHODS, ["a"] * len(METHODS))
    assert gpu.num_replays > gpu.num_captures


def test_bind_equals_the_cpu_and_returns_ids_on_the_device(gpu, models, tokenizer):
    inputs, options = tiny.inputs(tokenizer, QUESTIONS), {"max_new_tokens": 24, "repetition_penalty": 1.2}
    expected = models[0].generate(**inputs, custom_generate=SEARCH.bind(tokenizer, seed=0), **options)
    output = models[1].generate(**inputs.to("cuda"), custom_generate=SEARCH.bind(tokenizer, seed=0), **options)
    assert (output.device, output.tolist()) == (CUDA, expected.tolist())
    assert gpu.num_replays


def test_the_budget_processor_equals_the_cpu(models, tokenizer):
    def generate_ids(model):
        processor = hf_tts.BudgetForcingLogitsProcessor(tokenizer, num_waits=2, max_thinking_tokens=10)
        criteria = [hf_tts.AnswerCriteria(tokenizer, max_answer_tokens=3)]
        inputs = tiny.inputs(tokenizer, QUESTIONS).to(model.device)
        return model.generate(**inputs, logits_processor=[processor], stopping_criteria=criteria, max_new_tokens=24)

    assert generate_ids(models[1]).tolist() == generate_ids(models[0]).tolist()


def test_evaluate_equals_the_cpu(gpu, models, tokenizer, tmp_path):
    expected, report = (
        evaluate(model, tokenizer, TASK, [THOUGHT, SEARCH], max_answer_tokens=3, instruction="", out=tmp_path / name)
        for model, name in zip(models, ("cpu", "gpu"))
    )
    assert [(each.thinking, each.answer) for each in report.records] == [
        (each.thinking, each.answer) for each in expected.records
    ]
    assert gpu.num_replays


def test_a_trainer_evaluates_in_graphs_that_follow_its_updates(gpu, models, tokenizer, tmp_path):
    from hf_tts.training import add_reasoning_eval

    model, rows = models[1], [{"input_ids": [index, 5, 6, 7], "labels": [index, 5, 6, 7]} for index in range(4)]
    options = {"eval_strategy": "steps", "eval_steps": 1, "save_strategy": "no", "optim": "sgd", "disable_tqdm": True}
    arguments = transformers.TrainingArguments(
        tmp_path, max_steps=2, learning_rate=0.5, dataloader_pin_memory=False, **options
    )
    trainer = transformers.Trainer(model, arguments, train_dataset=rows, eval_dataset=rows, processing_class=tokenizer)
    add_reasoning_eval(trainer, TASK, THOUGHT, max_answer_tokens=3, instruction="")
    trainer.train()
    assert gpu.num_replays
    assert not models[0].lm_head.weight.equal(model.lm_head.weight.cpu())
    models[0].load_state_dict(model.state_dict())
    assert_same_results(*models, tokenizer, MODULES_IN_GRAPHS, THOUGHT)


def test_rl_rollouts_equal_the_cpu_and_keep_no_kv_cache(gpu, models, tokenizer, tmp_path):
    from hf_tts.training import SageRollouts, rl_trainer

    rollouts, outputs = SageRollouts(Sage(num_chains=2, max_step_tokens=3), max_answer_tokens=3), []
    options = {"batch_size": 1, "num_generations": 4, "per_device_train_batch_size": 4, "max_completion_length": 16}
    for model in models[::-1]:
        reset_accelerate_state()
        options |= {"output_dir": str(tmp_path), "beta": 0.0, "bf16": False, "use_cpu": model.device != CUDA}
        trainer = rl_trainer(model, tokenizer, TASK, rollouts=rollouts, instruction="", **options)
        trainer.model.train()
        outputs.append(rollouts([[{"role": "user", "content": "a"}]] * 4, trainer))
    assert outputs[0] == outputs[1]
    assert gpu.num_replays
    assert not get_runner(models[1]).kv_cache.layers


@pytest.mark.parametrize("method", ["budget-forcing", "sage"])
def test_the_cli_selects_the_fused_decoder_with_no_flag(gpu, saved, capsys, caplog, method):
    arguments = ["run", "q", "--model", saved, "--method", method, "--max-thinking-tokens", "6", "--json"]
    with caplog.at_level(logging.INFO, "hf_tts.engine"):
        assert main([*arguments, "--max-answer-tokens", "3", "--dtype", "bfloat16"]) == 0
    assert json.loads(capsys.readouterr().out)["token_ids"]
    assert f"LlamaForCausalLM runs on {FUSED_DECODER}" in caplog.text
    assert gpu.num_replays


@pytest.mark.parametrize(("dtype", "tier"), [(torch.bfloat16, FUSED_DECODER), (torch.float32, MODULES_IN_GRAPHS)])
def test_kernels_from_the_hub_do_not_lower_the_tier(gpu, saved, dtype, tier):
    model = transformers.AutoModelForCausalLM.from_pretrained(saved, device_map="cuda", dtype=dtype)
    assert any("forward" in vars(module) for module in model.modules())
    assert_near_teacher_forcing(model, transformers.AutoTokenizer.from_pretrained(saved), tier, THOUGHT, ["a"])


def test_a_fused_decoder_that_differs_from_the_modules_selects_the_next_tier(gpu, tokenizer, caplog):
    with (
        patch("hf_tts.engine.backends.local.fused_decoder._get_window", lambda attention: 0),
        caplog.at_level(logging.INFO, "hf_tts.engine"),
    ):
        assert_near_teacher_forcing(create_half_model(tokenizer, "mistral"), tokenizer, MODULES_IN_GRAPHS, THOUGHT)
    assert "its logits differ from those of the model's own modules" in caplog.text


def raise_inside_triton(*args, **kwargs):
    """Triton raises built-in exceptions too, as when it finds no C compiler."""
    exec("raise RuntimeError('Failed to find C compiler')", {"__name__": "triton.runtime.build"})


@pytest.mark.parametrize(
    ("kernel", "tier"),
    [
        ("hf_tts.kernels.inputs_triton.expand_segments", f"{PLAIN_PYTORCH}, because Triton cannot run"),
        ("hf_tts.engine.backends.local.triton_runner.attend", f"{PLAIN_PYTORCH}, because a Triton kernel failed"),
        ("hf_tts.engine.backends.local.triton_runner.expand_segments", f"{PLAIN_PYTORCH}, because a Triton kernel"),
        ("hf_tts.kernels.sampling_triton.sample_tokens", MODULES_IN_GRAPHS),
    ],
    ids=["first_launch", "probe", "prefill", "sampler"],
)
def test_a_kernel_that_cannot_compile_is_replaced_by_pytorch(models, tokenizer, caplog, kernel, tier):
    with patch(kernel, raise_inside_triton), caplog.at_level(logging.INFO, "hf_tts.engine"):
        assert_same_results(*models, tokenizer, tier, THOUGHT)
    assert "C compiler" in caplog.text


def test_a_sampler_that_differs_on_the_device_selects_plain_pytorch(models, tokenizer):
    def sample_first_token(logits, scores, banned, metadata):
        return logits.new_zeros(len(metadata), 4, dtype=torch.float64)

    with patch("hf_tts.kernels.sampling_triton.sample_tokens", sample_first_token):
        assert_same_results(*models, tokenizer, f"{PLAIN_PYTORCH}, because the Triton sampler differs", THOUGHT)


def test_without_triton_the_model_runs_on_plain_pytorch(models, tokenizer):
    with patch.dict("sys.modules", {"hf_tts.kernels.inputs_triton": None}):
        assert_same_results(*models, tokenizer, f"{PLAIN_PYTORCH}, because Triton cannot run", THOUGHT)


def test_a_replaced_forward_is_not_replayed_from_a_stale_graph(models, tokenizer):
    scale = 1.0
    for model in models:
        model.lm_head.forward = lambda hidden, weight=model.lm_head.weight: hidden @ weight.T * scale
    for scale in (1.0, -1.0):  # noqa: B007
        assert_same_results(*models, tokenizer, None, THOUGHT)


def record_steps(gpu):
    """A patch of `LocalBackend.step`, and a list that gets what each step did on the device."""
    steps, step = [], LocalBackend.step

    def record_step(backend, timeout):
        gpu.synchronizations.clear()
        num_launches, runner = gpu.num_replays + gpu.num_captures, backend._worker.runner
        num_slots, had_logits = runner.kv_cache.num_slots, bool(backend._get_refs_with_logits())
        with (
            patch.object(runner, "_run_decode", wraps=runner._run_decode) as run_decode,
            patch.object(runner, "_run_prefill", wraps=runner._run_prefill) as run_prefill,
        ):
            output = step(backend, timeout)
        assert gpu.num_replays + gpu.num_captures - num_launches == run_decode.call_count
        counts = {"num_decodes": run_decode.call_count, "num_prefills": run_prefill.call_count}
        if runner.kv_cache.num_slots == num_slots:  # growing the cache synchronizes
            steps.append(SimpleNamespace(had_logits=had_logits, synchronizations=gpu.synchronizations[:], **counts))
        return output

    return patch.object(LocalBackend, "step", record_step), steps


def test_decoding_stays_in_graphs_with_one_synchronization_while_prompts_join(gpu, tokenizer):
    model, (recording, steps) = create_half_model(tokenizer), record_steps(gpu)
    methods = [BudgetForcing(min_thinking_tokens=count, max_thinking_tokens=count) for count in (20, 3, 5)] + [SEARCH]
    with recording:
        generate(
            model, tokenizer, tiny.QUESTIONS, methods, max_answer_tokens=2, engine=hf_tts.EngineOptions(max_rows=2)
        )
    assert any(step.num_decodes and step.num_prefills and step.had_logits for step in steps)
    assert {tuple(step.synchronizations) for step in steps} <= {("Event.synchronize",), ()}


def test_a_sweep_equals_the_cpu_and_keeps_overlap_on(gpu, models, tokenizer):
    methods = [BudgetForcing(min_thinking_tokens=n, max_thinking_tokens=n, temperature=1.0) for n in (5, 10, 25)]
    options, (recording, steps) = {"seed": 0, "max_answer_tokens": 3}, record_steps(gpu)
    [expected] = sweep(models[0], tokenizer, "a", methods, **options)
    with recording:
        [results] = sweep(models[1], tokenizer, "a", methods, **options)
    assert summarize(results) == summarize(expected)
    assert sum(step.had_logits for step in steps) > 0.7 * len(steps)


def test_processors_and_criteria_get_ids_on_the_models_device(models, tokenizer):
    devices = set()

    def record_processor(input_ids, scores):
        devices.update([("processor", input_ids.device), ("processor", scores.device)])
        return scores

    def record_criterion(input_ids, scores):
        devices.add(("criterion", input_ids.device))
        return input_ids[:, -1] < 0

    options = get_settings(tokenizer) | {
        "seed": 0,
        "min_new_tokens": 3,
        "presence_penalty": 0.5,
        "suppress_tokens": [3],
    }
    callbacks = {"logits_processor": [record_processor], "stopping_criteria": [record_criterion]}
    results = generate(models[1], tokenizer, "a", THOUGHT, **options, **callbacks)
    assert devices == {("processor", CUDA), ("criterion", CUDA)}
    assert summarize(results) == summarize(generate(models[0], tokenizer, "a", THOUGHT, **options))


def test_the_interpreted_kernels_equal_the_cpu(tokenizer):
    method = Sage(max_steps=1, max_step_tokens=2)
    with MockGpu(interpret_kernels=True) as gpu:
        on_cpu, on_gpu = (tiny.model("qwen2", tokenizer, num_hidden_layers=1).to(name) for name in ("cpu", "cuda"))
        assert_same_results(on_cpu, on_gpu, tokenizer, MODULES_IN_GRAPHS, method, ["a"])
        assert gpu.num_replays


@pytest.mark.slow
def test_the_interpreted_fused_decoder_is_near_teacher_forcing(tokenizer):
    with MockGpu(interpret_kernels=True):
        model = tiny.model("qwen3_window", tokenizer).to("cuda", torch.float16)
        assert_near_teacher_forcing(model, tokenizer, FUSED_DECODER, Sage(max_steps=2, max_step_tokens=2), ["a"], 0.02)
