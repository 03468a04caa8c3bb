"""Lightning in a cell: whatever devices its Trainer names, it finds the gang."""

import contextlib
import inspect
import os
from collections.abc import Iterator
from functools import partial
from importlib import import_module
from types import ModuleType
from typing import Any

from torch.utils.data import DataLoader, IterableDataset

from nbcluster.protocol.errors import ClusterError
from nbcluster.shipping.kinds.lightning import relative
from nbcluster.trainer.backends.torch import batches, steering
from nbcluster.trainer.backends.torch.context import Context
from nbcluster.trainer.backends.torch.lightning import fit
from nbcluster.trainer.core.overrides import overridden, override

_OLDEST = (2, 6)


def install(context: Context, library: ModuleType) -> None:
    def part(name: str) -> Any:
        return import_module(f"{library.__name__}.{name}")

    if tuple(map(int, library.__version__.split(".")[:2])) < _OLDEST:
        override(library.Trainer, "fit", partial(_refuse, library.__version__))
        return
    connector = part("trainer.connectors.accelerator_connector")
    # Or it would insist on forking processes of its own.
    connector._IS_INTERACTIVE = False
    override(library.Trainer, "__init__", _start)
    override(connector._AcceleratorConnector, "__init__", partial(_connect, context, library))
    data = part("trainer.connectors.data_connector")._DataConnector
    override(data, "_prepare_dataloader", partial(_prepare_loader, context))
    override(library.callbacks.ModelCheckpoint, "setup", _set_up_checkpoints)
    override(part("loops.fit_loop")._FitLoop, "run", partial(fit.run, context, library))
    override(part("loops.evaluation_loop")._EvaluationLoop, "run", partial(_evaluate, context))
    override(part("loops.prediction_loop")._PredictionLoop, "run", partial(_evaluate, context))
    # These would go back to the seed of `seed_everything` at each call, as one process does not.
    for name in ("ddp", "fsdp", "model_parallel"):
        part(f"strategies.{name}").reset_seed = lambda: None
    # At SIGTERM the run saves a checkpoint and goes on. Lightning would end the cell.
    signals = part("trainer.connectors.signal_connector")._SignalConnector
    signals.register_signal_handlers = lambda self: None
    part("loops.training_epoch_loop")._TrainingEpochLoop._broadcast_sigterm_tensor = lambda _: None


def _refuse(version: str, *_: Any, **__: Any) -> None:
    raise ClusterError(
        f"Lightning {version} cannot train on a cluster. Install one that can: "
        "%pip install 'lightning>=2.6'"
    )


def _start(original: Any, trainer: Any, *args: Any, **kwargs: Any) -> None:
    """Its default is the absolute path of a folder that only this trainer has."""
    kwargs["default_root_dir"] = relative(kwargs.get("default_root_dir") or os.curdir)
    original(trainer, *args, **kwargs)


def _set_up_checkpoints(original: Any, callback: Any, *args: Any, **kwargs: Any) -> None:
    callback.dirpath = relative(callback.dirpath)
    original(callback, *args, **kwargs)
    callback.dirpath = relative(callback.dirpath)


def _connect(
    context: Context, library: Any, original: Any, connector: Any, *args: Any, **kwargs: Any
) -> None:
    if not context.running:
        original(connector, *args, **kwargs)
        return
    bound = inspect.signature(original).bind(connector, *args, **kwargs)
    bound.apply_defaults()
    given, order = bound.arguments, context.cell.order
    environments = import_module(f"{library.__name__}.plugins.environments")
    plugins = given["plugins"] or []
    plugins = list(plugins) if isinstance(plugins, list | tuple) else [plugins]
    plugins = [each for each in plugins if not isinstance(each, environments.ClusterEnvironment)]
    strategy, local = _strategy(library, given["strategy"]), order.placement.local_ranks
    if hasattr(strategy, "cluster_environment"):
        strategy.cluster_environment = strategy.parallel_devices = None
    given |= {
        "strategy": strategy,
        "devices": local,
        "num_nodes": len(order.peers) // local,
        "plugins": [*plugins, environments.TorchElasticEnvironment()],
    }
    original(*bound.args, **bound.kwargs)
    # It has no processes to start, and would give this one all the machine's cores.
    connector.strategy._launcher = None


