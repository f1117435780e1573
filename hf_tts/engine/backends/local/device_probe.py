"""Checks the Triton path against plain PyTorch on one short step, on the device that will run it."""

from typing import Any

import numpy as np
import torch
from transformers import PreTrainedModel

from hf_tts.engine.backends.local.cuda_graphs import CUDAGraphRunner
from hf_tts.engine.backends.local.kv_cache import KVCache
from hf_tts.engine.backends.local.model_forward import run_forward, set_tree_attention
from hf_tts.engine.backends.local.model_runner import TorchAttention
from hf_tts.engine.backends.local.model_spec import get_input_device, get_max_model_len
from hf_tts.engine.backends.local.triton_runner import TritonModelRunner
from hf_tts.kernels import sampling, sampling_triton
from hf_tts.kernels.attention import AttentionMetadata

_NUM_TOKENS = 16
_MAX_RELATIVE_ERRORS = {torch.bfloat16: 0.08, torch.float16: 0.02}  # of the logits. A wrong formula gives far more
_MAX_FLOAT32_ERROR = 0.02  # which allows TF32


class DeviceProbe:
    """Creating it runs the model's own modules with PyTorch's attention, and gives `runner` the cache's shapes."""

    def __init__(self, model_copy: PreTrainedModel, runner: TritonModelRunner) -> None:
        self._runner, device = runner, get_input_device(model_copy)
        indices = np.arange(_NUM_TOKENS)
        token_ids = (indices * 97 + 300) % model_copy.get_input_embeddings().num_embeddings
        metadata = _build_metadata(indices, get_max_model_len(model_copy))
        self._token_ids = torch.tensor(token_ids, dtype=torch.int32, device=device)
        self._metadata = AttentionMetadata(*(torch.from_numpy(part).to(device) for part in metadata))

        cache = KVCache(model_copy.config.get_text_config().num_hidden_layers, 1, 0)
        for each in (cache, runner.kv_cache):
            each.reserve(_NUM_TOKENS + 1, _NUM_TOKENS + 1)
        set_tree_attention(model_copy)
        attention = TorchAttention(cache, metadata, exclusive=False)
        self._expected = run_forward(model_copy, self._token_ids, self._metadata.queries[1], attention)
        self._logits = torch.empty_like(self._expected)
        self.dtypes: set[Any] = {spec.dtype for spec in cache.specs.values()}
        runner.configure(cache.specs, self._expected)

    def run_pass(self) -> None:
        self._runner.run_pass(self._token_ids, self._metadata, _NUM_TOKENS, self._logits)

    def find_logits_mismatch(self, *, in_graph: bool = False) -> str | None:
        """The median over the tokens counts, because rounding can send one token to other experts."""
        if in_graph:
            graph_runner = CUDAGraphRunner()
            graph_runner.run("probe", self.run_pass)
            self._logits.zero_()
            graph_runner.run("probe", self.run_pass)
        else:
            self.run_pass()
        expected = self._expected.float()
        error = float(((self._logits.float() - expected).norm(dim=1) / expected.norm(dim=1)).quantile(0.5))
        if error <= max(_MAX_RELATIVE_ERRORS.get(dtype, _MAX_FLOAT32_ERROR) for dtype in self.dtypes):
            return None
        return f"its logits differ from those of the model's own modules by a relative {error:.3f}"

    def find_sampler_mismatch(self) -> str | None:
        logits = self._expected
        banned = torch.zeros(1, logits.shape[1], dtype=torch.bool, device=logits.device)
        metadata = np.array([(row, 0, row % 2, 5, 0.9, 0, 0.37) for row in range(_NUM_TOKENS)])
        actual, expected = (
            module.sample_tokens(logits, logits, banned, metadata).cpu() for module in (sampling_triton, sampling)
        )
        num_equal = int(torch.isclose(actual, expected, atol=1e-3, equal_nan=True).all(1).sum())
        # Rounding can move a token across the top-p threshold.
        return None if num_equal >= _NUM_TOKENS - 2 else "the Triton sampler differs from PyTorch's"


def _build_metadata(indices: np.ndarray, max_model_len: int) -> AttentionMetadata:
    """One sequence, at positions far enough apart to exercise RoPE and sliding windows."""
    positions = np.geomspace(1, max_model_len - len(indices), len(indices)).astype(int) + indices - 1
    queries = [indices + 1, positions, indices]
    columns = [indices + 1, positions, indices * 0, indices * 0 + len(indices)]
    parts = queries, [[0, len(indices), 0, len(indices)]], columns
    return AttentionMetadata(*(np.array(part, np.int32) for part in parts))
