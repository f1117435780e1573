"""The processor and the criteria under everything that transformers' own loop does to them."""

import copy
import pickle
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from transformers import CompileConfig, pipeline

from hf_tts import AnswerCriteria, BudgetForcing, BudgetForcingLogitsProcessor, EndOfThinkingCriteria, generate, parse
from hf_tts.thinking import budget as budget_module
from hf_tts.thinking import tracking, transfer
from tests import tiny


def create_processor(tokenizer):
    return BudgetForcingLogitsProcessor(tokenizer, max_thinking_tokens=30, num_waits=2, wait="Wait a")


def run(model, tokenizer, questions, processor=None, **settings):
    processor = processor or create_processor(tokenizer)
    settings = {"max_new_tokens": 44} | settings
    return processor.parse(
        model.generate(**tiny.inputs(tokenizer, questions), logits_processor=[processor], **settings)
    )


@pytest.fixture(scope="module")
def model(tokenizer):
    """A model that often ends thinking."""
    model = tiny.model("llama", tokenizer)
    model.lm_head.weight.data[tokenizer.convert_tokens_to_ids("</think>")] *= -2
    return model


@pytest.fixture(scope="module")
def unbatched(model, tokenizer):
    completions = [run(model, tokenizer, [question])[0] for question in tiny.QUESTIONS]
    assert any(completion.num_waits for completion in completions)
    return completions


def test_left_padding_and_reuse_change_nothing(model, tokenizer, unbatched):
    processor = create_processor(tokenizer)
    for rows in ([0, 1, 2, 3], [2], [3, 0], [2], [1, 1]):
        assert run(model, tokenizer, [tiny.QUESTIONS[row] for row in rows], processor) == [
            unbatched[row] for row in rows
        ]


def test_prompt_lookup_and_draft_models_change_nothing(model, tokenizer, unbatched):
    for question, expected in zip(tiny.QUESTIONS, unbatched):
        for draft in (model, tiny.model("llama", tokenizer, seed=5)):
            assert run(model, tokenizer, [question], assistant_model=draft) == [expected]
        assert run(model, tokenizer, [question], prompt_lookup_num_tokens=4) == [expected]


def test_a_compiled_static_cache_changes_nothing(model, tokenizer, unbatched):
    config = CompileConfig(backend="eager", mode=None)
    config._compile_all_devices = True
    assert run(model, tokenizer, tiny.QUESTIONS, cache_implementation="static", compile_config=config) == unbatched


@pytest.mark.parametrize("settings", [{"num_beams": 4}, {"do_sample": True}, {"num_beams": 3, "do_sample": True}])
def test_beams_and_samples_keep_their_own_counts(model, tokenizer, settings):
    torch.manual_seed(0)
    completions = run(model, tokenizer, tiny.QUESTIONS, num_return_sequences=3, **settings)
    assert len(completions) == 12
    for completion in completions:
        forced = "".join(text for text, forced in zip(completion.token_texts, completion.forced) if forced)
        assert forced.count("Wait a") == completion.num_waits
        assert completion.num_waits == 2 or completion.stop_reason == "budget"
        assert completion.thinking_tokens <= 30
        assert completion.token_texts.count("</think>") == 1


def test_a_pipeline(model, tokenizer, unbatched):
    processor, chats = (
        create_processor(tokenizer),
        [[{"role": "user", "content": question}] for question in tiny.QUESTIONS],
    )
    generator = pipeline("text-generation", model=model, tokenizer=tokenizer, device="cpu")
    outputs = generator(
        chats, logits_processor=[processor], max_new_tokens=44, do_sample=False, return_tensors=True, batch_size=2
    )
    assert processor.parse([output[0]["generated_token_ids"] for output in outputs]) == unbatched


def test_its_own_output_as_a_prompt_continues_that_output(model, tokenizer, unbatched):
    for question, expected in zip(tiny.QUESTIONS, unbatched):
        processor, ids = create_processor(tokenizer), tiny.inputs(tokenizer, [question])["input_ids"]
        end = ids.shape[1] + len(expected.token_ids)
        while ids.shape[1] < end:
            ids = model.generate(
                ids,
                attention_mask=torch.ones_like(ids),
                logits_processor=[processor],
                max_new_tokens=min(3, end - ids.shape[1]),
            )
        assert processor.parse(ids) == [expected]


