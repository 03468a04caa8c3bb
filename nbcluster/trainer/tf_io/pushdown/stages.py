"""One view of a pipeline's stages, whether it was built here or has travelled as a graph."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import tensorflow as tf
from tensorflow.python.data.ops import dataset_ops

from nbcluster.trainer.tf_io.pushdown.functions import Function
from nbcluster.trainer.tf_io.pushdown.shared_state import state_of
from nbcluster.trainer.tf_io.tensors import Tensor

# Where the method's name is not that of the class or op.
_METHODS = {"tensor": "from_tensors", "restructured": "options"}
FILE_READERS = ("tfrecord", "text_line", "fixed_length_record")


@dataclass(eq=False)
class Stage:
    # The method that made it, such as `padded_batch`.
    kind: str
    inputs: Sequence["Stage"]
    # Of its elements' tensors, as the ops see them: a ragged tensor is one variant.
    specs: Sequence[tf.TensorSpec]
    variant: Callable[[], Tensor]
    # Its op's other inputs and attributes, for the kinds that can be moved. None if it cannot be.
    settings: Callable[[], dict[str, Any] | None] = lambda: None
    function: Callable[[], Function] | None = None
    function_name: str = ""
    is_parallel: bool = False
    # For a stage that is not taken apart, what to call it.
    title: str = ""

    def __str__(self) -> str:
        return self.title or f"`{self.kind}({self.function_name})`".replace("()", "")

    def dataset(self) -> Any:
        return flat_dataset(self.variant(), self.specs)


def flat_dataset(variant: Tensor, specs: Sequence[tf.TensorSpec]) -> Any:
    return dataset_ops._VariantDataset(variant, tuple(specs))


def flat_structure(specs: Sequence[tf.TensorSpec]) -> dict[str, Any]:
    return {"output_types": [s.dtype for s in specs], "output_shapes": [s.shape for s in specs]}


def specs_in(attributes: Any) -> list[tf.TensorSpec]:
    """Of a dataset op. Some name their types otherwise."""
    name = next(n for n in ("output_types", "Toutput_types") if n in attributes)
    shapes = map(tf.TensorShape, attributes["output_shapes"].list.shape)
    return list(map(tf.TensorSpec, shapes, map(tf.as_dtype, attributes[name].list.type)))


def kind_of(name: str) -> str:
    """From the name of a dataset's class or op."""
    words = re.sub(r"^_|Dataset|V\d$", "", name).replace("TFRecord", "Tfrecord")
    kind = re.sub("(?<=.)(?=[A-Z])", "_", words).lower()
    return _METHODS.get(kind, kind.removeprefix("parallel_"))


def stage_of(dataset: Any) -> Stage:
    if graph := vars(dataset).get("_graph_stages"):
        last: Stage = graph.last()
        return last
    if (mapped := vars(dataset).get("_mapped_dataset")) is not None:
        # A part of `ragged_batch`.
        return stage_of(mapped)
    name = type(dataset).__name__
    shapes, dtypes = dataset._flat_shapes, dataset._flat_types
    stage = Stage(
        kind_of(name),
        list(map(stage_of, dataset._inputs())),
        list(map(tf.TensorSpec, shapes, dtypes)),
        lambda: dataset._variant_tensor,
        is_parallel="Parallel" in name,
    )
    if not type(dataset).__module__.startswith("tensorflow."):
        stage.kind, stage.title = "", f"`{name}`"
    elif stage.kind in FILE_READERS:
        # Their inputs only prepare the files' names.
        stage.inputs = []
    elif stage.kind in ("map", "interleave", "flat_map"):
        traced = dataset._map_func.function
        stage.function = lambda: Function(traced.name.decode(), traced.captured_inputs)
        stage.function_name = getattr(dataset._map_func._func, "__name__", "").strip("<>")
    stage.settings = lambda: _settings(stage.kind, dataset)
    return stage


def _settings(kind: str, dataset: Any) -> dict[str, Any] | None:
    def named(*names: str) -> dict[str, Any]:
        return {name: getattr(dataset, f"_{name}") for name in names}

    state = state_of(dataset._variant_tensor)
    match kind:
        case "repeat" | "take" | "skip":
            return named("count")
        case "shard":
            return named("num_shards", "index")
        case "batch":
            return named("batch_size", "drop_remainder")
        case "padded_batch":
            flatten = dataset_ops.nest.flatten
            shapes = [tf.convert_to_tensor(s, tf.int64) for s in flatten(dataset._padded_shapes)]
            padding = {"padded_shapes": shapes, "padding_values": flatten(dataset._padding_values)}
            return named("batch_size", "drop_remainder") | padding
        case "shuffle" if state:
            seeds = named("buffer_size", "seed", "seed2", "reshuffle_each_iteration")
            return seeds | {"seed_generator": state.handle()}
        case "cache" if state:
            return {"cache": state.handle()}
        case "interleave":
            threads = ["num_parallel_calls"] * hasattr(dataset, "_num_parallel_calls")
            return named("cycle_length", "block_length", *threads)
    return None
