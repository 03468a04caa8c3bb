"""Keras's part in checkpoints: the variables of its layers, optimizers and metrics."""

from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Any

import keras

from nbcluster.keras_compat import save_weights
from nbcluster.trainer.checkpoint.snapshot import Outline, Role, Way
from nbcluster.trainer.core.controls import found_in
from nbcluster.trainer.keras.seam import Seam

_HOLDERS = (keras.Variable, keras.Layer, keras.Optimizer, keras.Metric, keras.random.SeedGenerator)
_INPUT, _SCHEDULE = keras.layers.InputLayer, keras.optimizers.schedules.LearningRateSchedule
_INERT = (keras.callbacks.ProgbarLogger, keras.KerasTensor, keras.utils.PyDataset)


class KerasState:
    """A back end adds its own holders, its inputs and its random generators."""

    def __init__(self, seam: Seam) -> None:
        self._seam = seam

    def role(self, value: object) -> Role | None:
        kind = type(value)
        if issubclass(kind, _HOLDERS) or self._seam.own_variables(value):
            return "holder"
        if issubclass(kind, _INERT):
            return "inert"
        if issubclass(kind, keras.callbacks.TensorBoard):
            return "scalars"
        return "scope" if issubclass(kind, keras.callbacks.Callback) else None

    def parts(self, holder: Any) -> list[tuple[str, object]]:
        """A `compile` inside the loop makes a new optimizer, and may bring a new loss."""
        return [("optimizer", holder.optimizer)] if getattr(holder, "compiled", False) else []

    def models_in(self, state: object) -> list[object]:
        return found_in(state, keras.Model)

    def for_the_user(self, trained: object) -> object:
        return trained

    def outline(self, holder: Any) -> Outline | None:
        if isinstance(holder, keras.Optimizer):
            return Outline(parts=[_optimizer_line(holder)], settings={}, options=_options(holder))
        if not isinstance(holder, keras.Model) or not holder.built:
            return None
        layers = [each for each in holder._flatten_layers() if not isinstance(each, _INPUT)]
        # By place, since a layer's own name depends on how many the notebook has made.
        settings = {
            f"{name} of layer {index}": float(value)
            for index, layer in enumerate(layers)
            for name, value in _switches(layer).items()
        }
        parts = [_layer_line(layer) for layer in layers]
        if not getattr(holder, "compiled", False):
            return Outline(parts=parts, settings=settings, options={})
        parts[:0] = [_optimizer_line(holder.optimizer), f"the loss {_name(holder.loss)}"]
        return Outline(parts=parts, settings=settings, options=_options(holder.optimizer))

    def export(self, model: Any, stem: Path) -> Path | None:
        if not model.built:
            return None
        optimizers = [o for _, o in _owners(self._seam, model) if isinstance(o, keras.Optimizer)]
        save_weights(model, path := stem.with_suffix(".weights.h5"), without=optimizers)
        return path

    def save(self, holders: Mapping[Way, Any]) -> dict[str, Any]:
        groups = _groups(self._seam, holders)
        places: dict[int, tuple[Way, int]] = {}
        values: dict[Way, list[Any]] = {}
        for way, (_, variables) in groups.items():
            # A variable that several groups share is read once, and the pickle refers to it.
            values[way] = [
                values[first[0]][first[1]] if (first := places.get(id(v))) else self._seam.read(v)
                for v in variables
            ]
            for index, variable in enumerate(variables):
                places.setdefault(id(variable), (way, index))
        builds = {way: _how_built(owner, places) for way, (owner, _) in groups.items()}
        switches = {way: list(map(_switches, layers)) for way, layers in _layers(holders)}
        return {"values": values, "builds": builds, "switches": switches}

    def load(self, holders: Mapping[Way, Any], saved: Any, spared: Collection[int]) -> bool:
        # Layers first, since an optimizer is built for their variables.
        for kind in (keras.Layer, keras.Optimizer):
            groups = _groups(self._seam, holders)
            for way, (owner, _) in groups.items():
                if isinstance(owner, kind) and not owner.built and saved["builds"].get(way):
                    _build(owner, saved["builds"][way], groups)
        pairs: list[tuple[Any, Any]] = []
        for way, (owner, variables) in _groups(self._seam, holders).items():
            values = saved["values"].get(way)
            if values is not None and [tuple(v.shape) for v in variables] == [
                v[0].shape for v in values
            ]:
                pairs += zip(variables, values, strict=True)
            elif values and not isinstance(owner, keras.Metric):
                return False
        for variable, value in pairs:
            if not self._is_spared(variable, spared):
                self._seam.write(variable, value)
        for way, layers in _layers(holders):
            # Outermost first, since `trainable` spreads inwards.
            for layer, switches in zip(layers, saved["switches"].get(way, []), strict=False):
                for name, value in switches.items():
                    if getattr(layer, name, None) != value:
                        setattr(layer, name, value)
        return True

    def _is_spared(self, variable: Any, spared: Collection[int]) -> bool:
        return id(variable) in spared


