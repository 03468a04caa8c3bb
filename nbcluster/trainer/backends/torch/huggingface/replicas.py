"""Keeping the ranks' copies of a Trainer's model equal."""

from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from nbcluster.protocol.errors import ClusterError
from nbcluster.shipping.kinds.torch import unwrapped
from nbcluster.trainer.backends.torch import parallel
from nbcluster.trainer.backends.torch.gang import Gang


def drop_stale_wrapper(trainer: Any) -> None:
    """A second `train` would reuse the first one's, whatever has been frozen or unfrozen since."""
    wrapper = parallel.wrapper_in(trainer.model_wrapped)
    is_ours = wrapper is not None and unwrapped(trainer.model_wrapped) is trainer.model
    if is_ours and parallel.trainable(wrapper) != parallel.reduced(wrapper):
        wrapper._remove_autograd_hooks()
        trainer.model_wrapped = trainer.model


def require_wrapper(gang: Gang, trainer: Any, model: Any) -> None:
    if gang.ranks > 1 and trainer.accelerator.distributed_type in ("NO", "MULTI_CPU", "MULTI_GPU"):
        is_sharded = any(type(weight).__name__ == "DTensor" for weight in model.parameters())
        if not is_sharded and parallel.wrapper_in(model) is None:
            raise ClusterError(
                "The Trainer has not wrapped the model in DistributedDataParallel, so each "
                "rank would train a copy of its own. Give it a model that no Accelerator has "
                "prepared, and that is not compiled yet: torch_compile=True compiles it."
            )


def require_shared_gradients(gang: Gang, wrapper: Any) -> None:
    is_checked = gang.ranks > 1 and wrapper is not None
    if is_checked and not parallel.trainable(wrapper) <= parallel.reduced(wrapper):
        raise ClusterError(
            "Weights were unfrozen during training, and the ranks would not share their "
            "gradients. Unfreeze them between two calls of train."
        )


def share_best_model(gang: Gang, trainer: Any) -> None:
    """An absolute `output_dir` may be on a disk that only rank 0 has."""
    if (
        not trainer.args.load_best_model_at_end
        or parallel.wrapper_in(trainer.model_wrapped) is None
    ):
        return
    best = trainer.state.best_model_checkpoint
    files = Path(best).glob("*model*") if best else ()
    is_found = any(path.suffix in (".safetensors", ".bin") for path in files)
    if all(gang.any("the best model", [is_found, not is_found])):
        for weight in filter(torch.is_tensor, trainer.model.state_dict().values()):
            dist.broadcast(received := weight.contiguous(), 0)
            weight.copy_(received)
