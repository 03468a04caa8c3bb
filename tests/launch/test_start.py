"""Flags, dry runs and the launcher core. No server but Dask's is needed."""

import os
import shlex
import signal
import socket
import subprocess
import sys
import threading
from contextlib import ExitStack
from dataclasses import dataclass
from datetime import timedelta

import dask.config
import pytest
from distributed import LocalCluster
from hypothesis import given, settings
from hypothesis import strategies as st
from IPython.core.error import UsageError

import nbcluster
from nbcluster import Cluster, ClusterError
from nbcluster.cluster.scheduler import registration
from nbcluster.launch import starting
from nbcluster.launch.launcher import Launcher
from nbcluster.launch.ssh.launcher import Ssh
from nbcluster.notebook.magics.arguments import HelpRequestedError, split_words
from nbcluster.notebook.magics.subcommands import run_subcommand
from nbcluster.protocol import durations
from tests.support import NO_FRAMEWORK, wait_until
from tests.support.stock_dask import as_windows, dask_command


def magic(line):
    name, *words = split_words(line)
    run_subcommand(None, name, words)


@pytest.mark.parametrize(
    "typed",
    ["90m", "1h30m", "1.5h", " 1 Hour 30 min", "5400s", "01:30:00", timedelta(minutes=90)],
)
def test_times_are_read_as_people_write_them(typed):
    assert durations.duration("--time", typed) == 5400


def test_slurm_days_are_read():
    assert durations.duration("--time", "1-12:00:00") == durations.duration("--time", "36h")


@settings(derandomize=True, database=None, deadline=None)
@given(st.integers(1, durations.LONGEST_TIME))
def test_a_spelled_time_reads_back(seconds):
    assert durations.duration("--time", durations.spell(seconds)) == seconds


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("start", "first say where to start workers: ssh, slurm"),
        ("start -n 2 slurm", "first say where"),
        ("start slrum", "Did you mean slurm?"),
        ("start slurm --partiton a", "Did you mean --partition?"),
        ("start slurm --time 30", "does not say its unit"),
        ("start slurm --time 1:30", "does not say its unit"),
        ("start slurm --time forever", "is not a length of time"),
        ("start slurm --idle 0s", "from 1s to 365d"),
        ("start slurm -n 0", "whole number from 1"),
        ("start slurm -n two", "whole number from 1"),
        ("start slurm -n 5000", "over the limit of 1024"),
        ("start slurm --gpus many", "N or TYPE:N"),
        ("start slurm --memory 16", "with a unit"),
        ("start slurm --partition ''", "one line of text"),
        ("start slurm --sbatch job=x", "cannot set --job-name"),
        ("start slurm --sbatch time=5", "Use --time"),
        ("start slurm --sbatch=-q", "one long option"),
        ("start ssh", "HOST"),
        ("start ssh a A", "named twice"),
        ("start ssh 'a;b'", "is not a host"),
        ("start ssh a:99999", "is not a host"),
        ("start ssh a b -n 3", "3 workers need 3 hosts"),
        ("start ssh a --key /no/such/key", "there is no file"),
        ("start ssh a --scheduler-port 70000", "from 1 to 65535"),
    ],
)
def test_bad_input_is_refused_with_the_fix(line, message):
    with pytest.raises((UsageError, ClusterError)) as caught:
        magic(f"{line} --dry-run")
    assert message in str(caught.value)


@pytest.mark.parametrize(
    ("kind", "given", "message"),
    [
        ("ssh", {}, "hosts is needed"),
        ("slrum", {}, "Did you mean slurm?"),
        ("slurm", {"worker": 2}, "Did you mean workers?"),
        ("slurm", {"time": 60}, "does not say its unit"),
        ("slurm", {"account": "a\n#SBATCH --hold"}, "one line of text"),
    ],
)
def test_python_refuses_bad_input_too(kind, given, message):
    with pytest.raises(ClusterError) as caught:
        nbcluster.start(kind, dry_run=True, **given)
    assert message in str(caught.value)


def test_scaling_to_nothing_points_to_disconnect():
    with pytest.raises(ClusterError, match="%cluster disconnect"):
        magic("scale 0")


def test_help_shows_a_kinds_flags_and_defaults():
    with pytest.raises(HelpRequestedError, match=r"(?s)default:\s+2h.*--partition NAME"):
        magic("start slurm --help")


@pytest.mark.parametrize(("kind", "library"), [("ssh a", "asyncssh"), ("slurm", "dask_jobqueue")])
def test_a_missing_library_names_its_extra(kind, library, monkeypatch):
    monkeypatch.setitem(sys.modules, library, None)
    with pytest.raises(ClusterError, match=rf"nbcluster\[{kind.split()[0]}\]"):
        magic(f"start {kind} --dry-run")


