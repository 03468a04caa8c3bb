"""One launch's custom job on Vertex AI, through Google's client.

`python -m nbcluster.launch.gcp.vertex_jobs PROJECT REGION NAME MARK` cancels it if the file MARK
is there. The scheduler runs that as it ends, so that a dead kernel's job does not leave the queue.
"""

import contextlib
import json
import logging
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from nbcluster.launch.launcher import UnreachableError
from nbcluster.protocol.errors import ClusterError

LABEL = "nbcluster-launch"
CALL_SECONDS = 30
EXIT_SECONDS = 60
_POLL_SECONDS = 1
_ENDED = ("SUCCEEDED", "PARTIALLY_SUCCEEDED", "FAILED", "CANCELLED", "EXPIRED")
_MEANINGS = {
    "QUEUED": "it waits for quota",
    "PENDING": "Vertex AI is getting machines and pulling the image",
    "RUNNING": "workers that do not join in a minute cannot reach this machine",
}
_LOG_IN = "Run `gcloud auth application-default login` on this machine."
_FIXES = {
    401: _LOG_IN,
    403: "Check --project, that its Vertex AI API is on, and your role roles/aiplatform.user.",
    404: "Check --project, --region and --network.",
    429: "Ask for more quota, or try another --region or --machine-type.",
    501: "Check --region.",
}

logger = logging.getLogger(__name__)


class Job:
    def __init__(self, project: str, region: str, name: str) -> None:
        self._project, self._region, self._name = project, region, name
        self._parent = f"projects/{project}/locations/{region}"
        self._path: str | None = None
        # This import takes many seconds.
        from google.cloud import aiplatform_v1

        self._types = aiplatform_v1
        endpoint = {"api_endpoint": f"{region}-aiplatform.googleapis.com"}
        with _explained():
            self._client = aiplatform_v1.JobServiceClient(client_options=endpoint)

    def project_number(self, project: str) -> str:
        from google.cloud import resourcemanager_v3

        with _explained(), resourcemanager_v3.ProjectsClient() as projects:
            name = f"projects/{project}"
            found = projects.get_project(name=name, retry=None, timeout=CALL_SECONDS)
        return str(found.name.removeprefix("projects/"))

    def submit(self, description: dict[str, Any]) -> None:
        job: Any = self._types.CustomJob.from_json(json.dumps(description))
        with _explained():
            made = self._client.create_custom_job(
                parent=self._parent, custom_job=job, timeout=CALL_SECONDS
            )
        self._path = made.name
        logger.info("Submitted %s", made.name)

    def waiting_reason(self) -> str:
        assert self._path
        state = _state(job := self._get(self._path))
        if state in (*_ENDED, "CANCELLING"):
            raise ClusterError(
                f"The Vertex AI job is {state}: {job.error.message or 'its workers have ended'}\n"
                "A worker fails if it has neither this nbcluster nor a package index, or if it "
                "cannot reach this machine: check --image, --network and the firewall. "
                f"For its log: {self._gcloud('stream-logs')}"
            )
        meaning = job.error.message or _MEANINGS.get(state)
        return f"the job is {state}" + (f": {meaning}" if meaning else "")

    def cancel(self) -> None:
        try:
            for path in [self._path] if self._path else self._find():
                self._path = path
                logger.info("Cancelling %s", path)
                self._cancel(path)
        except ClusterError as error:
            raise ClusterError(
                f"{error}\nThe job may still be queued or running. To cancel it: "
                f"{self._gcloud('cancel')}"
            ) from None

    def close(self) -> None:
        self._client.transport.close()  # type: ignore[no-untyped-call]

    def _find(self) -> list[str]:
        """By label, for when no answer to the submission was heard."""
        request = {"parent": self._parent, "filter": f"labels.{LABEL}={self._name}"}
        with _explained():
            return [
                job.name
                for job in self._client.list_custom_jobs(request=request, timeout=CALL_SECONDS)
            ]

    def _cancel(self, path: str) -> None:
        deadline = time.monotonic() + EXIT_SECONDS
        while True:
            problem: ClusterError | None = None
            try:
                if (state := _state(self._get(path))) in _ENDED:
                    return
                if state != "CANCELLING":
                    with _explained():
                        self._client.cancel_custom_job(name=path, timeout=CALL_SECONDS)
            except UnreachableError as error:
                problem = error
            except ClusterError:
                # It may have ended by itself just then.
                if _state(self._get(path)) not in _ENDED:
                    raise
            if time.monotonic() > deadline:
                raise problem or ClusterError(f"After {EXIT_SECONDS} s, the job is {state}.")
            time.sleep(_POLL_SECONDS)

    def _get(self, path: str) -> Any:
        with _explained():
            return self._client.get_custom_job(name=path, timeout=CALL_SECONDS)

    def _gcloud(self, verb: str) -> str:
        where = f"--project={self._project} --region={self._region}"
        listing = f"$(gcloud ai custom-jobs list {where} --filter=displayName={self._name} --uri)"
        job = self._path.rpartition("/")[2] if self._path else listing
        return f"gcloud ai custom-jobs {verb} {job} {where}"


def _state(job: Any) -> str:
    return str(getattr(job.state, "name", job.state)).removeprefix("JOB_STATE_")


@contextlib.contextmanager
def _explained() -> Iterator[None]:
    from google.api_core.exceptions import GoogleAPICallError
    from google.auth.exceptions import GoogleAuthError

    try:
        yield
    except GoogleAuthError as error:
        raise ClusterError(f"Cannot log in to Google Cloud: {error} {_LOG_IN}") from None
    except GoogleAPICallError as error:
        status, message = error.code or 500, error.message.rstrip(". ")
        # gRPC reports a login that has expired as a service that is not there.
        if "metadata from plugin failed" in message:
            raise ClusterError(f"Cannot log in to Google Cloud: {message}. {_LOG_IN}") from None
        if status >= 500 and status not in _FIXES:
            raise UnreachableError(f"Google Cloud did not answer: {message}.") from None
        raise ClusterError(
            f"Google Cloud refused: {message}. {_FIXES.get(status, '')}".strip()
        ) from None


if __name__ == "__main__" and Path(sys.argv[4]).exists():
    Job(*sys.argv[1:4]).cancel()
