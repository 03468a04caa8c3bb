"""Batches from Python: a generator, a `PyDataset` or a `DataLoader`."""

from collections.abc import Iterator
from typing import Any

from nbcluster.trainer.core.gang import Gang
from nbcluster.trainer.core.seeds import TorchSeed
from nbcluster.trainer.host.batches import as_arrays, batch_of
from nbcluster.trainer.keras.indexed import Indexed, InTurns, of_py_dataset, order_of_py_dataset
from nbcluster.trainer.keras.seam import OF_A_GENERATOR, Batch, Reading, Source


def source_of(adapter: Any, gang: Gang, reading: Reading) -> Source:
    is_shared = gang.ranks > 1 and reading.share is not None
    if is_shared and hasattr(adapter, "py_dataset"):
        return _PyDataset(adapter, gang, reading)
    if not hasattr(adapter, "_dataloader"):
        return _Whole(adapter, OF_A_GENERATOR if is_shared else None)
    return _Replayable(_Loader(adapter, gang, reading) if is_shared else _Whole(adapter, None))


class _Whole(Source):
    """Every rank reads all of it."""

    def __init__(self, adapter: Any, obstacle: str | None) -> None:
        self._adapter, self._obstacle = adapter, obstacle

    def epoch(self) -> Iterator[Batch]:
        loader = getattr(self._adapter, "_dataloader", None)
        yield from map(batch_of, self._adapter.get_numpy_iterator() if loader is None else loader)

    def obstacle(self) -> str | None:
        return self._obstacle


class _InTurns(_Whole):
    def __init__(self, adapter: Any, source: Indexed, gang: Gang, reading: Reading) -> None:
        super().__init__(adapter, None)
        self._turns = InTurns(source, gang, reading, batch_of)

    def epoch(self) -> Iterator[Batch]:
        return self._turns.batches(self._order()) if self._turns.is_possible else super().epoch()

    def obstacle(self) -> str | None:
        return self._turns.obstacle

    def _order(self) -> Iterator[Any]:
        raise NotImplementedError


class _PyDataset(_InTurns):
    def __init__(self, adapter: Any, gang: Gang, reading: Reading) -> None:
        super().__init__(adapter, of_py_dataset(adapter, reading, as_arrays), gang, reading)
        if self._turns.is_possible:
            # Its threads would make every batch.
            adapter.enqueuer = None

    def _order(self) -> Iterator[int]:
        return order_of_py_dataset(self._adapter)


class _Loader(_InTurns):
    def __init__(self, adapter: Any, gang: Gang, reading: Reading) -> None:
        self._loader = loader = adapter._dataloader
        data = loader.dataset
        code = {n: getattr(data, n) for n in ("__getitem__", "__getitems__") if hasattr(data, n)}
        source = Indexed(
            f"`{type(data).__name__}`", code, lambda rows: as_arrays(self._fetch(rows))
        )
        source.code["collate_fn"] = loader.collate_fn
        if any(base.__name__ == "IterableDataset" for base in type(data).__mro__):
            source.obstacle = f"{source.title} gives its rows only one after another"
        elif loader.num_workers:
            source.obstacle = "the `DataLoader` has `num_workers`"
        elif type(loader).__iter__.__module__ != "torch.utils.data.dataloader":
            source.obstacle = f"`{type(loader).__name__}` has its own `__iter__`"
        super().__init__(adapter, source, gang, reading)

    def _order(self) -> Iterator[Any]:
        # Its own iterator, so that it draws what it would have drawn.
        iterator = iter(self._loader)
        self._fetch = iterator._dataset_fetcher.fetch
        yield from iterator._sampler_iter


class _Replayable(Source):
    """A loader takes its order from PyTorch's global generator, as it stands when a pass begins.
    Steps and callbacks move that too, and are left out when the input is read again."""

    def __init__(self, source: Source) -> None:
        self._source = source
        self._passes = 0
        # The generator's state before the first pass and the latest. A checkpoint holds this very
        # dict, since a pass begins only after `save`.
        self._states: dict[int, bytes | None] | None = None
        self._earlier: dict[int, bytes | None] = {}

    def epoch(self) -> Iterator[Batch]:
        # One before the first `save` only builds the model.
        if self._states is not None:
            self._passes += 1
            TorchSeed.load(self._earlier.pop(self._passes, None))
            if self._passes > 2:
                del self._states[self._passes - 1]
            self._states[self._passes] = TorchSeed.save()
        yield from self._source.epoch()

    def obstacle(self) -> str | None:
        return self._source.obstacle()

    def save(self) -> Any:
        self._states = {} if self._states is None else self._states
        return self._states

    def load(self, saved: Any) -> None:
        self._earlier, self._states = dict(saved), saved
        saved.clear()
