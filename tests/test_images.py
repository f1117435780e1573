"""Image prompts, through the real processors of Qwen3.5, Gemma 4 and Mistral 3 and tiny random models."""

from contextlib import contextmanager, nullcontext

import numpy as np
import pytest
import torch
import transformers
from PIL import Image

from hf_tts import BudgetForcing, Engine, EngineOptions, Sage, evaluate, generate
from tests import tiny
from tests.mock_gpu import MockGpu

pytest.importorskip("torchvision")  # the processors of Qwen3.5 and Gemma 4 require a video processor

TEMPLATE = tiny.CHATML.replace(
    "{{ m.content }}",
    "{% if m.content is string %}{{ m.content }}{% else %}{% for part in m.content %}"
    "{{ '<image>' if part.type == 'image' else part.text }}{% endfor %}{% endif %}",
)
SEARCH = Sage(num_chains=2, max_steps=2, max_step_tokens=5)
GREEDY = BudgetForcing(max_thinking_tokens=6)


def create_processor(name):
    tokenizer = tiny.tokenizer(
        template=TEMPLATE, tags=("<think>", "</think>", "<image>", "<start>", "<end>", "<video>")
    )
    special_tokens = {"image_token": "<image>", "boi_token": "<start>", "eoi_token": "<end>", "video_token": "<video>"}
    special_tokens |= {"audio_token": "<video>", "boa_token": "<start>", "eoa_token": "<end>"}
    tokenizer._set_model_specific_special_tokens(special_tokens)
    if name.startswith("qwen3_5"):
        images = transformers.Qwen2VLImageProcessor(patch_size=4, size={"shortest_edge": 64, "longest_edge": 1 << 16})
        return transformers.Qwen3VLProcessor(images, tokenizer, transformers.Qwen3VLVideoProcessor(), TEMPLATE)
    if name.startswith("gemma4"):
        images = transformers.Gemma4ImageProcessor(patch_size=4, pooling_kernel_size=2, max_soft_tokens=70)
        audio, videos = transformers.Gemma4AudioFeatureExtractor(), transformers.Gemma4VideoProcessor()
        return transformers.Gemma4Processor(audio, images, tokenizer, videos, TEMPLATE)
    images = transformers.PixtralImageProcessor(patch_size=4, size={"longest_edge": 64})
    return transformers.PixtralProcessor(images, tokenizer, 4, 2, TEMPLATE, "<image>", "<start>", "<end>")


def create_chat(*seeds, question="a tree", size=(48, 56)):
    images = [Image.fromarray(np.random.default_rng(seed).integers(0, 256, (*size, 3), np.uint8)) for seed in seeds]
    parts = [part for image in images for part in ({"type": "image", "image": image}, {"type": "text", "text": "is "})]
    return [{"role": "user", "content": [*parts, {"type": "text", "text": question}]}]


def encode_chats(processor, chats):
    options = {"add_generation_prompt": True, "tokenize": True, "return_dict": True, "return_tensors": "pt"}
    return processor.apply_chat_template(chats, **options, processor_kwargs={"padding": True})


def get_settings(processor):
    """A plain forward pass would take a generated image token for part of an image."""
    return {"max_answer_tokens": 2, "suppress_tokens": [processor.image_token_id]}


def check_logprobs(model, processor, chats, results):
    for chat, result in zip(chats, results, strict=True):
        for completion in result.completions:
            inputs, token_ids = dict(encode_chats(processor, [chat])), torch.tensor([completion.token_ids])
            for name, suffix in (("input_ids", token_ids), ("mm_token_type_ids", token_ids * 0)):
                if name in inputs:
                    inputs[name] = torch.cat([inputs[name], suffix], dim=1)
            with torch.no_grad():
                logits = model(**inputs | {"attention_mask": None}).logits[0, -token_ids.shape[1] - 1 : -1]
            expected = logits.log_softmax(-1).gather(1, token_ids.T)[:, 0] * ~torch.tensor(completion.forced)
            assert completion.logprobs == pytest.approx(expected.tolist(), abs=1e-3)


@contextmanager
def record_encoder_calls(model):
    calls, encoder = [], getattr(model.model, "visual", None) or model.model.vision_tower
    with encoder.register_forward_hook(lambda *_: calls.append(None)):
        yield calls


def create_pair(name):
    processor = create_processor(name)
    return tiny.model(name, processor.tokenizer, multimodal=True), processor


@pytest.fixture(scope="module", params=["qwen3_5", "gemma4", "gemma4_moe", "ministral3"])
def pair(request):
    return create_pair(request.param)


