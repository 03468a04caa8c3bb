"""The errors that users see."""

from nbcluster.protocol.spec import Failure

DISK_ADVICE = (
    "Free some space there, lower the Dask setting nbcluster.cache, or point the setting "
    "temporary-directory at a larger disk."
)
WINDOWS_ADVICE = (
    "Start workers inside WSL or on Linux machines. A notebook on Windows can use those, with "
    "`%cluster connect ADDRESS`, a cluster file, or `%cluster start ssh`."
)


class ClusterError(Exception):
    """Something that nbcluster could not do. Its text gives the cause and the fix."""

    def _render_traceback_(self) -> list[str]:
        # IPython shows this in place of our own frames, which would only bury the message.
        return [f"{type(self).__name__}: {self}"]


class RemoteError(ClusterError):
    """A run failed: its cell raised an exception, or a rank was lost.

    Its text names the ranks that failed, and holds the cell's own traceback.
    """

    def __init__(self, failure: Failure) -> None:
        super().__init__(failure)
        self._failure = failure

    def __str__(self) -> str:
        failure = self._failure
        summary = cause_of(failure) + (f"\n\n{failure.advice}" if failure.advice else "")
        if not failure.ranks:
            return summary
        noun = "rank" if len(failure.ranks) == 1 else "ranks"
        where = f"{noun} {', '.join(map(str, failure.ranks))}"
        return f"the cell failed on {where}\n{failure.traceback}{summary}"


class ClusterWarning(UserWarning):
    """The cell went on, but not quite as it would have in the notebook.

    `connect` gives one for a node that may cause trouble, and `result` for each of a run's notices.
    """


def cause_of(failure: Failure) -> str:
    return f"{failure.kind}: {failure.message}" if failure.kind else failure.message


def too_few_workers(wanted: int, present: int) -> str:
    start = (
        "with `dask worker SCHEDULER_ADDRESS`, or for a cluster file with `nbcluster join FILE`, "
        "on machines that have nbcluster"
    )
    if present == 0:
        return f"The cluster has no workers. Start some {start}."
    return (
        f"That needs {wanted} workers, but the cluster has {present}. Use `-n {present}`, or get "
        f"more: with `%cluster scale {wanted}` if this notebook started the cluster, or {start}."
    )
