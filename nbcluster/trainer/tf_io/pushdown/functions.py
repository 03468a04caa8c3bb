"""A dataset's traced function, taken apart so that parts of it can be run by themselves."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import tensorflow as tf
from tensorflow.python.eager import context
from tensorflow.python.framework import op_def_registry

from nbcluster.trainer.tf_io.tensors import Tensor

_CALLS = ("PartitionedCall", "StatefulPartitionedCall")
_READS = re.compile("ReadVariableOp|ResourceGather(Nd)?|VariableShape")
# TensorFlow marks these as stateful, but a call does not depend on those before it. Python
# functions are judged by their code, and branches and loops by what they hold.
_REPEATABLE = re.compile(
    "Assert|Print(V2)?|ReadFile|LookupTable(Find|Size)V2|(Eager)?PyFunc|If|While|Case"
    "|StatefulPartitionedCall|IO>.*(Decode|Resample).*"
)
# They name other nodes, or hold a batch size.
_DROPPED = ("_class", "_output_shapes")


@dataclass(eq=False)
class Node:
    op: str
    attributes: Mapping[str, Any] = field(default_factory=dict)
    inputs: Sequence["Value"] = ()
    dtypes: Sequence[Any] = ()
    after: Sequence["Node"] = ()

    def all_ops(self) -> Iterator[Any]:
        """Its own type and attributes, and those of each node of the functions that it calls."""
        return _within(self.op, self.attributes)


class Value(NamedTuple):
    node: Node
    number: int


class Function:
    """Its calls of other functions are inlined. `nodes` are in an order in which they can run."""

    def __init__(self, name: str, captured: Sequence[Tensor]) -> None:
        self.name, definition = name, context.context().get_function_def(name)
        arguments = [Value(Node("_Arg"), 0) for _ in definition.signature.input_arg]
        count = len(arguments) - len(captured)
        self.arguments = arguments[:count]
        self.captured = dict(zip(arguments[count:], captured, strict=True))
        self.nodes: list[Node] = []
        self.results = self._inline(definition, arguments)

    def _inline(self, definition: Any, arguments: Sequence[Value]) -> list[Value]:
        names = (argument.name for argument in definition.signature.input_arg)
        values = dict(zip(names, arguments, strict=True))
        made: dict[str, list[Node]] = {}
        for proto in _in_order(definition.node_def):
            inputs = [values[name] for name in proto.input if name[0] != "^"]
            outputs, first = _outputs(proto), len(self.nodes)
            if proto.op in _CALLS:
                called = context.context().get_function_def(proto.attr["f"].func.name)
                results = self._inline(called, inputs)
            else:
                after = [
                    n for name in proto.input if name[0] == "^" for n in made.get(name[1:], ())
                ]
                attributes = {k: v for k, v in proto.attr.items() if k not in _DROPPED}
                node = Node(proto.op, attributes, inputs, list(outputs.values()), after)
                self.nodes.append(node)
                results = [Value(node, number) for number in range(len(outputs))]
            made[proto.name] = self.nodes[first:]
            values |= zip(outputs, results, strict=True)
        return [values[definition.ret[result.name]] for result in definition.signature.output_arg]

    def with_state(self) -> list[Node]:
        """The nodes whose results depend on the calls before: random draws and counters."""
        found = [node for node in self.nodes if any(_has_state(op) for op, _ in node.all_ops())]
        written = {
            source
            for node in found
            for source in self.sources([node])
            if source in self.captured and self.captured[source].dtype == tf.resource
        }
        reads = (n for n in self.nodes if any(_READS.fullmatch(op) for op, _ in n.all_ops()))
        return found + [node for node in reads if written & self.sources([node])]

    def checks(self) -> list[Node]:
        """The nodes that run though no result needs them, as an assertion does."""
        return [
            node
            for node in self.nodes
            if any(re.fullmatch("Assert|Print(V2)?|(Eager)?PyFunc", op) for op, _ in node.all_ops())
        ]

    def python_tokens(self) -> set[str]:
        return {
            attributes["token"].s.decode()
            for node in self.nodes
            for op, attributes in node.all_ops()
            if "PyFunc" in op
        }

    def needed(self, nodes: Iterable[Node], given: Iterable[Value] = ()) -> list[Node]:
        """These nodes and all that they are computed from, short of the given values."""
        found, known = set(nodes), set(given)
        for node in reversed(self.nodes):
            if node in found:
                found.update(value.node for value in node.inputs if value not in known)
        return [node for node in self.nodes if node in found]

    def sources(self, nodes: Iterable[Node]) -> set[Value]:
        """The arguments and captured tensors that these nodes are computed from."""
        return {v for node in self.needed(nodes) for v in node.inputs if v.node.op == "_Arg"}

    def run(self, nodes: Sequence[Node], given: Mapping[Value, Tensor]) -> dict[Value, Tensor]:
        """Add these nodes to the graph that is being traced."""
        graph, values = tf.compat.v1.get_default_graph(), {**self.captured, **given}
        made: dict[Node, Any] = {}
        for node in nodes:
            inputs = [values[value] for value in node.inputs]
            with graph.control_dependencies([made[n] for n in node.after if n in made]):
                made[node] = op = graph._create_op_internal(
                    node.op, inputs, list(node.dtypes), attrs=dict(node.attributes)
                )
            values |= {Value(node, number): tensor for number, tensor in enumerate(op.outputs)}
        return values


def _has_state(op: str) -> bool:
    definition = op_def_registry.get(op)
    # An op that is not registered is a function's name.
    is_stateful = definition is None or definition.is_stateful
    return is_stateful and not (_REPEATABLE.fullmatch(op) or _READS.fullmatch(op))


def _within(op: str, attributes: Mapping[str, Any]) -> Iterator[Any]:
    yield op, attributes
    for value in attributes.values():
        for called in [value.func] if value.HasField("func") else value.list.func:
            for node in context.context().get_function_def(called.name).node_def:
                yield from _within(node.op, node.attr)


def _in_order(protos: Sequence[Any]) -> list[Any]:
    """Each after its inputs, and otherwise as it was traced."""
    waiting, ordered = {proto.name: proto for proto in protos}, []
    while waiting:
        for proto in list(waiting.values()):
            if not any(name.lstrip("^").partition(":")[0] in waiting for name in proto.input):
                del waiting[proto.name]
                ordered.append(proto)
    return ordered


def _outputs(proto: Any) -> dict[str, Any]:
    """Their types, by the names under which a function's other nodes take them."""
    definition = op_def_registry.get(proto.op)
    attributes = {each.name: each.default_value for each in definition.attr} | dict(proto.attr)
    found: dict[str, Any] = {}
    for output in definition.output_arg:
        if output.type_list_attr:
            types = list(attributes[output.type_list_attr].list.type)
        else:
            count = attributes[output.number_attr].i if output.number_attr else 1
            types = [output.type or attributes[output.type_attr].type] * count
        found |= {f"{proto.name}:{output.name}:{i}": tf.as_dtype(t) for i, t in enumerate(types)}
    return found
