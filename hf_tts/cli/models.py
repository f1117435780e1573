"""The options that choose and load a model, and those that shape its generation."""

import argparse
import json
import logging
import math
import os
import re
from contextlib import suppress
from pathlib import Path
from typing import Any

from hf_tts.checks import check_count, check_number, import_optional
lazy from hf_tts.engine import EngineOptions
lazy from hf_tts.engine.backends import VLLMServer

DEFAULT_MODEL = "HuggingFaceTB/SmolLM3-3B"
FORMATS = "think, s1, gpt-oss, mistral, seed-oss, gemma4 or plain"
_COUNT_MINIMUMS = {"max_new_tokens": 1, "max_answer_tokens": 1, "min_new_tokens": 0, "no_repeat_ngram_size": 0}
_NUMBER_RANGES = {"min_p": (0, 1), "repetition_penalty": (0.01, math.inf), "presence_penalty": (-2, 2)}
SERVED_MODEL = re.compile(r"(?P<name>.+?)@(?P<url>https?://[^#]+)(?:#(?P<variable>\w+))?")


def add_model_arguments(parser: argparse.ArgumentParser, default: str | None = DEFAULT_MODEL) -> None:
    group = parser.add_argument_group("model")
    if default:
        group.add_argument(
            "--model",
            default=default,
            help="a Hub id or a directory. `run` and `eval` also take NAME@URL for a vLLM server, and "
            "NAME@URL#VARIABLE reads its API key from that environment variable (default: %(default)s)",
        )
        group.add_argument("--revision", help="a branch, tag or commit of --model on the Hub (default: main)")
    group.add_argument("--format", help=f"how it marks a thought: {FORMATS} (default: found from the tokenizer)")
    group.add_argument(
        "--device", help="such as cpu, cuda:0 or auto, which spreads it (default: a GPU if there is one)"
    )
    group.add_argument("--dtype", choices=("auto", "bfloat16", "float16", "float32"), default="auto")
    bits = group.add_mutually_exclusive_group()
    bits.add_argument("--load-in-4bit", action="store_true")
    bits.add_argument("--load-in-8bit", action="store_true")
    group.add_argument("--trust-remote-code", action="store_true", help="run Python code from the model's repository")


