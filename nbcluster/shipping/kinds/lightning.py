"""How Lightning's Trainer travels. Its strategy is that of one process or of one gang, so it is
made anew where it arrives, and given what the old one had reached."""

import contextlib
import logging
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from nbcluster.shipping import remote_values
from nbcluster.shipping.functions import Reduction
from nbcluster.shipping.kinds import Kind, replace_attributes
from nbcluster.shipping.kinds.torch import _by_contents, _empty

_LOOPS = ("fit_loop", "validate_loop", "test_loop", "predict_loop")
METRICS = ("_callback_metrics", "_logged_metrics", "_progress_bar_metrics")
_PATHS = (
    *("dirpath", "best_model_path", "kth_best_model_path", "last_model_path"),
    *("_last_checkpoint_saved", "_default_root_dir", "_root_dir", "_save_dir"),
)
_ARRIVING = "_arriving"


def kind_of_type(cls: type) -> Kind | None:
    ours = (base.__name__ for base in cls.__mro__ if "lightning" in base.__module__.split(".")[0])
    return next((_KINDS[name] for name in ours if name in _KINDS), None)


def relative(path: Any) -> Any:
    """Lightning makes paths absolute, and the notebook's folder is elsewhere for each rank."""
    if path and isinstance(path, str | Path) and "://" not in str(path):
        whole = (here := Path.cwd()) / path
        return whole.relative_to(here).as_posix() if whole.is_relative_to(here) else path
    return path


def load_progress(loop: Any, state: dict[str, Any], prefix: str = "") -> None:
    """As its `load_state_dict`, which would also have it repeat or skip a part of the epoch."""
    loop._load_from_state_dict(state, prefix)
    for name, inner in vars(loop).items():
        if hasattr(inner, "_load_from_state_dict") and hasattr(inner, "restarting"):
            load_progress(inner, state, f"{prefix}{name}.")


def _portable(value: Any) -> dict[str, Any]:
    state = dict(value.__getstate__())
    state |= {name: relative(state[name]) for name in _PATHS if name in state}
    if "best_k_models" in state:
        state["best_k_models"] = {relative(k): v for k, v in state["best_k_models"].items()}
    # A logger opens its files again.
    return state | ({"_experiment": None} if "_experiment" in state else {})


def _best_paths(callback: Any) -> list[str]:
    paths = (callback.best_model_path, callback.last_model_path)
    return [relative(path) for path in paths if path]


def _log_folder(logger: Any) -> list[str]:
    """One other than the default, so that the logger finds its earlier versions there."""
    folder = relative(logger.root_dir)
    return [] if folder == "lightning_logs" else [folder]


def _all_loops(trainer: Any) -> list[Any]:
    return [*(getattr(trainer, name) for name in _LOOPS), trainer.fit_loop.epoch_loop.val_loop]


def _trainer_contents(trainer: Any) -> dict[str, Any]:
    connector, strategy, fit = trainer._accelerator_connector, trainer.strategy, trainer.fit_loop
    if (name := type(strategy).__name__) not in ("SingleDeviceStrategy", "DDPStrategy"):
        raise TypeError(f"its {name} belongs to the processes that made it")
    plugins = [connector._precision_plugin_flag, connector.checkpoint_io]
    attributes = _portable(trainer)
    return {
        "attributes": {
            k: v for k, v in attributes.items() if k not in _LOOPS and not k.endswith("_connector")
        },
        "arguments": {
            "precision": None if plugins[0] else connector._precision_flag,
            "plugins": [plugin for plugin in plugins if plugin],
            "sync_batchnorm": connector._layer_sync is not None,
            "use_distributed_sampler": connector.use_distributed_sampler,
            "inference_mode": trainer.predict_loop.inference_mode,
        },
        "parallel": getattr(strategy, "_ddp_kwargs", vars(strategy).get("parallel")),
        "trained": (strategy.lightning_module, strategy.optimizers, strategy.lr_scheduler_configs),
        "limits": (fit.min_epochs, fit.max_epochs, fit.min_steps, fit.max_steps),
        "progress": [getattr(trainer, name).state_dict() for name in _LOOPS],
        "sources": [loop._data_source for loop in _all_loops(trainer)],
        "metrics": {name: getattr(trainer._logger_connector, name) for name in METRICS},
    }


def _refill_trainer(trainer: Any, contents: dict[str, Any]) -> None:
    replace_attributes(trainer, {_ARRIVING: contents})


def _settle_trainer(trainer: Any) -> None:
    if not (contents := vars(trainer).pop(_ARRIVING, None)):
        return
    stock = next(base for base in reversed(type(trainer).__mro__) if base.__name__ == "Trainer")
    package = stock.__module__.removesuffix(".trainer.trainer")
    arguments, parallel = dict(contents["arguments"]), contents["parallel"]
    if parallel is not None and remote_values.store is not None:
        arguments["strategy"] = sys.modules[package].strategies.DDPStrategy(**parallel)
    if remote_values.store is None:
        arguments["sync_batchnorm"] = False
    extras = ("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary")
    with _quiet(package):
        stock.__init__(trainer, devices=1, **arguments, **dict.fromkeys(extras, False))  # type: ignore[misc]
    vars(trainer).update(contents["attributes"])
    strategy, fit = trainer.strategy, trainer.fit_loop
    # For its next time on the workers.
    strategy.parallel = parallel
    if contents["arguments"]["sync_batchnorm"] and remote_values.store is None:
        trainer._accelerator_connector._layer_sync = True
    module, strategy.optimizers, strategy.lr_scheduler_configs = contents["trained"]
    if module is not None:
        strategy.connect(module)
        module.trainer = trainer
    fit.min_epochs, fit.max_epochs, *steps = contents["limits"]
    fit.epoch_loop.min_steps, fit.epoch_loop.max_steps = steps
    for name, state in zip(_LOOPS, contents["progress"], strict=True):
        load_progress(getattr(trainer, name), state)
    for loop, source in zip(_all_loops(trainer), contents["sources"], strict=True):
        loop._data_source = source
    vars(trainer._logger_connector).update(contents["metrics"])


@contextlib.contextmanager
def _quiet(package: str) -> Iterator[None]:
    """It would announce the devices again."""
    logger = logging.getLogger(f"{package}.utilities.rank_zero")
    level = logger.level
    logger.setLevel(logging.WARNING)
    try:
        yield
    finally:
        logger.setLevel(level)


def _reduce_trainer(trainer: Any) -> Reduction:
    return _empty, (type(trainer),)


_WITH_PATHS = _by_contents(_portable, replace_attributes, strings=_log_folder)
_KINDS = {
    "Trainer": Kind(
        _reduce_trainer, _trainer_contents, _refill_trainer, deferred=True, settle=_settle_trainer
    ),
    "ModelCheckpoint": _by_contents(_portable, replace_attributes, strings=_best_paths),
    "TensorBoardLogger": _WITH_PATHS,
    "CSVLogger": _WITH_PATHS,
}
