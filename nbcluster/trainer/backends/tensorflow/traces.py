"""Tracing a step once for each shape of batch, and calling the traces cheaply.

`tf.function` would decide by this rank's shapes. Deciding by the global batch makes all ranks
trace alike, and as one process would: with exact shapes first, and open ones once they vary.
"""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import islice
from typing import Any, NamedTuple

import tensorflow as tf

from nbcluster.trainer.tf_io.tensors import Tensor

# Where a step's numbers have the seconds in the collective. The header's two flags come before.
_NETWORK = 2


class Pending(NamedTuple):
    """A step's outputs, on its device. Scalars are one tensor, since each read takes time."""

    numbers: Tensor
    # Takes the scalar logs.
    logs: Callable[[list[float]], Any]


class Outputs(NamedTuple):
    logs: Any
    has_control: bool
    is_check_due: bool
    network_seconds: float


def read(pending: Sequence[Pending]) -> list[Outputs]:
    """With one wait for the device."""
    tensors = [each.numbers for each in pending]
    numbers = iter((tf.concat(tensors, 0) if tensors[1:] else tensors[0]).numpy().tolist())
    outputs = []
    for each in pending:
        control, check, network, *logs = islice(numbers, each.numbers.shape[0])
        outputs.append(Outputs(each.logs(logs), bool(control), bool(check), network))
    return outputs


class Call(NamedTuple):
    # The batch's rows. With None, their number is open from the start.
    total: int | None
    # Each replica's data.
    parts: list[Any]
    header: Tensor


class Traces:
    def __init__(self, function: Callable[[list[Any], Tensor], Any], *, eager: bool) -> None:
        self._function, self._eager = function, eager
        self._by_shape: dict[Any, _Trace] = {}
        self._traces: list[_Trace] = []

    def __call__(self, calls: Sequence[Call], *, may_loop: bool) -> tuple[bool, list[Pending]]:
        """Returns whether nothing had to be traced, and the outputs of the last step at least."""
        if self._eager or tf.config.functions_run_eagerly():
            return True, [self._eagerly(call) for call in calls]
        leaves = [[x for x in tf.nest.flatten(call.parts) if x is not None] for call in calls]
        keys = [
            (call.total, *((leaf.dtype, *leaf.shape) for leaf in own))
            for call, own in zip(calls, leaves, strict=True)
        ]
        is_known = all(key in self._by_shape for key in keys)
        for call, key in zip(calls, keys, strict=True):
            self._by_shape[key] = self._by_shape.get(key) or self._find(*call)
        first = self._by_shape[keys[0]]
        if may_loop and len(set(keys)) == 1 and first.can_loop:
            return is_known and len(calls) in first.loops, [first.loop(leaves, calls[0].header)]
        each = zip(calls, leaves, keys, strict=True)
        return is_known, [self._by_shape[key](own, call.header) for call, own, key in each]

    def _eagerly(self, call: Call) -> Pending:
        logs, flags, network = self._function(call.parts, call.header)
        return Pending(tf.concat([tf.cast(flags, tf.float64), [network]], 0), lambda _: logs)

    def _find(self, total: int | None, parts: list[Any], header: Tensor) -> "_Trace":
        specs = [_spec(leaf) for leaf in tf.nest.flatten(parts) if leaf is not None]
        specs = list(map(_with_open_rows, specs)) if total is None else specs
        for trace in self._traces:
            common = [
                a.most_specific_common_supertype([b])
                for a, b in zip(trace.specs, specs, strict=False)
            ]
            if len(trace.specs) != len(specs) or None in common:
                continue
            if trace.total != total:
                total, common = None, [_with_open_rows(spec) for spec in common]
            if (trace.total, trace.specs) == (total, common):
                return trace
            specs = common
        self._traces.append(_Trace(self._function, total, specs, parts, header))
        return self._traces[-1]


def _spec(leaf: Any) -> Any:
    return tf.type_spec_from_value(leaf)


