"""Starting the TPU that is in this machine."""

import socket
from typing import Any

import tensorflow as tf

from nbcluster.protocol.errors import ClusterError


def local_strategy() -> Any:
    if not tf.config.list_physical_devices("TPU"):
        raise ClusterError(
            f"--strategy tpu needs a TPU, but TensorFlow finds none on {socket.gethostname()}. Run "
            "the worker on a TPU VM that has tensorflow-tpu and no other process on its TPU, or "
            "leave out --strategy. `%cluster doctor` shows each worker's devices."
        )
    # Under any other name, the resolver asks Google Cloud where the TPU is.
    resolver = tf.distribute.cluster_resolver.TPUClusterResolver("local")
    tf.tpu.experimental.initialize_tpu_system(resolver)
    return tf.distribute.TPUStrategy(resolver)