def test_a_next_turn_starts_a_new_budget(model, tokenizer):
    processor = create_processor(tokenizer)
    [first] = run(model, tokenizer, ["a tree"], processor)
    reply = "".join(first.token_texts).removesuffix(tokenizer.eos_token)
    chat = [{"role": r, "content": c} for r, c in (("user", "a tree"), ("assistant", reply), ("user", "is it"))]
    assert run(model, tokenizer, [chat], processor) == run(model, tokenizer, [chat])


def test_a_prompt_with_no_chat_template(model, tokenizer):
    processor = BudgetForcingLogitsProcessor(tokenizer, max_thinking_tokens=0)
    inputs = tokenizer(["a<think>a</think>a tree<think>\n"], return_tensors="pt")
    [completion] = processor.parse(model.generate(**inputs, logits_processor=[processor], max_new_tokens=3))
    assert completion.token_texts == ["\n", "</think>", "\n\n"]


def test_right_padding_raises(model):
    tokenizer = tiny.tokenizer()
    tokenizer.padding_side = "right"
    with pytest.raises(ValueError, match="padding_side='left'"):
        run(model, tokenizer, tiny.QUESTIONS)


def test_a_token_costs_the_same_work_at_any_length_and_memory_is_bounded(tokenizer, monkeypatch):
    reads, read = [], budget_module.advance_parser
    monkeypatch.setattr(budget_module, "advance_parser", lambda *arguments: reads.append(1) or read(*arguments))
    monkeypatch.setattr(tracking, "MAX_CACHE_ENTRIES", 8)
    processor = BudgetForcingLogitsProcessor(tokenizer, min_thinking_tokens=10**6, wait="")
    criterion = AnswerCriteria(tokenizer, stop_strings="a")
    ids = torch.tensor([tiny.prompt_ids(tokenizer, "a", prefill="<think>") + [3] * 32768])
    scores = torch.zeros(1, len(tokenizer)).index_fill(1, torch.tensor([tokenizer.eos_token_id]), 1)
    for length in [32000, *range(32001, 32100), 32090, *range(32091, 32100), 32105]:
        processor(ids[:, :length], scores), criterion(ids[:, :length], None)
        if length == 32000:
            reads.clear()
    assert len(reads) == 2 * (99 + 9 + 6)
    assert len(processor._tracker._decisions) == 8


def test_criteria_stop_each_row_at_its_own_point(model, tokenizer, unbatched):
    ended = run(model, tokenizer, tiny.QUESTIONS, stopping_criteria=[EndOfThinkingCriteria(tokenizer)])
    assert [c.token_texts[-1] for c in ended] == ["</think>"] * 4
    assert [c.thinking for c in ended] == [c.thinking for c in unbatched]
    short = run(model, tokenizer, tiny.QUESTIONS, stopping_criteria=[AnswerCriteria(tokenizer, max_answer_tokens=2)])
    assert [c.token_ids for c in short] == [c.token_ids[: c.answer_start + 2] for c in unbatched]


def test_parse_without_the_processor_finds_the_same_split(model, tokenizer, unbatched):
    ids = model.generate(
        **tiny.inputs(tokenizer, tiny.QUESTIONS), logits_processor=[create_processor(tokenizer)], max_new_tokens=44
    )
    parsed = [(c.token_ids, c.thinking, c.answer, c.thinking_tokens) for c in parse(tokenizer, ids)]
    assert parsed == [(c.token_ids, c.thinking, c.answer, c.thinking_tokens) for c in unbatched]


def test_the_eos_ids_saved_beside_a_tokenizer_are_known(tmp_path):
    from transformers import AutoTokenizer, GenerationConfig

    tokenizer = tiny.tokenizer()
    tokenizer.save_pretrained(tmp_path)
    GenerationConfig(eos_token_id=[tokenizer.eos_token_id, 5]).save_pretrained(tmp_path)
    processor = BudgetForcingLogitsProcessor(AutoTokenizer.from_pretrained(tmp_path))
    scores = processor(tiny.inputs(tokenizer, ["a"], prefill="<think>")["input_ids"], torch.zeros(1, len(tokenizer)))
    assert scores[0].isinf().nonzero().flatten().tolist() == [5, tokenizer.eos_token_id]


