"""A `tf.data.Dataset` travels as its graph, with the Python functions that the graph calls."""

import pickle
import uuid
from collections.abc import Iterator
from itertools import chain
from typing import Any

import tensorflow as tf
from tensorflow.python.data.ops import dataset_ops
from tensorflow.python.eager import context
from tensorflow.python.framework import random_seed
from tensorflow.python.ops import script_ops

from nbcluster.shipping.functions import Reduction
from nbcluster.shipping.kinds import hooks

_PYTHON_OPS = ("PyFunc", "PyFuncStateless", "EagerPyFunc")
# Where each op that draws a random order has its two seeds among its inputs.
_SEED_INPUTS = {
    "ShuffleDataset": 2,
    "ShuffleDatasetV3": 2,
    "ShuffleAndRepeatDataset": 2,
    "ShuffleAndRepeatDatasetV2": 2,
    "RandomDataset": 0,
    "RandomDatasetV2": 0,
}
_LONGEST_PATH = 4096


class Graph:
    """A dataset's GraphDef. It pickles as one buffer, which is then sent only once."""

    def __init__(self, data: Any) -> None:
        self.definition = tf.compat.v1.GraphDef.FromString(data)

    def __reduce__(self) -> Reduction:
        data = self.definition.SerializeToString(deterministic=True)
        return Graph, (pickle.PickleBuffer(data),)

    def nodes(self) -> Iterator[Any]:
        functions = self.definition.library.function
        return chain(self.definition.node, *(function.node_def for function in functions))

    def rename_functions(self) -> None:
        functions = self.definition.library.function
        names = {f.signature.name: f"shipped_{uuid.uuid4().hex}" for f in functions}
        for node in self.nodes():
            node.op = names.get(node.op, node.op)
            for value in node.attr.values():
                for called in [value.func] if value.HasField("func") else value.list.func:
                    called.name = names.get(called.name, called.name)
        for function in functions:
            function.signature.name = names[function.signature.name]

    def strings(self) -> list[str]:
        tensors = (node.attr["value"].tensor for node in self.nodes() if node.op == "Const")
        texts = chain.from_iterable(map(_texts, tensors))
        return [text.decode(errors="replace") for text in texts if len(text) < _LONGEST_PATH]

    def unseeded(self) -> Iterator[tuple[Any, list[Any]]]:
        """Each op that would draw its own seed, with the two constants that say so."""
        by_name = {node.name: node for node in self.definition.node}
        for node in self.definition.node:
            if (first := _SEED_INPUTS.get(node.op)) is not None:
                seeds = [by_name[name].attr["value"] for name in node.input[first : first + 2]]
                if not any(tf.make_ndarray(seed.tensor) for seed in seeds):
                    yield node, seeds


def _texts(tensor: Any) -> list[bytes]:
    if tensor.dtype != tf.string.as_datatype_enum:
        return []
    return list(tf.reshape(tf.io.parse_tensor(tensor.SerializeToString(), tf.string), [-1]).numpy())


def reduce_dataset(dataset: Any) -> Reduction:
    # A distributed dataset holds only one rank's rows.
    dataset = getattr(dataset, "_whole", dataset)
    serialized = dataset._as_serialized_graph(
        external_state_policy=tf.data.experimental.ExternalStatePolicy.IGNORE,
    )
    graph = Graph(serialized.numpy())
    for node, _ in graph.unseeded():
        if node.op.startswith("ShuffleDataset") and not node.attr["reshuffle_each_iteration"].b:
            raise pickle.PicklingError(
                "it is shuffled once with no seed, so the workers would split it differently "
                "from the notebook; give that shuffle a seed"
            )
    tokens = [node.attr["token"].s.decode() for node in graph.nodes() if node.op in _PYTHON_OPS]
    functions = {token: script_ops._py_funcs.get(token) for token in tokens}
    # Such as the `class_names` that Keras's loaders add.
    attributes = {name: value for name, value in vars(dataset).items() if name[0] != "_"}
    parts = graph, functions, _variables(dataset, graph), dataset.element_spec
    return _dataset, (*parts, attributes, passes(dataset))


