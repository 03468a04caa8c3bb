"""The notebook's values that a cell reaches: packing them, and opening them in a trainer."""

import ast
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from dask.utils import format_bytes

from nbcluster.protocol.blobs import Bytes
from nbcluster.protocol.errors import ClusterError
from nbcluster.protocol.spec import Blob, Parcel
from nbcluster.shipping import kinds, modules, paths, random_state, registry
from nbcluster.shipping.diagnosis import culprit
from nbcluster.shipping.packing import Packer
from nbcluster.shipping.reads import CellReads
from nbcluster.shipping.remote_values import RemoteValue
from nbcluster.shipping.unpacking import Unpacker, apply_settings, settle
from nbcluster.shipping.verbosity import Verbosity

# IPython's own. A trainer has its own of these.
_NEVER_SENT = {"get_ipython", "exit", "quit", "open", "display", "__name__", "__builtins__"}


def over_limit(what: str, size: int, limit: int) -> ClusterError:
    return ClusterError(
        f"{what} brings what this cell sends to {format_bytes(size)}, over the limit of "
        f"{format_bytes(limit)}. Read large data inside the cell from an absolute path or URL "
        "that the workers can reach, or raise the Dask setting nbcluster.ship.limit."
    )


@dataclass
class Wanted:
    name: str
    # How the cell reaches it: the functions on the way, outermost first.
    route: tuple[str, ...] = ()
    # Names that the cell has assigned by then, so that the notebook's values are not needed.
    assigned: frozenset[str] = frozenset()


class InputPacker(Packer):
    def __init__(
        self,
        tree: ast.Module,
        namespace: Mapping[str, Any],
        extra: Sequence[str],
        limit: int,
        generators: random_state.State,
        *,
        resumes: bool = False,
    ) -> None:
        super().__init__(namespace)
        self._limit, self._resumes = limit, resumes
        self.sent: dict[str, object] = {}
        reads = CellReads(tree)
        for part in reads.trees:
            self.note_code(compile(part, "<cell>", "exec", dont_inherit=True), "")
            self.strings |= paths.patterns_in(part)
        self.strings |= reads.shell_words
        # Every global that the cell or its functions name.
        self.reached = {*self.globals_read, *reads.names, *extra}
        self.globals_read.clear()

        self._wanted = deque(Wanted(name) for name in extra)
        self._wanted += (Wanted(name, (), assigned) for name, assigned in reads.names.items())
        self._add_wanted()
        self.own_modules = modules.own_modules(self.modules, Path.cwd())
        if packages := self.own_modules.packages:
            self._add_module_state(packages)
        registry.add_registrations(self)
        self._follow_globals(Wanted(""))
        self._add_wanted()
        self._check_remote_values()
        self.add("verbosity", vars(Verbosity.here()))
        self.add("random", generators)
        self.add("anchors", list(self.anchors.values()))

    def reduce_by_kind(self, value: Any) -> Any:
        if self._resumes and (reduce := kinds.kind_of(value).reduce_unread):
            return reduce(value)
        return super().reduce_by_kind(value)

    def _add_module_state(self, packages: set[str]) -> None:
        changeable = [value for value in self.sent.values() if id(value) in self.anchors]
        for owner, attribute in [
            *modules.assigned_attributes(modules.earlier_cells(), packages, self.namespace),
            *modules.attributes_holding(packages, changeable),
        ]:
            wanted = Wanted(f"{owner.__name__}.{attribute}")
            self._add_checked(wanted, "attribute", owner, attribute, vars(owner)[attribute])

    def _check_remote_values(self) -> None:
        for name, value in self.sent.items():
            if isinstance(value, RemoteValue) and (both := self.sent.keys() & set(value.copies)):
                raise ClusterError(
                    f"`{name}` stayed on the workers with its own copy of `{min(both)}`, so "
                    f"training one would not change the other. Create `{name}` in this cell."
                )

    def _add_wanted(self) -> None:
        while self._wanted:
            wanted = self._wanted.popleft()
            name = wanted.name
            if name in self.namespace and name not in self.sent and not self._is_ipythons(name):
                self._add_value(wanted, self.namespace[name])
                self._follow_globals(wanted)

    def _is_ipythons(self, name: str) -> bool:
        home = getattr(self.namespace[name], "__module__", None) if name in _NEVER_SENT else ""
        return home is None or home.startswith(("IPython", "ipykernel", "io", "_io"))

    def _add_value(self, wanted: Wanted, value: object) -> None:
        self.sent[wanted.name] = value
        self.anchor(value)
        self.strings.update(paths.strings_in(value))
        if isinstance(value, RemoteValue):
            self.globals_read.update(dict.fromkeys(value.needs, wanted.name))
        self._add_checked(wanted, "name", wanted.name, value)

    def _add_checked(self, wanted: Wanted, *record: object) -> None:
        try:
            self.add(*record)
        except Exception as error:
            raise self._refusal(wanted, record[-1], error) from None
        if self.size > self._limit:
            raise over_limit(f"`{wanted.name}`", self.size, self._limit)

    def _follow_globals(self, source: Wanted) -> None:
        self.reached |= self.globals_read.keys()
        # Ahead of the cell's later reads, by which time it has assigned more names.
        self._wanted.extendleft(
            Wanted(name, (*source.route, reader), source.assigned)
            for name, reader in self.globals_read.items()
            if name not in source.assigned
        )
        self.globals_read.clear()

    def _refusal(self, wanted: Wanted, value: object, error: Exception) -> ClusterError:
        part, leaf = culprit(wanted.name, value, self.namespace)
        route = "The cell uses it directly."
        if wanted.route:
            route = f"The cell reaches it through {' -> '.join(f'`{f}`' for f in wanted.route)}."
        reason = str(error).strip().splitlines()[0] if str(error).strip() else type(error).__name__
        return ClusterError(
            f"`{wanted.name}` cannot be sent to the workers: `{part}` is a "
            f"{type(leaf).__name__} ({reason}). {route} Create it inside the cell instead, so "
            "that each worker makes its own."
        )


def open_inputs(
    parcel: Parcel,
    open_blob: Callable[[Blob], Bytes],
    namespace: dict[str, Any],
    values: dict[str, Any],
    *,
    takes_random_state: bool = False,
) -> list[object]:
    """Put the inputs in `values`, and return the anchors in the notebook's order.

    `namespace` becomes the globals of their functions.
    """
    unpacker = Unpacker(parcel, open_blob, namespace)
    # A framework that the notebook has loaded, and the cell does not use, stays out of here.
    early = _of_loaded_frameworks(unpacker.settings)
    apply_settings(early)
    records = unpacker.records()
    late = _of_loaded_frameworks(unpacker.settings)
    apply_settings({name: late[name] for name in late if name not in early})
    anchors: list[object] = []
    for record in records:
        match record:
            case ("name", name, value):
                values[name] = value
            case ("attribute", module, name, value):
                setattr(module, name, value)
            case ("verbosity", fields):
                Verbosity(**fields).apply()
            case ("random", generators) if takes_random_state:
                random_state.apply(generators)
            case ("anchors", found):
                anchors = found
            case ("register", name, value):
                registry.register(name, value)
    settle(unpacker.filled)
    return anchors


def _of_loaded_frameworks(settings: dict[str, Any]) -> dict[str, Any]:
    loaded = {framework.__name__ for framework in kinds.frameworks()}
    return {name: values for name, values in settings.items() if name in loaded}
