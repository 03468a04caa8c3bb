"""What is known to treat each sample by itself, and so needs no split check before its first step.

tests/trainer/keras/test_separability.py holds these rules against every layer, loss and metric.
"""

from typing import Any

import keras

from nbcluster.keras_compat import (
    ACTIVITY_LOSS_IS_A_MEAN,
    LAYERS_THAT_DRAW_WHEN_TRACED,
    Function,
    Trainer,
)

# Keras's own that can compare samples with one another.
_ACROSS_SAMPLES = ("dice", "tversky", "circle", "cosine", "correlation")
# Layers that run the user's code, mix samples or draw once for a batch, and are in Keras itself.
_OPEN_LAYERS = (
    *("Lambda", "TFSMLayer", "MixUp", "CutMix", "Pipeline", "SpectralNormalization"),
    *("EinsumDense", "MelSpectrogram", "Mosaic", *LAYERS_THAT_DRAW_WHEN_TRACED),
)
_STEP_METHODS = ("train_step", "test_step", "compute_loss", "compute_metrics")


def _is_keras(value: Any) -> bool:
    return str(getattr(value, "__module__", "")).startswith("keras.")


def _is_per_sample(function: Any) -> bool:
    """For a loss or metric: an object, a function, a name, or an object around a function."""
    inner = getattr(function, "fn", None) or getattr(function, "_fn", None)
    if inner is not None and not _is_per_sample(inner):
        return False
    is_name = isinstance(function, str)
    name = function if is_name else getattr(function, "__name__", type(function).__name__)
    return (is_name or _is_keras(function)) and not any(w in name.lower() for w in _ACROSS_SAMPLES)


def runs_along_the_batch(function: Any, arguments: Any) -> bool:
    """Whether the axis that a loss or metric takes for a sample's values is the batch's."""
    ranks = [len(leaf.shape) for leaf in keras.tree.flatten(arguments) if hasattr(leaf, "shape")]
    axis = getattr(function, "_fn_kwargs", {}).get("axis", getattr(function, "axis", -1))
    # These look for the class along the last axis of the targets too.
    takes_one_hot = type(function).__name__.startswith(("Categorical", "OneHot", "TopK"))
    rank = (min if takes_one_hot else max)(ranks, default=0)
    return rank > 0 and _has_batch_axis(axis, rank)


def _has_batch_axis(axes: Any, rank: int) -> bool:
    return any(axis in (0, -rank) for axis in keras.tree.flatten(axes))


def metric_adds_up(metric: Any, arguments: Any) -> bool:
    """Whether its state after a batch is the sum of its states after the batch's parts."""
    has_axis = isinstance(metric, keras.metrics.MeanMetricWrapper | keras.metrics.IoU)
    return _is_per_sample(metric) and not (has_axis and runs_along_the_batch(metric, arguments))


def is_default(model: Any, method: str) -> bool:
    return getattr(getattr(model, method), "__func__", None) is getattr(Trainer, method)


def is_stateful(model: Any) -> bool:
    return any(getattr(layer, "stateful", False) for layer in model._flatten_layers())


def splits_by_sample(model: Any) -> bool:
    losses = [loss for loss in keras.tree.flatten(model.loss) if loss is not None]
    return (
        all(is_default(model, method) for method in _STEP_METHODS)
        and all(map(is_plain_loss, losses))
        and is_plain_layer(model)
        and not is_stateful(model)
    )


def is_all_keras(model: Any) -> bool:
    """Whether none of its layers or steps runs the user's code."""
    layers = list(model._flatten_layers())
    has_own_step = not all(is_default(model, method) for method in _STEP_METHODS)
    has_lambda = any(isinstance(layer, keras.layers.Lambda) for layer in layers)
    return all(map(_runs_only_keras, layers)) and not (has_own_step or has_lambda)


def is_plain_loss(loss: Any) -> bool:
    # The gradient of unreduced losses is that of their sum.
    return _is_per_sample(loss) and getattr(loss, "reduction", "") not in (None, "none")


def is_plain_layer(layer: Any) -> bool:
    """With all that is inside it. Its inputs must be known: much depends on their rank."""
    if not _is_keras(layer):
        return False
    if isinstance(layer, keras.Sequential):
        return layer._functional is not None and is_plain_layer(layer._functional)
    if isinstance(layer, Function):
        # An operation in a functional model, such as ops.mean, may run along the batch.
        return all(isinstance(op, keras.Layer) and is_plain_layer(op) for op in layer.operations)
    nodes = layer._inbound_nodes
    inputs = [tensor.shape for node in nodes for tensor in node.input_tensors]
    outputs = [tensor.shape for node in nodes for tensor in node.outputs]
    return (
        bool(nodes)
        and all(shape and shape[0] is None for shape in outputs)
        and all(_is_plain_at(layer, len(shape)) for shape in inputs)
        and all(map(_runs_only_keras, layer._flatten_layers()))
        and not any(map(_adds_a_sum, layer._flatten_layers()))
        and not any(type(inner).__name__ in _OPEN_LAYERS for inner in _chosen_by_the_user(layer))
    )


def _chosen_by_the_user(layer: Any) -> list[Any]:
    """Attention has `EinsumDense` layers too, but with equations that keep the batch apart."""
    is_attention = "Attention" in type(layer).__name__
    return [layer] if is_attention else list(layer._flatten_layers())


def _runs_only_keras(layer: Any) -> bool:
    functions = [getattr(layer, name, None) for name in ("activation", "activity_regularizer")]
    return _is_keras(layer) and all(f is None or _is_keras(f) for f in functions)


def _adds_a_sum(layer: Any) -> bool:
    return layer.activity_regularizer is not None and not ACTIVITY_LOSS_IS_A_MEAN


def _is_plain_at(layer: Any, rank: int) -> bool:
    name, axes = type(layer).__name__, [getattr(layer, key, None) for key in _AXES]
    if "Attention" in name and rank < 3:
        # It takes the batch for a sequence.
        return False
    if hasattr(layer, "data_format") and hasattr(layer, "bounding_box_format") and rank < 4:
        # It takes the batch for one image.
        return False
    return (rank > 1 or name in _TAKE_SCALARS) and not _has_batch_axis(axes, rank)


_AXES = ("axis", "axes", "_attention_axes")
# With one value for each sample, the last axis is the batch's, which only these leave alone.
_TAKE_SCALARS = ("TextVectorization", "Embedding", "Reshape", "Flatten")
