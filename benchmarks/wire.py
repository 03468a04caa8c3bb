"""Two network namespaces with a link between them, as two machines. It needs root."""

import os
import subprocess
import sys
from contextlib import ExitStack

from benchmarks.harness import CORES, Seat

HOSTS = ("10.77.0.1", "10.77.0.2")
_SPACES = "NBCLUSTER_BENCHMARK_SPACES"


def _run(*words):
    subprocess.run(" ".join(words).split(), check=True)


def seats():
    """None, unless this process was started by `run_inside`."""
    if _SPACES not in os.environ:
        return None
    each = zip(CORES, HOSTS, os.environ[_SPACES].split(), strict=True)
    return [Seat([core], "", host, ("ip", "netns", "exec", space)) for core, host, space in each]


def cap(seats, bits_per_second, burst="256kb"):
    limit = bits_per_second and f"tbf rate {bits_per_second:.0f}bit burst {burst} limit 4mb"
    for seat in seats:
        _run(*seat.prefix, "tc qdisc replace dev wire root", limit or "pfifo")


def run_inside(*arguments):
    """Run Python in the first namespace, where the scheduler then is too."""
    first, second = spaces = [f"nbcluster-{os.getpid()}-{index}" for index in range(2)]
    with ExitStack() as stack:
        for space in spaces:
            _run(f"ip netns add {space}")
            stack.callback(_run, f"ip netns delete {space}")
        _run(f"ip link add wire netns {first} type veth peer name wire netns {second}")
        for space, host in zip(spaces, HOSTS, strict=True):
            _run(f"ip -n {space} address add {host}/24 dev wire")
            _run(f"ip -n {space} link set lo up")
            _run(f"ip -n {space} link set wire up")
        inside = ["ip", "netns", "exec", first, sys.executable, *arguments]
        subprocess.run(inside, env=os.environ | {_SPACES: " ".join(spaces)}, check=True)
