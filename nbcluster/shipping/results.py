"""What a cell assigned or changed: packing it in a trainer, and opening it in the notebook."""

import difflib
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from types import FunctionType
from typing import Any

from dask.utils import format_bytes

from nbcluster.protocol.blobs import Bytes
from nbcluster.protocol.spec import Blob, Parcel, RunSpec
from nbcluster.shipping import kinds, modules, random_state, registry
from nbcluster.shipping.changes import ChangeWatch
from nbcluster.shipping.diagnosis import culprit, models_inside
from nbcluster.shipping.packing import Packer
from nbcluster.shipping.remote_values import Origin, RemoteValue, Staying
from nbcluster.shipping.unpacking import Unpacker, apply_settings, refill, settle

# The cell's last expression travels under this name.
LAST_EXPRESSION = "<last expression>"
_MACHINERY = re.compile(r"__\w+__|_+|_[iod]h|_i+|_i?\d+|_exit_code|In|Out|get_ipython|exit|quit")


def is_machinery(name: str) -> bool:
    """Python's and IPython's own names."""
    return bool(_MACHINERY.fullmatch(name))


def assigned_names(before: Mapping[str, Any], after: Mapping[str, Any]) -> dict[str, Any]:
    return {
        name: value
        for name, value in after.items()
        if not is_machinery(name) and (name not in before or before[name] is not value)
    }


class _Shown:
    """Stands for a last expression that stayed on the workers."""

    def __init__(self, text: str) -> None:
        self._text = text

    def __repr__(self) -> str:
        return self._text


class ResultPacker(Packer):
    def __init__(
        self,
        spec: RunSpec,
        workers: int,
        inputs: Mapping[str, Any],
        namespace: dict[str, Any],
        watch: ChangeWatch,
        folder: Path,
        generators: random_state.State,
        staying: Mapping[str, Staying] = {},
    ) -> None:
        known = watch.known
        if not spec.in_place:
            # The caller's objects stay as they are, so changed ones come back as copies.
            by_identity = (type, FunctionType)
            known = {k: i for k, i in known.items() if isinstance(watch.anchors[i], by_identity)}
        super().__init__(namespace, known, spec.keras_backend)
        self._spec, self._workers, self._folder = spec, workers, folder
        # Unchanged ones would only make the notebook import TensorFlow.
        self.sends_settings = kinds.settings() != watch.settings_before
        self.notices: list[str] = []
        self.remote_values: dict[str, RemoteValue] = {}
        self._staying = staying

        values = assigned_names(inputs, namespace)
        unchanged_names = {n: v for n, v in inputs.items() if n in namespace and n not in values}
        always = {*spec.outputs, *self._add_changes(watch, unchanged_names, values)}
        values |= {name: namespace[name] for name in always if name in namespace}
        for name, value in values.items():
            self._add_value(name, value, any_size=name in always)
        self.notices += (_unset_output(n, values) for n in spec.outputs if n not in namespace)
        for name in inputs.keys() - namespace.keys():
            self.add("delete", name)
        self._add_module_state()
        self.add("random", generators)
        registry.add_registrations(self)
        if self.remote_values:
            listed = ", ".join(f"`{k.name}` ({k.description})" for k in self.remote_values.values())
            pullable = [name for name, value in self.remote_values.items() if value.can_travel]
            pull = f" `%cluster pull {pullable[0]}` fetches one." if pullable else ""
            self.notices.append(f"Left on the workers for later %%cluster cells: {listed}.{pull}")

    def _add_changes(
        self, watch: ChangeWatch, named: Mapping[str, Any], assigned: Mapping[str, Any]
    ) -> set[str]:
        """Add what can be updated in place; return the names that must come back whole."""
        # An input that has been sharded, and stays, leaves the notebook's object as it was.
        left = [watch.reachable(assigned[name]) for name in self._staying]
        changed = set(watch.changed()).difference(*left)
        holders = {name: watch.reachable(value) & changed for name, value in named.items()}
        names = {name for name, inside in holders.items() if inside}
        if not self._spec.in_place:
            return names
        self.add("changed", sorted(names))
        rebound: set[str] = set()
        for index in sorted(changed):
            anchor = watch.anchors[index]
            kind = kinds.kind_of_anchor(anchor)
            assert kind.contents is not None
            if kind.refill is None:
                self.known = {key: i for key, i in self.known.items() if i != index}
                for name in (name for name, value in named.items() if value is anchor):
                    rebound.add(name)
                    self.notices.append(
                        f"The cell changed `{name}` in place. The name has the new value, but "
                        "other references to the old object do not."
                    )
            elif self._trial(kind.contents(anchor))[1] is None:
                self.add("refill", index, kind.contents(anchor))
            else:
                name = next((n for n, inside in holders.items() if index in inside), "an input")
                part, leaf = culprit(name, named.get(name, anchor), self.namespace)
                self.notices.append(
                    f"The cell changed `{name}`, but the change cannot come back, because "
                    f"`{part}` is a {type(leaf).__name__}. The notebook has the old contents."
                )
        return rebound

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, Path) and value.is_relative_to(self._folder):
            return _in_this_folder, (str(value.relative_to(self._folder)),)
        return super().reducer_override(value)

    def _add_module_state(self) -> None:
        sources = (file.path for file in self._spec.files if file.path.endswith(".py"))
        packages = {part.removesuffix(".py") for path in sources for part in path.split("/")}
        for owner, name in modules.assigned_attributes(self._spec.source, packages, self.namespace):
            if self._trial(vars(owner)[name])[1] is None:
                self.add("attribute", owner, name, vars(owner)[name])

    def _trial(self, value: object) -> tuple[Packer, Exception | None]:
        trial = Packer(self.namespace, self.known, self._spec.keras_backend)
        try:
            trial.add(value)
        except Exception as error:
            return trial, error
        return trial, None

    def _add_value(self, name: str, value: object, *, any_size: bool) -> None:
        trial, error = self._trial(value)
        if staying := self._staying.get(name):
            self._leave(name, staying, tuple(trial.globals_read))
            return
        too_large = trial.size > self._spec.limits.return_bytes and not trial.weight_bytes
        if error is None and (any_size or not too_large):
            self.add("name", name, value)
        elif name == LAST_EXPRESSION:
            self.add("name", name, _Shown(repr(value)))
        else:
            description = f"{type(value).__name__} of {format_bytes(trial.size)}"
            if error:
                part, leaf = culprit(name, value, self.namespace)
                cause = "it" if part == name else f"{part}, a {type(leaf).__name__},"
                description = f"{type(value).__name__}; {cause} cannot be pickled"
            inside = models_inside(value, self.namespace)
            copies = tuple(model for model in inside if model not in self._staying)
            self._leave(name, Staying(description, not error, copies), tuple(trial.globals_read))

    def _leave(self, name: str, value: Staying, needs: tuple[str, ...]) -> None:
        description, origin = value.description, _origin(self._spec, self._workers)
        if value.copies:
            description += f"; it keeps its own copy of {', '.join(value.copies)}"
        self.remote_values[name] = RemoteValue(
            origin, name, description, value.can_travel, needs, value.copies
        )
        self.add("name", name, self.remote_values[name])


