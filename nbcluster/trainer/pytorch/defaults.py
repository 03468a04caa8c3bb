"""PyTorch's global settings, as they were before any cell."""

from typing import Any

import torch

from nbcluster.shipping.kinds import torch as torch_kinds


class Defaults:
    def __init__(self) -> None:
        self._settings = torch_kinds.settings()

    def restore(self, device: Any) -> None:
        """The notebook owns the state, and sends what it has."""
        torch_kinds.apply_settings(self._settings)
        torch.set_grad_enabled(True)
        torch.set_default_device(None)
        torch.autograd.set_detect_anomaly(False)
        # What was compiled for an earlier cell's classes would only fill the cache.
        torch.compiler.reset()
        if device.type == "cuda":
            torch.cuda.set_device(device)
            torch.cuda.empty_cache()
