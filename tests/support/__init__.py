"""What the tests share: a namespace that stands for a notebook, and a real kernel."""

import ast
import itertools
import os
import time
from dataclasses import dataclass, field
from pathlib import Path
from queue import Empty
from textwrap import dedent

import psutil
import pytest
from jupyter_client import KernelManager

from nbcluster.client.options import RunOptions
from nbcluster.client.run.handle import run_handle
from nbcluster.protocol.events import Notice
from nbcluster.shipping.functions import register_source

ROOT = Path(__file__).parents[2]
# For PYTHONPATH, where no cell trains anything.
NO_FRAMEWORK = str(ROOT / "tests" / "support" / "no_framework")
PATIENCE = 150
BACKEND = os.environ.get("KERAS_BACKEND", "tensorflow")
every_backend = pytest.mark.backends("tensorflow", "jax", "torch")
other_backends = pytest.mark.backends("jax", "torch")
only_tensorflow = pytest.mark.backends("tensorflow")
_numbers = itertools.count()


def wait_until(condition, timeout=PATIENCE):
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        assert time.monotonic() < deadline, "the awaited state never came"
        time.sleep(0.02)
    return value


def in_ci(cases, *chosen):
    """Parameters for all of the cases. Those not chosen run only under `make test-all`."""
    assert set(chosen) <= set(cases)
    return [
        case if case in chosen else pytest.param(case, marks=pytest.mark.wide) for case in cases
    ]


def only_on(cases, backends):
    """Parameters for all of the cases. `backends` names those of the cases that fit only some."""
    assert set(backends) <= set(cases)
    return [
        pytest.param(case, marks=pytest.mark.backends(*backends[case].split()))
        if case in backends
        else case
        for case in cases
    ]


def is_gone(process):
    try:
        return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def trainers_of(worker):
    """The children of its fork servers."""
    return [trainer for server in worker.children() for trainer in server.children()]


def events_of(run, kind):
    return [event for event in run._tracker.events_from(0) if isinstance(event, kind)]


def notices(run):
    return "\n".join(event.text for event in events_of(run, Notice))


class Cells(dict):
    """A notebook's variables, with plain cells and cluster cells, without the cost of a kernel."""

    def __init__(self, cluster):
        super().__init__(__name__="__main__")
        self.cluster = cluster

    def local(self, source):
        filename = f"<test cell {next(_numbers)}>"
        register_source(filename, dedent(source))
        exec(compile(dedent(source), filename, "exec"), self)

    def start(self, source, **flags):
        options = RunOptions.from_flags({"workers": 2} | flags)
        session = self.cluster._session
        return run_handle(session.submit(dedent(source), self, options, in_place=True))

    def finish(self, run):
        run.result(PATIENCE)
        run._tracker.open().merge(self)
        return run

    def remote(self, source, **flags):
        return self.finish(self.start(source, **flags))


@dataclass
class Reply:
    request: str
    status: str | None = None
    stdout: str = ""
    stderr: str = ""
    traceback: str = ""
    error_name: str = ""
    result: str | None = None
    displays: list = field(default_factory=list)
    messages: int = 0


class Kernel:
    def __init__(self, folder, **environment):
        self.folder = folder
        self.manager = KernelManager()
        self.manager.start_kernel(cwd=folder, env=os.environ | environment)
        self.client = self.manager.client()
        self.client.start_channels()
        self.client.wait_for_ready(PATIENCE)
        self.process = psutil.Process(self.manager.provisioner.pid)

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.client.stop_channels()
        self.manager.shutdown_kernel(now=True)

    def start(self, source):
        return Reply(self.client.execute(dedent(source).strip("\n"), stop_on_error=False))

    def read(self, reply, until=lambda reply: False):
        """Collect a cell's output, to its end or until the condition holds."""
        deadline = time.monotonic() + PATIENCE
        while reply.status is None and not until(reply):
            assert time.monotonic() < deadline, f"the cell hangs: {reply}"
            try:
                message = self.client.get_iopub_msg(timeout=0.2)
            except Empty:
                continue
            if message["parent_header"].get("msg_id") == reply.request:
                _apply(reply, message["msg_type"], message["content"])
        return reply

    def attempt(self, source):
        return self.read(self.start(source))

    def run(self, source):
        reply = self.attempt(source)
        assert reply.status == "ok", reply.traceback
        assert "UsageError" not in reply.stderr
        return reply

    def value(self, expression):
        return ast.literal_eval(self.run(f"print(repr({expression}))").stdout)


def _apply(reply, kind, content):
    reply.messages += 1
    if kind == "stream":
        setattr(reply, content["name"], getattr(reply, content["name"]) + content["text"])
    elif kind in ("display_data", "update_display_data"):
        reply.displays.append(content["data"])
    elif kind == "execute_result":
        reply.result = content["data"]["text/plain"]
    elif kind == "error":
        reply.error_name, reply.traceback = content["ename"], "\n".join(content["traceback"])
    elif kind == "status" and content["execution_state"] == "idle":
        reply.status = "error" if reply.error_name else "ok"
