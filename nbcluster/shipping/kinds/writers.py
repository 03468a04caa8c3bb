"""A `tf.summary` writer forgets its folder, which is all that we need to send it."""

import functools
import pickle
from typing import Any

import wrapt

from nbcluster.shipping.functions import Reduction


@functools.cache
def remember_folders() -> None:
    """From now on, whether TensorFlow is already loaded or comes later."""
    wrapt.register_post_import_hook(_watch_writers, "tensorflow.python.ops.summary_ops_v2")


def _watch_writers(module: Any) -> None:
    def init(original: Any, writer: Any, args: Any, kwargs: Any) -> None:
        original(*args, **kwargs)
        writer.nbcluster_folder = getattr(kwargs.get("init_op_fn"), "keywords", {}).get("logdir")

    wrapt.wrap_function_wrapper(module, "_ResourceSummaryWriter.__init__", init)


def reduce_writer(writer: Any) -> Reduction:
    folder = getattr(writer, "nbcluster_folder", None)
    if folder is None:
        raise pickle.PicklingError("it was made before nbcluster was loaded")
    return _writer, (folder.numpy().decode(),)


def _writer(folder: str) -> Any:
    import tensorflow as tf

    return tf.summary.create_file_writer(folder)
