"""PyTorch's side of `trainer/keras/seam.py`."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import keras
import numpy as np
import torch

from nbcluster import keras_compat
from nbcluster.keras_compat import Trainer
from nbcluster.protocol.errors import ClusterError
from nbcluster.trainer.backends.keras_torch.context import Context
from nbcluster.trainer.backends.keras_torch.step_function import StepFunction
from nbcluster.trainer.backends.keras_torch.tensors import as_loaded, as_tensors
from nbcluster.trainer.core.overrides import override
from nbcluster.trainer.host.batches import map_leaves
from nbcluster.trainer.keras import overrides
from nbcluster.trainer.keras.seam import Batch, Reading, Source
from nbcluster.trainer.keras.stepper import Stepper


class Seam(Context):
    has_own_statistics = True

    def install(self) -> None:
        super().install()
        overrides.install(self)
        for kind in ("train", "test"):
            override(Trainer, f"make_{kind}_function", partial(self._make_function, kind))

    def source(self, adapter: Any, reading: Reading) -> Source:
        source = super().source(adapter, reading)
        if hasattr(adapter, "_dataloader"):
            override(source, "epoch", lambda epoch: as_loaded(epoch()))
        return source

    def begin_pass(self, adapter: Any, *, is_read: bool) -> None:
        """Keras reads every input through a `DataLoader`, which draws a seed as it is opened.
        A shuffled loader's order depends on all such draws before it."""
        loader = getattr(adapter, "_dataloader", None)
        if loader is not None and is_read:
            return
        if not getattr(loader, "persistent_workers", False):
            torch.empty((), dtype=torch.int64).random_(generator=getattr(loader, "generator", None))
        if loader is not None and loader.num_workers:
            # Its processes would be given their first rows at once.
            next(iter(loader._index_sampler), None)

    def build(self, model: Any, first: Callable[[], Batch]) -> None:
        if keras.distribution.distribution() is not None:
            raise ClusterError(
                "`keras.distribution` cannot span the workers on PyTorch. Leave it out, as `fit` "
                "shares out each batch by itself; for ModelParallel, set KERAS_BACKEND=jax."
            )
        if keras_compat.needs_building(model, with_optimizer=False):
            model._symbolic_build(data_batch=as_tensors(first().whole()))
        else:
            model._symbolic_build()

    def set_mode(self, model: Any, *, training: bool) -> None:
        model.train(training)

    def step_function(self, model: Any, function: Callable[[Any], Any]) -> StepFunction:
        return StepFunction(self, model, function)

    def predict_function(self, model: Any) -> Callable[[list[Any]], Any]:
        compiles = model.jit_compile and not model.run_eagerly
        step = torch.compile(model.predict_step) if compiles else model.predict_step

        def predict_function(batches: list[Any]) -> Any:
            with torch.no_grad():
                outputs = [step(as_tensors(data)) for data in batches]
            outputs = map_leaves(keras.ops.convert_to_numpy, outputs)
            if len(outputs) == 1:
                return outputs[0]
            return keras.tree.map_structure(lambda *parts: self.concatenate(parts), *outputs)

        return predict_function

    def read(self, variable: Any) -> list[np.ndarray]:
        return [keras.ops.convert_to_numpy(variable.value)]

    def write(self, variable: Any, values: Sequence[np.ndarray]) -> None:
        variable.assign(values[0])

    def _make_function(self, kind: str, original: Any, model: Any, force: bool = False) -> None:
        if getattr(model, f"{kind}_function") is None or force:
            setattr(model, f"{kind}_function", Stepper(self, model, getattr(model, f"{kind}_step")))
