"""Tracing a step once for each shape of batch, and calling the traces cheaply.

`tf.function` would decide by this rank's shapes. Deciding by the global batch makes all ranks
trace alike, and as one process would: with exact shapes first, and open ones once they vary.
"""

from collections.abc import Callable
from typing import Any

import tensorflow as tf

from nbcluster.trainer.backends.tensorflow.gang import Tensor

# The logs, the two flags of the header, and the seconds in the collective.
Outputs = tuple[Any, list[float], float]


class Traces:
    def __init__(self, function: Callable[[list[Any], Tensor], Any], *, eager: bool) -> None:
        self._function = function
        self._eager = eager
        self._by_shape: dict[Any, _Trace] = {}
        self._traces: list[_Trace] = []

    def __call__(self, total: int | None, parts: list[Any], header: Tensor) -> tuple[bool, Outputs]:
        """Returns whether the call was an ordinary one, with no tracing, and the step's outputs.

        With no `total`, the number of rows is open from the start.
        """
        if self._eager or tf.config.functions_run_eagerly():
            logs, flags, network = self._function(parts, header)
            return True, (logs, flags.numpy().tolist(), float(network))
        leaves = [leaf for leaf in tf.nest.flatten(parts) if leaf is not None]
        key = (total, *((leaf.dtype, *leaf.shape) for leaf in leaves))
        trace = self._by_shape.get(key)
        is_known = trace is not None
        if trace is None:
            trace = self._by_shape[key] = self._find(total, parts, header)
        return is_known, trace(leaves, header)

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
    """Scalar outputs come back as one tensor, since each conversion to Python takes time."""

    def __init__(
        self, function: Any, total: int | None, specs: list[Any], parts: list[Any], header: Tensor
    ) -> None:
        self.total, self.specs = total, specs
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

    def __call__(self, leaves: list[Any], header: Tensor) -> Outputs:
        inputs = [header, *tf.nest.flatten(leaves, expand_composites=True)]
        scalars, others = self._graph._call_flat(inputs, self._graph.captured_inputs)
        control, check, network, *numbers = scalars.numpy().tolist()
        scalars, others = iter(numbers), iter(others)
        values = [next(scalars if is_scalar else others) for is_scalar in self._is_scalar]
        return tf.nest.pack_sequence_as(self._logs, values), [control, check], network


def _is_scalar(value: Any) -> bool:
    return isinstance(value, tf.Tensor) and value.shape.rank == 0 and value.dtype.is_numeric
