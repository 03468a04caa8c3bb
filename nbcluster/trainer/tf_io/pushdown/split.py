"""Reading a pipeline that has been parted: each rank finishes only its share."""

import functools
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from itertools import islice, pairwise, starmap
from typing import Any

import tensorflow as tf
from tensorflow.python.data.util import structure
from tensorflow.python.ops import script_ops

from nbcluster.shipping.kinds import hooks
from nbcluster.trainer.core.gang import Gang
from nbcluster.trainer.keras.seam import Batch, Reading
from nbcluster.trainer.keras.turns import Turns
from nbcluster.trainer.tf_io.batches import (
    batch_of,
    checksums,
    in_order,
    map_leaves,
    rows_of,
    take_rows,
)
from nbcluster.trainer.tf_io.iterators import elements
from nbcluster.trainer.tf_io.pushdown.planner import (
    Cache,
    Deferred,
    Planner,
    Tensors,
    each_row,
    plain,
)
from nbcluster.trainer.tf_io.pushdown.stages import (
    flat_dataset,
    flat_structure,
    stage_of,
)
from nbcluster.trainer.tf_io.tensors import Tensor

# Of single rows, as a cache is filled.
_CHUNK_ROWS, _CHUNK_BYTES = 64, 2**24
# Batches that are made at once, if the user's maps were parallel.
_THREADS = 4


class Split:
    def __init__(self, dataset: Any, gang: Gang, reading: Reading, all_tokens: set[str]) -> None:
        """`all_tokens` name the Python functions that the pipeline calls."""
        self._dataset, self._gang, self._reading = dataset, gang, reading
        last = stage_of(dataset)
        for defers_python in (True, False):
            planner = Planner(defers_python=defers_python)
            deferred = planner.defer(last, reads_all=reading.reads_all)
            if not planner.python_tokens or planner.python_tokens >= all_tokens:
                break
        for work in (deferred, *(cache.contents for cache in planner.caches)):
            work.is_parallel &= not planner.needs_one_thread
        self._caches, self.obstacle = deque(planner.caches), planner.obstacle
        self.python_functions = [script_ops._py_funcs.get(t) for t in planner.python_tokens]
        self._reader: _OwnRows | _WholeBatches | None = None
        if deferred.has_work:
            has_rows = deferred.rows and reading.share == "rows"
            self._reader = (_OwnRows if has_rows else _WholeBatches)(
                deferred, dataset, gang, reading
            )

    @property
    def slow_exchange(self) -> str | None:
        return self._reader.turns.obstacle if isinstance(self._reader, _WholeBatches) else None

    @property
    def has_caches_to_fill(self) -> bool:
        return bool(self._caches)

    def fill_caches(self) -> None:
        while self._caches:
            _fill(self._caches.popleft(), self._dataset, self._gang)

    def epoch(self) -> Iterator[Batch] | None:
        """None if no work was left to put off."""
        if not self._reader:
            return None
        # The raw pipeline shares the original's shuffles.
        hooks.count_pass(self._dataset)
        return self._reader.epoch()


def _like(original: Any, raw: Any) -> Any:
    return in_order(raw.with_options(original.options()))


def _traced(function: Callable[..., Any], *specs: Any) -> Callable[..., Any]:
    with tf.device("CPU:0"):
        traced = tf.function(function, autograph=False).get_concrete_function(*specs)

    def call(*arguments: Any) -> Any:
        with tf.device("CPU:0"):
            return traced(*arguments)

    return call


def _element(spec: Any, tensors: Tensors) -> Any:
    """A rank has fewer rows than the spec may declare, and so only composite tensors go by it."""
    if all(isinstance(leaf, tf.TensorSpec) for leaf in tf.nest.flatten(spec)):
        return tf.nest.pack_sequence_as(spec, list(tensors))
    return structure.from_compatible_tensor_list(spec, list(tensors))


