"""Runs a hybrid's recurrent modules on a flat row of tokens, with a state for each sequence."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np
import torch
from transformers import PreTrainedModel

from hf_tts.engine.backends.local.gated_delta_net import decode_gated_delta_net, supports_in_place_decode
from hf_tts.engine.backends.local.layer_specs import TensorSpec, get_recurrent_modules
from hf_tts.engine.backends.local.model_copy import has_hub_kernel
from hf_tts.kernels.recurrent import StateRows
from hf_tts.kernels.transfer import async_tensor_h2d

_MAX_STATIC_ROWS = 1024  # at least the largest pass in a CUDA graph


class RecurrentState:
    """All recurrent layers' state after a sequence's first `num_computed_tokens`. Forks share it until one advances."""

    def __init__(self, tensors: list[torch.Tensor]) -> None:
        self.tensors, self.num_computed_tokens = tensors, 0
        self.logits: torch.Tensor | None = None  # of its last token, which cannot be computed a second time
        self.is_checkpoint = False  # kept for other sequences that branch off here, so never updated in place
        self.checkpoint: RecurrentState | None = None  # the latest one on the path to it

    @cached_property
    def addresses(self) -> np.ndarray:
        return np.array([tensor.data_ptr() for tensor in self.tensors], np.int64)


class StateUpdate(NamedTuple):
    source: RecurrentState
    destination: RecurrentState  # `source` itself if no other sequence has it
    num_tokens: int


class _PrefillBatch(NamedTuple):
    updates: list[StateUpdate]
    indices: torch.Tensor  # (updates, width): into the flat row
    mask: torch.Tensor | None  # 0 for left padding


class RecurrentLayers:
    """With `use_triton`, a decode pass finds its states in a static table of addresses, as a CUDA graph requires."""

    def __init__(self, specs: list[TensorSpec], *, use_triton: bool) -> None:
        self._specs, self._device = specs, specs[0].device
        self._decode_updates: list[StateUpdate] = []
        self._prefill_batches: list[_PrefillBatch] = []
        self._addresses: torch.Tensor | None = None
        if use_triton and len({spec.device for spec in specs}) == 1:
            self._addresses = torch.zeros(_MAX_STATIC_ROWS, len(specs), 2, dtype=torch.int64, device=self._device)

    def attach(self, model_copy: PreTrainedModel) -> None:
        for index, module in enumerate(get_recurrent_modules(model_copy)):
            if has_hub_kernel(module):  # it may use more of a cache than `_ModuleCache` has
                del vars(module)["forward"]
            is_in_place = supports_in_place_decode(module) and (
                self._device.type == "cpu" or self._addresses is not None
            )
            decode = partial(decode_gated_delta_net, module) if is_in_place else partial(_run_module, module.forward)
            vars(module)["forward"] = partial(self._forward, 2 * index, decode, module.forward)

    def create_state(self, *, is_initial: bool) -> RecurrentState:
        """The state before any token, or an uninitialized one."""
        create = torch.zeros if is_initial else torch.empty
        return RecurrentState([create(spec.shape, dtype=spec.dtype, device=spec.device) for spec in self._specs])

    @contextmanager
    def prepare_decode(self, updates: list[StateUpdate]) -> Iterator[None]:
        """The forward pass inside has one token for each update, and may end with padding."""
        static_addresses, self._decode_updates = self._addresses, updates
        if static_addresses is not None:
            table = np.array([(source.addresses, destination.addresses) for source, destination, _ in updates])
            addresses = async_tensor_h2d(np.ascontiguousarray(table.swapaxes(1, 2)), self._device)
            if len(updates) <= _MAX_STATIC_ROWS:
                static_addresses[: len(updates)] = addresses
            else:
                self._addresses = addresses
        try:
            yield
        finally:
            self._addresses, self._decode_updates = static_addresses, []
            if static_addresses is not None:
                static_addresses[: len(updates)].zero_()

    @contextmanager
    def prepare_prefill(self, updates: list[StateUpdate]) -> Iterator[None]:
        """Updates of equal length share a call. So do similar lengths from the initial state, with left padding."""
        groups: dict[tuple[bool, int], list[int]] = {}
        for index, (source, _, length) in enumerate(updates):
            key = (False, length) if source.num_computed_tokens else (True, length.bit_length())
            groups.setdefault(key, []).append(index)
        lengths = np.array([update.num_tokens for update in updates])
        for rows in groups.values():
            offsets = np.arange(-lengths[rows].max(), 0)
            positions, is_token = lengths.cumsum()[rows, None] + offsets, offsets >= -lengths[rows, None]
            indices = async_tensor_h2d(np.where(is_token, positions, lengths.sum()), self._device)
            mask = None if is_token.all() else async_tensor_h2d(is_token, self._device)
            self._prefill_batches.append(_PrefillBatch([updates[row] for row in rows], indices, mask))
        try:
            yield
        finally:
            self._prefill_batches = []

    def _forward(
        self, index: int, decode: Callable[..., torch.Tensor], forward: Any, hidden_states: torch.Tensor, **_: Any
    ) -> torch.Tensor:
        """`index` is that of the module's first tensor in a state."""
        if not self._prefill_batches:
            rows = (self._get_decode_rows(index + offset, hidden_states.shape[1]) for offset in range(2))
            return decode(hidden_states[0, :, None], *rows).transpose(0, 1)
        flat_row = torch.nn.functional.pad(hidden_states[0], (0, 0, 0, 1))  # padding reads and writes the extra token
        output = torch.empty_like(flat_row)
        for updates, indices, mask in self._prefill_batches:
            indices, mask = indices.to(flat_row.device), None if mask is None else mask.to(flat_row.device)
            rows = (_get_state_rows(updates, index + offset) for offset in range(2))
            output[indices] = _run_module(forward, flat_row[indices], *rows, mask=mask).to(output)
        return output[None, :-1]

    def _get_decode_rows(self, index: int, num_rows: int) -> Any:
        if self._addresses is None:
            return _get_state_rows(self._decode_updates, index)
        from hf_tts.kernels.recurrent_triton import AddressedStateRows

        return AddressedStateRows(self._addresses[:num_rows, index], self._specs[index].shape, self._specs[index].dtype)


