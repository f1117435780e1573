"""Reads and writes recurrent states, in PyTorch. `recurrent_triton` does the same through a table of addresses."""

import torch


class StateRows:
    """One state tensor of each sequence in a pass. A destination is either its own source, or no row's source."""

    def __init__(self, sources: list[torch.Tensor], destinations: list[torch.Tensor]) -> None:
        self._sources, self._destinations = sources, destinations

    def gather(self) -> torch.Tensor:
        return torch.stack(self._sources)

    def scatter(self, states: torch.Tensor) -> None:
        torch._foreach_copy_(self._destinations, states.unbind())

    def apply_delta_rule(
        self, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, decay: torch.Tensor, beta: torch.Tensor
    ) -> torch.Tensor:
        """Advance each `(heads, key_dim, value_dim)` state S by one token of the gated delta rule, in float32.

        S becomes `decay * S + outer(key, beta * (value - key @ (decay * S)))`, and the result is `query @ S`.
        `query`, `key` and `value` are `(rows, heads, dim)`, and `decay` and `beta` are `(rows, heads)`. One row is
        updated at a time, so that its state stays in the CPU's cache.
        """
        query, key, value = query[:, :, None], key[:, :, None], value[:, :, None]
        decay, beta, outputs = decay[..., None, None], beta[..., None, None], []
        for row, (source, state) in enumerate(zip(self._sources, self._destinations)):
            torch.mul(source, decay[row], out=state)
            state.addcmul_(key[row].mT, beta[row] * (value[row] - torch.bmm(key[row], state)))
            outputs.append(torch.bmm(query[row], state))
        return torch.stack(outputs)[:, :, 0]
