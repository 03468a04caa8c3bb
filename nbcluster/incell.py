"""What a cell can ask about its run. In a plain cell these give the one-process answers."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass


@dataclass
class Membership:
    rank: int = 0
    world_size: int = 1
    epochs: Callable[[int, object], Iterator[int]] = lambda count, state: iter(range(count))


# A trainer sets this for the length of a cell.
membership = Membership()


def rank() -> int:
    """Return this process's number in the run, from 0. In a plain cell it is 0."""
    return membership.rank


def world_size() -> int:
    """Return the number of ranks: one for each worker, or under PyTorch for each GPU.

    In a plain cell it is 1.
    """
    return membership.world_size


def epochs(n: int, state: object = None) -> Iterator[int]:
    """Like `range(n)`, but the run's controls apply between the epochs of your own loop.

    Args:
        n: How many epochs. `Run.set` can change that while the loop goes on.
        state: The models and optimizers that the loop trains, in lists and dicts as you like. A new
            learning rate goes to the optimizers among them. With a `state`, a `for` loop is saved
            after its epochs, and skips to that point if the run has to recover.

    Returns:
        The epochs' numbers, from 0. They end early if the run is stopped.
    """
    return membership.epochs(n, state)
