"""Host-to-device copies that do not synchronize."""

import numpy as np
import torch


def async_tensor_h2d(array: np.ndarray, device: torch.device) -> torch.Tensor:
    """Copy `array` to `device`. On the CPU, the result shares its memory."""
    tensor = torch.from_numpy(array)
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor.to(device)
