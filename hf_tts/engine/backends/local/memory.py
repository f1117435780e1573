"""How much memory the KV cache and the recurrent states may use."""

import os
from collections import Counter
from contextlib import suppress
from pathlib import Path

import psutil
import torch
from transformers import PreTrainedModel

from hf_tts.engine.backends.local.layer_specs import count_kv_elements, get_recurrent_modules, get_state_specs
from hf_tts.engine.backends.local.model_spec import get_input_device

MEMORY_UTILIZATION = 0.7
RECURRENT_STATE_SHARE = 0.5  # of that, for a hybrid model
_CGROUP_ROOT = Path("/sys/fs/cgroup")
# The limit, the usage, and the statistic that counts reclaimable page cache: for cgroup v2, then v1.
_CGROUP_FILES = (
    ("memory.max", "memory.current", "memory.stat", ("active_file", "inactive_file")),
    ("memory/memory.limit_in_bytes", "memory/memory.usage_in_bytes", "memory/memory.stat", ("total_cache",)),
)


def get_max_kv_tokens(model: PreTrainedModel) -> int:
    """How many tokens' keys and values fit in the free memory, beside any recurrent states."""
    bytes_per_token = max(1, count_kv_elements(model.config.get_text_config())) * model.dtype.itemsize
    share = 1 - RECURRENT_STATE_SHARE if get_recurrent_modules(model) else 1
    return int(share * get_cache_bytes(model) / bytes_per_token)


def get_max_num_states(model: PreTrainedModel) -> int:
    """How many sequences' recurrent states fit in their share of the free memory."""
    bytes_per_state = sum(spec.num_bytes for spec in get_state_specs(model, get_input_device(model)))
    return int(RECURRENT_STATE_SHARE * get_cache_bytes(model) / bytes_per_state)


def get_cache_bytes(model: PreTrainedModel) -> float:
    """The memory for everything that sequences keep, where each device has its share of the layers."""
    sizes: Counter[torch.device] = Counter()
    input_device = get_input_device(model)
    for parameter in model.parameters():
        sizes[input_device if parameter.is_meta else parameter.device] += parameter.numel()
    free_bytes = min(get_free_bytes(device) * sizes.total() / size for device, size in sizes.items() if size)
    return MEMORY_UTILIZATION * free_bytes


def get_free_bytes(device: torch.device) -> int:
    """On a CPU, this process's share of what both the host and its container have free."""
    if device.type == "cuda":
        cached_bytes = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + cached_bytes
    free_bytes = psutil.virtual_memory().available
    for *names, cache_keys in _CGROUP_FILES:
        with suppress(OSError, ValueError):  # no such cgroup, or a limit of "max"
            limit, usage, stats = ((_CGROUP_ROOT / name).read_text() for name in names)
            cached_bytes = sum(int(size) for key, size in map(str.split, stats.splitlines()) if key in cache_keys)
            free_bytes = min(free_bytes, int(limit) - int(usage) + cached_bytes)
    return max(0, free_bytes) // int(os.environ.get("LOCAL_WORLD_SIZE", 1))
