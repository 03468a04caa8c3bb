"""Putting our loops in the place of Keras's own."""

import inspect
from collections.abc import Callable
from functools import partial
from types import SimpleNamespace
from typing import Any

from nbcluster.keras_compat import Trainer
from nbcluster.trainer.core.overrides import override
from nbcluster.trainer.keras import saving
from nbcluster.trainer.keras.evaluate import evaluate, predict
from nbcluster.trainer.keras.fit import fit
from nbcluster.trainer.keras.seam import Seam


def install(seam: Seam) -> None:
    """The back end itself makes `train_function` and `test_function` each a `Stepper`."""
    for loop in (fit, evaluate, predict):
        override(Trainer, loop.__name__, partial(_call, seam, loop))
    override(Trainer, "make_predict_function", partial(_make_predict_function, seam))
    saving.install(seam)


def _call(seam: Seam, loop: Callable[..., Any], original: Any, *args: Any, **kwargs: Any) -> Any:
    """The parameters and their defaults stay Keras's."""
    call = inspect.signature(original).bind(*args, **kwargs)
    call.apply_defaults()
    return loop(seam, call.arguments.pop("self"), SimpleNamespace(**call.arguments))


def _make_predict_function(seam: Seam, original: Any, model: Any, force: bool = False) -> None:
    if model.predict_function is None or force:
        model.predict_function = seam.predict_function(model)
