"""Workers as Slurm jobs, one each, with the scheduler next to the notebook.

dask-jobqueue writes the job script, so a site's `jobqueue.yaml` applies. Its SLURMCluster is not
used: it keeps the scheduler inside the kernel, and only logs what sbatch refuses.
"""

import functools
import re
import shlex
import shutil
import signal
import sys
import threading
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from typing import Any
from unittest import mock

import dask.config
from dask.utils import parse_bytes

from nbcluster.client.connect.sidecar import end
from nbcluster.client.flags import count, flag, text, texts
from nbcluster.launch.bare import commands
from nbcluster.launch.bare.bundle import Bundle
from nbcluster.launch.folder import FOLDER, LaunchFolder
from nbcluster.launch.launcher import Launcher, memory_size
from nbcluster.launch.slurm.jobs import Jobs, environment
from nbcluster.protocol.durations import HOUR, duration
from nbcluster.protocol.errors import ClusterError

DEFAULT_CORES, DEFAULT_MEMORY = 2, "8GiB"
# We find our jobs by name, read their logs, and count on one worker for each.
_OURS = ("job-name", "output", "error", "array", "wrap", "wait", "test-only", "clusters", "time")


def _gpus(name: str, value: Any) -> str | None:
    found = re.fullmatch(r"(?:gpu:)?((?:[\w.-]+:)?([0-9]{1,4}))", text(name, value))
    if not found:
        raise ClusterError(f"{name} is N or TYPE:N, such as 2 or a100:2, not {value!r}.")
    return found[1] if int(found[2]) else None


def _memory(name: str, value: Any) -> int:
    return int(parse_bytes(f"{memory_size(name, value)}B"))


def _sbatch_options(name: str, value: Any) -> tuple[str, ...]:
    options = []
    for given in texts(name, value):
        found = re.fullmatch(r"(?:--)?([a-z][a-z-]+)(?:[= ]\s*(.+))?", given)
        if not found:
            raise ClusterError(
                f"{name} takes one long option of sbatch, such as `{name} qos=high`, not {given!r}."
            )
        # sbatch takes any abbreviation.
        if ours := [each for each in _OURS if each.startswith(found[1])]:
            fix = "Use --time." if ours[0] == "time" else "nbcluster needs it as it is."
            raise ClusterError(f"{name} cannot set --{ours[0]}. {fix}")
        options.append(f"--{found[1]}={found[2]}" if found[2] else f"--{found[1]}")
    return tuple(options)