def _strategy(library: Any, given: Any) -> Any:
    strategies = import_module(f"{library.__name__}.strategies")
    if given in ("auto", "single_device") or isinstance(given, strategies.SingleDeviceStrategy):
        # One process allows a step to leave some weights out.
        return strategies.DDPStrategy(find_unused_parameters=True)
    strategy = strategies.StrategyRegistry.get(given) if isinstance(given, str) else given
    if type(strategy) is strategies.DDPStrategy:
        strategy._start_method = "popen"
        return strategy
    return given


def _prepare_loader(
    context: Context, original: Any, connector: Any, loader: Any, shuffle: bool, mode: Any
) -> Any:
    """Only training is shared out. Evaluation may collect its outputs in any list, and so is right
    only if each rank sees all of the data."""
    trainer = connector.trainer
    if not context.running:
        return original(connector, loader, shuffle, mode)
    # Lightning puts what this returns into the user's own CombinedLoader.
    loader = getattr(loader, "unshared", loader)
    is_asked = trainer._accelerator_connector.use_distributed_sampler
    if mode != "train":
        with overridden(connector, "_requires_distributed_sampler", lambda *_: False):
            return original(connector, loader, shuffle, mode)
    layout = trainer.distributed_sampler_kwargs or {}
    has_rows = isinstance(loader, DataLoader) and not isinstance(loader.dataset, IterableDataset)
    is_ours = is_asked and layout.get("num_replicas") == context.gang.ranks
    if is_ours and has_rows and batches.can_share(loader):
        width = context.width or steering.width_for(context, loader.batch_size)
        return batches.shared(loader, context.gang, width)
    if context.gang.ranks > 1 and not batches.is_distributed(loader):
        context.cell.outbox.notice(
            "The training data is left to Lightning, as under torchrun, so the result can differ "
            "from one process's. With an IterableDataset, a list or use_distributed_sampler=False, "
            "all ranks train on the same batches, unless you pick them by nbcluster.rank()."
        )
    return original(connector, loader, shuffle, mode)


def _evaluate(context: Context, original: Any, loop: Any) -> Any:
    loop.setup_data()
    loaders = loop._combined_loader.flattened if loop._combined_loader is not None else []
    is_asked = loop.trainer._accelerator_connector.use_distributed_sampler
    with contextlib.ExitStack() as exits:
        if is_asked and not any(map(batches.is_distributed, loaders)):
            exits.callback(setattr, context, "has_same_rows", context.has_same_rows)
            context.has_same_rows = True
            if loop._results is not None:
                exits.enter_context(_unsynced(loop))
        if loop.trainer.state.fn != "fit":
            # It would set up again, and so ask the module for its loaders twice.
            exits.enter_context(overridden(loop, "setup_data", lambda _: None))
        return original(loop)


@contextlib.contextmanager
def _unsynced(loop: Any) -> Iterator[None]:
    """Each rank has seen every row, so a sum over the ranks would count it several times."""

    def log(original: Any, *args: Any, **kwargs: Any) -> None:
        original(*args, **kwargs | {"sync_dist": False})

    trainer = loop.trainer
    held = [part for callback in trainer.callbacks for part in vars(callback).values()]
    found = (*trainer.lightning_module.modules(), *held)
    # One that has counts by now has them from training, where each rank has rows of its own.
    metrics = [
        m for m in found if getattr(m, "sync_on_compute", None) is True and not m._update_count
    ]
    for metric in metrics:
        metric.sync_on_compute = metric._to_sync = False
    try:
        with overridden(loop._results, "log", log):
            yield
    finally:
        for metric in metrics:
            # One that keeps its counts will be computed later.
            metric.sync_on_compute = metric._to_sync = not metric._update_count