def _with_open_rows(spec: Any) -> Any:
    if isinstance(spec, tf.TensorSpec) and spec.shape.rank:
        return tf.TensorSpec([None, *spec.shape[1:]], spec.dtype)
    return spec


class _Trace:
    def __init__(
        self, function: Any, total: int | None, specs: list[Any], parts: list[Any], header: Tensor
    ) -> None:
        self.total, self.specs = total, specs
        self.loops: dict[int, Any] = {}
        is_absent = [leaf is None for leaf in tf.nest.flatten(parts)]
        skeleton = tf.nest.map_structure(lambda leaf: 0, parts)

        def flat(header: Tensor, *leaves: Tensor) -> tuple[Tensor, list[Any]]:
            given = iter(leaves)
            data = [None if absent else next(given) for absent in is_absent]
            logs, flags, network = function(tf.nest.pack_sequence_as(skeleton, data), header)
            values = tf.nest.flatten(logs)
            self._logs = tf.nest.map_structure(lambda leaf: 0, logs)
            self._is_scalar = [_is_scalar(value) for value in values]
            scalars = [*tf.unstack(flags), network, *filter(_is_scalar, values)]
            others = [value for value in values if not _is_scalar(value)]
            return tf.stack([tf.cast(scalar, tf.float64) for scalar in scalars]), others

        traced = tf.function(flat, autograph=False)
        self._graph = traced.get_concrete_function(_spec(header), *specs)

    def __call__(self, leaves: list[Any], header: Tensor) -> Pending:
        numbers, others = _call(self._graph, [header, *leaves])
        return Pending(numbers, partial(self._pack, others))

    def _pack(self, others: Sequence[Any], scalars: list[float]) -> Any:
        sources = {True: iter(scalars), False: iter(others)}
        return tf.nest.pack_sequence_as(self._logs, [next(sources[s]) for s in self._is_scalar])

    @property
    def can_loop(self) -> bool:
        return all(self._is_scalar) and all(isinstance(s, tf.TensorSpec) for s in self.specs)

    def loop(self, steps: list[list[Tensor]], header: Tensor) -> Pending:
        """Several steps of one shape in one call. Unrolled, each would be compiled by itself."""
        devices, count = [leaf.device for leaf in steps[0]], len(steps)

        def on_devices(function: Callable[[Any], Tensor], columns: Sequence[Any]) -> list[Tensor]:
            results = []
            for device, column in zip(devices, columns, strict=True):
                with tf.device(device):
                    results.append(function(column))
            return results

        def run(header: Tensor, *leaves: Tensor) -> Tensor:
            stacks = on_devices(tf.stack, [leaves[i :: len(devices)] for i in range(len(devices))])
            nothing = tf.zeros(self._graph.outputs[0].shape, tf.float64)
            network = tf.one_hot(_NETWORK, nothing.shape[0], dtype=tf.float64)

            def step(index: Tensor, before: Tensor) -> tuple[Tensor, Tensor]:
                numbers, _ = self._graph(header, *on_devices(lambda s: s[index], stacks))
                return index + 1, numbers + network * before[_NETWORK]

            _, last = tf.while_loop(
                lambda i, _: i < count, step, (0, nothing), parallel_iterations=1
            )
            return last

        if count not in self.loops:
            traced = tf.function(run, autograph=False)
            self.loops[count] = traced.get_concrete_function(_spec(header), *self.specs * count)
        return Pending(_call(self.loops[count], [header, *steps]), partial(self._pack, ()))


def _call(graph: Any, arguments: list[Any]) -> Any:
    """Without the checks of an ordinary call, which take as long as a small step."""
    inputs = tf.nest.flatten(arguments, expand_composites=True)
    return graph._call_flat(inputs, graph.captured_inputs)


def _is_scalar(value: Any) -> bool:
    return isinstance(value, tf.Tensor) and value.shape.rank == 0 and value.dtype.is_numeric