@dataclass(kw_only=True)
class Slurm(Launcher):
    """Submit a Slurm job for each worker. The notebook must run where sbatch does."""

    extra = "slurm"
    library = "dask_jobqueue"

    time: int = flag("each job's wall time, and the cluster's", "TIME", duration, default=2 * HOUR)
    partition: str | None = flag("default: Slurm's", "NAME", text)
    account: str | None = flag("the account to charge", "NAME", text)
    gpus: str | None = flag("GPUs for each worker", "[TYPE:]N", _gpus)
    cores: int | None = flag(f"for each worker; default: {DEFAULT_CORES}", "N", count)
    memory: int | None = flag(f"for each worker; default: {DEFAULT_MEMORY}", "SIZE", _memory)
    python: str | None = flag(
        "Python in the jobs; default: the notebook's, or else any", "PATH", text
    )
    setup: tuple[str, ...] = flag(
        "a shell command to run first in each job", "COMMAND", texts, default=(), repeats=True
    )
    interface: str | None = flag("the network to use, such as ib0", "NAME", text)
    sbatch: tuple[str, ...] = flag(
        "another option for sbatch, such as qos=high",
        "OPTION=VALUE",
        _sbatch_options,
        default=(),
        repeats=True,
    )

    def __post_init__(self) -> None:
        # The jobs must see it too.
        self.folder = LaunchFolder(_site("shared-temp-directory") or FOLDER)
        self._jobs = Jobs(self.folder.name)
        self._bundle, self._bundle_file = Bundle(), self.folder.path / "bundle.zip"

    def dry_run(self) -> str:
        folder = self.folder.path
        times = "once" if self.workers == 1 else f"{self.workers} times"
        return (
            f"# A scheduler starts on this machine, with temporary TLS keys in {folder}\n"
            f"# Then, {times}:\n{shlex.join(self._sbatch_command())} <<'SCRIPT'\n"
            f"{self._script('tls://SCHEDULER')}SCRIPT"
        )

    def start(self) -> None:
        if not shutil.which("sbatch"):
            raise ClusterError(
                "There is no `sbatch` on this machine. Run the notebook on a login node of the "
                "Slurm cluster, with Slurm's commands on its PATH."
            )
        fix = "Set Dask's jobqueue.slurm.shared-temp-directory to a folder that the nodes share."
        self.folder.make(fix, "certificate.pem", "key.pem")
        self._bundle_file.write_bytes(self._bundle.pack(with_pip=True))
        # A login node's interfaces often have other names than the compute nodes'.
        own = (_site("scheduler-options") or {}).get("interface")
        self._address = self.folder.start_scheduler(
            environment(),
            time=self.time,
            idle=self.idle,
            interface=own or self.interface or _site("interface"),
            last_command=self._jobs.cancel_command,
        )

    def scale(self, workers: int) -> None:
        self._jobs.scale(workers, self._sbatch_command(), self._script(self._address))

    def waiting_reason(self) -> str | None:
        return self._jobs.waiting_reason(self.folder.path)

    def close(self) -> None:
        try:
            # The scheduler first, so that workers end in good order and delete their files.
            end([self.folder.sidecar])
            self._jobs.close()
        finally:
            self.folder.close()

    def _sbatch_command(self) -> list[str]:
        """Here, unlike in the script, names need no quoting and overrule SBATCH_* variables."""
        log = f"{str(self.folder.path).replace('%', '%%')}/%j.log"
        options = {
            "job-name": self._jobs.name,
            "output": log,
            "error": log,
            "nodes": 1,
            "time": self._wall_time,
            "partition": self.partition,
            "account": self.account,
            "gres": self.gpus and f"gpu:{self.gpus}",
        }
        given = [f"--{name}={value}" for name, value in options.items() if value]
        return ["sbatch", "--parsable", *given, *self.sbatch]

    @property
    def _wall_time(self) -> str:
        minutes, seconds = divmod(self.time, 60)
        return f"{minutes // 60:02}:{minutes % 60:02}:{seconds:02}"

    def _script(self, scheduler: str) -> str:
        jobqueue = _import_jobqueue()
        given = self.python or _site("python")
        given = given and str(Path(given).expanduser())
        finding = commands.find_python(
            given, sys.executable, self._bundle.key, str(self._bundle_file)
        )
        certificate, key = f"{self.folder.path}/certificate.pem", f"{self.folder.path}/key.pem"
        # Dask's memory limit would count the worker, which holds little, and not its trainers.
        extra = ["--memory-limit", "0", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"]
        extra += ["--tls-ca-file", certificate, "--tls-cert", certificate, "--tls-key", key]
        interface = self.interface or _site("interface")
        memory = self.memory or parse_bytes(_site("memory") or DEFAULT_MEMORY)
        # Our flags overrule the site's settings, and the log is ours to place.
        overruled = ["log-directory"]
        overruled += ["queue"] * bool(self.partition) + ["account"] * bool(self.account)
        overruled += ["job-cpu"] * bool(self.cores) + ["job-mem"] * bool(self.memory)
        with dask.config.set({f"jobqueue.slurm.{name}": None for name in overruled}):
            job = jobqueue.SLURMJob(
                scheduler,
                name='"job-$SLURM_JOB_ID"',
                job_name=self._jobs.name,
                cores=self.cores or _site("cores") or DEFAULT_CORES,
                processes=1,
                memory=memory,
                # Its own rounding would make 1.5G into 2G.
                job_mem=_site("job-mem") or f"{-(-memory // 2**20)}M",
                walltime=self._wall_time,
                python='exec "$python" -P',
                interface=interface and shlex.quote(interface),
                job_script_prologue=[
                    *(_site("job-script-prologue") or ()),
                    *(f"eval {shlex.quote(step)} || exit" for step in self.setup),
                    *finding,
                ],
                worker_extra_args=[*(_site("worker-extra-args") or ()), *map(shlex.quote, extra)],
            )
        return str(job.job_script())


@functools.cache
def _import_jobqueue() -> Any:
    """Its import makes Ctrl-C exit Python, and for the same reason fails in any other thread."""
    real, importer = signal.signal, threading.current_thread()

    def unless_importing(*arguments: Any) -> Any:
        return None if threading.current_thread() is importer else real(*arguments)

    with mock.patch.object(signal, "signal", unless_importing):
        return import_module("dask_jobqueue.slurm")


def _site(setting: str) -> Any:
    return dask.config.get(f"jobqueue.slurm.{setting}", None)
