"""A step's metrics and logs, for the whole batch."""

from functools import partial
from typing import Any

import keras
import numpy as np
import torch

from nbcluster.trainer.backends.keras_torch.context import Context
from nbcluster.trainer.backends.keras_torch.step import Step
from nbcluster.trainer.keras.splitting import metrics


def install(context: Context) -> None:
    metrics.install(context, {"result": _when_complete, "reset_state": _when_complete})


def _when_complete(context: Context, original: Any, metric: Any) -> Any:
    """The step may compute with a result, or turn it into a number."""
    if (step := context.step) is None:
        return original()
    if step.metrics:
        step.flush()
    with context.inside(None):
        result = original()
    step.results |= {id(leaf): leaf for leaf in keras.tree.flatten(result)}
    return result


def combined(step: Step, logs: Any) -> Any:
    paths = keras.tree.flatten_with_path(logs)
    leaves = [leaf for _, leaf in paths]

    def arrive(index: int, sums: list[Any]) -> None:
        leaves[index] = sums[0]

    for index, (path, leaf) in enumerate(paths):
        if id(leaf) not in step.results and (value := _as_scalar(leaf)) is not None:
            slot = step.slot("log", "/".join(map(str, path)), [value])
            step.bucket.add([value], step.factor(step.rule(slot)), partial(arrive, index))
    step.flush()
    return keras.tree.pack_sequence_as(logs, leaves)


def _as_scalar(leaf: Any) -> Any:
    if isinstance(leaf, keras.Variable):
        leaf = leaf.value
    if not isinstance(leaf, torch.Tensor) and np.asarray(leaf).dtype.kind not in "biuf":
        return None
    value = torch.as_tensor(leaf).detach()
    # Values for each sample differ in length between ranks; Keras shows their mean.
    return (value if value.dtype == torch.float64 else value.float()).mean()
