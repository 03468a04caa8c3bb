"""`%cluster fork`."""

from collections.abc import Sequence

from IPython.core.error import UsageError
from IPython.core.interactiveshell import InteractiveShell

from nbcluster.client.flags import flag
from nbcluster.client.run.tracker import RunTracker
from nbcluster.notebook.magics.clusters import connected
from nbcluster.notebook.magics.controls import SETTABLE, run_and_values

FORKABLE = {"epoch": int, **SETTABLE, "name": str}


def fork(
    shell: InteractiveShell,
    words: Sequence[str] = flag(
        "epoch is how many it shares",
        "[RUN] epoch=N [epochs=N] [learning_rate=X]",
        positional=True,
        many=True,
        required=True,
    ),
) -> RunTracker:
    """Go back to an epoch of a run, and train on from there. The fork's results come back."""
    name, values = run_and_values(words, FORKABLE)
    if "epoch" not in values:
        raise UsageError("Say how many epochs the fork shares, as in `%cluster fork epoch=3`.")
    return connected().fork_named(name, shell.user_ns, **values)
