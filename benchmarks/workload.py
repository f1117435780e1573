"""A workload whose size does not depend on what a model happens to say, and that needs no network.

One token in 38 holds a blank line, which is the mean step length of real reasoning traces, and the temperature is so
high that samples are uniform, and the same whatever the rounding. The cost of a pass does not depend on which tokens it
holds. A search keeps candidates at random: on random tokens Φ would favour the shortest steps, flattering look-ahead.
"""

import random
from contextlib import AbstractContextManager
from unittest.mock import patch

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedModel, PreTrainedTokenizerFast

from hf_tts.engine import Branch
from hf_tts.engine.rng import get_uniform

MEAN_STEP = 38
UNIFORM = {"do_sample": True, "temperature": 1e12, "top_k": 0, "top_p": 1.0}
_TAGS = ["<eos>", "<pad>", "<user>", "<assistant>", "<think>", "</think>", "\n", "a", "Wait"]
NUM_TAGS = len(_TAGS)
_TEMPLATE = "<user>{{ messages[0].content }}{% if add_generation_prompt %}<assistant><think>\n{% endif %}"

# model type, layers, hidden size, MLP size, heads, KV heads, vocabulary
SHAPES = {
    "r1-distill-qwen-1.5b": ("qwen2", 28, 1536, 8960, 12, 2, 151936),
    "r1-distill-qwen-7b": ("qwen2", 28, 3584, 18944, 28, 4, 152064),
    "qwen3-8b": ("qwen3", 36, 4096, 12288, 32, 8, 151936),
    "toy": ("qwen2", 2, 64, 128, 4, 2, 30000),
}


def create_random_model(shape: str, device: str, dtype: torch.dtype = torch.bfloat16) -> PreTrainedModel:
    family, layers, hidden, mlp, heads, kv_heads, vocabulary = SHAPES[shape]
    config = AutoConfig.for_model(
        family,
        num_hidden_layers=layers,
        hidden_size=hidden,
        intermediate_size=mlp,
        num_attention_heads=heads,
        num_key_value_heads=kv_heads,
        head_dim=hidden // heads,
        vocab_size=vocabulary,
        max_position_embeddings=40960,
    )
    torch.manual_seed(0)
    with torch.device(device):
        return AutoModelForCausalLM.from_config(config, dtype=dtype).eval()


def create_tokenizer(model: PreTrainedModel) -> PreTrainedTokenizerFast:
    """A tokenizer of the model's size, whose EOS and padding the model is set to use."""
    words = [f"w{i}\n\n" if i % MEAN_STEP == 0 else f"w{i}" for i in range(len(_TAGS), model.config.vocab_size)]
    backend = Tokenizer(models.WordLevel({word: i for i, word in enumerate(_TAGS + words)}, unk_token="a"))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.WhitespaceSplit(), decoders.Fuse()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<eos>", pad_token="<pad>")
    tokenizer.add_tokens(_TAGS[2:7])
    tokenizer.chat_template, tokenizer.padding_side = _TEMPLATE, "left"
    model.generation_config.update(eos_token_id=0, pad_token_id=1, bos_token_id=None)
    return tokenizer


def rank_at_random() -> AbstractContextManager[object]:
    return patch.object(Branch, "phi", property(lambda branch: get_uniform(branch.sequence.token_ids[-1], 0)))


def create_questions(lengths: list[int]) -> list[str]:
    """Questions that share no prefix, and make prompts of about these lengths."""
    generator = random.Random(0)
    words = [f"w{i}" for i in range(len(_TAGS), 20000) if i % MEAN_STEP]
    return [" ".join(generator.choices(words, k=length - 4)) for length in lengths]


def encode(tokenizer: PreTrainedTokenizerFast, questions: list[str], device: torch.device) -> dict[str, torch.Tensor]:
    chats = [[{"role": "user", "content": question}] for question in questions]
    batch = tokenizer.apply_chat_template(chats, add_generation_prompt=True, padding=True, return_tensors="pt")
    return {name: batch[name].to(device) for name in ("input_ids", "attention_mask")}
