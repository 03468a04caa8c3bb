"""The state of a `shuffle` or a `cache`, named so that a second dataset can share it.

TensorFlow makes it inside the op, and looks it up by name whenever it rebuilds a pipeline. Only a
dataset's graph tells that name, and the graph would hold a copy of all its data.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import tensorflow as tf
from tensorflow.python.ops import gen_dataset_ops

from nbcluster.trainer.core.overrides import override

_FLAT = {"output_types": [tf.int64], "output_shapes": [[]]}
_TRIES = 50


class State:
    def __init__(self, owner: Any) -> None:
        """That of a tiny dataset. It lasts as long as this object."""
        self._owner = owner
        serialized = tf.raw_ops.DatasetToGraphV2(input_dataset=owner)
        graph = tf.compat.v1.GraphDef.FromString(serialized.numpy())
        tensors = (node.attr["value"].tensor for node in graph.node if node.op == "Const")
        (self.proto,) = (t for t in tensors if t.dtype == tf.resource.as_datatype_enum)

    @classmethod
    def of_shuffle(cls, seed: Any = 1, seed2: Any = 1, *, reshuffles: bool = True) -> "State":
        with tf.device("CPU:0"):
            return cls(
                tf.raw_ops.ShuffleDatasetV3(
                    input_dataset=_tiny(),
                    buffer_size=1,
                    seed=seed,
                    seed2=seed2,
                    seed_generator=gen_dataset_ops.dummy_seed_generator(),
                    reshuffle_each_iteration=reshuffles,
                    **_FLAT,
                )
            )

    @classmethod
    def of_cache(cls) -> "State":
        with tf.device("CPU:0"):
            cache = gen_dataset_ops.dummy_memory_cache()
            return cls(
                tf.raw_ops.CacheDatasetV2(input_dataset=_tiny(), filename="", cache=cache, **_FLAT)
            )

    def handle(self) -> Any:
        with tf.device("CPU:0"):
            return tf.io.parse_tensor(self.proto.SerializeToString(), tf.resource)


def _tiny() -> Any:
    return tf.raw_ops.RangeDataset(start=0, stop=1, step=1, **_FLAT)


def install() -> None:
    override(gen_dataset_ops, "shuffle_dataset_v3", partial(_named, State.of_shuffle))
    override(gen_dataset_ops, "cache_dataset_v2", partial(_named, State.of_cache))


def state_of(variant: Any) -> State | None:
    return getattr(variant, "nbcluster_state", None)


def _named(tiny: Callable[[], State], original: Any, *args: Any, **given: Any) -> Any:
    """The op is left as it is. Names are numbered, so its own lies between two tiny datasets'."""
    if not tf.executing_eagerly() or tf.constant(given.get("filename", "")) != "":
        return original(*args, **given)
    for _try in range(_TRIES):
        before, variant, after = tiny(), original(*args, **given), tiny()
        (handle,), (later,) = before.proto.resource_handle_val, after.proto.resource_handle_val
        stem, _, number = handle.name.rpartition("_")
        if not number.isdigit():
            break
        # Otherwise another thread has made one meanwhile.
        if later.name == f"{stem}_{int(number) + 2}":
            handle.name = f"{stem}_{int(number) + 1}"
            variant.nbcluster_state = before
            break
    return variant
