"""A fingerprint changes with all that changes the replies, and with nothing else."""

import copy
import os
import textwrap

import pytest
import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, BitsAndBytesConfig

from hf_tts.evaluation.fingerprint import get_fingerprint
from hf_tts.evaluation.model_fingerprint import get_model_fingerprint
from tests import tiny
from tests.evaluation_setup import MODEL, TOKENIZER

SOURCE = '''
import functools, re, threading, torch
from dataclasses import dataclass
from hf_tts import Sampling

BANNED = {"a", "b"}

@functools.cache
def helper(value):
    return value + 10

def make_processor(bias):
    return lambda ids, scores, scale=11: [scores * scale + bias for _ in BANNED]

class Grader:
    def __init__(self, digits, strict):
        self.digits, self._strict, self.lock = digits, strict, threading.Lock()
        self.pattern, self.weights = re.compile("x+"), torch.tensor([12])

    def __call__(self, answer, gold):
        return answer[:13] == gold

@dataclass(frozen=True, kw_only=True)
class Mine(Sampling):
    rounds: int = 14

    async def run(self, root):
        """A docstring."""
        return helper(15)  # a comment

value = [Mine(), make_processor(16), Grader(17, True), functools.partial(max, 18)]
'''


def compute_source_fingerprint(source):
    namespace = {"__name__": "__main__"}
    exec(source, namespace)
    return get_fingerprint(namespace["value"])


@pytest.mark.parametrize(
    ("old", "new"),
    [*((str(n), "99") for n in range(10, 19)), ("17, True", "17, False"), ('"b"', '"c"'), ("x+", "y+"), ("==", "!=")],
)
def test_an_edit_of_code_or_data_changes_the_fingerprint(old, new):
    assert compute_source_fingerprint(SOURCE.replace(old, new)) != compute_source_fingerprint(SOURCE)


def test_comments_docstrings_and_line_numbers_do_not():
    edited = "\n\n" + SOURCE.replace("A docstring", "Another").replace("  # a comment", "\n")
    assert compute_source_fingerprint(edited) == compute_source_fingerprint(SOURCE)


@pytest.mark.slow
def test_another_process_computes_the_same_fingerprint():
    code = SOURCE + textwrap.dedent("""
        from hf_tts.evaluation.fingerprint import get_fingerprint
        print(get_fingerprint(value))
    """)
    output = tiny.python("-c", code, env=os.environ | {"PYTHONHASHSEED": "1"})
    assert output.strip() == compute_source_fingerprint(SOURCE)


def test_a_model_keeps_its_fingerprint_when_it_is_moved_or_offloaded(tmp_path):
    MODEL.save_pretrained(tmp_path / "model")
    device_map = {"model": "disk", "lm_head": "cpu"}
    for options in ({}, {"attn_implementation": "eager"}, {"device_map": device_map, "offload_folder": tmp_path}):
        loaded = AutoModelForCausalLM.from_pretrained(tmp_path / "model", **options)
        assert get_model_fingerprint(loaded) == get_model_fingerprint(MODEL)


def test_one_weight_the_dtype_or_rope_scaling_changes_it():
    edited = copy.deepcopy(MODEL)
    edited.lm_head.weight.data[7, 5] += 1e-3
    scaled = tiny.model("llama", TOKENIZER, rope_parameters={"rope_type": "linear", "factor": 2.0})
    for model in (edited, copy.deepcopy(MODEL).to(torch.bfloat16), scaled):
        assert get_model_fingerprint(model) != get_model_fingerprint(MODEL)


def test_only_active_adapters_count():
    config = LoraConfig(target_modules=["q_proj", "embed_tokens"], modules_to_save=["lm_head"], init_lora_weights=False)
    model = get_peft_model(copy.deepcopy(MODEL), config)
    first = get_model_fingerprint(model)
    with model.disable_adapter():
        assert get_model_fingerprint(model) == get_model_fingerprint(MODEL) != first
    model.add_adapter("second", copy.deepcopy(config))
    assert get_model_fingerprint(model) == first
    model.set_adapter("second")
    assert get_model_fingerprint(model) != first


@pytest.mark.parametrize("option", ["load_in_4bit", "load_in_8bit"])
def test_a_quantized_model_keeps_its_fingerprint_after_a_forward_pass(saved, option):
    config = BitsAndBytesConfig(**{option: True}, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype="bfloat16")
    model = AutoModelForCausalLM.from_pretrained(saved, quantization_config=config, device_map="cpu")
    fingerprint = get_model_fingerprint(model)
    with torch.no_grad():
        model(torch.tensor([[1, 2]]))
    assert get_model_fingerprint(model) == fingerprint
