"""Owns a model's runner: builds it, notices when the model has changed, and keeps it between calls."""

import logging
import warnings
from contextlib import ExitStack

import torch
from transformers import PreTrainedModel

from hf_tts.engine.backends.local.model_copy import copy_model, get_structure_fingerprint
from hf_tts.engine.backends.local.model_runner import ModelRunner
from hf_tts.engine.backends.local.model_spec import get_input_device
from hf_tts.engine.backends.local.runner_selection import create_runner, create_torch_runner
from hf_tts.engine.options import EngineOptions

logger = logging.getLogger("hf_tts.engine")


class ModelWorker:
    """Between `detach` and `attach` it holds CUDA graphs and prepacked weights, but not the model."""

    runner: ModelRunner
    device: torch.device

    def __init__(self) -> None:
        self._fingerprint: object = None
        self._use_inference_mode = True

    def attach(self, model: PreTrainedModel, options: EngineOptions) -> bool:
        """Prepare to run the model as it is now. Returns whether the runner had to be built."""
        runner_options = options.executor, options.fused, options.compile, options.max_packed_bytes
        fingerprint = runner_options, get_structure_fingerprint(model)
        if is_new := fingerprint != self._fingerprint:
            self._fingerprint, self.device = None, get_input_device(model)
            vars(self).pop("runner", None)  # frees its graphs before others are captured
            # Inference mode makes every operation cheaper, but training cannot use the tensors that it creates: a
            # quantizer's repacked weights, or autocast's cached copies.
            is_quantized = getattr(model, "is_quantized", False)
            self._use_inference_mode = not is_quantized and not torch.is_autocast_enabled(self.device.type)
        with self.enter_context():
            if is_new:
                self.runner, self._fingerprint = create_runner(model, options), fingerprint
                is_fallback = self.device.type == "cuda" and options.fused is None and self.runner.shares_kv
                level = logging.WARNING if is_fallback and not self.runner.uses_triton else logging.INFO
                logger.log(level, "%s runs on %s.", type(model).__name__, self.runner.description)
            self.runner.attach(copy_model(model))
        if options.fused and not self.runner.uses_triton:
            warnings.warn(f"`fused=True` has no effect: the model runs on {self.runner.description}", stacklevel=2)
        if options.overlap and not self.runner.supports_rollback:
            warnings.warn(f"`overlap=True` has no effect: the model runs on {self.runner.description}", stacklevel=2)
        return is_new

    def detach(self) -> None:
        self.runner.detach()

    def disable_triton(self, model: PreTrainedModel, options: EngineOptions, error: Exception) -> None:
        self.runner = create_torch_runner(model, options, f"a Triton kernel failed: {error}")
        self.runner.attach(copy_model(model))
        logger.warning("%s runs on %s.", type(model).__name__, self.runner.description)

    def enter_context(self) -> ExitStack:
        """The same modes at every step, whatever the caller's are, so that the runner's tensors stay writable."""
        stack = ExitStack()
        stack.enter_context(torch.inference_mode(self._use_inference_mode))
        if not self._use_inference_mode:
            stack.enter_context(torch.no_grad())
        if self.device.type == "cuda":
            stack.enter_context(torch.cuda.device(self.device.index))
        return stack
