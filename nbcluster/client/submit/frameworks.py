"""Which framework a cell's ranks are set up for."""

import re
import sys
from collections.abc import Iterable, Iterator

from nbcluster.client.options import RunOptions
from nbcluster.client.submit.shipment import Shipment
from nbcluster.packages import environment
from nbcluster.packages.requirements import closure, name_of, required_by
from nbcluster.protocol.spec import Framework
from nbcluster.shipping.remote_values import RemoteValue

# The rest are known by what they require. These leave the framework to an extra.
_KNOWN: dict[str, Framework] = {
    **dict.fromkeys(("torch", "transformers", "diffusers", "trl"), "torch"),
    **dict.fromkeys(("tensorflow", "keras", "tf_keras"), "tensorflow"),
}
_OF_STRATEGY: dict[str, Framework] = {
    "multiworker": "tensorflow",
    "mirrored": "tensorflow",
    "tpu": "tpu",
}
_TRAINS_WITH_TORCH = {
    "Accelerator",
    "backward",
    "DistributedDataParallel",
    "init_process_group",
    "Seq2SeqTrainer",
    "SFTTrainer",
    "Trainer",
    "zero_grad",
}


def framework_for(shipment: Shipment, options: RunOptions) -> Framework:
    """The nearest use of a framework decides. With a tie, it is TensorFlow."""
    nearest = next(filter(None, _uses_nearest_first(shipment, options)), set())
    if len(nearest) < 2:
        return nearest.pop() if nearest else "none"
    # Remote values that were made with no framework can be used only with TensorFlow or none.
    return "none" if nearest == {"none", "torch"} else "tensorflow"


def framework_in_use(source: str = "") -> Framework:
    """What the notebook has loaded, or is about to in `source`."""
    imported = set(re.findall(r"^\s*(?:import|from) +(\w+)", source, re.MULTILINE))
    found = _frameworks(imported) or _frameworks(_KNOWN.keys() & sys.modules.keys())
    return "tensorflow" if "tensorflow" in found else "torch" if found else "none"


def _uses_nearest_first(shipment: Shipment, options: RunOptions) -> Iterator[set[Framework]]:
    if options.strategy in _OF_STRATEGY:
        yield {_OF_STRATEGY[options.strategy]}
    reached = _frameworks(shipment.packages)
    # The training call. Without one, a cell that uses both only takes its data from PyTorch.
    if shipment.code_names & _TRAINS_WITH_TORCH:
        yield reached & {"torch"}
    remote = (value.origin for value in shipment.sent.values() if type(value) is RemoteValue)
    origins = {"tensorflow" if o.framework == "tpu" else o.framework for o in remote}
    yield reached | origins
    # It may import one of these modules by a computed name.
    yield _frameworks(shipment.nearby_packages)
    yield _frameworks(shipment.notebook_packages)
    # Keras may be further down among what the cell's packages require or have loaded.
    is_keras_flag = options.sync_batchnorm or options.compress or options.sync_every > 1
    required = closure(shipment.packages_under("none"), environment.current().catalog.packages)
    if is_keras_flag or not {"keras", "tensorflow"}.isdisjoint({*required, *sys.modules}):
        yield {"tensorflow"}


def _frameworks(packages: Iterable[str]) -> set[Framework]:
    here = environment.current()
    return {framework for package in packages for framework in _built_on(package, here)}


def _built_on(package: str, here: environment.Environment) -> frozenset[Framework]:
    if package in _KNOWN:
        return frozenset([_KNOWN[package]])
    if package in {"", "nbcluster", *sys.stdlib_module_names}:
        return frozenset()
    packages = (here.catalog.packages[name] for name in here.providers.get(package, ()))
    names = (name_of(r.name).replace("-", "_") for each in packages for r in required_by(each))
    return frozenset(_KNOWN[name] for name in names if name in _KNOWN)
