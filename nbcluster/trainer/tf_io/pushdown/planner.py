"""Parting a pipeline into a raw one, and the work that finishes each of its elements."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, pairwise
from typing import Any

import tensorflow as tf
from tensorflow.python.ops import script_ops

from nbcluster.trainer.keras import python_state
from nbcluster.trainer.tf_io.pushdown.functions import Function, Node, Value
from nbcluster.trainer.tf_io.pushdown.rowwise import is_rowwise
from nbcluster.trainer.tf_io.pushdown.stages import (
    FILE_READERS,
    Stage,
    flat_dataset,
    flat_structure,
    kind_of,
    specs_in,
)
from nbcluster.trainer.tf_io.tensors import Tensor

Tensors = Sequence[Tensor]
plain = tf.autograph.experimental.do_not_convert

# They do not look inside elements, and so can come before a map as well as after it.
_MOVABLE = {
    "shuffle": tf.raw_ops.ShuffleDatasetV3,
    "repeat": tf.raw_ops.RepeatDataset,
    "take": tf.raw_ops.TakeDataset,
    "skip": tf.raw_ops.SkipDataset,
    "shard": tf.raw_ops.ShardDataset,
}
_WITHOUT_EFFECT = ("prefetch", "options", "assert_cardinality")
_READ_TO_THE_END = (
    *_WITHOUT_EFFECT,
    *("map", "batch", "padded_batch", "shuffle", "skip", "shard", "repeat", "filter", "unbatch"),
)
# They give the same on every pass if their inputs do. A map's draws are looked at by themselves.
_STEADY = (
    *_WITHOUT_EFFECT,
    *FILE_READERS,
    *("tensor_slice", "from_tensors", "range", "zip", "map", "batch", "take", "skip", "cache"),
)
_NEEDS_ALL = "needs what the maps before it make of every element"


@dataclass
class Deferred:
    """A stage's elements, as raw ones and the work that is left to do on each."""

    # Its elements are flat tuples. It is built only if it is needed.
    raw: Callable[[], Any]
    # From a raw element to the stage's. None if they are the same.
    finish: Callable[[Tensors], Tensors] | None = None
    # For a batch whose rows are independent: those from a start to an end. The first raw tensor
    # then has a row for each.
    rows: Callable[[Tensors, Tensor, Tensor], Tensors] | None = None
    # Whether a map has been put off, and whether one of them ran on several threads.
    has_work: bool = False
    is_parallel: bool = False

    def whole(self, raw: Tensors) -> Tensors:
        return self.finish(raw) if self.finish else raw


@dataclass
class Cache:
    """One in memory, which the ranks can fill together."""

    handle: Tensor
    specs: Sequence[tf.TensorSpec]
    contents: Deferred


