"""A stand-in for Vertex AI's job service, over real gRPC. Its replicas are processes here.

It holds to the rules that Google's reference gives for a custom job, and to no others.
"""

import itertools
import json
import math
import os
import re
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import grpc
from google.cloud import aiplatform_v1 as vertex
from google.cloud import resourcemanager_v3 as projects

from tests.launch import bare
from tests.launch.cloud_support import PYTHONPATH

IMAGE, IMAGE_WITHOUT_NBCLUSTER = "images.test/nbcluster:1", "images.test/python:3"
IMAGES = {
    IMAGE: {"PATH": f"{Path(sys.executable).parent}:{os.defpath}", "PYTHONPATH": PYTHONPATH},
    IMAGE_WITHOUT_NBCLUSTER: {"PATH": str(bare.BASE_PYTHON.parent), **bare.NO_INDEX},
}
PROJECT_NUMBERS = {"my-project": "1234", "host-project": "5678"}
NOTICE_SECONDS = 15
_LIVE = ("QUEUED", "RUNNING", "CANCELLING")
_numbers = itertools.count(1)


def _hosts(machine):
    """A TPU slice is one replica, whose container runs on each of its hosts."""
    if not machine.tpu_topology:
        return 1
    return math.prod(map(int, machine.tpu_topology.split("x"))) // int(machine.machine_type[-2])


class Job:
    def __init__(self, message, folder):
        self.message, self.folder, self.replicas, self.state = message, folder, [], "QUEUED"

    def describe(self):
        self.message.state = vertex.JobState[f"JOB_STATE_{self.state}"]
        return self.message

    def step(self, has_room):
        codes = [replica.poll() for replica in self.replicas]
        if self.state == "QUEUED" and has_room:
            self._start()
        elif self.state == "CANCELLING":
            self.end("CANCELLED")
        elif self.state != "RUNNING":
            pass
        elif code := next(filter(None, codes), None):
            self.end("FAILED", f"The replica exited with a non-zero status of {code}.")
        elif codes[0] == 0:
            self.end("SUCCEEDED")
        elif time.monotonic() > self.deadline:
            self.end("CANCELLED", "The job timed out.")

    def _start(self):
        spec = self.message.job_spec
        self.deadline = time.monotonic() + spec.scheduling.timeout.total_seconds()
        for pool in spec.worker_pool_specs:
            container = pool.container_spec
            for index in range(pool.replica_count * _hosts(pool.machine_spec)):
                # Vertex AI sets this for a cluster of its own making, which a run must ignore.
                theirs = {"cluster": {"chief": ["127.0.0.1:1"]}, "task": {"type": "chief"}}
                environment = IMAGES[container.image_uri] | {
                    "TF_CONFIG": json.dumps(theirs | {"index": index}),
                    "TMPDIR": str(self.folder),
                    **{each.name: each.value for each in container.env},
                }
                with (self.folder / "replicas.log").open("a") as log:
                    self.replicas.append(
                        subprocess.Popen(
                            [*container.command, *container.args],
                            cwd=self.folder,
                            env=environment,
                            stdout=log,
                            stderr=log,
                        )
                    )
        self.state = "RUNNING"

    def end(self, state, error=None):
        for replica in self.replicas:
            replica.send_signal(signal.SIGTERM)
        for replica in self.replicas:
            with suppress(subprocess.TimeoutExpired):
                replica.wait(NOTICE_SECONDS)
            replica.kill()
            replica.wait()
        if error:
            self.message.error = {"code": 3, "message": error}
        self.state = state


class StandIn:
    def __init__(self, folder):
        self.folder, self.jobs, self.has_room = folder, {}, True
        # From a method's name to the errors that its next calls give, each after the call's work.
        self.lost_answers, self.refusals = {}, {}
        self._server = grpc.server(ThreadPoolExecutor(4))
        self._serve(
            "aiplatform.v1.JobService",
            CreateCustomJob=(vertex.CreateCustomJobRequest, self._create),
            GetCustomJob=(vertex.GetCustomJobRequest, self._get),
            ListCustomJobs=(vertex.ListCustomJobsRequest, self._list),
            CancelCustomJob=(vertex.CancelCustomJobRequest, self._cancel),
        )
        self._serve(
            "resourcemanager.v3.Projects", GetProject=(projects.GetProjectRequest, self._project)
        )
        self.address = f"127.0.0.1:{self._server.add_insecure_port('127.0.0.1:0')}"
        self._closing, self._lock = threading.Event(), threading.Lock()
        self._clock = threading.Thread(target=self._tick)

    def __enter__(self):
        self._server.start()
        self._clock.start()
        return self

    def __exit__(self, *exception):
        self._server.stop(0).wait()
        self._closing.set()
        self._clock.join()
        for job in self.jobs.values():
            job.end("CANCELLED")

    @property
    def job(self):
        (only,) = self.jobs.values()
        return only

    def live_jobs(self):
        return [job for job in list(self.jobs.values()) if job.state in _LIVE]

    def _tick(self):
        while not self._closing.wait(0.1):
            with self._lock:
                for job in self.live_jobs():
                    job.step(self.has_room)

    def _serve(self, service, **methods):
        def handler(name, request_type, work):
            def answer(request, context):
                if self.refusals.get(name):
                    context.abort(*self.refusals[name].pop(0))
                result = work(request, context)
                if self.lost_answers.get(name):
                    context.abort(*self.lost_answers[name].pop(0))
                return b"" if result is None else type(result).serialize(result)

            return grpc.unary_unary_rpc_method_handler(answer, request_type.deserialize)

        handlers = {name: handler(name, *parts) for name, parts in methods.items()}
        self._server.add_generic_rpc_handlers(
            [grpc.method_handlers_generic_handler(f"google.cloud.{service}", handlers)]
        )

    def _create(self, request, context):
        spec = request.custom_job.job_spec
        region = request.parent.rpartition("/")[2]
        endpoint = dict(context.invocation_metadata())["user-agent"].split()[0]
        rules = {
            "the region's own endpoint": endpoint == f"{region}-aiplatform.googleapis.com",
            "one replica in the first pool": spec.worker_pool_specs[0].replica_count == 1,
            "a display name": request.custom_job.display_name,
            "a network by project number": re.fullmatch(
                r"(projects/\d+/global/networks/[\w-]+)?", spec.network
            ),
            "an image that exists": spec.worker_pool_specs[0].container_spec.image_uri in IMAGES,
        }
        for rule, is_kept in rules.items():
            if not is_kept:
                context.abort(grpc.StatusCode.INVALID_ARGUMENT, f"The job needs {rule}.")
        message = request.custom_job
        message.name = f"{request.parent}/customJobs/{next(_numbers)}"
        self.jobs[message.name] = job = Job(message, self.folder)
        return job.describe()

    def _get(self, request, context):
        return self.jobs[request.name].describe()

    def _list(self, request, context):
        key, value = request.filter.removeprefix("labels.").split("=")
        jobs = [job.describe() for job in self.jobs.values() if job.message.labels[key] == value]
        return vertex.ListCustomJobsResponse(custom_jobs=jobs)

    def _cancel(self, request, context):
        with self._lock:
            if (job := self.jobs[request.name]).state not in _LIVE:
                context.abort(grpc.StatusCode.FAILED_PRECONDITION, "The job has ended.")
            job.state = "CANCELLING"

    def _project(self, request, context):
        if not (number := PROJECT_NUMBERS.get(request.name.removeprefix("projects/"))):
            context.abort(grpc.StatusCode.PERMISSION_DENIED, f"Permission denied on {request.name}")
        return projects.Project(name=f"projects/{number}")
