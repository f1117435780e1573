"""A copy of a model's modules that shares its tensors, so that the engine never modifies the user's model."""

import copy
import types
from collections import OrderedDict
from collections.abc import Callable, Hashable
from functools import partial
from itertools import chain
from typing import Any

import torch
from torch import nn
from transformers import PretrainedConfig, PreTrainedModel

from hf_tts.engine.backends.local.model_spec import get_input_device

_HOOK_NAMES = ("_forward_pre_hooks", "_forward_hooks")
_WRAPPED_FORWARD_NAMES = ("forward", "_old_forward", "_original_forward")  # the last two are accelerate's
# transformers, PEFT and TRL leave these on a model. They do not affect inference, but would rule out CUDA graphs.
_INERT_HOOKS = ("make_inputs_require_grad", "make_inputs_require_grads", "output_capturing_hook")
_STATELESS_PATCH_PACKAGES = ("accelerate.", "liger_kernel.", "peft.", "torch.", "transformers.", "trl.")
_MODULE_INTERNALS = frozenset(vars(nn.Module()))


def copy_model(model: PreTrainedModel) -> PreTrainedModel:
    """The copy is in eval mode and has its own configs. Hooks still run, and receive the original module."""
    copies: dict[int, Any] = {id(module): object.__new__(type(module)) for module in model.modules()}
    for module in model.modules():
        state = vars(copies[id(module)])
        state.update(vars(module), training=False, _compiled_call_impl=None)
        state["_modules"] = {name: copies.get(id(child)) for name, child in module._modules.items()}
        state["_parameters"], state["_buffers"] = dict(module._parameters), dict(module._buffers)
        for name in _HOOK_NAMES:
            state[name] = OrderedDict(
                (key, partial(_call_hook, hook, module))
                for key, hook in state[name].items()
                if getattr(hook, "__name__", "") not in _INERT_HOOKS
            )
        state.pop("_output_capturing_hooks_installed", None)  # a vision encoder that needs them installs them again
        for name in state.keys() & _WRAPPED_FORWARD_NAMES:
            state[name] = _rebind(state[name], copies)
        if isinstance(config := state.get("config"), PretrainedConfig):
            if id(config) not in copies:
                copy.deepcopy(config, copies)  # also enters its sub-configs into `copies`
            state["config"] = copies[id(config)]
    if "_original_forward" in vars(model) and {p.dtype for p in model.parameters()} in ({torch.bfloat16}, {torch.half}):
        _remove_accelerate_autocast(copies[id(model)])
    return copies[id(model)]


def _remove_accelerate_autocast(model_copy: nn.Module) -> None:
    """It has no use on half-precision weights, and would rule out the fused decoder."""
    forward = vars(model_copy)["forward"] = vars(model_copy).pop("_original_forward")
    if getattr(forward, "__func__", None) is type(model_copy).forward:
        del vars(model_copy)["forward"]


def has_hooks(model: nn.Module) -> bool:
    """Whether the user's own code runs in a forward pass. It may have state, which a CUDA graph would ignore."""
    if any(map(has_custom_forward, model.modules())):
        return True
    global_hooks = nn.modules.module._global_forward_hooks or nn.modules.module._global_forward_pre_hooks
    return bool(global_hooks) or any(vars(module)[name] for module in model.modules() for name in _HOOK_NAMES)


def has_hub_kernel(module: nn.Module) -> bool:
    """Whether `forward` is a stateless, equivalent kernel from the Hub, as `from_pretrained` installs on a GPU."""
    name = getattr(vars(module).get("forward"), "__qualname__", "")
    return "_kernel_repo" in vars(module) and name.endswith(".forward")


def has_custom_forward(module: nn.Module) -> bool:
    """Whether the instance's `forward` was replaced by code from outside `_STATELESS_PATCH_PACKAGES`."""
    state = vars(module)
    forward = next((state[name] for name in reversed(_WRAPPED_FORWARD_NAMES) if name in state), None)
    if forward is None or getattr(forward, "__func__", None) is type(module).forward:
        return False
    if has_hub_kernel(module):
        return False
    function = forward.func if isinstance(forward, partial) else forward
    source = getattr(function, "__globals__", {}).get("__name__", type(function).__module__)
    return not source.startswith(_STATELESS_PATCH_PACKAGES)


def get_structure_fingerprint(model: nn.Module) -> Hashable:
    """Changes with anything that a CUDA graph records: tensor addresses, code, and settings such as PEFT's switches."""
    modules: list[Any] = [
        (
            type(module),
            type(module).forward,
            *(tuple(map(id, vars(module)[name].values())) for name in _HOOK_NAMES),
            *(
                (tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride())
                for tensor in chain(module._parameters.values(), module._buffers.values())
                if tensor is not None
            ),
            *(_freeze(value) for name, value in vars(module).items() if name not in _MODULE_INTERNALS),
        )
        for module in model.modules()
    ]
    matmul, device_type = torch.backends.cuda.matmul, get_input_device(model).type
    precision = matmul.fp32_precision, matmul.allow_bf16_reduced_precision_reduction
    autocast = torch.is_autocast_enabled(device_type) and torch.get_autocast_dtype(device_type)
    return *modules, _freeze(vars(model.config)), precision, autocast, has_hooks(model)


def get_weights_fingerprint(model: nn.Module) -> Hashable:
    """Changes with the weights' values. `.data` bypasses version counters, so some elements are read as well."""
    parameters = [parameter for parameter in model.parameters() if not parameter.is_meta]
    versions = [0 if parameter.is_inference() else parameter._version for parameter in parameters]
    samples = [parameter.data.flatten()[:: parameter.numel() // 61 + 1].float() for parameter in parameters]
    return *versions, torch.cat([sample.to(samples[0].device) for sample in samples]).cpu().numpy().tobytes()


def _freeze(value: Any) -> Hashable:
    if value is None or isinstance(value, int | float | str):
        return value
    if isinstance(value, dict):
        return tuple((key, _freeze(item)) for key, item in value.items())
    if isinstance(value, list | tuple | set):
        return tuple(map(_freeze, value))
    return id(value)


def _call_hook(hook: Callable[..., Any], original: nn.Module, _copy: nn.Module, *args: Any) -> Any:
    return hook(original, *args)


def _rebind(value: Any, copies: dict[int, Any], depth: int = 8) -> Any:
    """A wrapper around a module's `forward`, with each module that it refers to replaced by its copy."""
    if isinstance(value, nn.Module):
        return copies.get(id(value), value)
    if not depth or not callable(value) or isinstance(value, type):
        return value
    rebind = partial(_rebind, copies=copies, depth=depth - 1)
    if hasattr(value, "_torchdynamo_orig_callable"):
        return rebind(value._torchdynamo_orig_callable)
    if isinstance(value, types.MethodType):
        return types.MethodType(rebind(value.__func__), rebind(value.__self__))
    if isinstance(value, partial):
        return partial(rebind(value.func), *map(rebind, value.args), **value.keywords)
    if isinstance(value, types.FunctionType) and value.__closure__:
        cells = tuple(types.CellType(rebind(cell.cell_contents)) for cell in value.__closure__)
        if all(new.cell_contents is old.cell_contents for new, old in zip(cells, value.__closure__)):
            return value
        function = types.FunctionType(value.__code__, value.__globals__, value.__name__, value.__defaults__, cells)
        function.__kwdefaults__ = value.__kwdefaults__
        return function
    if hasattr(value, "model_forward"):  # accelerate's ConvertOutputsToFp32
        return type(value)(rebind(value.model_forward))
    return value