@pytest.fixture(scope="module")
def qwen():
    return create_pair("qwen3_5")


def test_each_image_prompt_is_encoded_once_and_equal_tokens_share_nothing_across_images(pair):
    model, processor = pair
    chats = [create_chat(0), create_chat(1), create_chat(0, question="sun"), create_chat(0, 1), create_chat()]
    with record_encoder_calls(model) as calls:
        results = generate(model, processor, chats, SEARCH, seed=0, **get_settings(processor))
    assert len(calls) == 3
    assert results[0].best.logprobs != pytest.approx(results[1].best.logprobs, abs=1e-2)
    check_logprobs(model, processor, chats, results)


def test_images_are_exact_after_preemption_and_in_a_chunked_prefill(pair, monkeypatch):
    monkeypatch.setattr("hf_tts.engine.backends.local.model_runner.PREFILL_CHUNK_SIZE", 20)
    model, processor = pair
    chats = [create_chat(0, question="a tree " * 5), create_chat(1)]
    engine = EngineOptions(max_kv_tokens=encode_chats(processor, chats)["input_ids"].shape[1] + 22)
    method = Sage(num_chains=2, max_steps=2, max_step_tokens=7)
    results = generate(model, processor, chats, method, seed=0, engine=engine, **get_settings(processor))
    check_logprobs(model, processor, chats, results)


def test_custom_generate_takes_a_processors_batch(pair):
    model, processor = pair
    chats, settings = [create_chat(0, 1), create_chat(2, size=(32, 64))], get_settings(processor)
    bound = GREEDY.bind(processor, max_answer_tokens=settings.pop("max_answer_tokens"))
    options = {"custom_generate": bound, "return_dict_in_generate": True, "max_new_tokens": 20}
    check_logprobs(
        model, processor, chats, model.generate(**encode_chats(processor, chats), **options, **settings).results
    )


def test_a_long_lived_engine_reuses_only_the_same_image(qwen, tmp_path):
    model, processor = qwen
    chats = [create_chat(0), create_chat(1), create_chat(0)]
    chats[2][0]["content"][0]["image"].save(path := tmp_path / "image.png")
    chats[2][0]["content"][0] = {"type": "image", "path": str(path)}
    with record_encoder_calls(model) as calls, Engine(model, processor) as engine:
        results = [engine.submit(chat, GREEDY, **get_settings(processor)).result() for chat in chats]
    assert len(calls) == 2
    check_logprobs(model, processor, chats, results)


@pytest.mark.parametrize("name", ["qwen3_5", "gemma4"])
def test_images_decode_in_cuda_graphs(name):
    pytest.importorskip("triton")
    (on_cpu, processor), chats = create_pair(name), [create_chat(0), create_chat()]
    with nullcontext() if torch.cuda.is_available() else MockGpu():
        on_gpu = create_pair(name)[0].cuda()
        results = generate(on_gpu, processor, chats, GREEDY, **get_settings(processor))
    check_logprobs(on_cpu, processor, chats, results)


def test_an_unusable_input_is_refused_by_name(qwen, tmp_path):
    model, processor = qwen
    text_model = tiny.model("qwen3_5", processor.tokenizer)
    missing = [{"role": "user", "content": [{"type": "image", "path": tmp_path / "missing.png"}]}]
    video = [{"role": "user", "content": [{"type": "video", "path": "a.mp4"}]}]
    for arguments, options, message in [
        ((model, processor.tokenizer, create_chat(0)), {}, "AutoProcessor"),
        ((text_model, processor, create_chat(0)), {}, "AutoModelForImageTextToText"),
        ((model, processor, create_chat(0)), {"engine": EngineOptions(executor="rows")}, "image.*`tree` executor"),
        ((model, processor, create_chat(0, question="<image>")), {}, "1 images.*2 image tokens"),
        ((model, processor, missing), {}, "image 0 of the prompt cannot be read"),
        ((model, processor, video), {}, "'video'"),
    ]:
        with pytest.raises(ValueError, match=message):
            generate(*arguments, GREEDY, **options)


def test_evaluate_takes_a_processor_and_stores_no_result_for_an_image(qwen, tmp_path):
    options = {"max_answer_tokens": 2, "progress": False}
    assert len(evaluate(*qwen, [{"question": "a tree", "answer": "1"}], [GREEDY], **options).records) == 1
    parts = [{"type": "image", "path": "a.png"}, {"type": "text", "text": "a tree"}]
    task = [{"messages": [{"role": "user", "content": parts}], "answer": "1"}]
    with pytest.raises(ValueError, match="image"):
        evaluate(*qwen, task, [GREEDY], out=tmp_path, **options)
