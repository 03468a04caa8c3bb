"""What the plugins tell an operator: why a run was queued, started, moved or restarted."""

import logging

from nbcluster.protocol.spec import RunSpec


def share_dask_log(node: str) -> None:
    """Write where Dask does, and as much, unless the operator has configured our logger."""
    ours, dasks = logging.getLogger("nbcluster.cluster"), logging.getLogger("distributed")
    if not ours.hasHandlers():
        ours.handlers, ours.propagate = list(dasks.handlers), not dasks.handlers
    # Those from which `Client.get_scheduler_logs` and the dashboard read.
    for handler in logging.getLogger(f"distributed.{node}").handlers:
        ours.addHandler(handler)
    if not ours.level and not logging.getLogger("nbcluster").level:
        ours.setLevel(dasks.level)


def label(spec: RunSpec) -> str:
    return f"{spec.user}/{spec.name} ({spec.id[:8]})"


def summary(message: str) -> str:
    """A failure's message without what the cell printed, which is its user's own."""
    return message.partition("\n")[0].removesuffix(" Its last output:")
