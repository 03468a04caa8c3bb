"""One worker with packages and an index of its own, and notebooks that load no framework."""

import os
from dataclasses import dataclass
from pathlib import Path

import psutil
import pytest

from tests.support import Kernel, wait_until, wheels
from tests.support.stock_dask import dask_command


@dataclass
class Site:
    address: str
    worker: psutil.Process
    own: Path
    index: Path
    scratch: Path

    def cached(self):
        """The metadata folders of the packages in the worker's cache."""
        return sorted(path.name for path in self.scratch.glob("**/packages/*/*.dist-info"))


class Notebook(Kernel):
    def __init__(self, folder, address, user, **environment):
        self.site, self.wheels = folder / "env" / "site-packages", folder / "wheels"
        self.site.mkdir(parents=True)
        (folder / "notebook").mkdir()
        super().__init__(folder / "notebook", PYTHONPATH=str(self.site), **environment)
        self.run("import nbcluster, dask\ndask.config.set({'nbcluster.widgets': False})")
        self.run(f"%load_ext nbcluster\n%cluster connect {address} --user {user}")

    def install(self, name, version, files, *options, by_path=False, **details):
        made = wheels.wheel(self.wheels, name, version, files, **details)
        wheels.install(made, self.site, *options, by_path=by_path)
        self.run("import importlib; importlib.invalidate_caches()")

    def printed(self, source):
        """The last line that a %%cluster cell prints, marked so as to find it."""
        reply = self.run(f"%%cluster\n{source.replace('show(', 'print(chr(171), ')}")
        return reply.stdout.rpartition("\u00ab ")[2].splitlines()[0]


@pytest.fixture(scope="package")
def site(tmp_path_factory):
    folder = tmp_path_factory.mktemp("site")
    own, index, file = folder / "own" / "site-packages", folder / "index", folder / "scheduler.json"
    for name in ("shared", "foreign_old", "unnamed"):
        wheels.install(wheels.wheel(folder, name, "0.1", {f"{name}.py": "VALUE = 'worker'"}), own)
    index.mkdir()
    variables = {"PYTHONPATH": str(own), "PIP_NO_INDEX": "1", "PIP_FIND_LINKS": str(index)}
    variables |= {"PIP_CONFIG_FILE": os.devnull, "DASK_NBCLUSTER__CACHE": "3 MB"}
    variables |= {"WORKERS_OWN": "kept", "DELETED": "the worker's"}
    joining = ("--no-nanny", "--scheduler-file", file, "--local-directory", folder / "scratch")
    with (
        dask_command("scheduler", "--port=0", "--scheduler-file", file, cwd=folder),
        dask_command("worker", *joining, cwd=folder, **variables) as worker,
    ):
        wait_until(lambda: file.exists() and file.read_text().endswith("}"))
        wait_until(lambda: any(c.raddr for c in worker.net_connections()))
        yield Site(str(file), worker, own, index, folder / "scratch")


@pytest.fixture(scope="package")
def ana(site, tmp_path_factory):
    inherited = {"INHERITED": "a secret", "SENT_ON": "on purpose", "DELETED": "the kernel's"}
    with Notebook(tmp_path_factory.mktemp("ana"), site.address, "ana", **inherited) as notebook:
        wait_until(lambda: notebook.value("len(nbcluster.current()._session.connection.workers())"))
        yield notebook


@pytest.fixture(scope="package")
def bo(site, ana, tmp_path_factory):
    with Notebook(tmp_path_factory.mktemp("bo"), site.address, "bo") as notebook:
        yield notebook
