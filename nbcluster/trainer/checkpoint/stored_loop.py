"""Going on from another run's checkpoint, since when the cell and its inputs may have changed."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

from nbcluster.protocol.errors import ClusterError
from nbcluster.trainer.checkpoint import differences
from nbcluster.trainer.checkpoint.snapshot import Outline, Snapshotter

_MOST_NAMED = 4


class StoredLoop:
    def __init__(
        self,
        extras: dict[str, Any],
        snapshotter: Snapshotter,
        arrays: Callable[[], differences.Arrays],
    ) -> None:
        self._extras, self._snapshotter, self._arrays = extras, snapshotter, arrays
        self._overruled: list[str] | None = None

    def refusal(self, difference: str) -> ClusterError:
        """With whatever else has changed, which is likely to be the cause."""
        return _refusal([difference, *self._of_models(differences.of_model), *self._of_data()])

    def check_models(self, rate: float | None) -> None:
        """Before the checkpoint is put into them. `rate` is the learning rate that they have."""
        if found := list(self._of_models(differences.of_model)):
            raise _refusal(found)
        if self._overruled is None:
            self._overruled = list(self._of_models(differences.of_settings))
            own, first = self._extras["rate"], self._extras["asked"][1]
            if rate is not None and own is not None and rate not in (own, first):
                self._overruled.insert(0, f"the learning rate at {own:g}, not {rate:g}")

    def check_data(self) -> None:
        """Afterwards, when the arrays that the loop had changed are as it left them."""
        if found := list(self._of_data()):
            raise _refusal(found)

    def total(self, asked: int, *, is_last: bool) -> int:
        """A number of epochs that is new in the cell overrules one that a control has set."""
        begun, total = self._extras["loop"]
        if asked == (before := self._extras["asked"][0]):
            return int(total)
        if not is_last:
            raise _refusal([f"a loop that later ones build on has {asked} epochs, not {before}"])
        if asked < begun:
            raise ClusterError(
                f"The cell asks for {asked} epochs, and the stored run has reached epoch {begun}. "
                f"To go back, use `%cluster fork epoch={asked} epochs={asked}`."
            )
        return asked

    def overruled(self) -> str | None:
        if not self._overruled:
            return None
        return (
            f"The run goes on as its checkpoint has it, with {_listed(self._overruled)}. "
            "`%cluster set` and `%cluster fork` change the learning rate."
        )

    def _of_models(
        self, compare: Callable[[str, Outline, Outline], Iterator[str]]
    ) -> Iterator[str]:
        before = self._extras["outlines"]
        for way, (name, outline) in self._snapshotter.outlines().items():
            if way in before:
                yield from compare(name, before[way][1], outline)

    def _of_data(self) -> Iterator[str]:
        return differences.of_arrays(self._extras["arrays"], self._arrays())


def _listed(found: Iterable[str]) -> str:
    first = list(dict.fromkeys(found))
    return "; ".join(first[:_MOST_NAMED]) + ("; and more" if first[_MOST_NAMED:] else "")


def _refusal(found: Iterable[str]) -> ClusterError:
    return ClusterError(
        f"The cell no longer fits the stored run: {_listed(found)}. The stored run is as it was. "
        "Undo that change, and give any random split or shuffle in other cells a seed; or run the "
        "cell without --resume, to start anew."
    )
