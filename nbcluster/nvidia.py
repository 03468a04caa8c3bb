"""What can be told of this machine's NVIDIA cards with no driver and no framework."""

import contextlib
import os
from pathlib import Path

PCI_DEVICES = Path("/sys/bus/pci/devices")
# What people write in CUDA_VISIBLE_DEVICES to mean no GPU, and what Slurm writes.
NONE_ON_PURPOSE = ("", "-1", "NoDevFiles")


def is_expected() -> bool:
    """Whether a GPU is named or plugged in, so that its absence from CUDA is a fault."""
    if (chosen := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
        return chosen.strip() not in NONE_ON_PURPOSE
    return any(map(_is_card, PCI_DEVICES.glob("*")))


def _is_card(device: Path) -> bool:
    with contextlib.suppress(OSError):
        vendor, kind = ((device / name).read_text().strip() for name in ("vendor", "class"))
        return vendor == "0x10de" and kind.startswith("0x03")
    return False
