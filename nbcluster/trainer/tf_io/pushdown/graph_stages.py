"""The stages of a dataset from a plain cell, which arrives as one graph."""

import functools
import re
from typing import Any

import tensorflow as tf
from tensorflow.python.eager import context

from nbcluster import incell
from nbcluster.shipping.kinds import datasets
from nbcluster.trainer.core.overrides import override
from nbcluster.trainer.tf_io.pushdown.functions import Function
from nbcluster.trainer.tf_io.pushdown.shared_state import State
from nbcluster.trainer.tf_io.pushdown.stages import (
    FILE_READERS,
    Stage,
    flat_dataset,
    kind_of,
    specs_in,
)
from nbcluster.trainer.tf_io.tensors import Tensor, copies

# The names of each op's inputs after its dataset.
_SETTINGS = {
    "repeat": ("count",),
    "take": ("count",),
    "skip": ("count",),
    "shard": ("num_shards", "index"),
    "batch": ("batch_size", "drop_remainder"),
    "shuffle": ("buffer_size", "seed", "seed2"),
}
# Taking it apart makes two more copies of its data.
_LARGEST_GRAPH = 2**28
# A part of the graph that is built again would not share their state with the whole.
_UNSHARED = re.compile("ShuffleDataset(V2)?|ShuffleAndRepeat.*|Mutable.*Table.*")


def install() -> None:
    override(datasets, "open_graph", _open)


def _open(original: Any, graph: datasets.Graph, variables: dict[str, Any], spec: Any) -> Any:
    stages = GraphStages(graph, variables)
    dataset = original(graph, variables, spec)
    vars(dataset)["_states"] = stages.states
    # The graph holds a copy of the data, so it is kept only if there is work to put off.
    has_work = incell.world_size() > 1 and any(kind_of(n.op) == "map" for n in graph.nodes())
    if has_work and graph.definition.ByteSize() < _LARGEST_GRAPH:
        vars(dataset)["_graph_stages"] = stages
    return dataset