class Planner:
    def __init__(self, *, defers_python: bool) -> None:
        self._defers_python = defers_python
        # In the order in which they must be filled.
        self.caches: list[Cache] = []
        self.python_tokens: set[str] = set()
        # Python code that the user runs on one thread may not be safe on several.
        self.needs_one_thread = False
        # The last stage that has every rank do all of the work before it, and why.
        self.obstacle: str | None = None
        # Whether a stage so far may give other elements on another pass.
        self._varies = False
        self._random_maps: set[str] = set()

    def defer(self, stage: Stage, *, reads_all: bool, repeats: bool = False) -> Deferred:
        """`reads_all` says that each pass over the stage goes on to its end."""
        reads_all &= stage.kind in (*_READ_TO_THE_END, "cache")
        repeats = stage.kind == "repeat" or (repeats and stage.kind in (*_READ_TO_THE_END, "cache"))
        inputs = [self.defer(each, reads_all=reads_all, repeats=repeats) for each in stage.inputs]
        self._varies |= stage.kind not in _STEADY
        found: Deferred | str | None
        match stage.kind:
            case "map":
                assert stage.function
                found = self._map(stage, stage.function(), inputs[0], stage.inputs[0].specs)
            case "interleave" | "flat_map":
                found = self._interleave(stage, inputs[0])
            case "from_tensors":
                found = _constant(stage)
            case _ if not any(each.finish for each in inputs):
                found = None
            case "batch" | "padded_batch":
                found = _batch(stage, inputs[0])
            case "zip":
                found = _zip(inputs)
            case "cache":
                found = self._cache(stage, inputs[0], reads_all=reads_all, repeats=repeats)
            case _:
                found = _moved(stage, inputs[0])
        if isinstance(found, Deferred):
            return found
        if found and (stage.function or any(each.has_work for each in inputs)):
            self.obstacle = f"{stage} {found}"
        return Deferred(stage.dataset, rows=_sliced if _is_batched(stage) else None)

    def _map(
        self, stage: Stage, function: Function, source: Deferred, specs: Sequence[tf.TensorSpec]
    ) -> Deferred | str:
        """Its random draws stay where they are, so they are made in the original's order."""
        draws = function.needed(function.with_state())
        self._varies |= bool(draws)
        if draws and function.name in self._random_maps:
            # TensorFlow gives both one stream of numbers, and two copies would each have their own.
            raise NotImplementedError(f"two branches read the random {stage}")
        self._random_maps.add(function.name)
        if function.sources(draws) & set(function.arguments):
            return "draws random numbers in a branch, or as many as each element needs"
        for token in (tokens := function.python_tokens()):
            if not self._defers_python:
                return "calls Python, as another stage does, and they may share a state"
            if state := python_state.kept_by(script_ops._py_funcs.get(token)):
                return f"calls Python code that {state}"
        self.python_tokens |= tokens
        self.needs_one_thread |= bool(tokens) and not stage.is_parallel
        rest, drawn = _apart(function, draws)
        before = source.raw()
        width = len(before.element_spec)

        def draw(*raw: Tensor) -> Tensors:
            values = function.run(draws, {})
            return (*raw, *(values[value] for value in drawn))

        def call(inputs: Tensors, draws: Tensors) -> list[Tensor]:
            given = dict(zip((*function.arguments, *drawn), (*inputs, *draws), strict=True))
            values = function.run(rest, given)
            return [values[result] for result in function.results]

        def finish(raw: Tensors) -> Tensors:
            inputs = _shaped(source.whole(raw[:width]), specs)
            return call(inputs, raw[width:])

        def rows(raw: Tensors, start: Tensor, end: Tensor) -> Tensors:
            assert source.rows
            return call(source.rows(raw[:width], start, end), raw[width:])

        raw = before.map(plain(draw)) if draws else before
        has_rows = source.rows and is_rowwise(call, specs, raw.element_spec[width:])
        is_parallel = source.is_parallel or stage.is_parallel
        return Deferred(lambda: raw, finish, rows if has_rows else None, True, is_parallel)

    def _interleave(self, stage: Stage, source: Deferred) -> Deferred | str | None:
        """The maps at the end of each inner dataset are taken out, to come after it."""
        assert stage.function
        function = stage.function()
        ops = {op for node in function.nodes for op, _ in node.all_ops()}
        if "GeneratorDataset" in ops:
            stage.title = "`from_generator`"
            return "gives its elements only one after another"
        maps, inner = _last_maps(function)
        if not maps:
            if _has_map(inner):
                return "has a map inside that cannot be moved after it"
            opens_files = any(kind_of(op) in FILE_READERS for op in ops)
            return _NEEDS_ALL if source.has_work and not opens_files else None
        specs = specs_in(inner.node.attributes) if "output_shapes" in inner.node.attributes else []
        specs = specs or [tf.TensorSpec([], tf.string)]

        def opened(*element: Tensor) -> Any:
            given = dict(zip(function.arguments, element, strict=True))
            nodes = function.needed([inner.node, *function.checks()])
            return flat_dataset(function.run(nodes, given)[inner], specs)

        elements = stage.inputs[0].dataset()
        if stage.kind == "flat_map":
            raw = elements.flat_map(plain(opened))
        else:
            # With its own `num_parallel_calls`, on which the default order depends.
            raw = elements.interleave(plain(opened), **stage.settings() or {})
        found: Deferred | str = Deferred(lambda: raw)
        for node, mapped in maps:
            if isinstance(found, Deferred):
                found, specs = self._map(stage, mapped, found, specs), specs_in(node.attributes)
        return found

    def _cache(
        self, stage: Stage, source: Deferred, *, reads_all: bool, repeats: bool
    ) -> str | None:
        if not source.has_work:
            return None
        if not (settings := stage.settings()):
            return "writes a file, which needs every element"
        # A pass that is cut short keeps nothing, so the next would have another order.
        if not reads_all and (self._varies or not repeats):
            return "may not be read to its end, so it is not filled ahead"
        if any(spec.dtype == tf.variant for spec in stage.specs):
            return "holds ragged or sparse tensors"
        self.caches.append(Cache(settings["cache"], stage.specs, source))
        return None


def _apart(function: Function, draws: list[Node]) -> tuple[list[Node], list[Value]]:
    """The nodes that finish an element, and the values that they take from the draws."""
    stateful = set(function.with_state())
    drawn = [Value(node, i) for node in draws if node in stateful for i in range(len(node.dtypes))]
    wanted = [*(result.node for result in function.results), *function.checks()]
    rest = function.needed((node for node in wanted if node not in stateful), drawn)
    used = {*function.results, *(value for node in rest for value in node.inputs)}
    return rest, [value for value in drawn if value in used]


def _last_maps(function: Function) -> tuple[list[tuple[Node, Function]], Value]:
    """Those that are the same for every inner dataset, first to last, and what they take."""
    maps: list[tuple[Node, Function]] = []
    (value,) = function.results
    while True:
        node = value.node
        if node.op not in ("Identity", "PrefetchDataset", "MapDataset", "ParallelMapDatasetV2"):
            return maps, value
        if "Map" in node.op:
            inputs = node.inputs[1 : 1 + len(node.attributes["Targuments"].list.type)]
            if not all(each in function.captured for each in inputs):
                return maps, value
            captured = [function.captured[each] for each in inputs]
            mapped = Function(node.attributes["f"].func.name, captured)
            # Inner datasets are read ahead, and each has draws of its own.
            if mapped.with_state():
                return maps, value
            maps.insert(0, (node, mapped))
        value = node.inputs[0]


