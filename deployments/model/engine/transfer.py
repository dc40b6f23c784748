"""From the host to the device."""

from typing import Any

import torch
from torch import Tensor


def to_device(values: Any, device: torch.device) -> Tensor:
    """Without waiting for the device's earlier work, as `torch.tensor(values, device=device)` would."""
    return torch.as_tensor(values).to(device, non_blocking=True)
