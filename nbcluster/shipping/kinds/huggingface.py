"""How the objects of Accelerate and of the Trainer travel.

They hold the rank, the device and the wrappers of the process that made them. Left so, every rank
of the next cell would take itself for rank 0, or for the only one.
"""

import warnings
from typing import Any

from nbcluster.protocol.errors import ClusterWarning
from nbcluster.shipping import remote_values
from nbcluster.shipping.functions import Reduction
from nbcluster.shipping.kinds import Kind, constant, replace_attributes
from nbcluster.shipping.kinds.torch import (
    _by_contents,
    _empty,
    _same,
    _step_for_scheduler,
    unwrapped,
)

_OF_THE_DEVICE = ("distributed_state", "_setup_devices", "_n_gpu")
_OF_THE_PROCESS = ("accelerator", "gather_function", "_eval_dataloaders", "_tr_loss")


def kind_of_type(cls: type) -> Kind | None:
    ours = (b.__name__ for b in cls.__mro__ if b.__module__.startswith(("accelerate", "transform")))
    return next((_KINDS[name] for name in ours if name in _KINDS), None)


def _process_state(name: str, mixed_precision: str | None = None) -> Any:
    from accelerate import state, utils

    if name != "AcceleratorState":
        return getattr(state, name)()
    _forget_other_precision(mixed_precision)
    return state.AcceleratorState(
        mixed_precision, dynamo_plugin=utils.TorchDynamoPlugin(), _from_accelerator=True
    )


def _forget_other_precision(mixed_precision: str | None) -> None:
    """Accelerate allows one in a process."""
    from accelerate.state import AcceleratorState

    if AcceleratorState._shared_state.get("_mixed_precision") != mixed_precision:
        AcceleratorState._reset_state()


def _reduce_state(state: Any) -> Reduction:
    if vars(state).get("fsdp_plugin") or vars(state).get("deepspeed_plugins"):
        raise TypeError("it belongs to a model that is sharded over the ranks")
    return _process_state, (type(state).__name__, vars(state).get("_mixed_precision", "no"))


def _gradient_state(options: dict[str, Any]) -> Any:
    state = _process_state("GradientState")
    state.plugin_kwargs = options
    return state


def _reduce_loader(loader: Any) -> Reduction:
    """One that a cell has prepared comes back as it was before."""
    if "unprepared" in vars(loader):
        return _same, (loader.unprepared,)
    return NotImplemented  # type: ignore[no-any-return]


def _optimizer_contents(wrapper: Any) -> dict[str, Any]:
    return dict(wrapper.__getstate__()) | {"step": "step" in vars(wrapper)}


def _refill_optimizer(wrapper: Any, contents: dict[str, Any]) -> None:
    wrapper.__setstate__({name: value for name, value in contents.items() if name != "step"})
    if contents["step"] and "step" not in vars(wrapper):
        wrapper.step = _step_for_scheduler(wrapper)


def _arguments_contents(arguments: Any) -> dict[str, Any]:
    return {name: value for name, value in vars(arguments).items() if name not in _OF_THE_DEVICE}


def _refill_arguments(arguments: Any, contents: dict[str, Any]) -> None:
    own = {name: value for name, value in vars(arguments).items() if name in _OF_THE_DEVICE}
    replace_attributes(arguments, contents | own)
    if not own:
        arguments.distributed_state = None
        _here("TrainingArguments", lambda: arguments.device)


def _here(name: str, set_up: Any) -> None:
    """The notebook may lack what the workers have, and must still get the cell's results."""
    try:
        set_up()
    except Exception as error:
        if remote_values.store is not None:
            raise
        text = f"A {name} has come back, but only %%cluster cells can run it: {error}"
        warnings.warn(text, ClusterWarning, stacklevel=1)


def _bare(optimizer: Any) -> Any:
    while type(optimizer).__name__ == "AcceleratedOptimizer":
        optimizer = optimizer.optimizer
    return optimizer


def _trainer_contents(trainer: Any) -> dict[str, Any]:
    sharding = ("is_fsdp_enabled", "deepspeed", "is_distributed_loading_by_transformers")
    if any(getattr(trainer, name, None) for name in sharding):
        raise TypeError("its model is sharded over the ranks")
    contents = {name: value for name, value in vars(trainer).items() if name not in _OF_THE_PROCESS}
    if "push_in_progress" in contents:
        # It holds the futures of this process's uploads.
        contents["push_in_progress"] = None
    gpus = max(1, vars(trainer.args).get("_n_gpu", 1))
    return contents | {
        # For one device. It has been multiplied by those that this process drives.
        "_train_batch_size": trainer._train_batch_size // gpus,
        "model_wrapped": unwrapped(trainer.model),
        "optimizer": _bare(trainer.optimizer),
    }


def _settle_trainer(trainer: Any) -> None:
    def set_up() -> None:
        _forget_other_precision(trainer.args.mixed_precision)
        trainer.create_accelerator_and_postprocess()
        trainer._train_batch_size *= max(1, trainer.args.n_gpu)
        trainer.state.is_local_process_zero = trainer.is_local_process_zero()
        trainer.state.is_world_process_zero = trainer.is_world_process_zero()
        if trainer.place_model_on_device:
            trainer._move_model_to_device(trainer.model, trainer.args.device)

    _here(type(trainer).__name__, set_up)


def _reduce_trainer(trainer: Any) -> Reduction:
    return _empty, (type(trainer),)


def _handler_contents(handler: Any) -> dict[str, Any]:
    loaders = {"train_dataloader": None, "eval_dataloader": None}
    return dict(vars(handler)) | loaders | {"optimizer": _bare(handler.optimizer)}


_KINDS = {
    "AcceleratorState": constant(_reduce_state),
    "PartialState": constant(_reduce_state),
    "GradientState": constant(
        lambda state: (_gradient_state, (vars(state).get("plugin_kwargs", {}),))
    ),
    "AcceleratedOptimizer": _by_contents(_optimizer_contents, _refill_optimizer),
    "DataLoaderShard": Kind(_reduce_loader),
    "CallbackHandler": _by_contents(_handler_contents, replace_attributes),
    "TrainingArguments": _by_contents(
        _arguments_contents, _refill_arguments, strings=lambda arguments: [arguments.output_dir]
    ),
    "Trainer": Kind(
        _reduce_trainer,
        _trainer_contents,
        replace_attributes,
        deferred=True,
        settle=_settle_trainer,
    ),
}
