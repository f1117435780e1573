"""Tiny tokenizers and random models of real architectures, and a processor that makes a model follow a script."""

import copy
import os
import subprocess
import sys
from pathlib import Path

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    GenerationConfig,
    LogitsProcessor,
    PreTrainedTokenizerFast,
)
from transformers.convert_slow_tokenizer import bytes_to_unicode

ROOT = Path(__file__).parent.parent
CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{{ prefill }}"
    "{% if enable_thinking is false %}<think>\n\n</think>\n\n{% endif %}{% endif %}"
)
QUESTIONS = ["a tree", "wait. stir a tea", "is it true", "sun is a star. an ant eats tuna"]
_WORDS = ["\n\n", ".\n\n", "Wait"]
_MORE_WORDS = ["</", ".</", "think", ">\n\n", "Final", " Answer"]

_SMALL = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 4}
_GQA = _SMALL | {"num_key_value_heads": 2, "head_dim": 8}
_WINDOWS = {"sliding_window": 6, "layer_types": ["sliding_attention", "full_attention"]}
_EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 16}
_DELTA_NET = (
    _GQA
    | {
        "layer_types": ["linear_attention", "full_attention", "linear_attention"],
        "num_hidden_layers": 3,
        "head_dim": 16,
    }
    | {"linear_key_head_dim": 8, "linear_value_head_dim": 12, "linear_num_key_heads": 2, "linear_num_value_heads": 4}
)
_SHARED_EXPERTS = _EXPERTS | {"num_experts": 4, "shared_expert_intermediate_size": 16}
_MROPE = {"rope_type": "default", "rope_theta": 100.0, "partial_rotary_factor": 0.5, "mrope_section": [2, 1, 1]}
_GEMMA4 = (
    _GQA
    | {"num_hidden_layers": 4, "sliding_window": 6, "layer_types": _WINDOWS["layer_types"] * 2, "global_head_dim": 16}
    | {"vocab_size_per_layer_input": 300, "final_logit_softcapping": 30.0}
)
_YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 128.0, "original_max_position_embeddings": 16}
ARCHITECTURES = {
    "llama": ("llama", _GQA),
    "qwen2": ("qwen2", _GQA),
    "qwen3": ("qwen3", _GQA),
    "smollm3": ("smollm3", _GQA | {"no_rope_layer_interval": 2}),
    "mistral": ("mistral", _GQA | {"sliding_window": 6}),
    "qwen3_moe": ("qwen3_moe", _GQA | _EXPERTS | {"num_experts": 4}),
    "qwen3_5": ("qwen3_5_text", _DELTA_NET | {"rope_parameters": _MROPE}),
    "qwen2_window": ("qwen2", _GQA | _WINDOWS | {"use_sliding_window": True}),
    "qwen3_window": ("qwen3", _GQA | _WINDOWS | {"use_sliding_window": True}),
    "qwen3_moe_window": (
        "qwen3_moe",
        _GQA | _EXPERTS | {"num_experts": 4, "sliding_window": 6, "use_sliding_window": True},
    ),
    "smollm3_window": ("smollm3", _GQA | _WINDOWS | {"use_sliding_window": True}),
    "gemma3_text": ("gemma3_text", _GQA | _WINDOWS),
    "glm4": ("glm4", _GQA),
    "glm4_moe": ("glm4_moe", _GQA | _EXPERTS | {"n_routed_experts": 4}),
    "gpt2": ("gpt2", {"n_embd": 32, "n_layer": 2, "n_head": 4, "scale_attn_by_inverse_layer_idx": True}),
    "gpt_neox": ("gpt_neox", _SMALL),
    "granite": ("granite", _GQA | {"attention_multiplier": 0.2}),
    "mixtral": ("mixtral", _GQA | {"num_local_experts": 4, "sliding_window": 6}),
    "olmo2": ("olmo2", _GQA),
    "olmo3": ("olmo3", _GQA | _WINDOWS),
    "phi3": ("phi3", _GQA | {"sliding_window": 6}),
    "seed_oss": ("seed_oss", _GQA),
    "qwen2_moe": (
        "qwen2_moe",
        _GQA
        | _EXPERTS
        | _WINDOWS
        | {"num_experts": 4, "shared_expert_intermediate_size": 16, "use_sliding_window": True},
    ),
    # transformers 5.17 would select SDPA, which ignores the softcap.
    "gemma2": ("gemma2", _GQA | _WINDOWS | {"attn_logit_softcapping": 0.5, "attn_implementation": "eager"}),
    "gemma4": ("gemma4_text", _GEMMA4 | {"num_kv_shared_layers": 2, "hidden_size_per_layer_input": 8}),
    "gemma4_moe": (
        "gemma4_text",
        _GEMMA4
        | {"hidden_size_per_layer_input": 0, "attention_k_eq_v": True, "num_global_key_value_heads": 1}
        | {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 16}
        | {"use_bidirectional_attention": "vision"},
    ),
    "glm4_moe_lite": (
        "glm4_moe_lite",
        _SMALL
        | _EXPERTS
        | {"num_key_value_heads": 4, "n_routed_experts": 4, "kv_lora_rank": 16, "q_lora_rank": 16}
        | {"qk_nope_head_dim": 12, "qk_rope_head_dim": 4, "v_head_dim": 8},
    ),
    "ministral3": ("ministral3", _GQA | {"rope_parameters": _YARN | {"llama_4_scaling_beta": 0.1}}),
    "qwen3_5_moe": ("qwen3_5_moe_text", _DELTA_NET | _SHARED_EXPERTS | {"rope_parameters": _MROPE}),
    "qwen3_next": ("qwen3_next", _DELTA_NET | _SHARED_EXPERTS),
    "nemotron_h": (
        "nemotron_h",
        _GQA
        | _EXPERTS
        | {"layers_block_type": ["linear_attention", "moe", "full_attention", "linear_attention", "mlp"]}
        | {"mamba_num_heads": 4, "mamba_head_dim": 8, "n_groups": 2, "ssm_state_size": 4, "chunk_size": 16}
        | {"n_routed_experts": 4, "moe_shared_expert_intermediate_size": 16, "num_hidden_layers": 5},
    ),
    "gpt_oss": ("gpt_oss", _GQA | _WINDOWS | {"num_local_experts": 4, "num_experts_per_tok": 2}),
    "longrope": (
        "phi3",
        _GQA
        | {"original_max_position_embeddings": 40}
        | {"rope_parameters": {"rope_type": "longrope", "short_factor": [1.0] * 4, "long_factor": [3.0] * 4}},
    ),
}
REQUIRED = list(ARCHITECTURES)[:7]
HYBRIDS = ["qwen3_5", "qwen3_5_moe", "qwen3_next", "nemotron_h"]
_VISION = {"hidden_size": 16, "intermediate_size": 16, "patch_size": 4}
_QWEN_VISION = _VISION | {"depth": 1, "num_heads": 2, "out_hidden_size": 32, "num_position_embeddings": 16}
_VISION_LAYERS = _VISION | {"num_hidden_layers": 1, "num_attention_heads": 2, "head_dim": 8}
_GEMMA4_VISION = _VISION_LAYERS | {"num_key_value_heads": 2, "position_embedding_size": 64, "pooling_kernel_size": 2}
# The `...ForConditionalGeneration` classes, by the name of their text model: the model type and the vision encoder.
MULTIMODAL = {
    "qwen3_5": ("qwen3_5", _QWEN_VISION),
    "qwen3_5_moe": ("qwen3_5_moe", _QWEN_VISION),
    "gemma4": ("gemma4", _GEMMA4_VISION),
    "gemma4_moe": ("gemma4", _GEMMA4_VISION),
    "ministral3": ("mistral3", _VISION_LAYERS | {"model_type": "pixtral", "image_size": 64}),
}


