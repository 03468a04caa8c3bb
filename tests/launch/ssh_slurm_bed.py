"""A private network with a real sshd, a real Slurm and a real kernel inside it."""

import contextlib
import os
import stat
import subprocess
import sys
from pathlib import Path
from unittest import mock

import psutil
from jupyter_client import KernelManager

from tests import support
from tests.support import ROOT, is_gone, wait_until

INTERFACE = "lan0"
HOSTS = ("10.77.0.1", "10.77.0.2", "10.77.0.3")
SSH_PORT = 2222

TRAIN = """
%%cluster
import os, keras, nbcluster, numpy as np
x = np.random.rand(256, 2).astype("float32")
model = keras.Sequential([keras.Input((2,)), keras.layers.Dense(1)])
model.compile(keras.optimizers.SGD(0.3), "mse")
model.fit(x, x @ [[2.0], [-3.0]], batch_size=32, epochs=20, verbose=0)
ranks, environment = nbcluster.world_size(), dict(os.environ)
"""
INFO = "nbcluster.current().client.scheduler_info(n_workers=-1)"
LEARNED = "model.get_weights()[0].round().ravel().tolist()"


class Site:
    """Namespaces with no route out. What runs in them is therefore ours to count and to end."""

    def __init__(self, folder):
        self.folder = folder
        self.home = folder / "home"
        self.home.mkdir()
        self.environment = {
            "HOME": str(self.home),
            "PYTHONPATH": str(ROOT),
            "SLURM_CONF": str(folder / "slurm.conf"),
            "SSH_AUTH_SOCK": "",
        }
        self._children = []
        self._permanent = set()
        self._holder = subprocess.Popen(
            ["unshare", "--net", "--mount", "--uts", "sh", "-c", "echo; exec cat"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
        )
        assert self._holder.stdout.readline(), "these tests need root, to make namespaces"
        self._network = Path(f"/proc/{self._holder.pid}/ns/net").readlink()
        self._permanent.add(self._holder.pid)
        (folder / "hosts").write_text(f"127.0.0.1 localhost\n{HOSTS[0]} head\n")
        self.run(
            "sh",
            "-ec",
            f"""
            hostname head
            mount --bind {folder}/hosts /etc/hosts
            mount -t tmpfs -o mode=755 tmpfs /run
            ip link set lo up
            ip link add {INTERFACE} type veth peer name lan1
            for host in {" ".join(HOSTS)}; do ip address add $host/24 dev {INTERFACE}; done
            ip link set {INTERFACE} up
            ip link set lan1 up
            """,
        )

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        _kill(self.processes())
        for child in self._children:
            child.wait()
        self._holder.communicate()

    def inside(self, *command):
        enter = ["nsenter", f"--target={self._holder.pid}", "--net", "--mount", "--uts"]
        return [*enter, f"--wdns={self.folder}", *map(str, command)]

    def run(self, *command, check=True):
        done = subprocess.run(
            self.inside(*command), env=os.environ | self.environment, capture_output=True, text=True
        )
        assert not (check and done.returncode), done.stderr
        return done.stdout

    def serve(self, *command):
        with (self.folder / f"{Path(command[0]).name}.log").open("a") as log:
            child = subprocess.Popen(
                self.inside(*command), env=os.environ | self.environment, stdout=log, stderr=log
            )
        self._children.append(child)

    def processes(self):
        found = []
        for process in psutil.process_iter():
            with contextlib.suppress(OSError):
                if Path(f"/proc/{process.pid}/ns/net").readlink() == self._network:
                    found.append(process)
        return [process for process in found if not is_gone(process)]

    def settle(self):
        """What runs now is not a launch's doing."""
        self._permanent |= {process.pid for process in self.processes()}

    def launched(self, word="", but=None):
        """The processes that launches have started, and that have `word` in their command."""
        found = []
        for process in self.processes():
            with contextlib.suppress(psutil.NoSuchProcess):
                is_ours = process.pid not in self._permanent and process.name() != but
                if is_ours and word in " ".join(process.cmdline()):
                    found.append(process)
        return found

    def sweep(self):
        _kill(self.launched())

    def open_ports(self):
        """The ports of launches that other machines can reach."""
        pids = [f"pid={process.pid}," for process in self.launched()]
        rows = self.run("ss", "--no-header", "--listening", "--tcp", "--numeric", "--processes")
        ours = [row.split()[3] for row in rows.splitlines() if any(pid in row for pid in pids)]
        return {port_of(address) for address in ours if not address.startswith("127.0.0.1:")}

    def kernel(self):
        """It talks to the test over Unix sockets, which cross namespaces."""
        site = self

        class Manager(KernelManager):
            def format_kernel_cmd(self, extra_arguments=None):
                return site.inside(*super().format_kernel_cmd(extra_arguments))

        sockets = str(self.folder / f"kernel-{len(self._permanent)}")
        manager = Manager(transport="ipc", ip=sockets)
        with mock.patch.object(support, "KernelManager", return_value=manager):
            kernel = support.Kernel(self.folder, **self.environment)
        self._permanent.add(kernel.process.pid)
        kernel.run("%load_ext nbcluster\nimport nbcluster")
        return kernel


def crash_a_worker(site, kernel):
    """Returns once another has taken its place."""
    before = kernel.value("nbcluster.current().client.run(__import__('os').getpid)")
    address, pid = min(before.items())
    next(process for process in site.launched() if process.pid == pid).kill()

    def is_replaced():
        now = kernel.value("[w.address for w in nbcluster.current()._session.connection.workers()]")
        return address not in now and len(now) == len(before)

    wait_until(is_replaced)


def port_of(address):
    return int(address.rpartition(":")[2])


def _kill(processes):
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.kill()


def start_sshd(site):
    """The hosts are `one`, `two` and `three` in ~/.ssh/config."""
    folder, ssh = site.folder, site.home / ".ssh"
    ssh.mkdir()
    for key in (folder / "host_key", ssh / "id_ed25519", folder / "other_key"):
        site.run("ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", key)
    public = (folder / "host_key.pub").read_text()
    (ssh / "known_hosts").write_text("".join(f"[{host}]:{SSH_PORT} {public}" for host in HOSTS))
    (ssh / "config").write_text(
        "".join(
            f"Host {name}\n  HostName {host}\n  Port {SSH_PORT}\n"
            for name, host in zip(("one", "two", "three"), HOSTS, strict=True)
        )
    )
    (folder / "sshd_config").write_text(
        f"""
        Port {SSH_PORT}
        HostKey {folder}/host_key
        AuthorizedKeysFile {ssh}/id_ed25519.pub
        AuthenticationMethods publickey
        PidFile none
        StrictModes no
        UsePAM no
        SetEnv PYTHONPATH={ROOT} HOME={site.home}
        """
    )
    site.run("mkdir", "/run/sshd")
    site.serve("/usr/sbin/sshd", "-D", "-e", "-f", folder / "sshd_config")
    wait_until(lambda: f":{SSH_PORT}" in site.run("ss", "-ltn"), 30)
    site.settle()


def start_bare_sshd(site, port, variables):
    """For hosts that see nothing of the notebook's environment or checkout."""
    settings = " ".join(f"{name}={value}" for name, value in variables.items())
    config = (site.folder / "sshd_config").read_text().replace(str(SSH_PORT), str(port), 1)
    config = config.replace(f"PYTHONPATH={ROOT}", settings)
    (file := site.folder / f"sshd_config_{port}").write_text(config)
    hide = f"for each in {sys.prefix} {ROOT}; do mount -t tmpfs none $each; done"
    site.serve("unshare", "--mount", "sh", "-c", f"{hide}; exec /usr/sbin/sshd -D -e -f {file}")
    known = site.home / ".ssh" / "known_hosts"
    public = (site.folder / "host_key.pub").read_text()
    known.write_text(known.read_text() + "".join(f"[{host}]:{port} {public}" for host in HOSTS))
    wait_until(lambda: f":{port}" in site.run("ss", "-ltn"), 30)
    site.settle()
    return " ".join(f"{host}:{port}" for host in HOSTS[:2])


def start_slurm(site):
    """One node, with room for three jobs of two cores, and two GPUs that are dummies."""
    folder = site.folder
    (folder / "munge.key").write_bytes(os.urandom(128))
    (folder / "munge.key").chmod(0o600)
    site.serve(
        "/usr/sbin/munged",
        "--foreground",
        "--force",
        f"--key-file={folder}/munge.key",
        "--socket=/run/munge.socket",
        "--pid-file=/run/munge.pid",
        "--seed-file=/run/munge.seed",
    )
    wait_until(lambda: "munge.socket" in site.run("ls", "/run").split(), 30)
    for name in ("gpu0", "gpu1"):
        # Slurm wants devices. These are copies of /dev/null.
        os.mknod(folder / name, stat.S_IFCHR | 0o600, os.makedev(1, 3))
    (folder / "gres.conf").write_text(f"Name=gpu File={folder}/gpu[0-1]\n")
    settings = f"""
        ClusterName=test
        SlurmctldHost=head({HOSTS[0]})
        AuthInfo=socket=/run/munge.socket
        StateSaveLocation=/run/slurm-state
        SlurmdSpoolDir=/run/slurm-spool
        SlurmctldPidFile=/run/slurmctld.pid
        SlurmdPidFile=/run/slurmd.pid
        ProctrackType=proctrack/linuxproc
        TaskPlugin=task/none
        MpiDefault=none
        SelectType=select/cons_tres
        SelectTypeParameters=CR_Core_Memory
        SchedulerParameters=batch_sched_delay=0,sched_interval=1
        SlurmdParameters=config_overrides
        KillWait=10
        GresTypes=gpu
        NodeName=head NodeAddr={HOSTS[0]} CPUs=6 RealMemory=32768 Gres=gpu:2
        PartitionName=main Nodes=head Default=YES
        PartitionName=short Nodes=head MaxTime=10
        PartitionName=closed Nodes=head State=DOWN
    """
    (folder / "slurm.conf").write_text("\n".join(map(str.strip, settings.splitlines())))
    site.run("mkdir", "/run/slurm-state", "/run/slurm-spool")
    site.serve("/usr/sbin/slurmctld", "-D")
    site.serve("/usr/sbin/slurmd", "-D")
    wait_until(lambda: "idle" in site.run("sinfo", "--noheader", "--format=%t", check=False), 60)
    site.settle()
