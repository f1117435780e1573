"""The Triton kernels of `mock_gpu`: their reference implementations behind the same signatures, or the interpreter."""

import importlib
import sys
from contextlib import ExitStack, contextmanager
from functools import partial
from unittest.mock import patch

import torch
from torch.nn.functional import linear, silu

from hf_tts.engine.backends.local import cuda_graphs, runner_selection
from hf_tts.kernels import inputs, recurrent, reference, sampling
from tests.mock_cuda_graph import get_capturing_graph, view_memory


class ReferenceKernels:
    def __init__(self, gpu):
        self._gpu = gpu

    def _get_cache(self, descriptor, num_kv_heads, dtype):
        *addresses, num_slots = descriptor.tolist()
        storages = [self._gpu.storages_by_address.get(address) for address in addresses]
        assert None not in storages, "the cache descriptor points to freed memory"
        caches = [view_memory(s.data_ptr(), s.nbytes(), dtype).view(num_kv_heads, num_slots, -1) for s in storages]
        if graph := get_capturing_graph():
            graph.restore_after_capture(*caches)
        return caches

    def store_kv(self, key, value, cache_descriptor, slots):
        for cache, rows in zip(self._get_cache(cache_descriptor, key.shape[1], value.dtype), (key, value)):
            cache[:, slots] = rows.transpose(0, 1)

    def attend(self, query, descriptor, metadata, max_group_size, *, num_kv_heads, output=None, **options):
        options = {name: value for name, value in options.items() if name not in ("value_dim", "pdl")}
        queries, groups, columns = metadata
        assert groups[:, 1].max() <= max_group_size
        num_queries = groups[:, 1].sum()
        assert torch.equal(columns[:2, queries[2, :num_queries]], queries[:2, :num_queries])
        assert not queries[0, num_queries:].any()
        keys, values = self._get_cache(descriptor, num_kv_heads, query.dtype)
        metadata = metadata._replace(groups=groups[groups[:, 1] > 0])
        result = reference.attend_reference(query, keys, values, metadata, **options).to(query.dtype)
        return result if output is None else output.copy_(result)

    def expand_segments(
        self, packed, sampler_output, slot_table, columns, *, num_queries, segments_offset, num_segments, max_length
    ):
        packed, segment_size = packed.view(-1).numpy(), len(inputs.Segment._fields)
        new_slots_offset = segments_offset + (num_segments + 1) * segment_size
        segments = packed[segments_offset:new_slots_offset].reshape(-1, segment_size)
        assert inputs.Segment(*segments.T).end.max() <= max_length
        token_ids, queries = packed[:num_queries], packed[num_queries : 4 * num_queries].reshape(3, num_queries)
        inputs.expand_segments(segments, packed[new_slots_offset:], slot_table.numpy(), queries, columns.numpy())
        token_ids[token_ids < 0] = sampler_output.numpy()[-1 - token_ids[token_ids < 0], 0].clip(min=0)

    def sample_tokens(self, logits, scores, banned, metadata):
        return sampling.sample_tokens(logits, scores, banned, metadata)

    def add_rms_norm(self, partials, residual, weight, eps, *, pdl=False):
        partials = torch.zeros_like(residual)[None] if partials is None else partials
        hidden, normalized = reference.add_rms_norm_reference(partials, residual, weight, eps)
        residual.copy_(hidden)
        return normalized.to(residual.dtype)

    def apply_rope_and_cache(self, partials, cos, sin, slots, descriptor, *, biases=(), pdl=False, **options):
        biases = [bias for bias in biases if bias is not None]
        heads = reference.apply_rope_reference(partials, cos, sin, biases=biases, **options)
        query, key, value = (tensor.to(cos.dtype).contiguous() for tensor in heads)
        self.store_kv(key, value, descriptor, slots)
        return query

    def apply_linear(self, x, weights, **options):
        return linear(x.float(), torch.cat(weights).float())[None]

    def apply_gated_linear(self, x, gate_weight, up_weight, **options):
        return (silu(self.apply_linear(x, [gate_weight])) * self.apply_linear(x, [up_weight]))[0].to(x.dtype)

    def apply_grouped_linear(self, x, weights, offsets):
        return torch.cat([rows @ weight for rows, weight in zip(x.split(offsets.diff().tolist()), weights)])

    def _get_state_rows(self, addresses, shape, dtype):
        """A padding row gets a temporary state of zeros."""

        def view_state(address):
            zeros = torch.zeros(shape, dtype=dtype)
            assert not address or address in self._gpu.storages_by_address, "a state's address points to freed memory"
            state = view_memory(address, zeros.nbytes, dtype).view(shape) if address else zeros
            if graph := get_capturing_graph():
                graph.restore_after_capture(state)
            return state

        return recurrent.StateRows(*([view_state(address) for address in column] for column in addresses.T.tolist()))

    def copy_rows(self, addresses, states, *, is_scatter):
        rows = self._get_state_rows(addresses, states.shape[1:], states.dtype)
        rows.scatter(states) if is_scatter else states.copy_(rows.gather())

    def apply_delta_rule(self, addresses, query, key, value, decay, beta):
        rows = self._get_state_rows(addresses, (*key.shape[1:], value.shape[2]), torch.float32)
        return rows.apply_delta_rule(query, key, value, decay, beta)


KERNELS_BY_MODULE = {
    "experts_triton": ("apply_grouped_linear",),
    "recurrent_triton": ("copy_rows", "apply_delta_rule"),
    "attention_triton": ("attend", "store_kv"),
    "inputs_triton": ("expand_segments",),
    "sampling_triton": ("sample_tokens",),
    "layers_triton": ("add_rms_norm", "apply_rope_and_cache"),
    "linear_triton": ("apply_linear", "apply_gated_linear"),
}


@contextmanager
def patch_kernels(gpu, *, interpret):
    """Replace each kernel's launcher in its own module, and in the modules of the engine that import it."""
    importlib.import_module("hf_tts.engine.backends.local.triton_runner")
    callers = [module for name, module in sys.modules.items() if name.startswith("hf_tts.engine.backends.local.")]
    with ExitStack() as stack:
        for module_name, names in KERNELS_BY_MODULE.items():
            source = importlib.import_module(f"hf_tts.kernels.{module_name}")
            for name in names:
                original = getattr(source, name)
                launch = partial(gpu.launch_kernel, original if interpret else getattr(ReferenceKernels(gpu), name))
                for module in [module for module in (*callers, source) if getattr(module, name, None) is original]:
                    stack.enter_context(patch.object(module, name, launch))
        for cached_function in (runner_selection.get_triton_unavailable_reason, cuda_graphs._get_capture_resources):
            stack.callback(cached_function.cache_clear)
        yield
