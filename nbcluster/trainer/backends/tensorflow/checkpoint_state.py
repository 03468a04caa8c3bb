"""TensorFlow's and Keras's part in checkpoints: variables, data sets and random generators."""

from collections.abc import Iterator, Mapping
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from tensorflow.python.ops import summary_ops_v2

from nbcluster.trainer.backends.tensorflow import pipelines, randomness, stateless_rng
from nbcluster.trainer.backends.tensorflow.context import current, running_cell
from nbcluster.trainer.backends.tensorflow.variables import copies
from nbcluster.trainer.checkpoint.snapshot import Role, Way

_VARIABLES = (keras.Variable, tf.Variable)
_FUNCTION = tf.__internal__.function.Function
_HOLDERS = (
    *_VARIABLES,
    keras.Layer,
    keras.Optimizer,
    keras.Metric,
    keras.random.SeedGenerator,
    tf.Module,
    tf.random.Generator,
)
_INERT = (
    keras.callbacks.ProgbarLogger,
    tf.distribute.Strategy,
    _FUNCTION,
    tf.data.Iterator,
    tf.GradientTape,
    tf.train.CheckpointManager,
    tf.train.Checkpoint,
    summary_ops_v2.SummaryWriter,
    keras.KerasTensor,
)


class CheckpointState:
    def role(self, value: object) -> Role | None:
        kind = type(value)
        if issubclass(kind, _HOLDERS):
            return "holder"
        if issubclass(kind, tf.data.Dataset):
            return "source"
        if issubclass(kind, (*_INERT, keras.utils.PyDataset)):
            return "inert"
        if issubclass(kind, keras.callbacks.TensorBoard):
            return "scalars"
        return "scope" if issubclass(kind, keras.callbacks.Callback) else None

    def parts(self, holder: Any) -> list[tuple[str, object]]:
        """A `compile` inside the loop makes a new optimizer, and may bring a new loss."""
        return [("optimizer", holder.optimizer)] if getattr(holder, "compiled", False) else []

    def models_in(self, state: object) -> list[object]:
        if isinstance(state, dict | list | tuple):
            parts = state.values() if isinstance(state, dict) else state
            return [model for part in parts for model in self.models_in(part)]
        return [state] if isinstance(state, keras.Model) else []

    def save(self, holders: Mapping[Way, Any]) -> object:
        groups = _groups(holders)
        places: dict[int, tuple[Way, int]] = {}
        values: dict[Way, list[Any]] = {}
        for way, (_, variables) in groups.items():
            # A variable that several groups share is read once, and the pickle refers to it.
            values[way] = [
                values[first[0]][first[1]] if (first := places.get(id(v))) else _read(v)
                for v in variables
            ]
            for index, variable in enumerate(variables):
                places.setdefault(id(variable), (way, index))
        builds = {way: _how_built(owner, places) for way, (owner, _) in groups.items()}
        sources = {way: pipelines.save(data) for way, data in _datasets(holders)}
        switches = {way: list(map(_switches, layers)) for way, layers in _layers(holders)}
        return {
            "values": values,
            "builds": builds,
            "sources": sources,
            "switches": switches,
            "random": randomness.save(),
        }

    def load(self, holders: Mapping[Way, Any], saved: Any) -> bool:
        # Layers first, since an optimizer is built for their variables.
        for kind in (keras.Layer, keras.Optimizer):
            groups = _groups(holders)
            for way, (owner, _) in groups.items():
                if isinstance(owner, kind) and not owner.built and saved["builds"].get(way):
                    _build(owner, saved["builds"][way], groups)
        pairs: list[tuple[Any, Any]] = []
        for way, (owner, variables) in _groups(holders).items():
            values = saved["values"].get(way)
            if values is not None and list(map(_shape, variables)) == [v[0].shape for v in values]:
                pairs += zip(variables, values, strict=True)
            elif values and not isinstance(owner, keras.Metric):
                return False
        for variable, value in pairs:
            if not any(id(copy) in current.spared for copy in copies(variable)):
                for index, copy in enumerate(copies(variable)):
                    copy.assign(value[index % len(value)])
        for way, layers in _layers(holders):
            # Outermost first, since `trainable` spreads inwards.
            for layer, switches in zip(layers, saved["switches"].get(way, []), strict=False):
                for name, value in switches.items():
                    if getattr(layer, name, None) != value:
                        setattr(layer, name, value)
        for way, data in _datasets(holders):
            if way in saved["sources"]:
                pipelines.load(
                    data, saved["sources"][way], current.spared, running_cell().outbox.notice
                )
        randomness.load(saved["random"])
        for name, value in running_cell().checkpoints.namespace.items():
            if issubclass(type(value), _FUNCTION) and value._name in stateless_rng.uncounted:
                running_cell().outbox.notice(
                    f"`{name}` was first called before the loop, so its `tf.random` numbers "
                    "start over, and differ from an undisturbed run's."
                )
        return True