def _name(value: Any) -> str:
    if isinstance(value, list | tuple | dict):
        return ", ".join(map(_name, value.values() if isinstance(value, dict) else value))
    return value if isinstance(value, str) else getattr(value, "__name__", type(value).__name__)


def _optimizer_line(optimizer: Any) -> str:
    return f"the optimizer {_name(getattr(optimizer, 'inner_optimizer', optimizer))}"


def _options(optimizer: Any) -> dict[str, float]:
    """With those of its schedule. One that is switched off counts as 0."""
    optimizer = getattr(optimizer, "inner_optimizer", optimizer)
    schedule = getattr(optimizer, "_learning_rate", None)
    owners = [optimizer, *([schedule] if isinstance(schedule, _SCHEDULE) else [])]
    return {
        name: float(value or 0)
        for owner in owners
        for name, value in getattr(owner, "__dict__", {}).items()
        if name[0] != "_" and name != "built" and type(value) in (type(None), bool, int, float)
    }


def _layer_line(layer: Any) -> str:
    line = type(layer).__name__
    if activation := vars(layer).get("activation"):
        line += f" ({_name(activation)})"
    own = (*layer._trainable_variables, *layer._non_trainable_variables)
    shapes = ", ".join(str(tuple(variable.shape)) for variable in own)
    return f"{line} with weights {shapes}" if shapes else line


def _layers(holders: Mapping[Way, Any]) -> Iterator[tuple[Way, list[Any]]]:
    return ((w, h._flatten_layers()) for w, h in holders.items() if isinstance(h, keras.Layer))


def _switches(layer: Any) -> dict[str, Any]:
    """Such as a dropout rate that a schedule changes."""
    public = {name: value for name, value in vars(layer).items() if name[0] != "_"}
    numbers = {name: value for name, value in public.items() if type(value) in (int, float)}
    return numbers | {"trainable": layer.trainable}


def _groups(seam: Seam, holders: Mapping[Way, Any]) -> dict[Way, tuple[Any, list[Any]]]:
    """Lists of variables whose order is Keras's own, and so the same in every pass."""
    groups: dict[Way, tuple[Any, list[Any]]] = {}
    for way, holder in holders.items():
        groups |= {
            (*way, *key): (part, _variables(seam, part)) for key, part in _owners(seam, holder)
        }
    return groups


def _owners(seam: Seam, holder: Any) -> Iterator[tuple[Way, Any]]:
    yield (), holder
    if not isinstance(holder, keras.Layer):
        return
    for index, metric in enumerate(holder.metrics):
        yield ("metric", index, metric.name), metric
    # Keras does not count these among a layer's variables.
    for index, layer in enumerate(holder._flatten_layers()):
        for name, value in vars(layer).items():
            if issubclass(type(value), keras.Optimizer) or seam.own_variables(value):
                yield (index, name), value


def _variables(seam: Seam, owner: Any) -> list[Any]:
    if own := seam.own_variables(owner):
        return own
    if isinstance(owner, keras.Variable):
        return [owner]
    if isinstance(owner, keras.random.SeedGenerator):
        return [owner.state]
    if isinstance(owner, keras.Layer):
        of_metrics = set(map(id, owner.metrics_variables))
        return [variable for variable in owner.variables if id(variable) not in of_metrics]
    return list(owner.variables)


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
