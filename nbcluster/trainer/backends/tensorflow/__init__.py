"""Everything in a trainer that touches the insides of TensorFlow or Keras.

`Backend` is the way in. Each override says why it is needed; docs/design.md explains how they
fit together.
"""

from nbcluster.trainer.backends.tensorflow.versions import require_tested_versions

require_tested_versions()

from nbcluster.trainer.backends.tensorflow.backend import Backend  # noqa: E402

__all__ = ["Backend"]