def test_max_new_tokens_reserves_the_answer_as_a_method_does(model, tokenizer):
    processor = BudgetForcingLogitsProcessor(tokenizer, num_waits=99, max_new_tokens=32)
    for prefill in ("", "<think>\n", "<think>\na tree"):
        inputs = tiny.inputs(tokenizer, ["a"], prefill=prefill)
        [completion] = processor.parse(model.generate(**inputs, logits_processor=[processor], max_new_tokens=32))
        options = {"max_new_tokens": 32, "chat_template_kwargs": {"prefill": prefill}}
        [result] = generate(model, tokenizer, ["a"], BudgetForcing(num_waits=99), **options)
        assert (completion.token_ids, completion.stop_reason) == (result.best.token_ids, "budget")
    with pytest.raises(ValueError, match=r"`max_new_tokens` \(5\) is below the 6 tokens"):
        run(model, tokenizer, ["a"], BudgetForcingLogitsProcessor(tokenizer, max_new_tokens=5))


def test_each_call_has_its_own_deadline(model, tokenizer, monkeypatch):
    clock = [0.0]
    monkeypatch.setattr(time, "monotonic", lambda: clock[0])

    def advance_clock(input_ids, scores):
        clock[0] += 1
        return scores.index_fill(1, torch.tensor(tokenizer.encode("a")), 99)

    processor = BudgetForcingLogitsProcessor(tokenizer, max_thinking_seconds=5)
    for question in ("a", "a", "a tree"):
        inputs = tiny.inputs(tokenizer, [question], prefill="<think>\n")
        output_ids = model.generate(**inputs, logits_processor=[advance_clock, processor], max_new_tokens=10)
        [completion] = processor.parse(output_ids)
        assert (completion.thinking, completion.answer, completion.stop_reason) == ("aaaaa", "aa", "budget")


def test_trainer_padding_is_ignored(model, tokenizer, unbatched):
    processor = create_processor(tokenizer)
    ids = model.generate(**tiny.inputs(tokenizer, tiny.QUESTIONS), logits_processor=[processor], max_new_tokens=44)
    padded = torch.nn.functional.pad(ids, (2, 3), value=-100).numpy()
    assert processor.parse(padded) == unbatched
    assert parse(tokenizer, padded) == parse(tokenizer, ids)


@pytest.mark.parametrize("num_entries", [4, 8, 16, 1000])
def test_evicted_decisions_are_unknown_and_never_wrong(model, tokenizer, unbatched, monkeypatch, num_entries):
    monkeypatch.setattr(tracking, "MAX_CACHE_ENTRIES", num_entries)
    processor, inputs = create_processor(tokenizer), tiny.inputs(tokenizer, tiny.QUESTIONS)
    ids = model.generate(**inputs, logits_processor=[processor], max_new_tokens=44)
    model.generate(**inputs, logits_processor=[processor], max_new_tokens=3)  # caches the prompts again
    for completion, expected in zip(processor.parse(ids), unbatched):
        is_unknown = completion.forced is completion.num_waits is None
        assert completion == expected or (is_unknown and num_entries < 1000 and completion.answer == expected.answer)


def test_inputs_embeds_need_input_ids(model, tokenizer, unbatched):
    inputs, processor = tiny.inputs(tokenizer, tiny.QUESTIONS), create_processor(tokenizer)
    options = {"inputs_embeds": model.get_input_embeddings()(inputs["input_ids"]), "logits_processor": [processor]}
    with pytest.raises(ValueError, match=r"`inputs_embeds`, also pass .*`input_ids`"):
        model.generate(**options, max_new_tokens=44)
    assert processor.parse(model.generate(**inputs, **options, max_new_tokens=44)) == unbatched


def test_threads_share_one_processor(model, tokenizer, unbatched):
    processor, indices = create_processor(tokenizer), [0, 0, 1, 0, 2, 1, 3, 0]
    batches = [tiny.inputs(tokenizer, [tiny.QUESTIONS[index]]) for index in indices]

    def run_batch(inputs):
        return processor.parse(model.generate(**inputs, logits_processor=[processor], max_new_tokens=44))[0]

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(run_batch, batches)) == [unbatched[index] for index in indices]


def test_a_used_processor_can_be_pickled(model, tokenizer, unbatched):
    processor = create_processor(tokenizer)
    long_row = tiny.prompt_ids(tokenizer, "a", prefill="<think>") + [3] * 3000
    ids = model.generate(**tiny.inputs(tokenizer, tiny.QUESTIONS), logits_processor=[processor], max_new_tokens=44)
    for length in range(len(long_row) - 1500, len(long_row)):
        processor(torch.tensor([long_row[:length]]), torch.zeros(1, len(tokenizer)))
    restored = pickle.loads(pickle.dumps(processor))
    assert restored.parse(ids) == run(model, tokenizer, tiny.QUESTIONS, restored) == unbatched