def tokenizer(*, all_bytes=False, template=CHATML, tags=("<think>", "</think>")):
    """By default it has so few tokens that a random model often ends a step or a thought."""
    spelling = bytes_to_unicode()
    alphabet = range(256) if all_bytes else b"\n .Waeinrstu"
    vocabulary, merges = {spelling[byte]: index for index, byte in enumerate(alphabet)}, []
    for word in _WORDS + _MORE_WORDS * all_bytes:
        first, *rest = (spelling[byte] for byte in word.encode())
        if (tail := "".join(rest)) in vocabulary:
            rest = [tail]
        for piece in rest:
            merges.append((first, piece))
            vocabulary.setdefault(first := first + piece, len(vocabulary))
    backend = Tokenizer(models.BPE(vocabulary, list(dict.fromkeys(merges))))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.decoder = decoders.ByteLevel()
    made = PreTrainedTokenizerFast(
        tokenizer_object=backend, eos_token="<|im_end|>", pad_token="<pad>", padding_side="left"
    )
    made.add_tokens(["<|im_start|>", *tags])
    made.chat_template = template
    return made


def model(name, tokenizer, seed=0, auto_class=AutoModelForCausalLM, multimodal=False, **overrides):
    family, sizes = ARCHITECTURES[name]
    ids = {"eos_token_id": tokenizer.eos_token_id, "pad_token_id": tokenizer.pad_token_id, "bos_token_id": None}
    common = {"vocab_size": len(tokenizer), "max_position_embeddings": 2048, "initializer_range": 0.25}
    torch.manual_seed(seed)
    settings = copy.deepcopy(common | {"tie_word_embeddings": False} | ids | sizes | overrides)
    config = AutoConfig.for_model(family, **settings)
    if multimodal:
        auto_class, config = AutoModelForImageTextToText, _create_multimodal_config(name, config, tokenizer)
    made = auto_class.from_config(config)
    for parameter_name, parameter in made.named_parameters():
        if parameter_name.endswith("A_log"):  # by default a recurrent state decays within a token or two
            parameter.data.uniform_(-5, -1)
    made.generation_config = GenerationConfig(**ids)
    if head := made.get_output_embeddings():  # padding that a model wrote could not be told from real padding
        head.weight.data[tokenizer.pad_token_id] = 0
    return made.eval()


