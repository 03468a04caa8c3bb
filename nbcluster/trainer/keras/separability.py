"""What is known to treat each sample by itself, and so needs no split check."""

from typing import Any

import keras

from nbcluster.keras_compat import Function, Trainer

# Keras's own that can compare samples with one another.
_ACROSS_SAMPLES = ("dice", "tversky", "circle", "cosine", "correlation")
# Layers that run the user's code, mix samples or draw once for a batch, and are in Keras itself.
_OPEN_LAYERS = ("Lambda", "TFSMLayer", "MixUp", "CutMix", "Pipeline", "SpectralNormalization")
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


def metric_adds_up(metric: Any) -> bool:
    """Whether its state after a batch is the sum of its states after the batch's parts."""
    return _is_per_sample(metric)


def is_default(model: Any, method: str) -> bool:
    return getattr(getattr(model, method), "__func__", None) is getattr(Trainer, method)


def is_stateful(model: Any) -> bool:
    return any(getattr(layer, "stateful", False) for layer in model._flatten_layers())


def splits_by_sample(model: Any) -> bool:
    losses = [loss for loss in keras.tree.flatten(model.loss) if loss is not None]
    return (
        all(is_default(model, method) for method in _STEP_METHODS)
        and all(map(_is_per_sample, losses))
        # The gradient of unreduced losses is that of their sum.
        and all(getattr(loss, "reduction", "") not in (None, "none") for loss in losses)
        and all(map(_is_plain_layer, model._flatten_layers()))
        and not is_stateful(model)
    )


def _is_plain_layer(layer: Any) -> bool:
    # An operation in a functional model, such as ops.mean, may run along the batch.
    operations = layer.operations if isinstance(layer, Function) else []
    functions = [getattr(layer, name, None) for name in ("activation", "activity_regularizer")]
    axes = getattr(layer, "axis", None)
    return (
        _is_keras(layer)
        and type(layer).__name__ not in _OPEN_LAYERS
        and all(isinstance(operation, keras.Layer) for operation in operations)
        and all(function is None or _is_keras(function) for function in functions)
        and 0 not in keras.tree.flatten(axes)
    )
