"""Taking a rank's rows before a dataset's `map`, so that it decodes only those.

It applies to pipelines that end `map(...).batch(...)`, with any `shuffle`, `repeat`, `take`,
`prefetch` or options between and after. A `cache`, a `filter`, a random `map` or one over whole
batches needs every element, so there each rank decodes them all.
"""

import re
from collections.abc import Callable, Iterator
from functools import partial
from itertools import starmap
from typing import Any

import tensorflow as tf
from tensorflow.python.data.ops import (
    batch_op,
    dataset_ops,
    map_op,
    prefetch_op,
    repeat_op,
    shuffle_op,
    take_op,
)
from tensorflow.python.data.util import structure

from nbcluster.trainer.backends.tensorflow.batches import (
    checksums,
    in_order,
    map_leaves,
    take_rows,
)
from nbcluster.trainer.backends.tensorflow.gang import Gang, Tensor
from nbcluster.trainer.backends.tensorflow.plan import rows_of
from nbcluster.trainer.keras.seam import Batch

_MAPS = (map_op._MapDataset, map_op._ParallelMapDataset)
_BATCHES = (batch_op._BatchDataset, batch_op._ParallelBatchDataset)
# Stages that do not look inside elements, and so can come before a map as well as after it.
_MOVABLE = (
    prefetch_op._PrefetchDataset,
    repeat_op._RepeatDataset,
    shuffle_op._ShuffleDataset,
    take_op._TakeDataset,
    dataset_ops._OptionsDataset,
)


def decode_own_rows(dataset: Any, gang: Gang) -> Callable[[], Iterator[Batch]] | None:
    """A function that gives an epoch's batches, or None if the pipeline does not allow it."""
    after, batch = _peel(dataset, _MOVABLE)
    if gang.ranks == 1 or not isinstance(batch, _BATCHES):
        return None
    before, source = _peel(batch._input_dataset, (*_MOVABLE, *_MAPS))
    maps = [stage for stage in before if isinstance(stage, _MAPS)]
    if not maps or any(map(_has_state, maps)) or not _can_batch(source) or not _is_dense(batch):
        return None
    raw = _rebuild([stage for stage in before if not isinstance(stage, _MAPS)], source)
    raw = _rebuild(after, raw.batch(batch._batch_size, drop_remainder=batch._drop_remainder))
    decoder = _Decoder(maps, gang)
    own = in_order(raw.map(decoder.own_rows).prefetch(2))
    return lambda: starmap(decoder.batch, iter(own))


def _has_state(stage: Any) -> bool:
    """Random draws and counters depend on the rows that came before, other ranks' included."""
    graph = stage._map_func.function.graph.as_graph_def()
    nodes = [*graph.node, *(node for f in graph.library.function for node in f.node_def)]
    return any(re.match("Random|Truncated|Sample|Rng|Assign|ResourceCount", n.op) for n in nodes)


def _is_dense(dataset: Any) -> bool:
    return all(isinstance(spec, tf.TensorSpec) for spec in tf.nest.flatten(dataset.element_spec))


def _can_batch(dataset: Any) -> bool:
    specs = tf.nest.flatten(dataset.element_spec)
    return _is_dense(dataset) and all(spec.shape.is_fully_defined() for spec in specs)


def _peel(dataset: Any, kinds: Any) -> tuple[list[Any], Any]:
    """The last stages that are of these kinds, first to last, and the dataset that they take."""
    stages: list[Any] = []
    while isinstance(dataset, kinds):
        stages.insert(0, dataset)
        dataset = dataset._input_dataset
    return stages, dataset


def _rebuild(stages: list[Any], dataset: Any) -> Any:
    for stage in stages:
        if isinstance(stage, shuffle_op._ShuffleDataset):
            dataset = _reshuffled(stage, dataset)
        elif isinstance(stage, repeat_op._RepeatDataset):
            dataset = dataset.repeat(stage._count)
        elif isinstance(stage, take_op._TakeDataset):
            dataset = dataset.take(stage._count)
    return dataset


def _reshuffled(stage: Any, dataset: Any) -> Any:
    """The same shuffle, with the same seeds. Kept, so that a second `fit` gets new orders."""
    if "_moved" not in vars(stage):
        variant = tf.raw_ops.ShuffleDatasetV3(
            input_dataset=dataset._variant_tensor,
            buffer_size=stage._buffer_size,
            seed=stage._seed,
            seed2=stage._seed2,
            seed_generator=tf.raw_ops.DummySeedGenerator(),
            reshuffle_each_iteration=stage._reshuffle_each_iteration,
            **dataset._flat_structure,
        )
        moved = dataset_ops._VariantDataset(variant, dataset.element_spec)
        vars(moved).update(_stands_for=[stage], _inputs=lambda: [dataset])
        stage._moved = (moved, dataset)
    return stage._moved[0]


class _Decoder:
    def __init__(self, maps: list[Any], gang: Gang) -> None:
        self._maps, self._gang = maps, gang

    def decode(self, raw: Any) -> Any:
        """Apply the maps to each row, by their functions as they were traced."""

        def one(row: Any) -> Any:
            for stage in self._maps:
                function = stage._map_func
                inputs = structure.to_tensor_list(stage._input_dataset.element_spec, row)
                outputs = function.function(*inputs)
                row = structure.from_compatible_tensor_list(function.output_structure, outputs)
            return row

        return tf.map_fn(one, raw, fn_output_signature=self._maps[-1].element_spec)

    def own_rows(self, *element: Any) -> tuple[Any, Any, Tensor, Tensor]:
        spec = self._maps[0]._input_dataset.element_spec
        raw = tf.nest.pack_sequence_as(spec, tf.nest.flatten(element))
        gang, total = self._gang, tf.shape(tf.nest.flatten(raw)[0])[0]
        start, _ = rows_of(gang.own_replicas[0], gang.replicas, total)
        _, end = rows_of(gang.own_replicas[-1], gang.replicas, total)
        start, end = (tf.where(total < gang.replicas, *pair) for pair in ((0, start), (total, end)))
        return raw, self.decode(map_leaves(lambda leaf: leaf[start:end], raw)), start, end

    def batch(self, raw: Any, decoded: Any, first: Tensor, last: Tensor) -> Batch:
        first, last = int(first), int(last)

        def rows(start: int, end: int) -> Any:
            if (start, end) == (first, last):
                return decoded
            if first <= start and end <= last:
                return map_leaves(lambda leaf: take_rows(leaf, start - first, end - first), decoded)
            return self.decode(map_leaves(lambda leaf: leaf[start:end], raw))

        return Batch(len(tf.nest.flatten(raw)[0]), rows, partial(checksums, raw))
