"""Giving a live run to a scheduler that has been restarted, and knows nothing of it."""

import time
import uuid
from collections.abc import Callable

from msgspec.structs import replace

from nbcluster.client.run.tracker import RunTracker
from nbcluster.client.stored import origins
from nbcluster.client.submit import variables
from nbcluster.client.submitting.submitter import Submitter
from nbcluster.cluster.scheduler.live_run import RESTART_SECONDS
from nbcluster.protocol.errors import ClusterError
from nbcluster.protocol.history import Counts, Origin
from nbcluster.protocol.spec import RunSpec
from nbcluster.store import journal
from nbcluster.store.folder import folder_at

_POLL_SECONDS = 0.2


def submit_again(submitter: Submitter, run: RunTracker, send_inputs: Callable[[], None]) -> RunSpec:
    connection, spec, stored = submitter.connection, run.spec, run.storing.open()
    present = _await_workers(submitter, run)
    needs = submitter.cells.send_packages_again(spec, present)
    send_inputs()
    start = origins.to_resume(stored, origins.Sender(connection)) if stored else None
    origin = start.origin if start else Origin(Counts(), [], spec.id)
    # The kernel may have heard of a change that came too late to be stored.
    planned = spec.origin.script if spec.origin else []
    script = origins.still_to_make(journal.changes_in(run.record.marks), planned, origin.counts)
    if storage := spec.storage:
        storage = submitter.places.existing(storage.id, folder_at(storage.folder))
    spec = replace(
        spec,
        id=uuid.uuid4().hex,
        kernel=connection.kernel,
        needs=needs,
        storage=storage,
        origin=replace(origin, script=script),
    )
    connection.submit(spec, variables.of_the_user(), start.checkpoint if start else None)
    where = " ".join(start.notices) if start else f"{run.name} starts over."
    run.notice(f"The scheduler has been restarted. {where}")
    return spec


def _await_workers(submitter: Submitter, run: RunTracker) -> list[str]:
    """For a little while, as many as it had. Then as few as it can do with."""
    spec, began = run.spec, time.monotonic()
    fewest = spec.workers[0] if spec.workers else run.workers if spec.framework == "torch" else 1
    while run.is_wanted():
        present = [worker.address for worker in submitter.connection.workers()]
        waited = time.monotonic() - began
        if len(present) >= (fewest if waited > RESTART_SECONDS else max(fewest, run.workers)):
            return present
        if waited > spec.limits.wait_seconds:
            break
        if waited > RESTART_SECONDS:
            run.storing.say(f"The scheduler is back. The run waits for {fewest} of its workers.")
        time.sleep(_POLL_SECONDS)
    raise ClusterError("The scheduler was restarted, and too few workers have joined it again.")