class _OwnRows:
    def __init__(self, deferred: Deferred, original: Any, gang: Gang, _: Reading) -> None:
        assert deferred.rows
        self._original = original
        self._spec, rows, raw = original.element_spec, deferred.rows, deferred.raw()

        def own_rows(*raw: Tensor) -> tuple[Any, ...]:
            total = tf.shape(raw[0])[0]
            start, _ = rows_of(gang.own_replicas[0], gang.replicas, total)
            _, end = rows_of(gang.own_replicas[-1], gang.replicas, total)
            is_small = total < gang.replicas
            start, end = tf.where(is_small, 0, start), tf.where(is_small, total, end)
            return raw, tuple(rows(raw, start, end)), tf.stack([start, end])

        threads = tf.data.AUTOTUNE if deferred.is_parallel else None
        # One call on a device may take many batches.
        ahead = tf.data.AUTOTUNE if gang.has_devices else 2
        self._own = _like(original, raw.map(plain(own_rows), threads).prefetch(ahead))
        bound = tf.TensorSpec([], tf.int32)
        self._rows = functools.cache(lambda: _traced(rows, raw.element_spec, bound, bound))

    def epoch(self) -> Iterator[Batch]:
        return starmap(self._batch, elements(self._own, self._original))

    def _batch(self, raw: Tensors, tensors: Tensors, bounds: Tensor) -> Batch:
        (first, last), total = bounds.numpy().tolist(), len(raw[0])
        own = _element(self._spec, tensors)
        is_dense = all(isinstance(leaf, tf.Tensor) for leaf in tf.nest.flatten(own))

        def rows(start: int, end: int) -> Any:
            if (start, end) == (first, last):
                return own
            if first <= start and end <= last:
                return map_leaves(lambda leaf: take_rows(leaf, start - first, end - first), own)
            if is_dense and start < last and first < end:
                # As under --balance: only the rows that this rank lacks are decoded.
                pieces = pairwise(sorted({start, max(start, first), min(end, last), end}))
                parts = [rows(*piece) for piece in pieces]
                return tf.nest.map_structure(lambda *each: tf.concat(each, 0), *parts)
            return _element(self._spec, self._rows()(raw, tf.constant(start), tf.constant(end)))

        whole = functools.cache(lambda: checksums(rows(0, total)))
        return Batch(total, rows, whole, raw_checksums=lambda: checksums(raw))


class _WholeBatches:
    def __init__(self, deferred: Deferred, original: Any, gang: Gang, reading: Reading) -> None:
        self._original = original
        self._raw, self._reading = _like(original, deferred.raw()), reading
        spec, finish = original.element_spec, _traced(deferred.whole, self._raw.element_spec)
        self._make = lambda raw: _element(spec, finish(raw))
        self.turns = Turns(gang, self._make, _THREADS if deferred.is_parallel else 1)

    def epoch(self) -> Iterator[Batch]:
        return self._batches(elements(self._raw, self._original))

    def _batches(self, raws: Iterator[Any]) -> Iterator[Batch]:
        # Ranks compare their first batches, so each makes its own.
        yield from map(batch_of, map(self._make, islice(raws, 1)))
        yield from self.turns.batches(raws, batch_of, self._reading)


def _fill(cache: Cache, original: Any, gang: Gang) -> None:
    """The ranks make its elements in turns, and each puts all of them in the original's cache."""

    def cached(dataset: Any) -> Any:
        variant = tf.raw_ops.CacheDatasetV2(
            input_dataset=dataset._variant_tensor,
            filename="",
            cache=cache.handle,
            **flat_structure(cache.specs),
        )
        return flat_dataset(variant, cache.specs)

    if gang.any(_is_filled(cached, cache.specs), "cache"):
        return
    contents, specs = cache.contents, tuple(cache.specs)
    raw, finish = contents.raw(), contents.whole
    every_spec = (*specs, *raw.element_spec)
    if in_chunks := not contents.rows and all(s.shape.is_fully_defined() for s in every_spec):
        row = sum(
            s.shape.num_elements() * (1 if s.dtype == tf.string else s.dtype.size) for s in specs
        )
        rows = min(_CHUNK_ROWS, _CHUNK_BYTES // (row + 1) + 1)
        raw, finish = raw.batch(rows), functools.partial(each_row, contents, specs)
        specs = tuple(tf.TensorSpec([None, *spec.shape], spec.dtype) for spec in specs)
    turns = Turns(gang, _traced(finish, raw.element_spec), _THREADS if contents.is_parallel else 1)
    made = deque(turns.exchanged(elements(_like(original, raw), original)))

    def drain() -> Iterator[Any]:
        while made:
            yield tuple(made.popleft())

    source = tf.data.Dataset.from_generator(drain, output_signature=specs)
    source = source.unbatch() if in_chunks else source
    # This reads it to the end with no call from Python for each element.
    deque(cached(source).filter(plain(lambda *_: False)), maxlen=0)


def _is_filled(cached: Callable[[Any], Any], specs: Sequence[tf.TensorSpec]) -> bool:
    """A full cache never reads its input. An empty input would count as having filled it."""
    shapes = ([size or 0 for size in spec.shape] if spec.shape.rank else [] for spec in specs)
    blank = tuple(map(tf.zeros, shapes, (spec.dtype for spec in specs)))
    failing = (
        tf.data.Dataset.from_tensors(blank)
        .take(0)
        .apply(tf.data.experimental.assert_cardinality(1))
    )
    try:
        next(iter(cached(failing)), None)
    except tf.errors.FailedPreconditionError:
        return False
    return True
