"""Whether a node's Python and packages fit those of another."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from distributed.versions import get_versions

from nbcluster import settings
from nbcluster.cluster.releases import mismatch
from nbcluster.protocol import tested
from nbcluster.protocol.errors import WINDOWS_ADVICE

TITLES = {
    "python": "Python",
    "nbcluster": "nbcluster",
    **tested.TITLES,
    "jax": "JAX",
    "torch": "PyTorch",
}
# Other names under which `import tensorflow` gets installed.
_BUILDS = ("tensorflow-cpu", "tensorflow-tpu", "tensorflow-rocm", "tf-nightly")
PACKAGES = ["nbcluster", "tensorflow", *_BUILDS, "keras", "jax", "torch", "libtpu"]

# By package, and "python" and "system". What is not installed is left out.
Versions = Mapping[str, str]


class Fault(NamedTuple):
    is_fatal: bool
    problem: str
    fix: str


def read(answer: Mapping[str, Any]) -> Versions:
    """From what Dask's own `versions` call gives, which every node answers whatever it lacks."""
    found = {name: version for name, version in answer["packages"].items() if version}
    for build in found.keys() & _BUILDS:
        found.setdefault("tensorflow", found[build])
    system = answer.get("host", {}).get("OS", "")
    return found | {"python": _release(found["python"], 3), "system": system}


def installed() -> Versions:
    return read(get_versions(PACKAGES))


def core_faults(theirs: Versions, ours: Versions, us: str) -> Iterator[Fault]:
    """What the scheduler and the workers must both have."""
    their_python, our_python = _release(theirs["python"]), _release(ours["python"])
    if their_python != our_python:
        yield Fault(
            True,
            f"It runs Python {their_python}, but {us} runs {our_python}, and code cannot travel "
            "between minor versions.",
            f"Start it from an environment with Python {our_python}.",
        )
    if theirs.get("nbcluster") != ours["nbcluster"]:
        yield Fault(True, *mismatch(theirs.get("nbcluster"), ours["nbcluster"], us))


def framework_faults(
    theirs: Versions, ours: Versions, us: str, framework: str = ""
) -> Iterator[Fault]:
    """What a machine needs in order to train. Its own frameworks count only if none travel."""
    if theirs.get("system") == "Windows":
        yield Fault(True, "It runs Windows, where a worker cannot train.", WINDOWS_ADVICE)
        return
    if settings.switch("ship.packages"):
        return
    for name in ("jax", "keras") if framework == "jax" else ("tensorflow", "keras", "torch"):
        wanted = _release(ours.get(name, ""), 3)
        if name in ours and _release(theirs.get(name, ""), 3) != wanted:
            so = "results may differ" if name in theirs else "cells that use it cannot run there"
            yield Fault(
                False,
                f"It has {_named(name, theirs)}, but {us} has {ours[name]}, so {so}.",
                f"Run `pip install {name}=={wanted}` there and restart it, or turn the setting "
                "nbcluster.ship.packages on.",
            )


def _named(name: str, versions: Versions) -> str:
    return f"{TITLES[name]} {versions[name]}" if name in versions else f"no {TITLES[name]}"


def _release(version: str, parts: int = 2) -> str:
    """Without a build's own suffix, as in 2.9.0+cpu."""
    return ".".join(version.partition("+")[0].split(".")[:parts])


def misfit(workers: Versions, schedulers: Versions) -> str:
    """Each reason why a worker cannot train on this cluster, with its fix."""
    faults = [
        *core_faults(workers, schedulers, "the scheduler"),
        *framework_faults(workers, schedulers, "the scheduler"),
    ]
    return " ".join(f"{fault.problem} {fault.fix}" for fault in faults if fault.is_fatal)
