"""Finding this machine's accelerators without loading a framework."""

import math
import os
import re
import subprocess
import threading
from dataclasses import dataclass, field
from pathlib import Path

SMI_SECONDS = 10.0
# nvidia-smi's exit codes for "no devices were found" and "the driver is not loaded".
_SMI_FOUND_NONE = (6, 9)
_SMI_LINE = re.compile(r"\s*(?:GPU \d+:|MIG )\s*(?P<model>.*?)\s*\(UUID: (?P<uuid>[^)\s]+)\)")
_UUID_KINDS = ("GPU-", "MIG-")

PCI_DEVICES = Path("/sys/bus/pci/devices")
GOOGLE = 0x1AE0
# Google's virtual disks and network cards have the same vendor, so the chips are named.
TPU_CHIPS = {0x27, 0x56, 0x5E, 0x62, 0x63, 0x6F, 0x76, 0x7C, 0x83}
# A launcher sets it, since only an Indexed Job's Pods are told of their slice.
TPU_HOSTS_VARIABLE = "NBCLUSTER_TPU_HOSTS"


@dataclass
class _Card:
    model: str
    uuid: str
    mig_instances: list[str] = field(default_factory=list)


def visible_gpus() -> list[str]:
    """The GPUs that a child may use, as entries for CUDA_VISIBLE_DEVICES.

    They are whole UUIDs wherever nvidia-smi can tell, because Slurm and containers number each
    job's GPUs from 0. Where it cannot, the variable's own valid entries are trusted.
    """
    chosen = os.environ.get("CUDA_VISIBLE_DEVICES")
    entries = None if chosen is None else _valid_entries(chosen)
    if entries == []:
        return []
    cards = _list_cards()
    if cards is None:
        return _unless_repeated(entries or [])
    if entries is None:
        gpus = [card.uuid for card in cards]
    else:
        gpus = _unless_repeated(_look_up(entries, cards))
    # CUDA offers a split card only as its instances, and then hides the whole cards.
    split = {card.uuid: card.mig_instances for card in cards if card.mig_instances}
    gpus = list(dict.fromkeys(part for gpu in gpus for part in split.get(gpu, [gpu])))
    return [gpu for gpu in gpus if _is_mig(gpu)] or gpus


def _valid_entries(text: str) -> list[str]:
    """CUDA reads indices or UUIDs, never both, and stops at the first entry that is neither."""
    entries = [entry.strip() for entry in text.split(",")]
    by_uuid = entries[0].startswith(_UUID_KINDS)
    valid = []
    for entry in entries:
        if by_uuid and entry.startswith(_UUID_KINDS):
            valid.append(entry)
        # As with C's strtoul, whatever follows the digits is ignored.
        elif not by_uuid and (index := re.match(r"\+?0*([0-9]{1,9})", entry)):
            valid.append(index[1])
        else:
            break
    return valid


def _unless_repeated(gpus: list[str]) -> list[str]:
    """CUDA shows no device at all if one is named twice."""
    return gpus if len(set(gpus)) == len(gpus) else []


def _look_up(entries: list[str], cards: list[_Card]) -> list[str]:
    uuids = [uuid for card in cards for uuid in (card.uuid, *card.mig_instances)]
    # nvidia-smi counts in bus order, CUDA by default from the fastest: alike if the cards are.
    same_order = (
        os.environ.get("CUDA_DEVICE_ORDER") == "PCI_BUS_ID"
        or len({card.model for card in cards}) == 1
    )
    found = []
    for entry in entries:
        if entry.isdigit():
            matches = [
                card.uuid if same_order else entry for card in cards[int(entry) : int(entry) + 1]
            ]
        else:
            matches = [uuid for uuid in uuids if uuid.lower().startswith(entry.lower())]
            # The older spelling, MIG-GPU-<uuid>/<instance>/<instance>, which CUDA still takes.
            if not matches and any(entry.startswith(f"MIG-{card.uuid}/") for card in cards):
                matches = [entry]
        if len(matches) != 1:
            break
        found += matches
    return found


def gpu_memory() -> dict[str, tuple[int, int]]:
    """By UUID: the MiB in use and in all, for those cards that tell."""
    _, table = _smi("--query-gpu=uuid,memory.used,memory.total", "--format=csv,noheader,nounits")
    rows = re.findall(r"^(\S+), (\d+), (\d+)$", table, re.MULTILINE)
    return {uuid: (int(used), int(total)) for uuid, used, total in rows}


def _smi(*arguments: str) -> tuple[int | None, str]:
    """Its exit code, or None if it is missing or stuck, and its output."""
    try:
        smi = subprocess.Popen(
            ["nvidia-smi", *arguments],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            text=True,
            errors="replace",
        )
    except OSError:
        return None, ""
    try:
        listing, _ = smi.communicate(timeout=SMI_SECONDS)
    except subprocess.TimeoutExpired:
        smi.kill()
        # A process that is stuck inside the driver outlives the signal, so do not wait for it.
        threading.Thread(target=smi.communicate, daemon=True).start()
        return None, ""
    return smi.returncode, listing


def _list_cards() -> list[_Card] | None:
    """None means that nvidia-smi cannot tell: it is missing, failing or stuck."""
    code, listing = _smi("-L")
    if code != 0:
        return [] if code in _SMI_FOUND_NONE else None
    cards: list[_Card] = []
    for line in filter(None, map(_SMI_LINE.match, listing.splitlines())):
        if not _is_mig(line["uuid"]):
            cards.append(_Card(line["model"], line["uuid"]))
        elif cards:
            cards[-1].mig_instances.append(line["uuid"])
    return cards


def _is_mig(gpu: str) -> bool:
    return gpu.startswith("MIG-")


def has_tpu() -> bool:
    """Whether a TPU chip is on this machine's PCI bus. It asks no metadata server."""
    return any(map(_is_tpu, PCI_DEVICES.glob("*")))


def tpu_hosts() -> int | None:
    """How many hosts this machine's slice has. 0 if only the metadata server could tell, and None
    if there is no TPU for JAX."""
    if not has_tpu() or "tpu" not in (os.environ.get("JAX_PLATFORMS") or "tpu").split(","):
        return None
    for name in (TPU_HOSTS_VARIABLE, "TPU_PROCESS_BOUNDS", "TPU_HOST_BOUNDS"):
        if re.fullmatch(r"\d{1,4}(,\d{1,4})*", bounds := os.environ.get(name, "")):
            return math.prod(map(int, bounds.split(",")))
    return len(re.findall(r"[^,\s]+", os.environ.get("TPU_WORKER_HOSTNAMES", "")))


def _is_tpu(device: Path) -> bool:
    try:
        vendor, chip = (int((device / name).read_text(), 16) for name in ("vendor", "device"))
    except (OSError, ValueError):
        return False
    return vendor == GOOGLE and chip in TPU_CHIPS
