"""The cell that is running, and replacing PyTorch's functions with ones that know of it."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import torch.distributed as dist

from nbcluster.trainer.backend import Scene

if TYPE_CHECKING:
    from nbcluster.trainer.backends.torch.files import FileSharing
    from nbcluster.trainer.backends.torch.gang import Gang

Decorator = Callable[[Callable[..., Any]], Callable[..., Any]]


@dataclass
class Cell:
    scene: Scene
    gang: "Gang"
    files: "FileSharing"
    has_stepped: bool = False
    # DistributedDataParallel modules made so far.
    wrappers: int = 0
    # The modules in the latest loop's state.
    looped: list[Any] = field(default_factory=list)

    @property
    def is_later_pass(self) -> bool:
        return self.scene.controls.is_catching_up


class Current:
    cell: Cell | None = None


def running_cell() -> Cell:
    if Current.cell is None:
        raise RuntimeError("The %%cluster cell that started this has ended.")
    return Current.cell


def overrides(owner: Any, *names: str) -> Decorator:
    """The replacement gets the original first. Only trainers import the modules that use this."""

    def decorate(replacement: Callable[..., Any]) -> Callable[..., Any]:
        for name in names:
            setattr(owner, name, wrapper := _wrap(getattr(owner, name), replacement))
            if owner is dist:
                # Where the function is defined, and so where pickle looks for it.
                setattr(dist.distributed_c10d, name, wrapper)
        return replacement

    return decorate


def _wrap(original: Callable[..., Any], replacement: Callable[..., Any]) -> Any:
    @functools.wraps(original)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        return replacement(original, *args, **kwargs)

    return wrapper
