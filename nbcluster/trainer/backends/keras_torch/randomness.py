"""Outside a step all ranks draw the same numbers; inside one, they draw different ones."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import keras

from nbcluster.trainer.backends.keras_torch.context import Context
from nbcluster.trainer.backends.keras_torch.step import Step
from nbcluster.trainer.core.overrides import override
from nbcluster.trainer.pytorch import parting

_RANK_STRIDE = 15_485_863


def install(context: Context) -> None:
    override(keras.random.SeedGenerator, "next", partial(_next_seed, context))
    override(keras.Variable, "_initialize_with_initializer", partial(_initialize, context))


@contextmanager
def apart(step: Step) -> Iterator[None]:
    """For PyTorch's own generators, from which Keras's dropout draws if it has no seed."""
    gang = step.gang
    parted = [] if step.plan.whole or gang.ranks == 1 else parting.part(gang.device, gang.rank)
    try:
        yield
    finally:
        parting.rejoin(parted)


def _next_seed(context: Context, original: Any, generator: Any, ordered: bool = True) -> Any:
    """The generator's state stays the same on all ranks; only what it hands out differs."""
    seed, step = original(generator, ordered), context.step
    if step is None or step.plan.whole:
        return seed
    return seed + step.gang.rank * _RANK_STRIDE % 2**29


def _initialize(context: Context, original: Any, variable: Any, initializer: Any) -> None:
    """A layer that is built inside a step must still get the same weights on every rank."""
    if context.step is None:
        original(variable, initializer)
        return
    with context.inside(None):
        original(variable, initializer)