def _datasets(holders: Mapping[Way, Any]) -> Iterator[tuple[Way, Any]]:
    return ((way, value) for way, value in holders.items() if isinstance(value, tf.data.Dataset))


def _layers(holders: Mapping[Way, Any]) -> Iterator[tuple[Way, list[Any]]]:
    return ((w, h._flatten_layers()) for w, h in holders.items() if isinstance(h, keras.Layer))


def _switches(layer: Any) -> dict[str, Any]:
    """Such as a dropout rate that a schedule changes."""
    public = {name: value for name, value in vars(layer).items() if name[0] != "_"}
    numbers = {name: value for name, value in public.items() if type(value) in (int, float)}
    return numbers | {"trainable": layer.trainable}


def _groups(holders: Mapping[Way, Any]) -> dict[Way, tuple[Any, list[Any]]]:
    """Lists of variables whose order is Keras's own, and so the same in every pass."""
    groups: dict[Way, tuple[Any, list[Any]]] = {}
    for way, holder in holders.items():
        if not isinstance(holder, tf.data.Dataset):
            groups |= {(*way, *key): (part, _variables(part)) for key, part in _owners(holder)}
    return groups


def _owners(holder: Any) -> Iterator[tuple[Way, Any]]:
    yield (), holder
    if not isinstance(holder, keras.Layer):
        return
    for index, metric in enumerate(holder.metrics):
        yield ("metric", index, metric.name), metric
    # Keras does not count these among a layer's variables.
    for index, layer in enumerate(holder._flatten_layers()):
        for name, value in vars(layer).items():
            if issubclass(type(value), keras.Optimizer | tf.Variable | tf.random.Generator):
                yield (index, name), value


def _variables(owner: Any) -> list[Any]:
    if isinstance(owner, _VARIABLES):
        return [owner]
    if isinstance(owner, keras.random.SeedGenerator | tf.random.Generator):
        return [owner.state]
    if isinstance(owner, keras.Layer):
        of_metrics = set(map(id, owner.metrics_variables))
        return [variable for variable in owner.variables if id(variable) not in of_metrics]
    return list(owner.variables)


def _read(variable: Any) -> list[np.ndarray]:
    return [np.asarray(copy.numpy()) for copy in copies(variable)]


def _shape(variable: Any) -> tuple[int, ...]:
    return tuple(copies(variable)[0].shape)


def _how_built(owner: Any, places: dict[int, tuple[Way, int]]) -> Any:
    if isinstance(owner, keras.Optimizer) and owner.built:
        trained = getattr(owner, "inner_optimizer", owner)._trainable_variables
        found = [places.get(id(variable)) for variable in trained]
        return found if all(found) else None
    return owner.get_build_config() if isinstance(owner, keras.Layer) and owner.built else None


def _build(owner: Any, how: Any, groups: dict[Way, tuple[Any, list[Any]]]) -> None:
    if isinstance(owner, keras.Layer):
        owner.build_from_config(how)
    elif all(way in groups and index < len(groups[way][1]) for way, index in how):
        owner.build([groups[way][1][index] for way, index in how])
