"""Google Cloud's machine types, the ways to get them, and which of those go together."""

import difflib
import math
import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, ClassVar

from nbcluster.client.flags import count, flag, option, text
from nbcluster.launch.launcher import Launcher
from nbcluster.protocol.durations import DAY, spell
from nbcluster.protocol.errors import ClusterError

LONGEST_FLEX_START = 7 * DAY
WAYS = ("spot", "flex_start", "reservation")


@dataclass(frozen=True)
class Machine:
    name: str
    # The accelerator as people call it, and how many there are.
    chip: str = ""
    chips: int = 0
    gke_accelerator: str = ""
    vertex_accelerator: str = ""
    # Only TPUs have one. It is that of a slice of one such host.
    topology: str = ""
    # One of these is needed, where Google does not sell the type on demand.
    needs: tuple[str, ...] = ()
    services: tuple[str, ...] = ("gke", "vertex")

    @property
    def instance_type(self) -> str:
        """Google's own name, which says nothing of GPUs that are attached."""
        return self.name.partition("+")[0]

    @property
    def gpus(self) -> int:
        return 0 if self.topology else self.chips

    @property
    def slices(self) -> dict[int, str]:
        """A TPU's topologies, by their numbers of hosts. Only hosts of four chips are joined."""
        larger = _SLICES[self.topology.count("x") + 1] if self.topology and self.chips == 4 else ()
        chips = {
            each: math.prod(map(int, each.split("x"))) for each in (self.topology, *larger) if each
        }
        return {count // self.chips: topology for topology, count in chips.items()}


_H100 = ("nvidia-h100-80gb", "NVIDIA_H100_80GB")
_A100 = ("nvidia-tesla-a100", "NVIDIA_TESLA_A100")
_L4_COUNTS = {4: 1, 8: 1, 12: 1, 16: 1, 32: 1, 24: 2, 48: 4, 96: 8}
# GPUs that are attached to N1 machines: how many may be, and the most cores for each.
_ATTACHED = {"T4": ((1, 2, 4), 24), "V100": ((1, 2, 4, 8), 12)}
_TOPOLOGIES = {1: "1x1", 4: "2x2", 8: "2x4"}
# By the number of dimensions.
_SLICES = {
    2: ("4x4", "4x8", "8x8", "8x16", "16x16"),
    3: ("2x2x2", "2x2x4", "2x4x4", "4x4x4", "4x4x8", "4x8x8", "8x8x8"),
}
_TABLE = [
    *(Machine(f"a3-highgpu-{n}g", "H100", n, *_H100, needs=WAYS[:2]) for n in (1, 2, 4)),
    Machine("a3-highgpu-8g", "H100", 8, *_H100),
    Machine("a3-megagpu-8g", "H100", 8, "nvidia-h100-mega-80gb", "NVIDIA_H100_MEGA_80GB"),
    Machine("a3-ultragpu-8g", "H200", 8, "nvidia-h200-141gb", "NVIDIA_H200_141GB", needs=WAYS),
    Machine("a4-highgpu-8g", "B200", 8, "nvidia-b200", "NVIDIA_B200", needs=WAYS),
    *(Machine(f"a2-highgpu-{n}g", "A100", n, *_A100) for n in (1, 2, 4, 8)),
    Machine("a2-megagpu-16g", "A100", 16, *_A100),
    *(
        Machine(f"a2-ultragpu-{n}g", "A100 80GB", n, "nvidia-a100-80gb", "NVIDIA_A100_80GB")
        for n in (1, 2, 4, 8)
    ),
    *(
        Machine(f"g2-standard-{cores}", "L4", n, "nvidia-l4", "NVIDIA_L4")
        for cores, n in _L4_COUNTS.items()
    ),
    *(
        Machine(
            f"n1-standard-{cores}+{n}x{chip.lower()}",
            *(chip, n, f"nvidia-tesla-{chip.lower()}", f"NVIDIA_TESLA_{chip}"),
        )
        for chip, (counts, most_cores) in _ATTACHED.items()
        for n in counts
        for cores in (4, 8, 16, 32)
        if cores <= n * most_cores
    ),
    *(
        Machine(f"ct5lp-hightpu-{n}t", "TPU v5e", n, "tpu-v5-lite-podslice", topology=topology)
        for n, topology in _TOPOLOGIES.items()
    ),
    *(
        Machine(f"ct6e-standard-{n}t", "TPU v6e", n, "tpu-v6e-slice", topology=topology)
        for n, topology in _TOPOLOGIES.items()
    ),
    Machine("ct5p-hightpu-4t", "TPU v5p", 4, "tpu-v5p-slice", "", "2x2x1", services=("gke",)),
    Machine("ct4p-hightpu-4t", "TPU v4", 4, "tpu-v4-podslice", "", "2x2x1", services=("gke",)),
    *(Machine(f"{line}-standard-{n}") for line in ("n1", "n2", "e2") for n in (4, 8, 16, 32)),
]
MACHINES = {machine.name: machine for machine in _TABLE}

# Words by which people ask for a chip, the more particular first.
_CHIP_WORDS = {
    r"b200": "B200",
    r"h200(-?141gb)?": "H200",
    r"h100(-?mega)?(-?80gb)?": "H100",
    r"a100-?80(gb)?": "A100 80GB",
    r"a100(-?40(gb)?)?": "A100",
    r"(?<![a-wyz])l4": "L4",
    r"(?<![a-wyz])t4": "T4",
    r"v100": "V100",
    r"v6e?|trillium": "TPU v6e",
    r"v5p": "TPU v5p",
    r"v5(e|-?lite-?(pod)?)?": "TPU v5e",
    r"v4": "TPU v4",
    r"^(cloud-)?tpu": "TPU v5e",
}


def find(name: str, service: str) -> Machine:
    typed = re.sub(r"[\s_\u2010-\u2015]+", "-", re.sub(r"\s*\+\s*", "+", name).strip().lower())
    offered = [machine for machine in _TABLE if service in machine.services]
    if (machine := MACHINES.get(typed)) in offered:
        return MACHINES[typed]
    problem = f"is not offered for {service}" if machine else "is not a type that nbcluster knows"
    raise ClusterError(
        f"--machine-type {name[:60]!r} {problem}. The nearest is "
        f"{describe(_nearest(typed[:60], offered))}. The families are {_families(offered)}."
    )


def describe(machine: Machine) -> str:
    return f"{machine.name} ({machine.chips} x {machine.chip})" if machine.chips else machine.name


def with_chips(machine: Machine, chips: int) -> Machine:
    """The machine with the same kind of chip, and the nearest number of them."""
    alike = [each for each in _TABLE if each.chip == (machine.chip or "L4")]
    return min(alike, key=lambda each: (abs(each.chips - chips), -each.chips))


def _nearest(typed: str, offered: list[Machine]) -> Machine:
    for word, chip in _CHIP_WORDS.items():
        alike = [machine for machine in offered if machine.chip == chip]
        if alike and re.search(word, typed):
            host = re.match(r"n1-[a-z]+-(\d{1,4})|", typed)
            assert host
            number = re.search(r"\d{1,4}", re.sub(word, "-", typed[host.end() :]))
            chips = with_chips(alike[0], int(number[0]) if number else 1).chips
            sizes = (machine for machine in alike if machine.chips == chips)
            return min(sizes, key=lambda m: abs(_split(m.instance_type)[1] - int(host[1] or 0)))

    def likeness(machine: Machine) -> tuple[bool, float, int]:
        family, size = _split(machine.name)
        wanted_family, wanted_size = _split(typed)
        return (
            typed.startswith(family.split("-")[0]),
            difflib.SequenceMatcher(None, family, wanted_family).ratio(),
            -abs(size - wanted_size),
        )

    return max((m for m in offered if m.name == m.instance_type), key=likeness)


def _split(name: str) -> tuple[str, int]:
    parts = re.fullmatch(r"(.{3,}?)-?(\d+)[a-z]*", name)
    return (parts[1], int(parts[2])) if parts else (name, 0)


def _families(machines: Iterable[Machine]) -> str:
    return ", ".join(dict.fromkeys(_split(machine.instance_type)[0] for machine in machines))


@dataclass(frozen=True)
class Reservation:
    name: str
    project: str | None
    zone: str | None


def _reservation(name: str, value: Any) -> Reservation:
    """A bare name, or the path or link that gcloud prints."""
    parts = re.fullmatch(
        r"(?:(?:https://\S+/)?projects/([\w.:-]+)/(?:zones/([a-z0-9-]+)/)?reservations/)?"
        r"([a-z](?:[a-z0-9-]{0,61}[a-z0-9])?)",
        text(name, value),
    )
    if not parts:
        raise ClusterError(
            f"{name} {value!r} is neither a reservation's name nor its path, "
            "projects/PROJECT/zones/ZONE/reservations/NAME. "
            "`gcloud compute reservations list --uri` prints yours."
        )
    return Reservation(parts[3], parts[1], parts[2])


@dataclass(kw_only=True)
class GoogleMachines(Launcher):
    """The flags that GKE and Vertex AI share."""

    service: ClassVar[str]

    workers: int = flag("how many machines (default: 2, or 1 with a TPU)", "N", count, short="-n")
    machine_type: str | None = flag("such as g2-standard-8 or ct6e-standard-4t", "TYPE", text)
    spot: bool = flag("use Spot machines, which are cheap and may be taken back", default=False)
    flex_start: bool = flag("queue for machines, then keep them up to 7 days", default=False)
    reservation: Reservation | None = flag("use this reservation's machines", "NAME", _reservation)

    @property
    def machine(self) -> Machine | None:
        return find(self.machine_type, self.service) if self.machine_type else None

    def check_machines(self) -> None:
        machine = self.machine
        self.workers = self.workers or (1 if machine and machine.topology else 2)
        chosen = [way for way in WAYS if getattr(self, way)]
        if len(chosen) > 1:
            raise ClusterError(
                f"{' and '.join(map(option, chosen))} are different ways to get machines. Keep "
                "one: --spot is the cheapest, --flex-start waits but is not interrupted, and "
                "--reservation uses machines that you already pay for."
            )
        if self.flex_start and self.time > LONGEST_FLEX_START:
            raise ClusterError(
                f"--flex-start keeps machines for 7 days at most, not {spell(self.time)}. Use "
                "--time 7d, or --reservation NAME."
            )
        if self.flex_start and not (machine and machine.chips):
            raise ClusterError(
                "--flex-start queues for accelerators. Name some, say with --machine-type "
                "g2-standard-8, or use --spot for cheap CPUs."
            )
        if self.reservation and not machine:
            raise ClusterError("--reservation needs the --machine-type that was reserved.")
        if machine and machine.needs and not set(chosen) & set(machine.needs):
            on_demand = describe(MACHINES["a3-highgpu-8g"])
            raise ClusterError(
                f"Google offers {machine.name} only with {' or '.join(map(option, machine.needs))}"
                f". Use one of those, or the nearest type that needs none: {on_demand}."
            )
        self._check_slice()

    @property
    def topology(self) -> str:
        """Of the TPU slice that the workers make up, if they do."""
        return self.machine.slices.get(self.workers, "") if self.machine else ""

    def _check_slice(self) -> None:
        machine = self.machine
        if not machine or not machine.topology or self.topology:
            return
        options = [(n, m) for m in _TABLE if m.chip == machine.chip for n in m.slices]
        chips = self.workers * machine.chips
        hosts, nearest = min(options, key=lambda each: abs(each[0] * each[1].chips - chips))
        raise ClusterError(
            f"TPU workers are the hosts of one slice, and no slice has {self.workers} of "
            f"{machine.name}. The nearest is -n {hosts} --machine-type {describe(nearest)}."
        )
