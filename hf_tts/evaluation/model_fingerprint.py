"""The fingerprint of a model: all that determines its logits, and neither its path, its device nor library versions."""

from collections.abc import Iterator
from typing import Any

import torch
from accelerate.utils import align_module_device, extract_model_from_parallel

from hf_tts.engine.backends import VLLMServer
from hf_tts.evaluation.digest import compute_digest

_SAMPLE_SIZE = 256
# These do not affect inference, or are generation settings.
_IGNORED_CONFIG_KEYS = {
    *("architectures", "auto_map", "dtype", "id2label", "initializer_range", "label2id", "quantization_config"),
    *("return_dict", "transformers_version", "use_cache", "output_attentions", "output_hidden_states"),
    *("bos_token_id", "eos_token_id", "pad_token_id"),
}


def get_model_fingerprint(model: Any) -> dict[str, Any]:
    """A JSON-serializable dict that is equal for models that compute the same logits. It runs no forward pass.

    `model` may be wrapped by PEFT, DDP or `torch.compile`. Only active adapters count.
    """
    if isinstance(model, VLLMServer):
        return model.get_fingerprint_state()
    model = extract_model_from_parallel(model, keep_torch_compile=False)
    config = model.config
    try:
        defaults = type(config)().to_dict()
    except TypeError, ValueError:  # the config class has required arguments
        defaults = {}
    return {
        "model_type": config.model_type,
        "dtype": str(model.dtype),
        "weights": get_weights_fingerprint(model),
        "config": _get_changed_values(config.to_dict(), defaults),
    }


def get_tokenizer_fingerprint(tokenizer: Any) -> str:
    return compute_digest(sorted(tokenizer.get_vocab().items()))


def get_weights_fingerprint(module: torch.nn.Module) -> str:
    return compute_digest(list(_iter_checksums(module)))


def _get_changed_values(config: dict[str, Any], defaults: dict[str, Any]) -> dict[str, Any]:
    """Defaults are omitted, so that a transformers release can add keys."""
    changed = {}
    for key, value in config.items():
        if key in _IGNORED_CONFIG_KEYS or key.startswith("_") or "dropout" in key:
            continue
        if key.endswith("_config") and isinstance(value, dict):
            changed[key] = _get_changed_values(value, defaults.get(key) or {})
        elif value != defaults.get(key):
            changed[key] = value
    return changed


def _iter_checksums(module: torch.nn.Module) -> Iterator[Any]:
    with align_module_device(module):  # loads offloaded weights
        buffers = [b for name, b in module._buffers.items() if name not in module._non_persistent_buffers_set]
        tensors = [*module.parameters(recurse=False), *buffers]
        yield from [_compute_checksum(tensor) for tensor in tensors if tensor is not None and not tensor.is_meta]
    layer: Any = module
    is_adapter_layer = isinstance(getattr(layer, "disable_adapters", None), bool)
    active_adapters = layer.active_adapters if is_adapter_layer and not layer.disable_adapters else []
    yield from (layer.scaling[name] for name in active_adapters if name in getattr(layer, "scaling", ()))
    for child in module.children():
        if is_adapter_layer and isinstance(child, torch.nn.ModuleDict | torch.nn.ParameterDict):
            for part in (child[name] for name in active_adapters if name in child):
                yield from [_compute_checksum(part)] if isinstance(part, torch.Tensor) else _iter_checksums(part)
        else:
            yield from _iter_checksums(child)


def _compute_checksum(tensor: torch.Tensor) -> Any:
    """An integer sum of all bytes, which is exact on every device, and a strided sample, which depends on the order."""
    data = tensor.data.flatten().view(torch.uint8)
    if getattr(tensor, "quant_state", None) is not None:  # bitsandbytes reorders 4-bit values in the first CPU pass
        return (torch.bincount(data & 15, minlength=16) + torch.bincount(data >> 4, minlength=16)).tolist()
    aligned = data.clone() if data.storage_offset() % 8 else data
    end = len(data) // 8 * 8
    total = int(aligned[:end].view(torch.int64).sum()) if end else 0
    return total, data[end:].tolist(), data[:: len(data) // _SAMPLE_SIZE | 1].tolist()