def add_generation_arguments(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("generation")
    group.add_argument("--max-new-tokens", type=int, metavar="N", help="thought and answer (default: the context)")
    group.add_argument("--max-answer-tokens", type=int, metavar="N", help="(default: what the thought leaves)")
    group.add_argument("--min-new-tokens", type=int, metavar="N", help="ban EOS until then")
    group.add_argument("--min-p", type=float, metavar="P", help="drop tokens below this share of the top probability")
    group.add_argument("--repetition-penalty", type=float, metavar="X", help="1 is none (default: the model's)")
    group.add_argument("--presence-penalty", type=float, metavar="X", help="subtracted from generated tokens' logits")
    group.add_argument("--no-repeat-ngram-size", type=int, metavar="N", help="ban repeats of this many tokens")
    group.add_argument(
        "--stop", action="append", metavar="TEXT", help="end the answer after this text. Repeat it to give several"
    )
    group.add_argument("--chat-template-kwargs", metavar="JSON", help="""such as '{"reasoning_effort": "low"}'""")
    group.add_argument(
        "--fused",
        action=argparse.BooleanOptionalAction,
        help="the Triton kernels and CUDA graphs (default: on CUDA, wherever they are correct)",
    )
    group.add_argument("--verbose", action="store_true", help="log how the engine runs the model, and why")
    group.add_argument(
        "--compile",
        action="store_true",
        help="also compile the layers of a model that the fused decoder does not cover",
    )


def get_generation_options(args: argparse.Namespace) -> dict[str, Any]:
    """The keyword arguments of `generate` and `evaluate`, validated before any model is loaded."""
    if args.verbose:
        logger = logging.getLogger("hf_tts")
        logger.setLevel(logging.INFO)
        logger.addHandler(logging.StreamHandler())
    for name, minimum in _COUNT_MINIMUMS.items():
        check_count(name, getattr(args, name), minimum=minimum, optional=True)
    for name, (low, high) in _NUMBER_RANGES.items():
        check_number(name, getattr(args, name), low, high, optional=True)
    check_count("seed", args.seed, optional=True)
    if "" in (args.stop or ()):
        raise ValueError("`stop` must not be empty")
    options = {name: getattr(args, name) for name in (*_COUNT_MINIMUMS, *_NUMBER_RANGES)}
    options |= {"stop_strings": args.stop, "chat_template_kwargs": _parse_template_kwargs(args.chat_template_kwargs)}
    return {name: value for name, value in options.items() if value is not None} | {
        "format": args.format,
        "seed": args.seed,
        "engine": EngineOptions(fused=args.fused, compile=args.compile),
    }


def load_tokenizer(name: str, args: argparse.Namespace) -> Any:
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(name, **_get_hub_options(name, args))


def load_model_and_tokenizer(args: argparse.Namespace) -> tuple[Any, Any]:
    """The model and its tokenizer. The format is checked first, as the weights may take long to arrive."""
    from hf_tts.thinking.formats import resolve_format

    if served := SERVED_MODEL.fullmatch(args.model):
        args.model = served["name"]  # outputs name the model without its URL, which may hold credentials
    tokenizer = load_tokenizer(args.model, args)
    resolve_format(tokenizer, args.format)
    return _create_server(served, args) if served else load_model(args.model, args), tokenizer


def get_api_key(variable: str | None, model_name: str) -> str | None:
    if variable and variable not in os.environ:
        raise ValueError(f"the environment variable {variable}, for the API key of {model_name}, is not set")
    return variable and os.environ[variable]


def _create_server(served: re.Match[str], args: argparse.Namespace) -> Any:
    """The flags for loading weights would apply only to a reward model, so they need one."""
    flags = {name: getattr(args, name) for name in ("device", "load_in_4bit", "load_in_8bit")}
    names = [name for name, value in (flags | {"dtype": args.dtype != "auto"}).items() if value]
    if names and not getattr(args, "reward", None):
        raise ValueError(f"`{names[0]}` has no effect on a vLLM server. Set it with the flags of `vllm serve`")
    return VLLMServer(served["url"], served["name"], api_key=get_api_key(served["variable"], served["name"]))


def load_model(name: str, args: argparse.Namespace, auto_class: str = "AutoModelForCausalLM", **overrides: Any) -> Any:
    import torch
    import transformers

    device = args.device or (f"cuda:{os.environ.get('LOCAL_RANK', 0)}" if torch.cuda.is_available() else "cpu")
    try:
        if device != "auto":
            torch.empty(0, device=device)
    except (RuntimeError, AssertionError) as error:
        raise ValueError(f"`device` {device!r} is not available: {error}") from None
    options = {"dtype": args.dtype, "device_map": device} | _get_hub_options(name, args) | overrides
    if args.load_in_4bit or args.load_in_8bit:
        import_optional("bitsandbytes", "bitsandbytes")
        options["quantization_config"] = transformers.BitsAndBytesConfig(
            load_in_4bit=args.load_in_4bit,
            load_in_8bit=args.load_in_8bit,
            bnb_4bit_quant_type="nf4",
            bnb_4bit_compute_dtype="bfloat16" if args.dtype == "auto" else args.dtype,
        )
    if auto_class == "AutoModelForCausalLM" and _requires_multimodal_class(name, options.get("revision")):
        auto_class = "AutoModelForImageTextToText"
    return getattr(transformers, auto_class).from_pretrained(name, **options)


def _requires_multimodal_class(name: str, revision: str | None) -> bool:
    """Whether transformers has no causal language model class for the checkpoint, as for Mistral 3."""
    from transformers import PreTrainedConfig
    from transformers.models.auto import modeling_auto
    from transformers.utils import find_adapter_config_file

    if adapter_config := find_adapter_config_file(name, revision=revision):
        name, revision = json.loads(Path(adapter_config).read_text())["base_model_name_or_path"], None
    model_type = PreTrainedConfig.get_config_dict(name, revision=revision)[0].get("model_type")
    is_multimodal = model_type in modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES
    return is_multimodal and model_type not in modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES


def _get_hub_options(name: str, args: argparse.Namespace) -> dict[str, Any]:
    """`--revision` belongs to `--model`, not to a reward model. transformers would ignore it for a directory."""
    options = {"trust_remote_code": args.trust_remote_code}
    if getattr(args, "revision", None) is None or name != args.model:
        return options
    if os.path.isdir(name):
        raise ValueError(f"`revision` needs a Hub id, but `model` {name!r} is a directory")
    return options | {"revision": args.revision}


def _parse_template_kwargs(text: str | None) -> dict[str, Any] | None:
    if text is None:
        return None
    with suppress(ValueError):
        if isinstance(value := json.loads(text), dict):
            return value
    raise ValueError(f"`chat_template_kwargs` must be a JSON object, but is {text!r:.100}")