def reduce_unread(dataset: Any) -> Reduction:
    rebuild, (*parts, _) = reduce_dataset(dataset)
    return rebuild, (*parts, 0)


def passes(dataset: Any) -> int:
    """How often it has been gone through, if its order changes from pass to pass."""
    shuffles = filter(hooks.draws_an_order, hooks.stages(dataset))
    return min(map(hooks.passes, shuffles), default=0)


def advance(dataset: Any, count: int) -> None:
    for _ in range(count - passes(dataset)):
        iter(dataset)


def _variables(dataset: Any, graph: Graph) -> dict[str, Any]:
    """The graph has only copies of them, under no name. Each node's is known by its value."""
    by_value: dict[bytes, list[Any]] = {}
    for variable in hooks.variables(dataset):
        if variable.dtype.is_numeric:
            by_value.setdefault(variable.numpy().tobytes(), []).append(variable)
    nodes, found = {node.name: node for node in graph.definition.node}, {}
    for node in nodes.values():
        if node.op == "AssignVariableOp":
            value = tf.make_ndarray(nodes[node.input[1]].attr["value"].tensor)
            if alike := by_value.get(value.tobytes()):
                found[node.input[0]] = alike.pop(0)
    return found


def build(graph: Graph, variables: dict[str, Any]) -> Any:
    if not variables:
        return tf.raw_ops.DatasetFromGraph(graph_def=graph.definition.SerializeToString())
    # Only an import can be given this process's variables. Its functions then join this
    # process's, whose names are numbered just as the sender's were.
    graph.rename_functions()
    for function in graph.definition.library.function:
        context.context().add_function_def(function)
    nodes = graph.definition.node
    (last,) = (node for node in nodes if node.op == "_Retval")
    nodes.remove(last)

    def imported() -> Any:
        handles = {
            name: tf.identity(getattr(v, "values", [v])[0].handle) for name, v in variables.items()
        }
        return tf.graph_util.import_graph_def(graph.definition, handles, [f"{last.input[0]}:0"])[0]

    return tf.function(imported, autograph=False)()


def open_graph(graph: Graph, variables: dict[str, Any], spec: Any) -> Any:
    """A trainer overrides this, to take the graph apart later."""
    with tf.device("CPU"):
        return dataset_ops._VariantDataset(build(graph, variables), spec)


def _dataset(
    graph: Graph,
    functions: dict[str, Any],
    variables: dict[str, Any],
    spec: Any,
    attributes: dict[str, Any],
    count: int,
) -> Any:
    tokens = {old: script_ops._py_funcs.insert(function) for old, function in functions.items()}
    for node in graph.nodes():
        # It names the sender's job.
        node.device = ""
        if node.op in _PYTHON_OPS:
            node.attr["token"].s = tokens[node.attr["token"].s.decode()].encode()
        # Ranks share out each batch, so they must all see the same order.
        if "deterministic" in node.attr:
            node.attr["deterministic"].s = b"true"
    for _, seeds in graph.unseeded():
        # In a trainer this draws seeds on which all ranks agree.
        for constant, seed in zip(seeds, random_seed.get_seed(None), strict=True):
            constant.tensor.CopyFrom(tf.make_tensor_proto(seed or 0, tf.int64))
    dataset = open_graph(graph, variables, spec)
    vars(dataset)["_python_tokens"] = set(tokens.values())
    # For a checkpoint to tell what state the pipeline has.
    vars(dataset)["_operations"] = [node.op for node in graph.nodes()]
    # TensorFlow's table of Python functions holds them weakly.
    vars(dataset).update(attributes, _python_functions=functions, _shipped=list(variables.values()))
    advance(dataset, count)
    return dataset


def reduce_generator_state(state: Any) -> Reduction:
    return _generator_state, (state._generator,)


def _generator_state(generator: Any) -> Any:
    return dataset_ops.DatasetV2._GeneratorState(generator)
