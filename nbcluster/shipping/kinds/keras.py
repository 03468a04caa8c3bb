"""How Keras's objects travel. Imported only where Keras already is.

Keras pickles a model by saving it, which needs `get_config` and registered classes, and makes a
separate copy of a layer that two models share. Here its objects travel attribute by attribute.
"""

import gc
from collections import OrderedDict, defaultdict
from dataclasses import dataclass, replace
from typing import Any

import keras

from nbcluster.keras_compat import (
    BACKEND,
    GLOBAL_SEED,
    GLOBAL_SEED_GENERATOR,
    KEYED_BY_VARIABLE,
    TRACKED_CONTAINERS,
    VARIABLE_OPTIONS,
    VERSION,
    BaseOptimizer,
    Function,
    KerasSaveable,
    Node,
    global_seed,
    global_state,
    make_node_key,
    object_registration,
    tracking,
    x64_mode,
)
from nbcluster.protocol import tested
from nbcluster.protocol.errors import ClusterError
from nbcluster.shipping.functions import Reduction
from nbcluster.shipping.kinds import INSTANCE, Kind, portable_attributes, replace_attributes

_VARIABLE_KINDS = ("trainable", "non_trainable", "optimizer", "metrics")
# What belongs to one process or one trace, and what stands in its place.
_LOCAL_ATTRIBUTES: dict[str, type] = {
    "train_function": type(None),
    "test_function": type(None),
    "predict_function": type(None),
    "_eval_epoch_iterator": type(None),
    "_distribute_strategy": type(None),
    "_jax_state": type(None),
    **{f"_{kind}_variable_shardings": type(None) for kind in _VARIABLE_KINDS},
    "_losses": list,
    "_loss_ids": set,
    # They lead to every other model that uses the layer. Each node that travels adds itself again.
    "_outbound_nodes": list,
}


def kind_of_type(cls: type) -> Kind | None:
    return next((kind for match, kind in _KINDS if issubclass(cls, match)), None)


def settings() -> dict[str, Any]:
    return {
        "floatx": keras.config.floatx(),
        "epsilon": keras.config.epsilon(),
        "image_data_format": keras.config.image_data_format(),
        "x64_mode": x64_mode(),
        "policy": keras.config.dtype_policy().name,
        # So that a new layer's name does not clash with one made on the other side.
        "names_used": dict(global_state.get_global_attribute("object_name_uids") or {}),
    }


def apply_settings(values: dict[str, Any]) -> None:
    keras.config.set_floatx(values["floatx"])
    keras.config.set_epsilon(values["epsilon"])
    keras.config.set_image_data_format(values["image_data_format"])
    keras.config.set_dtype_policy(values["policy"])
    if x64_mode() and values.get("x64_mode") not in (None, x64_mode()):
        keras.config.set_x64_mode(values["x64_mode"])
    names_used = defaultdict(int, settings()["names_used"])
    for name, count in values["names_used"].items():
        names_used[name] = max(names_used[name], count)
    global_state.set_global_attribute("object_name_uids", names_used)


def random_state() -> Any:
    seed = global_seed()
    generator = global_state.get_global_attribute(GLOBAL_SEED_GENERATOR)
    return (
        None
        if seed is None
        else (seed, generator and keras.ops.convert_to_numpy(generator.state).tolist())
    )


def set_random_state(state: Any) -> None:
    seed, position = state
    generator = position and keras.random.SeedGenerator(0, name="global_seed_generator")
    if generator:
        generator.state.assign(position)
    global_state.set_global_attribute(GLOBAL_SEED, seed)
    global_state.set_global_attribute(GLOBAL_SEED_GENERATOR, generator)


def registered_objects() -> dict[str, Any]:
    """What `register_keras_serializable` has recorded, by name."""
    return dict(object_registration.GLOBAL_CUSTOM_OBJECTS)


def register(name: str, value: Any) -> None:
    object_registration.GLOBAL_CUSTOM_OBJECTS[name] = value
    object_registration.GLOBAL_CUSTOM_NAMES[value] = name


def _attributes(value: Any) -> dict[str, Any]:
    attributes = portable_attributes(value)
    for name in attributes.keys() & _LOCAL_ATTRIBUTES.keys():
        attributes[name] = _LOCAL_ATTRIBUTES[name]()
    auto = attributes.get("_auto_jit_compile")
    if auto is not None and attributes["_jit_compile"] in (auto, None):
        # Keras then settles `jit_compile="auto"` where the model runs.
        attributes |= {"_jit_compile": None, "_auto_jit_compile": False}
    return attributes


@dataclass
class _Options:
    """Unpickles as what Keras would pick for a variable there: a trainer's picks differently."""

    given: dict[str, str]

    def __reduce__(self) -> Reduction:
        return _options, (self.given,)


def _options(given: dict[str, str]) -> dict[str, Any]:
    return {name: getattr(keras.Variable, f"_map_{name}")(None, given[name]) for name in given}


def _variable_attributes(variable: Any) -> dict[str, Any]:
    if variable._value is not None and BACKEND == "tensorflow":
        variable._value.keras_options = _Options(
            {o: getattr(variable, o) for o in VARIABLE_OPTIONS}
        )
    attributes = portable_attributes(variable)
    # It names one process's devices, or one gang's.
    return attributes | {"_layout": None} if attributes.get("_layout") else attributes


