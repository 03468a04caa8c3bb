"""What a cell's framework cannot do, refused before anything is sent."""

import sys

from nbcluster.client.options import RunOptions
from nbcluster.client.submit.frameworks import uses_keras
from nbcluster.client.submit.shipment import Shipment
from nbcluster.protocol.errors import ClusterError
from nbcluster.protocol.spec import KERAS_FRAMEWORKS, TAKE_STEP_FLAGS, Framework


def refuse_flags(framework: Framework, options: RunOptions) -> None:
    if options.strategy == "tpu" and framework not in ("tpu", "jax"):
        raise ClusterError("A TPU needs JAX or TensorFlow. For Keras, set KERAS_BACKEND=jax.")
    if framework == "tpu":
        options.require_one_worker()
    if options.sync_batchnorm and framework not in KERAS_FRAMEWORKS.values():
        raise ClusterError(
            "--sync-batchnorm is for Keras on CPUs and GPUs. In PyTorch, use "
            "torch.nn.SyncBatchNorm.convert_sync_batchnorm(model)."
        )
    given: dict[str, object] = {
        "--balance": options.balance,
        "--outer-optimizer": options.outer_optimizer,
    }
    if framework == "jax":
        given |= {"--sync-every": options.sync_every > 1, "--compress": options.compress}
    flag = next((flag for flag, value in given.items() if value), None)
    if flag and framework == "jax":
        raise ClusterError(
            f"{flag} cannot be used with JAX, whose compiler shares out each step by itself. Leave "
            "it out, or use Keras on TensorFlow or PyTorch."
        )
    if flag and framework not in TAKE_STEP_FLAGS:
        raise ClusterError(f"{flag} is for Keras on CPUs and GPUs. Leave it out.")


def refuse_layouts(framework: Framework, shipment: Shipment) -> None:
    """The cell would go without, and every worker would need room for the whole model."""
    keras = sys.modules.get("keras") if uses_keras(shipment) else None
    if framework != "jax" or not keras or shipment.code_names & {"set_distribution", "scope"}:
        return
    if isinstance(keras.distribution.distribution(), keras.distribution.ModelParallel):
        raise ClusterError(
            "The notebook's ModelParallel distribution names its own devices, and not the "
            "workers'. Make and set it in this cell, or run "
            "`keras.distribution.set_distribution(None)` in the notebook."
        )
