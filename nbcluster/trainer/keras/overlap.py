"""Which gradients to send while the backward pass still computes the others."""

from collections.abc import Sequence

# Each group costs a round trip, and a message to every rank.
_MOST_GROUPS, _LEAST_NUMBERS_PER_RANK = 12, 2**11


def early_groups(sizes: Sequence[int], ranks: int) -> list[int | None]:
    """The group of each variable, in the order of sending; None if it goes at the step's end.

    The backward pass reaches the last variables first. Their order is the same on all ranks, as
    that of a trace's ops need not be.
    """
    enough = max(sum(sizes) / _MOST_GROUPS, _LEAST_NUMBERS_PER_RANK * ranks)
    groups: list[int | None] = [None] * len(sizes)
    end, count, numbers = len(sizes), 0, 0
    for start in range(len(sizes) - 1, 0, -1):
        numbers += sizes[start]
        if numbers >= enough:
            groups[start:end] = [count] * (end - start)
            end, count, numbers = start, count + 1, 0
    return groups
