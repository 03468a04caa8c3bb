"""Which framework a cell's ranks are set up for."""

import re
import sys
from collections.abc import Iterable, Iterator
from typing import Any

from nbcluster.client.in_use import keras_backend
from nbcluster.client.options import RunOptions
from nbcluster.client.submit.shipment import Shipment
from nbcluster.packages import environment
from nbcluster.packages.requirements import closure, name_of, required_by
from nbcluster.protocol.errors import ClusterError
from nbcluster.protocol.spec import (
    Framework,
    framework_of_keras,
)
from nbcluster.shipping.remote_values import RemoteValue

# A use is a framework, or "keras" whatever its back end. The rest are known by what they require.
_KNOWN = {
    **dict.fromkeys(("torch", "transformers", "diffusers", "trl"), "torch"),
    **dict.fromkeys(("tensorflow", "tf_keras"), "tensorflow"),
    **dict.fromkeys(("jax", "jaxlib"), "jax"),
    "keras": "keras",
}
_OF_STRATEGY: dict[str, Framework] = {
    "multiworker": "tensorflow",
    "mirrored": "tensorflow",
    "tpu": "tpu",
}
_SHARES_WITH_TORCH = {
    *("Accelerator", "DistributedDataParallel", "init_process_group"),
    *("Seq2SeqTrainer", "SFTTrainer", "Trainer"),
}
_TRAINER_LIBRARIES = ("transformers", "trl", "lightning", "pytorch_lightning")
# Without a training call, a cell that uses several frameworks only takes its data from some.
_TRAINING_CALLS = {
    "torch": {"backward", "zero_grad", *_SHARES_WITH_TORCH},
    "tensorflow": {"GradientTape"},
    "jax": {"grad", "value_and_grad", "apply_updates", "filter_value_and_grad"},
}


def framework_for(shipment: Shipment, options: RunOptions) -> Framework:
    """The nearest use of a framework decides, unless a flag does."""
    if options.framework:
        return _given(shipment, options)
    uses = next(filter(None, _uses_nearest_first(shipment, options)), set())
    found = _among(uses)
    if found == "torch" and uses_keras(shipment) and keras_backend() == "torch":
        # Its `backward` may be that of a `train_step`.
        found = "torch" if _shares_with_torch(shipment) else "keras-torch"
    return found if found in ("jax", "keras-torch") else _OF_STRATEGY.get(options.strategy, found)


def going_on_in(earlier: Framework, shipment: Shipment, options: RunOptions) -> Framework:
    """A checkpoint opens only in the framework that has saved it."""
    if options.framework and _flag(_given(shipment, options)) != _flag(earlier):
        raise ClusterError(
            f"The run was trained with --framework {_flag(earlier)}, and its checkpoints do not "
            f"fit {options.framework}. Leave out --framework, or --resume."
        )
    return earlier


def framework_in_use(source: str = "") -> Framework:
    """What the notebook has loaded, or is about to in `source`."""
    imported = set(re.findall(r"^\s*(?:import|from) +(\w+)", source, re.MULTILINE))
    uses = _uses(imported) or _uses(_KNOWN.keys() & sys.modules.keys())
    if "KERAS_BACKEND" in source:
        # It is yet to be chosen.
        return "none"
    # TensorFlow loads JAX by itself.
    return _among(uses - {"jax"} if "tensorflow" in uses else uses)


def uses_keras(shipment: Shipment) -> bool:
    return "keras" in _reached(shipment)


def _shares_with_torch(shipment: Shipment) -> bool:
    """A Keras model may also be called Trainer."""
    has_library = not shipment.packages.isdisjoint(_TRAINER_LIBRARIES)
    return bool(
        shipment.code_names & (_SHARES_WITH_TORCH - (set() if has_library else {"Trainer"}))
    )


def _given(shipment: Shipment, options: RunOptions) -> Framework:
    match options.framework:
        case "torch":
            shares = _shares_with_torch(shipment)
            return "keras-torch" if uses_keras(shipment) and not shares else "torch"
        case "tensorflow":
            return _OF_STRATEGY.get(options.strategy, "tensorflow")
    return "jax" if options.framework == "jax" else "plain"


def _flag(framework: Framework) -> str:
    return {"tpu": "tensorflow", "keras-torch": "torch", "plain": "none"}.get(framework, framework)


def _among(uses: set[Any]) -> Framework:
    # Remote values that were made with no framework lie in trainers that can take on Keras's.
    if "none" in uses and len(uses) > 1:
        wanted = _among(uses - {"none"})
        return wanted if wanted == framework_of_keras(keras_backend()) else "none"
    if "keras" in uses and uses.isdisjoint({"plain", "keras-torch"}):
        return framework_of_keras(keras_backend())
    order: tuple[Framework, ...] = ("plain", "keras-torch", "jax", "tensorflow", "torch")
    return next((framework for framework in order if framework in uses), "none")


def _reached(shipment: Shipment) -> set[str]:
    uses = _uses(shipment.packages)
    words = {word for name in shipment.code_names for word in name.split(".")}
    is_tf_keras = "tensorflow" in uses and "keras" in words
    return uses | {"keras"} if is_tf_keras and "tf_keras" not in shipment.packages else uses


def _uses_nearest_first(shipment: Shipment, options: RunOptions) -> Iterator[set[str]]:
    reached, names = _reached(shipment), shipment.code_names
    has_own_step = any(name.endswith("train_step") for name in names)
    if has_own_step and "fit" in names and not _shares_with_torch(shipment):
        # It may have a branch for each back end.
        yield reached & {"keras"}
    for framework, calls in _TRAINING_CALLS.items():
        if names & calls:
            yield reached & {framework}
    remote = (value.origin for value in shipment.sent.values() if type(value) is RemoteValue)
    yield reached | {"tensorflow" if o.framework == "tpu" else o.framework for o in remote}
    # It may import one of these modules by a computed name.
    yield _uses(shipment.nearby_packages)
    yield _uses(shipment.notebook_packages)
    # Keras may be further down among what the cell's packages require or have loaded.
    is_keras_flag = options.sync_batchnorm or options.compress or options.sync_every > 1
    required = closure(shipment.packages_under("none"), environment.current().catalog.packages)
    yield {"keras"} if is_keras_flag else {"keras", "tensorflow"} & {*required, *sys.modules}


def _uses(packages: Iterable[str]) -> set[str]:
    here = environment.current()
    return {use for package in packages for use in _built_on(package, here)}


def _built_on(package: str, here: environment.Environment) -> frozenset[str]:
    if package in _KNOWN:
        return frozenset([_KNOWN[package]])
    if package in {"", "nbcluster", *sys.stdlib_module_names}:
        return frozenset()
    packages = (here.catalog.packages[name] for name in here.providers.get(package, ()))
    names = (name_of(r.name).replace("-", "_") for each in packages for r in required_by(each))
    return frozenset(_KNOWN[name] for name in names if name in _KNOWN)