class GraphStages:
    def __init__(self, graph: datasets.Graph, variables: dict[str, Any]) -> None:
        """It gives the graph's shuffles and caches a state that its parts will share."""
        self._graph, self._variables = graph, variables
        self._nodes = {node.name: node for node in graph.definition.node}
        (self._last,) = (n.input[0] for n in graph.definition.node if n.op == "_Retval")
        self._stages: dict[str, Stage] = {}
        self.states: dict[str, State] = {}
        for node in graph.definition.node:
            if state := self._new_state(node):
                self.states[node.name] = state
                self._node(node.input[-1]).attr["value"].tensor.CopyFrom(state.proto)

    def _new_state(self, node: Any) -> State | None:
        if node.op == "ShuffleDatasetV3":
            seed, seed2 = map(self._tensor, node.input[2:4])
            return State.of_shuffle(seed, seed2, reshuffles=node.attr["reshuffle_each_iteration"].b)
        if node.op == "RandomDatasetV2":
            seed, seed2 = map(self._tensor, node.input[:2])
            return State.of_shuffle(
                seed, seed2, reshuffles=node.attr["rerandomize_each_iteration"].b
            )
        is_in_memory = node.op == "CacheDatasetV2" and self._tensor(node.input[1]) == ""
        return State.of_cache() if is_in_memory else None

    def last(self) -> Stage:
        if not self._stages:
            nodes = self._graph.definition.node
            self._nodes = {node.name: node for node in nodes}
            for node in nodes:
                is_lost = node.op == "VarHandleOp" and node.name not in self._variables
                if is_lost or _UNSHARED.fullmatch(node.op):
                    raise NotImplementedError(f"a plain cell's data set has a {node.op}")
            self._graph.rename_functions()
            for function in self._graph.definition.library.function:
                context.context().add_function_def(function)
        return self._stage(self._last)

    def _node(self, name: str) -> Any:
        return self._nodes[name.lstrip("^").partition(":")[0]]

    def _stage(self, name: str) -> Stage:
        if name in self._stages:
            return self._stages[name]
        node = self._node(name)
        sources = [each for each in node.input if "Dataset" in self._node(each).op]
        stage = Stage(
            kind_of(node.op),
            list(map(self._stage, sources)),
            self._specs(node),
            functools.cache(lambda: self._build(node.name)),
            lambda: self._settings(node),
            is_parallel="Parallel" in node.op,
        )
        if stage.kind in ("map", "interleave", "flat_map"):
            captured = node.input[1 : 1 + len(node.attr["Targuments"].list.type)]
            called = node.attr["f"].func.name
            stage.function = lambda: Function(called, list(map(self._tensor, captured)))
        self._stages[name] = stage
        return stage

    def _specs(self, node: Any) -> list[tf.TensorSpec]:
        # These do not declare that they give scalars.
        if kind_of(node.op) in FILE_READERS:
            return [tf.TensorSpec([], tf.string)]
        if kind_of(node.op) == "random":
            return [tf.TensorSpec([], tf.int64)]
        return specs_in(node.attr)

    def _settings(self, node: Any) -> dict[str, Any] | None:
        kind, inputs = kind_of(node.op), node.input[1:]
        settings = dict(zip(_SETTINGS.get(kind, ()), map(self._tensor, inputs), strict=False))
        if kind == "shuffle":
            settings["reshuffle_each_iteration"] = node.attr["reshuffle_each_iteration"].b
            settings["seed_generator"] = self.states[node.name].handle()
        elif kind == "cache" and node.name in self.states:
            settings["cache"] = self.states[node.name].handle()
        elif kind == "interleave":
            lengths = inputs[len(node.attr["Targuments"].list.type) :]
            settings["cycle_length"], settings["block_length"] = map(self._tensor, lengths[:2])
            if "Parallel" in node.op:
                settings["num_parallel_calls"] = self._tensor(lengths[-1])
        elif kind == "padded_batch":
            settings["batch_size"], *rest, settings["drop_remainder"] = map(self._tensor, inputs)
            count = node.attr["N"].i
            settings |= {"padded_shapes": rest[:count], "padding_values": rest[count:]}
        elif kind == "batch" and node.op == "ParallelBatchDataset":
            settings["drop_remainder"] = self._tensor(inputs[2])
        return settings or None

    def _tensor(self, name: str) -> Tensor:
        node = source = self._node(name)
        while source.op == "Identity":
            source = self._node(source.input[0])
        if source.name in self._variables:
            return copies(self._variables[source.name])[0].handle
        if source.op == "Const":
            proto = source.attr["value"].tensor
            with tf.device("CPU:0"):
                return tf.io.parse_tensor(proto.SerializeToString(), tf.as_dtype(proto.dtype))
        if "Table" not in source.op:
            raise NotImplementedError(f"a plain cell's data set captures a {source.op}")
        # Only a dataset can come out of a graph.
        holder = tf.compat.v1.NodeDef(name="holder", op="TensorDataset", input=[node.name])
        holder.attr["Toutput_types"].list.type.append(tf.resource.as_datatype_enum)
        holder.attr["output_shapes"].list.shape.add()
        self._nodes[holder.name] = holder
        held = flat_dataset(self._build(holder.name), [tf.TensorSpec([], tf.resource)])
        return held.get_single_element()[0]

    def _build(self, name: str) -> Tensor:
        """The dataset that ends at this node."""
        part, waiting, seen = datasets.Graph(b""), [name], set()
        definition = part.definition
        while waiting:
            if (node := self._node(waiting.pop())).name not in seen:
                seen.add(node.name)
                definition.node.append(node)
                copy = definition.node[-1]
                # The variables have moved on from the values that they came with.
                copy.input[:] = [i for i in node.input if self._node(i).op != "AssignVariableOp"]
                waiting += copy.input
        result = definition.node.add(name="dataset", op="_Retval", input=[name])
        result.attr["T"].type, result.attr["index"].i = tf.variant.as_datatype_enum, 0
        definition.library.CopyFrom(self._graph.definition.library)
        definition.versions.CopyFrom(self._graph.definition.versions)
        with tf.device("CPU"):
            return datasets.build(part, {k: v for k, v in self._variables.items() if k in seen})
