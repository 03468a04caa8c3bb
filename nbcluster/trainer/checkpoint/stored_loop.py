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
        arrays: differences.Arrays,
        numbers: dict[str, float],
        asked: tuple[int, float | None],
    ) -> None:
        """The last three are as this loop begins. `asked` is its epochs and its learning rate."""
        self._extras, self._snapshotter, (self._epochs, rate) = extras, snapshotter, asked
        self._of_data = list(differences.of_arrays(extras["arrays"], arrays))
        self._overruled = list(self._of_models(differences.of_settings))
        (epochs_before, first_rate), own = extras["asked"], extras["rate"]
        if rate is not None and own is not None and rate not in (own, first_rate):
            self._overruled.insert(0, f"the learning rate at {own:g}, not {rate:g}")
        self._applied = [*self._of_models(differences.of_options)] + [
            f"{name} from {old:g} to {new:g}"
            for name, old, new in differences.of_numbers(extras["numbers"], numbers)
            if (old, new) not in ((epochs_before, self._epochs), (first_rate, rate))
        ]

    @property
    def has_new_total(self) -> bool:
        return bool(self._epochs != self._extras["asked"][0])

    def refusal(self, difference: str) -> ClusterError:
        """With whatever else has changed, which is likely to be the cause."""
        return refusal([difference, *self._of_models(differences.of_model), *self._of_data])

    def check(self) -> None:
        """Before the checkpoint is put in, and once the models are built if they were not."""
        if found := [*self._of_models(differences.of_model), *self._of_data]:
            raise refusal(found)

    def total(self, *, is_last: bool) -> int:
        """A number of epochs that is new in the cell overrules one that a control has set."""
        (begun, total), asked, before = self._extras["loop"], self._epochs, self._extras["asked"][0]
        if not self.has_new_total:
            return int(total)
        if not is_last:
            raise refusal([f"a loop that later ones build on has {asked} epochs, not {before}"])
        if asked < begun:
            raise ClusterError(
                f"The cell asks for {asked} epochs, and the stored run has reached epoch {begun}. "
                "`%cluster fork` goes back to an earlier one."
            )
        return asked

    def notices(self, *, is_fork: bool) -> Iterator[str]:
        # A fork begins before whatever its parent's callbacks have done to the notebook's model.
        if self._overruled and not is_fork:
            yield (
                f"The run goes on as its checkpoint has it, with {_listed(self._overruled)}. "
                "`%cluster set` and `%cluster fork` change the learning rate."
            )
        if self._applied:
            yield (
                f"Since the checkpoint was saved, you have changed {_listed(self._applied)}. If "
                "the training depends on that, it will differ from an unbroken run's."
            )

    def _of_models(
        self, compare: Callable[[str, Outline, Outline], Iterator[str]]
    ) -> Iterator[str]:
        before = self._extras["outlines"]
        for way, (name, outline) in self._snapshotter.outlines().items():
            if way in before:
                yield from compare(name, before[way][1], outline)


def _listed(found: Iterable[str]) -> str:
    first = list(dict.fromkeys(found))
    return "; ".join(first[:_MOST_NAMED]) + ("; and more" if first[_MOST_NAMED:] else "")


def refusal(found: Iterable[str]) -> ClusterError:
    return ClusterError(
        f"The cell no longer fits the stored run: {_listed(found)}. The stored run is as it was. "
        "Undo that change, give any random split or shuffle a seed, and run the cells that make "
        "the model and the data again. Or run the cell without --resume, to start anew."
    )
