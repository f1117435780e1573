"""The implementations of `Backend`, and the one place that selects among them."""

from collections.abc import Iterator
from contextlib import closing, contextmanager
from typing import Any
from weakref import WeakKeyDictionary

from transformers import PreTrainedTokenizerBase

from hf_tts.engine.backend import Backend
from hf_tts.engine.backends.local.backend import LocalBackend
from hf_tts.engine.backends.local.model_spec import get_input_device, get_max_model_len, unwrap_model
from hf_tts.engine.backends.local.model_worker import ModelWorker
from hf_tts.engine.backends.vllm_server.backend import VLLMBackend
from hf_tts.engine.backends.vllm_server.parameters import check_server_params
from hf_tts.engine.backends.vllm_server.server import VLLMServer
from hf_tts.engine.generation_params import GenerationParams, ModelInfo
from hf_tts.engine.images import get_tokenizer
from hf_tts.engine.options import EngineOptions

# The worker of each model's implicit engine. A call takes it out, so a nested or concurrent call builds its own.
_IDLE_WORKERS: WeakKeyDictionary[Any, ModelWorker] = WeakKeyDictionary()


def resolve_model(model: Any) -> Any:
    """What the other functions take in place of the user's `model` argument."""
    return model if isinstance(model, VLLMServer) else unwrap_model(model)


def get_model_info(model: Any, tokenizer: PreTrainedTokenizerBase) -> ModelInfo:
    if isinstance(model, VLLMServer):
        return model.get_model_info(get_tokenizer(tokenizer))
    device, max_model_len = get_input_device(model), get_max_model_len(model)
    return ModelInfo(generation_config=model.generation_config, max_model_len=max_model_len, device=device)


def check_generation_params(model: Any, params: GenerationParams) -> None:
    """Raise ValueError for a setting that the model's backend cannot apply."""
    if isinstance(model, VLLMServer):
        check_server_params(params)


def create_backend(model: Any, options: EngineOptions | None, max_cached_prompts: int) -> Backend:
    """A long-lived backend that shares nothing with other calls."""
    if isinstance(model, VLLMServer):
        return VLLMBackend(model, _check_options(options))
    return LocalBackend(model, _check_options(options), ModelWorker(), max_cached_prompts)


@contextmanager
def open_implicit_backend(model: Any, options: EngineOptions | None) -> Iterator[Backend]:
    """A backend for one call. Its KV cache is freed afterwards, and its graphs are kept unless the call raised."""
    options = _check_options(options)
    if isinstance(model, VLLMServer):
        with closing(VLLMBackend(model, options)) as remote_backend:
            yield remote_backend
        return
    worker = _IDLE_WORKERS.pop(model, None) or ModelWorker()
    with closing(LocalBackend(model, options, worker)) as backend:
        yield backend
    _IDLE_WORKERS[model] = worker


def release(model: Any) -> None:
    """Free the CUDA graphs and prepacked weights that hf_tts keeps for `model` between calls."""
    _IDLE_WORKERS.pop(resolve_model(model), None)


def _check_options(options: object) -> EngineOptions:
    if not isinstance(options, EngineOptions | None):
        raise ValueError(f"`engine` must be an EngineOptions, but is {options!r}")
    return options or EngineOptions()