def _unset_output(name: str, assigned: Collection[str]) -> str:
    hints = (f" Did you mean `{close}`?" for close in difflib.get_close_matches(name, assigned, 1))
    return f"`-o {name}` brought nothing back: the cell left no such name.{''.join(hints)}"


def _in_this_folder(path: str) -> Path:
    """A path resolved in the trainer's folder means the same place in the notebook's."""
    return Path.cwd() / path


def _origin(spec: RunSpec, workers: int) -> Origin:
    first_line = spec.source.strip().partition("\n")[0]
    cell = f"run {spec.name}, which begins `{first_line}`"
    return Origin(spec.id, cell, workers, spec.strategy, spec.framework)


@dataclass
class Results:
    """A cell's results, built but not yet in the notebook."""

    values: dict[str, Any] = field(default_factory=dict)
    last_expression: Any = None
    deleted: list[str] = field(default_factory=list)
    # Inputs that are updated in place.
    changed: list[str] = field(default_factory=list)
    # The seeded generators that the cell has moved.
    generators: random_state.State = field(default_factory=dict)
    _refills: list[tuple[object, object]] = field(default_factory=list)
    _registrations: list[tuple[str, object]] = field(default_factory=list)
    _attributes: list[tuple[object, str, object]] = field(default_factory=list)
    _merged: set[str] = field(default_factory=set)
    _unsettled: list[object] = field(default_factory=list)
    _apply_settings: Callable[[], None] = lambda: None

    @classmethod
    def open(
        cls,
        parcel: Parcel,
        open_blob: Callable[[Blob], Bytes],
        namespace: dict[str, Any],
        anchors: Sequence[object],
    ) -> "Results":
        unpacker = Unpacker(parcel, open_blob, namespace, anchors)
        results = cls(_apply_settings=partial(apply_settings, unpacker.settings))
        for record in unpacker.records():
            match record:
                case ("name", name, value):
                    results.values[name] = value
                case ("random", generators):
                    results.generators = generators
                case ("changed", names):
                    results.changed = names
                case ("delete", name):
                    results.deleted.append(name)
                case ("refill", index, contents):
                    results._refills.append((anchors[index], contents))
                case ("attribute", owner, name, value):
                    results._attributes.append((owner, name, value))
                case ("register", name, value):
                    results._registrations.append((name, value))
        # New objects may be complete only once the notebook's own are refilled.
        results._unsettled = unpacker.filled
        if not results._refills:
            settle(unpacker.filled)
        results.last_expression = results.values.pop(LAST_EXPRESSION, None)
        return results

    def adopt_inputs(self, inputs: Mapping[str, Any], namespace: dict[str, Any]) -> None:
        """For inputs that were rebuilt from their parcel. The changed ones count as results; the
        others, which the results' functions may read, only fill in for names that are missing."""
        self._update_in_place()
        self.values = {name: inputs[name] for name in self.changed} | self.values
        for name in inputs.keys() - {*self.values, *self.deleted}:
            namespace.setdefault(name, inputs[name])

    def _update_in_place(self) -> None:
        for anchor, contents in self._refills:
            refill(anchor, contents)
        settle([*self._unsettled, *(anchor for anchor, _ in self._refills)])
        self._refills, self._unsettled = [], []

    def merge(self, namespace: dict[str, Any], skip: Collection[str] = ()) -> None:
        """Make the notebook what it would be had the cell run there."""
        self._update_in_place()
        for name, value in self._registrations:
            registry.register(name, value)
        for owner, name, value in self._attributes:
            setattr(owner, name, value)
        self._apply_settings()
        self._attributes = []
        self._merged = self.values.keys() - set(skip)
        namespace.update({name: value for name, value in self.values.items() if name not in skip})
        for name in self.deleted:
            if name not in skip:
                namespace.pop(name, None)

    def release_replaced(self, namespace: Mapping[str, Any]) -> None:
        """Let go of what the notebook has let go of, or each rerun of a cell would leak a model."""
        for name in self._merged & self.values.keys():
            if namespace.get(name) is not self.values[name]:
                del self.values[name]
