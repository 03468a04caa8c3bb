"""Everything in a trainer that touches the insides of TensorFlow or Keras.

`Runtime` is the way in. Each override says why it is needed; docs/design.md explains how they
fit together.
"""

from nbcluster.trainer.tf.versions import require_tested_versions

require_tested_versions()

from nbcluster.trainer.tf.runtime import Runtime  # noqa: E402

__all__ = ["Runtime"]
