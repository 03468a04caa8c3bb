"""Where a step's batch and variables lie."""

from collections.abc import Sequence
from typing import Any

import jax
import keras
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from nbcluster.trainer.backends.jax import arrays
from nbcluster.trainer.host.batches import map_leaves
from nbcluster.trainer.keras.seam import Batch

_NOTHING = object()


def is_laid_out(variable: Any) -> bool:
    """By a `keras.distribution`. Any other variable is each rank's own between steps, so that
    using it needs no other rank."""
    return len(variable.value.sharding.device_set) > 1


class Layout:
    def __init__(self, variables: Sequence[Any]) -> None:
        distribution = keras.distribution.distribution()
        if (laid_out := next(filter(is_laid_out, variables), None)) is not None:
            mesh = laid_out.value.sharding.mesh
        elif distribution:
            mesh = distribution.device_mesh.backend_mesh
        else:
            in_order = sorted(jax.devices(), key=lambda device: (device.process_index, device.id))
            mesh = Mesh(np.array(in_order), ("batch",))
        axis = distribution.batch_dim_name if distribution else None
        axis = axis if axis in mesh.axis_names else mesh.axis_names[0]
        self.whole = NamedSharding(mesh, PartitionSpec())
        self.by_rows, self._parts = NamedSharding(mesh, PartitionSpec(axis)), mesh.shape[axis]
        # Which parts of a batch this rank's devices take.
        spans = self.by_rows.addressable_devices_indices_map((self._parts,)).values()
        self._own = sorted({span.start or 0 for (span,) in spans})

    def splits(self, batch: Batch) -> bool:
        return batch.divisible and batch.total >= self._parts > 1

    def own_rows(self, batch: Batch) -> int:
        if not self.splits(batch):
            return batch.total
        each = -(-batch.total // self._parts)
        return sum(max(min(each, batch.total - part * each), 0) for part in self._own)

    def place(self, batch: Batch) -> Any:
        """An array's parts must be equal, so the last are padded. `trim` takes that off again."""
        if not self.splits(batch):
            return map_leaves(self._on_all, batch.whole())
        total, each = batch.total, -(-batch.total // self._parts)

        def joined(*parts: Any) -> Any:
            if parts[0] is None or not parts[0].ndim:
                return map_leaves(self._on_all, parts[0])
            own = dict(zip(self._own, parts, strict=True))
            shape = (each * self._parts, *parts[0].shape[1:])
            return jax.make_array_from_callback(
                shape, self.by_rows, lambda index: _padded(own[index[0].start // each], each)
            )

        # A part that is all padding is made of the last row.
        spans = ((min(at * each, total - 1), min((at + 1) * each, total)) for at in self._own)
        return keras.tree.map_structure(joined, *(batch.rows(*span) for span in spans))

    def trim(self, data: Any, total: int) -> Any:
        """Within a step, where the compiler allows unequal parts."""

        def trimmed(leaf: Any) -> Any:
            return (
                jax.lax.with_sharding_constraint(leaf[:total], self.by_rows) if leaf.ndim else leaf
            )

        return map_leaves(trimmed, data)

    def _on_all(self, array: np.ndarray) -> Any:
        return jax.make_array_from_callback(array.shape, self.whole, lambda index: array)


def _padded(rows: np.ndarray, count: int) -> np.ndarray:
    return rows if len(rows) == count else rows[np.minimum(np.arange(count), len(rows) - 1)]


class State:
    """A model's variables as the arrays that a step takes and gives back."""

    def __init__(self, groups: Sequence[Sequence[Any]]) -> None:
        self.sizes = tuple(map(len, groups))
        self.variables = variables = [variable for group in groups for variable in group]
        self.layout = Layout(variables)
        self._stays = list(map(is_laid_out, variables))
        self.shardings = [
            variable.value.sharding if stays else self.layout.whole
            for variable, stays in zip(variables, self._stays, strict=True)
        ]
        self.key = self.sizes, self.layout.by_rows, tuple(self.shardings)
        # What the last step gave, and what each variable was given of it.
        self._arrays: list[Any] = [_NOTHING] * len(variables)
        self._given = self._arrays

    def read(self) -> list[Any]:
        each = zip(self.variables, self._given, self._arrays, self.shardings, strict=True)
        return [
            array if variable._value is given else _spread(variable.value, sharding)
            for variable, given, array, sharding in each
        ]

    def write(self, values: list[Any]) -> None:
        each = zip(values, self._stays, strict=True)
        self._given = [value if stays else value.addressable_data(0) for value, stays in each]
        self._arrays = values
        for variable, value in zip(self.variables, self._given, strict=True):
            variable._value = value


def _spread(value: Any, sharding: Any) -> Any:
    return value if len(value.sharding.device_set) > 1 else arrays.replicated(value, sharding)
