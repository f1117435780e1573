"""Selects the fastest runner that is correct for a model and its device, and records why.

On CUDA the tiers are, in order:

1. The fused decoder in CUDA graphs.
2. The model's own modules in CUDA graphs, with the Triton attention and sampler.
3. The same without graphs.
4. Plain PyTorch.
"""

from functools import cache
from traceback import walk_tb

import torch
from transformers import PreTrainedModel

from hf_tts.engine.backends.local.cuda_graphs import performs_device_sync
from hf_tts.engine.backends.local.model_copy import copy_model, has_custom_forward, has_hooks
from hf_tts.engine.backends.local.model_runner import ModelRunner, SharedKVModelRunner
from hf_tts.engine.backends.local.model_spec import get_input_device, get_unsupported_reason
from hf_tts.engine.backends.local.padded_runner import PaddedModelRunner
from hf_tts.engine.options import EngineOptions


def create_runner(model: PreTrainedModel, options: EngineOptions) -> ModelRunner:
    reason = "executor='rows'" if options.executor == "rows" else get_unsupported_reason(model)
    reason = reason or _get_replaced_attention_reason(model)
    if reason and options.executor == "tree":
        raise ValueError(f"`executor` is 'tree', which may not be exact for this model: {reason}")
    if reason:
        return PaddedModelRunner(model, f"padded cache rows, because {reason}", options.max_packed_bytes)
    device = get_input_device(model)
    if reason := "fused=False" if options.fused is False else get_triton_unavailable_reason(device):
        return create_torch_runner(model, options, reason)
    try:
        return _create_triton_runner(model, options)
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # if the cause is in the model, plain PyTorch raises it again
        return create_torch_runner(model, options, f"a Triton kernel failed: {error!r}")


def _get_replaced_attention_reason(model: PreTrainedModel) -> str | None:
    """A wrapper may call the original modules and not their copies, and those do not use the shared KV cache."""
    for name, module in model.named_modules():
        if has_custom_forward(module) and any(hasattr(each, "layer_idx") for each in module.modules()):
            return f"{name or 'the model'} contains attention and has a replaced forward()"
    return None


def create_torch_runner(model: PreTrainedModel, options: EngineOptions, reason: str) -> ModelRunner:
    return SharedKVModelRunner(model, f"plain PyTorch, because {reason}", options.max_packed_bytes)


def is_triton_error(error: BaseException) -> bool:
    """Whether a kernel failed to compile, or does not fit the device."""
    modules = [
        type(error).__module__,
        *(frame.f_globals.get("__name__", "") for frame, _ in walk_tb(error.__traceback__)),
    ]
    return not isinstance(error, torch.OutOfMemoryError) and any(name.startswith("triton.") for name in modules)


@cache
def get_triton_unavailable_reason(device: torch.device) -> str | None:
    """It launches a kernel, because Triton needs a C compiler and a supported GPU only then."""
    if device.type != "cuda":
        return f"the model is on {device}"
    try:
        from hf_tts.kernels.inputs_triton import expand_segments

        buffer = torch.zeros(4, 16, dtype=torch.int32, device=device)
        sizes = {"num_queries": 0, "segments_offset": 0, "num_segments": 1, "max_length": 1}
        expand_segments(buffer, buffer.double(), buffer, buffer, **sizes)
    except torch.OutOfMemoryError:
        raise
    except Exception as error:
        return f"Triton cannot run: {error!r}"
    return None


def _create_triton_runner(model: PreTrainedModel, options: EngineOptions) -> ModelRunner:
    from hf_tts.engine.backends.local import fused_decoder
    from hf_tts.engine.backends.local.device_probe import DeviceProbe
    from hf_tts.engine.backends.local.triton_runner import TritonModelRunner

    runner, model_copy = TritonModelRunner(model, compile=options.compile), copy_model(model)
    if has_hooks(model_copy) or len({parameter.device for parameter in model.parameters()}) > 1:
        cause = (
            "has forward hooks or a replaced forward()"
            if has_hooks(model_copy)
            else "is offloaded or on several devices"
        )
        runner.description = f"Triton kernels without CUDA graphs, because the model {cause}"
        return runner

    probe = DeviceProbe(model_copy, runner)
    try:
        if reason := probe.find_sampler_mismatch():
            return create_torch_runner(model, options, reason)
    except Exception as error:
        if not is_triton_error(error):  # the sampler has a fallback of its own for these
            raise
    reason = fused_decoder.get_unsupported_reason(model_copy)
    if not reason and probe.dtypes != {model.dtype}:
        reason = "autocast changes its dtype"
    if not reason:
        runner.use_fused_decoder = runner.use_graphs = True
        runner.attach(model_copy)
        if not (reason := probe.find_logits_mismatch(in_graph=True)):
            runner.description = "the fused decoder in CUDA graphs"
            return runner

    runner.use_fused_decoder = runner.use_graphs = False
    runner.attach(model_copy)
    # This first pass compiles the kernels, which synchronizes. A recurrent layer has no state in it to compare.
    if (mismatch := probe.find_logits_mismatch()) and runner.supports_rollback:
        return create_torch_runner(model, options, f"with the Triton attention {mismatch}")
    runner.use_graphs = not performs_device_sync(probe.run_pass)
    runner.description = (
        f"the model's own modules and Triton kernels in CUDA graphs. The fused decoder is not used: {reason}"
        if runner.use_graphs
        else "Triton kernels without CUDA graphs, because forward() performs a device-to-host synchronization"
    )
    return runner