def _get_state_rows(updates: list[StateUpdate], index: int) -> StateRows:
    sources = [update.source.tensors[index] for update in updates]
    destinations = [update.destination.tensors[index] for update in updates]
    return StateRows(sources, destinations)


def _run_module(
    forward: Any, hidden_states: torch.Tensor, conv_rows: Any, matrix_rows: Any, *, mask: torch.Tensor | None = None
) -> torch.Tensor:
    cache = _ModuleCache(conv_rows.gather(), matrix_rows.gather())
    output = forward(hidden_states, cache, mask)
    conv_rows.scatter(cache.conv_states[0])
    matrix_rows.scatter(cache.recurrent_states[0])
    return output


class _ModuleCache:
    """What a recurrent module uses of transformers' `Cache` and its layer. Creating those synchronizes the device."""

    record_past = False

    def __init__(self, conv_state: torch.Tensor, recurrent_state: torch.Tensor) -> None:
        self.conv_states, self.recurrent_states = [conv_state], [recurrent_state]

    @property
    def layers(self) -> "_ModuleCache":
        return self

    def __getitem__(self, layer_idx: int) -> "_ModuleCache":
        return self

    def has_previous_state(self, *args: Any, **kwargs: Any) -> bool:
        return True

    def is_recording_past(self, layer_idx: int) -> bool:
        return False

    def get_recurrent_states_to_keep(self, layer_idx: int) -> int:
        return 0

    def increase_count(self, layer_idx: int, state_idx: int) -> None:
        """`RecurrentState` counts the tokens."""

    def get_conv_state(self, layer_idx: int, state_idx: int = 0) -> torch.Tensor:
        return self.conv_states[0]

    def get_recurrent_state(self, layer_idx: int, state_idx: int = 0) -> torch.Tensor:
        return self.recurrent_states[0]

    def update_conv_state(self, inputs: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
        inputs = torch.cat([self.conv_states[0].to(inputs.dtype), inputs], dim=-1)
        self.conv_states[0] = inputs[..., -self.conv_states[0].shape[-1] :]
        return inputs

    def update_recurrent_state(self, state: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
        self.recurrent_states[0] = state
        return state