def _weight_bytes(variable: Any) -> int:
    return int(getattr(variable._value, "nbytes", 0))


def _reduce_variable(variable: Any) -> Reduction:
    state = _variable_attributes(variable)
    return _shell, (type(variable), None, BACKEND), state, None, None, replace_attributes


class _ByVariable:
    """A dict or set of an optimizer's, whose keys name variables only within one process."""

    def __init__(self, keyed: Any, variables: dict[Any, Any]) -> None:
        self._is_set = not hasattr(keyed, "keys")
        self._pairs = [(variables[key], self._is_set or keyed[key]) for key in sorted(keyed)]

    def __reduce__(self) -> Reduction:
        return _by_key, (self._pairs, self._is_set)


def _variable_key(variable: Any) -> Any:
    return keras.optimizers.Optimizer._var_key(None, variable)


def _by_key(pairs: list[tuple[Any, Any]], is_set: bool) -> Any:
    keyed = {_variable_key(variable): value for variable, value in pairs}
    return set(keyed) if is_set else keyed


def _optimizer_attributes(optimizer: Any) -> dict[str, Any]:
    attributes = _attributes(optimizer)
    variables = {_variable_key(variable): variable for variable in optimizer._trainable_variables}
    for name in attributes.keys() & set(KEYED_BY_VARIABLE):
        if not variables.keys() >= set(attributes[name]):
            # Until it is built, an optimizer knows the excluded variables only by key.
            alive = (v for v in gc.get_objects() if issubclass(type(v), keras.Variable))
            variables |= {_variable_key(v): v for v in alive if v._value is not None}
        attributes[name] = _ByVariable(attributes[name], variables)
    return attributes


def _rekey_nodes(function: Any) -> None:
    nodes = [node for level in function._nodes_by_depth.values() for node in level]
    vars(function)["_nodes"] = {
        make_node_key(node.operation, node.operation._inbound_nodes.index(node)) for node in nodes
    }


def _link_node(node: Any) -> None:
    """Some versions refuse a new model whose input leads nowhere."""
    for tensor in node.input_tensors:
        source = tensor._keras_history.operation
        if source is not None and node not in source._outbound_nodes:
            source._outbound_nodes.append(node)


def _reduce_tracker(tracker: Any) -> Reduction:
    state = {name: value for name, value in vars(tracker).items() if name != "stored_ids"}
    return _empty, (object, type(tracker)), state, None, None, _fill_tracker


def _fill_tracker(tracker: Any, state: dict[str, Any]) -> None:
    ids = {name: set(map(id, store)) for name, (_, store) in state["config"].items()}
    vars(tracker).update(state, stored_ids=ids)


def _reduce_tracked(container: Any) -> Reduction:
    base = next(base for base in (list, set, OrderedDict, dict) if isinstance(container, base))
    state = (base(container), container.tracker)
    return _empty, (base, type(container)), state, None, None, _fill_tracked


def _fill_tracked(container: Any, state: tuple[Any, Any]) -> None:
    # With no tracker yet, adding the items does not track them a second time.
    container.tracker = None
    (container.extend if isinstance(container, list) else container.update)(state[0])
    container.tracker = state[1]


def _callback_paths(callback: Any) -> list[str]:
    """Not TensorBoard's `log_dir`, which it only adds new files to."""
    values = (getattr(callback, name, None) for name in ("filename", "filepath", "backup_dir"))
    return [value for value in values if isinstance(value, str)]


def _empty(base: Any, cls: type) -> Any:
    return base.__new__(cls)


def _shell(cls: type, version: tested.Series | None, backend: str = "tensorflow") -> Any:
    """Another version or back end would take the attributes for its own, and might not notice."""
    if backend != BACKEND:
        raise ClusterError(
            f"A {cls.__name__} that Keras made on {backend} cannot be rebuilt on {BACKEND}. Set "
            "KERAS_BACKEND to one of them before Keras is imported, and leave out --framework; or "
            "make it in the cell that uses it."
        )
    if version and version != VERSION:
        raise ClusterError(
            f"A {cls.__name__} from Keras {tested.spelled(version)} cannot be rebuilt under Keras "
            f"{tested.spelled(VERSION)}. Give the notebook and the workers the same minor version."
        )
    return _empty(object, cls)


def _deferred(contents: Any = _attributes, settle: Any = None) -> Kind:
    def shell(value: Any) -> Reduction:
        return _shell, (type(value), VERSION, BACKEND)

    return Kind(shell, contents, replace_attributes, deferred=True, settle=settle)


_KINDS: list[tuple[Any, Kind]] = [
    (
        keras.Variable,
        Kind(
            _reduce_variable, _variable_attributes, replace_attributes, weight_bytes=_weight_bytes
        ),
    ),
    (BaseOptimizer, _deferred(_optimizer_attributes)),
    (Function, _deferred(settle=_rekey_nodes)),
    (Node, _deferred(settle=_link_node)),
    (KerasSaveable, _deferred()),
    (keras.callbacks.Callback, replace(INSTANCE, strings=_callback_paths)),
    (tracking.Tracker, Kind(_reduce_tracker)),
    (TRACKED_CONTAINERS, Kind(_reduce_tracked)),
]