def _create_multimodal_config(name, text_config, tokenizer):
    family, vision = MULTIMODAL[name]
    image_token_id = tokenizer.get_vocab().get("<image>", len(tokenizer))
    settings = {"image_token_index" if family == "mistral3" else "image_token_id": image_token_id}
    vision = vision | {"initializer_range": 0.25}
    return AutoConfig.for_model(
        family, text_config=text_config, vision_config=vision, tie_word_embeddings=False, **settings
    )


def inputs(tokenizer, questions, **template_kwargs):
    chats = [[{"role": "user", "content": q}] if isinstance(q, str) else q for q in questions]
    options = {"add_generation_prompt": True, "padding": True, "return_tensors": "pt"}
    return tokenizer.apply_chat_template(chats, **options, **template_kwargs)


def prompt_ids(tokenizer, question, **template_kwargs):
    return inputs(tokenizer, [question], **template_kwargs)["input_ids"][0].tolist()


class Script(LogitsProcessor):
    """Replaces the scores: `wants(reply so far)` is the text whose first token leads, and `else_` comes second."""

    def __init__(self, tokenizer, wants, else_="a", header="assistant\n"):
        self.tokenizer, self.wants, self.else_, self.header = tokenizer, wants, else_, header

    def __call__(self, input_ids, scores):
        scores = torch.full_like(scores, -30.0)
        for row, ids in zip(scores, input_ids):
            reply = self.tokenizer.decode(ids).rpartition("user")[2].partition(self.header)[2]
            for text, score in ((self.else_, -3.0), (self.wants(reply), 0.0)):
                row[text if isinstance(text, int) else self.tokenizer.encode(text, add_special_tokens=False)[0]] = score
        return scores


def reciting(tokenizer, text, **options):
    """A script that writes `text`, then EOS."""
    return Script(tokenizer, lambda reply: text[len(reply) :] or tokenizer.eos_token, **options)


def train_and_get_changed_fraction(trainer):
    """The fraction of the layers' trainable weights that training changes."""
    weights = [weight for name, weight in trainer.model.named_parameters() if weight.requires_grad and "layers" in name]
    initial_values = torch.cat([weight.detach().flatten() for weight in weights])
    trainer.train()
    final_values = torch.cat([weight.detach().flatten() for weight in weights])
    assert final_values.isfinite().all()
    return (final_values != initial_values).float().mean().item()


def python(*arguments, processes=1, **options):
    """Run Python from the checkout, in several processes if asked."""
    launcher = [
        "-m",
        "torch.distributed.run",
        "--standalone",
        "--local-addr=127.0.0.1",
        f"--nproc-per-node={processes}",
    ]
    command = [sys.executable, *launcher * (processes > 1), *map(str, arguments)]
    options = {"cwd": ROOT, "env": os.environ | {"CUDA_VISIBLE_DEVICES": ""}, "timeout": 600} | options
    done = subprocess.run(command, capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout[-2000:] + done.stderr[-6000:]
    return done.stdout
