"""`EngineOptions(compile=True)`: one compiled forward that all decoder layers share, with attention left opaque."""

import logging
from collections.abc import Callable
from contextvars import ContextVar
from functools import cache, partial
from typing import Any

import torch
from transformers import PreTrainedModel

from hf_tts.engine.backends.local.model_forward import AttentionFn

logger = logging.getLogger(__name__)

# The running layer's attention. As an argument, its layer index and metadata would each cause a recompilation.
_ATTENTION: ContextVar[Callable[..., torch.Tensor]] = ContextVar("attention")
_RECOMPILE_LIMIT = 256  # Dynamo counts the layer types of all models in the process together


def compile_layers(model_copy: PreTrainedModel) -> None:
    """Layers that already have a wrapped `forward` are left as they are."""
    layers = [layer for layer in getattr(model_copy.base_model, "layers", ()) if "forward" not in vars(layer)]
    for layer in layers:
        vars(layer)["forward"] = partial(_run_layer, layers, layer)


def _run_layer(layers: list[Any], layer: Any, *args: Any, tree_attention: AttentionFn, **kwargs: Any) -> Any:
    compiled_forward, opaque_attention = _get_compiled_functions()
    attention_module = next(module for module in layer.children() if hasattr(module, "layer_idx"))
    token = _ATTENTION.set(partial(tree_attention, attention_module))
    try:
        with torch._dynamo.config.patch(recompile_limit=_RECOMPILE_LIMIT):
            return compiled_forward(layer, *args, tree_attention=opaque_attention, **kwargs)
    except torch._dynamo.exc.TorchDynamoException as error:
        logger.warning("torch.compile failed for %s, which runs uncompiled: %s", type(layer).__name__, error)
        for other in layers:
            del vars(other)["forward"]
        return layer.forward(*args, tree_attention=tree_attention, **kwargs)
    finally:
        _ATTENTION.reset(token)


@cache
def _get_compiled_functions() -> tuple[Callable[..., Any], AttentionFn]:
    @torch.library.custom_op("hf_tts::tree_attention", mutates_args=())
    def attend(
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        scale: float,
        window: int,
        softcap: float,
        sinks: torch.Tensor | None,
    ) -> torch.Tensor:
        return _ATTENTION.get()(query, key, value, scale, window, softcap, sinks).contiguous()

    attend.register_fake(lambda query, key, value, *_: query.new_empty(*query.shape[:2], value.shape[2]))
    compiled_forward = torch.compile(lambda layer, *args, **kwargs: type(layer).forward(layer, *args, **kwargs))
    return compiled_forward, lambda module, *args: attend(*args)
