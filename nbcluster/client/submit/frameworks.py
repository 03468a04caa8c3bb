"""Which framework a cell's ranks are set up for."""

import re
import sys
from collections.abc import Iterable
from functools import cache
from importlib import metadata

from nbcluster.client.options import RunOptions
from nbcluster.client.submit.shipment import Shipment
from nbcluster.protocol.spec import Framework
from nbcluster.shipping.remote_values import RemoteValue

# The rest are known by what they require. These leave the framework to an extra.
_KNOWN: dict[str, Framework] = {
    **dict.fromkeys(("torch", "transformers", "diffusers"), "torch"),
    **dict.fromkeys(("tensorflow", "keras", "tf_keras"), "tensorflow"),
}
# With none of these, a cell that uses both frameworks only takes its data from PyTorch.
_TRAINS_WITH_TORCH = {
    "backward",
    "DistributedDataParallel",
    "init_process_group",
    "Trainer",
    "zero_grad",
}


def framework_for(shipment: Shipment, options: RunOptions) -> Framework:
    if options.strategy == "tpu":
        return "tpu"
    if options.strategy in ("multiworker", "mirrored"):
        return "tensorflow"
    used = _frameworks(shipment.packages)
    if len(used) > 1:
        return "torch" if shipment.code_names & _TRAINS_WITH_TORCH else "tensorflow"
    # A cell that names neither goes where its values are. Failing that, it may import one of its
    # packages' other modules by a computed name. Or it goes where the notebook's other cells will.
    kept = (value for value in shipment.sent.values() if type(value) is RemoteValue)
    used = (
        used
        or {value.origin.framework for value in kept}
        or _frameworks(shipment.nearby_packages)
        or _frameworks(shipment.notebook_packages)
    )
    return "torch" if used == {"torch"} else "tensorflow"


def _frameworks(packages: Iterable[str]) -> set[Framework]:
    return {framework for package in packages for framework in _built_on(package)}


@cache
def _built_on(package: str) -> frozenset[Framework]:
    if package in _KNOWN:
        return frozenset([_KNOWN[package]])
    if package in {"", "nbcluster", *sys.stdlib_module_names}:
        return frozenset()
    try:
        requirements = metadata.requires(package) or []
    except metadata.PackageNotFoundError:
        return frozenset()
    names = (re.split(r"[^\w-]", line)[0] for line in requirements if "extra" not in line)
    return frozenset(_KNOWN[name] for name in names if name in _KNOWN)
