"""Values that stay on the workers, and what stands for them in the notebook."""

from dataclasses import dataclass
from typing import Any

from nbcluster.protocol.errors import ClusterError
from nbcluster.protocol.spec import Framework, StrategyName

# A trainer's own values by (run, name). None in the notebook.
store: dict[tuple[str, str], object] | None = None


@dataclass(frozen=True)
class Origin:
    """The run that made a value. Only the same trainers can use it."""

    run: str
    cell: str
    workers: int
    strategy: StrategyName
    framework: Framework = "tensorflow"


@dataclass(frozen=True)
class Staying:
    """A sharded value that the ranks have agreed to keep."""

    description: str
    can_travel: bool
    # The models that come back, and whose tensors it shares.
    copies: tuple[str, ...] = ()


class _NotHereError(ClusterError, AttributeError):
    """An AttributeError, so that `hasattr` and IPython's display can look at a placeholder."""


@dataclass(frozen=True, repr=False, eq=False)
class RemoteValue:
    """Pickled to the trainers that hold the value, it turns back into that value."""

    origin: Origin
    name: str
    description: str
    can_travel: bool
    # The notebook's names that its functions read.
    needs: tuple[str, ...] = ()
    # The notebook's models that it holds, and that later cells get afresh.
    copies: tuple[str, ...] = ()

    def __repr__(self) -> str:
        return f"<{self.description}, on the workers. {self._advice()}>"

    def _advice(self) -> str:
        pull = f"`%cluster pull {self.name}` fetches it."
        return pull if self.can_travel else "Only %%cluster cells can use it."

    def _refuse(self, *_: object, **__: object) -> Any:
        raise _NotHereError(f"`{self.name}` stayed on the workers. {self._advice()}")

    __getattr__ = __getitem__ = __iter__ = __len__ = __call__ = __bool__ = _refuse
    __next__ = __add__ = __sub__ = __mul__ = __truediv__ = __matmul__ = _refuse

    def __reduce__(self) -> tuple[Any, ...]:
        return _arrive, tuple(vars(self).values())


def _arrive(origin: Origin, name: str, *details: Any) -> object:
    if store is None:
        return RemoteValue(origin, name, *details)
    if (origin.run, name) not in store:
        raise ClusterError(
            f"`{name}` stayed on the workers, but these trainers do not have it: they have "
            f"restarted, or this run has other workers than the {origin.workers} that made it. "
            f"Run the cell that made it again: {origin.cell}."
        )
    return store[origin.run, name]