@pytest.mark.parametrize("grad_mode", [torch.no_grad, torch.inference_mode])
def test_no_copy_is_queued_behind_the_current_forward_pass(model, tokenizer, unbatched, monkeypatch, grad_mode):
    forward_passes, waits = [], []
    copy_class = transfer.AsyncHostCopy
    start_copy, get_array = copy_class.__init__, copy_class.get_array

    def record_start(self, tensor):
        self.step = len(forward_passes)
        start_copy(self, tensor)

    def record_wait(self):
        waits.extend([self.step] * (self.step == len(forward_passes)))
        return get_array(self)

    monkeypatch.setattr(copy_class, "__init__", record_start)
    monkeypatch.setattr(copy_class, "get_array", record_wait)
    processor, inputs = create_processor(tokenizer), tiny.inputs(tokenizer, tiny.QUESTIONS)
    with model.register_forward_pre_hook(lambda *_: forward_passes.append(None)), grad_mode():
        ids = model.generate(**inputs, logits_processor=[processor], max_new_tokens=44, do_sample=False)
    assert waits == [1, 2]
    assert type(ids) is type(inputs["input_ids"]) is torch.Tensor
    assert processor.parse(ids) == unbatched


def test_a_prefetched_copy_is_not_used_after_the_tensor_changes():
    input_ids = torch.tensor([[1, 2]])
    transfer.prefetch_next_input_ids(input_ids)
    next_ids = torch.cat([input_ids, torch.tensor([[3]])], dim=-1)
    assert type(input_ids) is type(next_ids) is torch.Tensor
    assert transfer.read_input_ids(next_ids + 1).tolist() == [[2, 3, 4]]
    next_ids[0, 0] = 7
    assert transfer.read_input_ids(next_ids).tolist() == [[7, 2, 3]]


def test_the_input_scores_are_not_modified(tokenizer):
    scores = torch.zeros(1, len(tokenizer))
    for prefill in ("", "<think>", "<think></think>"):
        result = create_processor(tokenizer)(tiny.inputs(tokenizer, ["a"], prefill=prefill)["input_ids"], scores)
        assert not scores.any()
        assert (result is scores) == prefill.endswith("</think>")


@pytest.mark.cuda
@pytest.mark.parametrize(
    "settings", [{}, {"cache_implementation": "static"}, {"num_beams": 3}, {"prompt_lookup_num_tokens": 4}]
)
def test_cuda_matches_the_cpu(model, tokenizer, settings):
    questions = tiny.QUESTIONS[:1] if "prompt_lookup_num_tokens" in settings else tiny.QUESTIONS
    processor, inputs = create_processor(tokenizer), tiny.inputs(tokenizer, questions).to("cuda")
    criteria = {"stopping_criteria": [AnswerCriteria(tokenizer, max_answer_tokens=4)]}
    cuda_model = copy.deepcopy(model).cuda()
    ids = cuda_model.generate(**inputs, logits_processor=[processor], max_new_tokens=44, **criteria, **settings)
    assert processor.parse(ids) == run(model, tokenizer, questions, **criteria, **settings)


@pytest.mark.cuda
def test_cuda_calls_return_while_the_forward_pass_runs(tokenizer):
    processor = BudgetForcingLogitsProcessor(tokenizer, max_thinking_tokens=99, num_waits=1)
    input_ids = tiny.inputs(tokenizer, ["a"], prefill="<think>\n")["input_ids"].cuda()
    scores = torch.zeros(1, len(tokenizer), device="cuda")
    scores[0, tokenizer.encode("a")] = 1
    was_running = []
    for _ in range(8):
        torch.cuda._sleep(200_000_000)  # stands for the forward pass
        forward_done = torch.cuda.current_stream().record_event()
        next_ids = processor(input_ids, scores).argmax(-1, keepdim=True)
        was_running.append(not forward_done.query())
        input_ids = torch.cat([input_ids, next_ids], dim=-1)
    assert all(was_running[4:])
    assert processor.parse(input_ids)[0].thinking == "a" * 8
