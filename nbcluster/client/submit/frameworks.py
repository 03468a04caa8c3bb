"""Which framework a cell's ranks are set up for."""

import re
import sys
from collections.abc import Iterable, Iterator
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
_OF_STRATEGY: dict[str, Framework] = {
    "multiworker": "tensorflow",
    "mirrored": "tensorflow",
    "tpu": "tpu",
}
_TRAINS_WITH_TORCH = {
    "backward",
    "DistributedDataParallel",
    "init_process_group",
    "Trainer",
    "zero_grad",
}


def framework_for(shipment: Shipment, options: RunOptions) -> Framework:
    """The nearest use of a framework decides. With none, or a tie, it is TensorFlow."""
    nearest = next(filter(None, _uses_nearest_first(shipment, options)), set())
    return nearest.pop() if len(nearest) == 1 else "tensorflow"


def _uses_nearest_first(shipment: Shipment, options: RunOptions) -> Iterator[set[Framework]]:
    if options.strategy in _OF_STRATEGY:
        yield {_OF_STRATEGY[options.strategy]}
    reached = _frameworks(shipment.packages)
    # The training call. Without one, a cell that uses both only takes its data from PyTorch.
    if shipment.code_names & _TRAINS_WITH_TORCH:
        yield reached & {"torch"}
    remote = (value.origin for value in shipment.sent.values() if type(value) is RemoteValue)
    yield reached | {"tensorflow" if o.framework == "tpu" else o.framework for o in remote}
    # It may import one of these modules by a computed name.
    yield _frameworks(shipment.nearby_packages)
    yield _frameworks(shipment.notebook_packages)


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
