"""The keys and values of every live token, each in one slot."""

from typing import NamedTuple

import torch


class LayerSpec(NamedTuple):
    num_kv_heads: int
    key_dim: int
    value_dim: int
    dtype: torch.dtype
    device: torch.device


class KVCache:
    """Tensors of shape `(kv_heads, slots, dim)` that grow on demand, by `growth_factor` and `min_growth_slots`.

    The Triton kernels find a layer's tensors through its descriptor, whose own address never changes. So CUDA graphs
    stay valid when the cache grows, and when it is freed between calls.
    """

    def __init__(self, num_layers: int, growth_factor: float, min_growth_slots: int) -> None:
        self.num_slots = 0
        self.layers: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}
        self.descriptors: dict[torch.device, torch.Tensor] = {}  # (layers, 3): key address, value address, num_slots
        self.specs: dict[int, LayerSpec] = {}
        self._num_layers, self._growth_factor, self._min_growth_slots = num_layers, growth_factor, min_growth_slots

    def add_layers(self, specs: dict[int, LayerSpec]) -> None:
        self.specs |= specs
        for index, spec in specs.items():
            self.layers[index] = self._allocate(spec, self.num_slots)
        self._update_descriptors()

    def get_layer(self, index: int, key: torch.Tensor, value: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """A layer's tensors. The first call creates them to match `key` and `value`, `(tokens, kv_heads, dim)`."""
        if index not in self.layers:
            self.add_layers({index: LayerSpec(*key.shape[1:], value.shape[2], value.dtype, value.device)})  # type: ignore[call-arg,arg-type]
        return self.layers[index]

    def store(self, index: int, slots: torch.Tensor, key: torch.Tensor, value: torch.Tensor) -> None:
        """Write each token's `key` and `value` to its slot of layer `index`."""
        for cache, rows in zip(self.get_layer(index, key, value), (key, value)):
            cache.index_copy_(1, slots, rows.transpose(0, 1))

    def reserve(self, num_slots: int, max_slots: int) -> None:
        """Grow to at least `num_slots`, one layer at a time so that no second cache exists."""
        if num_slots <= self.num_slots:
            return
        num_slots = max(num_slots, int(min(num_slots * self._growth_factor + self._min_growth_slots, max_slots)))
        try:
            for index, spec in self.specs.items():
                grown = self._allocate(spec, num_slots)
                for new, old in zip(grown, self.layers.get(index, ())):
                    new[:, : old.shape[1]] = old
                self.layers[index] = grown
        except BaseException:
            self.release()  # the layers now differ in size
            raise
        self.num_slots = num_slots
        self._update_descriptors()

    def release(self) -> None:
        self.num_slots, self.layers = 0, {}

    @staticmethod
    def _allocate(spec: LayerSpec, num_slots: int) -> tuple[torch.Tensor, torch.Tensor]:
        keys, values = (
            torch.zeros(spec.num_kv_heads, num_slots, dim, dtype=spec.dtype, device=spec.device)
            for dim in (spec.key_dim, spec.value_dim)
        )
        return keys, values

    def _update_descriptors(self) -> None:
        rows = [[0, 0, 0]] * self._num_layers
        for index, (keys, values) in self.layers.items():
            rows[index] = [keys.data_ptr(), values.data_ptr(), self.num_slots]
        for device in {spec.device for spec in self.specs.values()}:
            table = torch.tensor(rows, dtype=torch.int64, device=device)
            self.descriptors.setdefault(device, table).copy_(table)