def test_dry_runs_touch_nothing_and_leave_ctrl_c_alone(tmp_path):
    script = """if True:
        import signal, sys, nbcluster, nbcluster.notebook.magics.launching
        assert not {"asyncssh", "dask_jobqueue"} & sys.modules.keys()
        signal.signal(signal.SIGINT, signal.default_int_handler)
        def refuse(event, arguments):
            assert event not in ("socket.connect", "socket.getaddrinfo", "subprocess.Popen"), event
        sys.addaudithook(refuse)
        print(nbcluster.start("slurm", dry_run=True))
        print(nbcluster.start("ssh", hosts=["a.invalid"], dry_run=True))
        assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    """
    environment = os.environ | {"HOME": str(tmp_path)}
    done = subprocess.run(
        [sys.executable, "-c", script], env=environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    assert "sbatch --parsable" in done.stdout
    assert "a.invalid (worker)" in done.stdout
    assert "BEGIN" not in done.stdout
    assert not (tmp_path / ".cache").exists()


def test_the_magic_and_python_take_the_same_flags(capsys):
    magic("start SSH me@a:22,[fd00::1] \u2014time 1h c -n 2 --setup x --setup y --dry-run")
    hosts = ["me@a:22", "[fd00::1]", "c"]
    same = nbcluster.start("ssh", hosts=hosts, workers=2, time="1h", setup=["x", "y"], dry_run=True)
    assert capsys.readouterr().out == same + "\n"
    assert same.startswith("On me@a:22 (scheduler), me@a:22 (worker), [fd00::1] (worker):")


def test_a_python_path_stays_text_and_may_start_at_home(tmp_path):
    python = tmp_path / "my $env's; bin"
    python.write_text('#!/bin/sh\necho "$@"\n')
    python.chmod(0o755)
    command = Ssh.from_flags({"hosts": "a", "python": f"~/{python.name}"})._command()
    printed = subprocess.check_output(["sh", "-c", command], cwd=tmp_path, text=True)
    assert printed.endswith("\n-P -m nbcluster.launch.node\n")


def test_flags_overrule_a_sites_jobqueue_settings_and_the_rest_apply():
    # Its defaults would go with the settings below, if it were first imported under them.
    nbcluster.start("slurm", dry_run=True)
    site = {"queue": "theirs", "account": "lab", "cores": 8, "job-mem": "1G"}
    with dask.config.set({f"jobqueue.slurm.{name}": value for name, value in site.items()}):
        text = nbcluster.start(
            "slurm", partition="my gpu", memory="16GB", gpus="a100:2", time="2d", dry_run=True
        )
    command = shlex.split(next(line for line in text.splitlines() if line.startswith("sbatch")))
    assert {"--partition=my gpu", "--gres=gpu:a100:2", "--time=48:00:00"} <= set(command)
    assert "theirs" not in text
    for directive in ("-A lab", "--cpus-per-task=8", "--mem=16384M"):
        assert f"#SBATCH {directive}\n" in text


@dataclass(kw_only=True)
class Unlucky(Launcher):
    """A real scheduler, whose workers never come."""

    def __post_init__(self):
        self.calls = []

    def dry_run(self):
        return ""

    def start(self):
        self.dask = LocalCluster(n_workers=0, host="127.0.0.1", dashboard_address="127.0.0.1:0")

    def scheduler(self):
        return self.dask.scheduler_address, None

    def scale(self, workers):
        self.calls.append("scale")

    def waiting_reason(self):
        raise ClusterError("Out of quota.")

    def close(self):
        self.dask.close()
        self.calls.append("close")


def test_an_interrupt_lets_a_submission_finish_before_cleaning_up():
    interrupted = threading.Event()

    class Slow(Unlucky):
        def scale(self, workers):
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
            assert interrupted.wait(30)
            super().scale(workers)

    def on_interrupt(*arguments):
        interrupted.set()
        raise KeyboardInterrupt

    launcher, before = Slow(), signal.signal(signal.SIGINT, on_interrupt)
    try:
        with pytest.raises(KeyboardInterrupt):
            starting.Launch(launcher).open(print)
    finally:
        signal.signal(signal.SIGINT, before)
    assert launcher.calls == ["scale", "close"]


def test_a_failed_clean_up_is_told_with_the_failure_that_led_to_it():
    class Stuck(Unlucky):
        def close(self):
            super().close()
            raise ClusterError("Delete it by hand.")

    before = nbcluster.current()
    with pytest.raises(ClusterError, match=r"(?s)Out of quota.*Delete it by hand"):
        starting.Launch(Stuck()).open(print)
    assert nbcluster.current() is before


def test_a_launch_that_is_ended_just_as_its_scheduler_is_up_gives_that_cause():
    class Deleted(Unlucky):
        def scheduler(self):
            self.dask.close()
            return f"tcp://127.0.0.1:{closed.getsockname()[1]}", None

        def waiting_reason(self):
            raise ClusterError("The job was deleted.")

    with socket.socket() as closed, dask.config.set({"nbcluster.connect-timeout": "0.2s"}):
        closed.bind(("127.0.0.1", 0))
        with pytest.raises(ClusterError, match="The job was deleted"):
            starting.Launch(Deleted(workers=1)).open(print)


@pytest.mark.launchers
def test_a_worker_that_will_never_take_a_run_is_not_waited_for(tmp_path, monkeypatch):
    variables, started = {"PYTHONPATH": NO_FRAMEWORK}, []

    class Stock(Unlucky):
        def scale(self, workers):
            while len(started) > workers:
                started.pop().close()
            while len(started) < workers:
                started.append(stack := ExitStack())
                worker = ("worker", self.dask.scheduler_address, "--no-nanny")
                stack.enter_context(dask_command(*worker, cwd=tmp_path, **variables))

        def waiting_reason(self):
            return None

        def close(self):
            self.scale(0)
            super().close()

    launcher = Stock(workers=1)
    with Cluster(starting.Launch(launcher).open(print)) as cluster:
        handlers = launcher.dask.scheduler.handlers
        enlist = handlers["nbcluster_enlist"]

        def fail_once(**arguments):
            handlers["nbcluster_enlist"] = enlist
            raise ConnectionResetError

        handlers["nbcluster_enlist"] = fail_once
        variables = as_windows(tmp_path)
        with pytest.raises(ClusterError, match=r"does not fit.*It runs Windows"):
            cluster.scale(2)
        wait_until(lambda: len(cluster.client.nthreads()) == 1)

        monkeypatch.setattr(registration, "GIVE_UP_SECONDS", 1)
        variables = {"DASK_NBCLUSTER__IDLE_TRAINERS": "many"}
        with pytest.raises(ClusterError, match="joined Dask, but nbcluster did not start"):
            cluster.scale(2)
        assert len(started) == 1