def _has_map(dataset: Value) -> bool:
    """After the reading of a file. Before it, TensorFlow's own map prepares the name."""
    node = dataset.node
    if not node.inputs or kind_of(node.op) in ("flat_map", "interleave"):
        return False
    return kind_of(node.op) == "map" or _has_map(node.inputs[0])


def _constant(stage: Stage) -> Deferred | None:
    """So that a whole array, as a time series has in each element, is not copied for each row."""
    if not _can_batch(stage.specs):
        return None
    tensors = stage.dataset().get_single_element()
    return Deferred(
        lambda: tf.data.Dataset.from_tensors((0,)), lambda _: list(map(tf.identity, tensors))
    )


def _moved(stage: Stage, source: Deferred) -> Deferred | str:
    if stage.kind in _WITHOUT_EFFECT:
        return source
    if stage.kind not in _MOVABLE or not (settings := stage.settings()):
        return _NEEDS_ALL
    before = source.raw()
    if stage.kind == "repeat" and stage.inputs[0].kind != "shuffle":
        # TensorFlow would fuse it with a shuffle that the original keeps apart from it.
        before = before.take(2**62)
    specs = before.element_spec
    variant = _MOVABLE[stage.kind](
        input_dataset=before._variant_tensor, **settings, **flat_structure(specs)
    )
    # An op does not keep its input's Python functions alive.
    raw = flat_dataset(variant, specs)
    vars(raw)["_before"] = before
    return replace(source, raw=lambda: raw)


def _zip(sources: list[Deferred]) -> Deferred:
    raws = [source.raw() for source in sources]
    zipped = tf.data.Dataset.zip(tuple(raws))
    raw = flat_dataset(zipped._variant_tensor, tf.nest.flatten(zipped.element_spec))
    vars(raw)["_before"] = zipped
    bounds = list(pairwise(accumulate((len(each.element_spec) for each in raws), initial=0)))

    def finish(raw: Tensors) -> Tensors:
        parts = (each.whole(raw[a:b]) for each, (a, b) in zip(sources, bounds, strict=True))
        return [tensor for part in parts for tensor in part]

    has_work = any(each.has_work for each in sources)
    return Deferred(lambda: raw, finish, None, has_work, any(s.is_parallel for s in sources))


def _batch(stage: Stage, source: Deferred) -> Deferred | str | None:
    if not source.has_work:
        return None
    before, settings, specs = source.raw(), stage.settings(), stage.inputs[0].specs
    assert settings
    if not _can_batch(before.element_spec):
        return "comes after maps whose inputs have no fixed shape"
    raw = before.batch(settings["batch_size"], settings["drop_remainder"])
    if stage.kind == "batch" and all(spec.dtype != tf.variant for spec in specs):
        return replace(
            source,
            raw=lambda: raw,
            finish=lambda raw: each_row(source, specs, raw),
            rows=lambda raw, start, end: each_row(source, specs, _sliced(raw, start, end)),
        )

    def finish(raw: Tensors) -> Tensors:
        """By the op itself, which pads to the longest row of the whole batch."""
        rows = tf.data.Dataset.from_tensor_slices(tuple(raw))
        rows = rows.map(plain(lambda *row: tuple(source.whole(row))))
        given = {"input_dataset": rows._variant_tensor, **settings, **flat_structure(stage.specs)}
        if stage.kind == "batch":
            variant = tf.raw_ops.BatchDatasetV2(**given)
        else:
            del given["output_types"]
            variant = tf.raw_ops.PaddedBatchDatasetV2(**given)
        tensors: Tensors = flat_dataset(variant, stage.specs).get_single_element()
        return tensors

    return replace(source, raw=lambda: raw, finish=finish, rows=None)


def each_row(source: Deferred, specs: Sequence[tf.TensorSpec], raw: Tensors) -> Tensors:
    """Finish a batch of raw elements."""
    one = plain(lambda row: _shaped(source.whole(row), specs))
    return list(tf.map_fn(one, list(raw), fn_output_signature=list(specs)))


def _sliced(raw: Tensors, start: Tensor, end: Tensor) -> Tensors:
    return [tensor[start:end] for tensor in raw]


def _shaped(tensors: Tensors, specs: Sequence[tf.TensorSpec]) -> list[Tensor]:
    """Copied ops lack the shapes that the user's code had set."""
    for tensor, spec in zip(tensors, specs, strict=True):
        if spec.dtype != tf.variant:
            tensor.set_shape(spec.shape)
    return list(tensors)


def _can_batch(specs: Sequence[tf.TensorSpec]) -> bool:
    return all(
        s.shape.is_fully_defined() and s.dtype not in (tf.variant, tf.resource) for s in specs
    )


def _is_batched(stage: Stage) -> bool:
    """Whether each of its tensors is sure to have a row for each sample."""
    if stage.kind in (*_MOVABLE, *_WITHOUT_EFFECT, "cache", "filter"):
        return _is_batched(stage.inputs[0])
    return stage.kind in ("batch", "padded_batch")
