"""The bundle's program: `python BUNDLE HOW ...` builds an environment that matches the notebook.

It runs on a bare machine, so under any Python from 3.8 on, with the standard library alone.
"""

from __future__ import annotations

import contextlib
import io
import json
import os
import shutil
import signal
import subprocess
import sys
import tarfile
import tempfile
import threading
import time
import zipfile
from collections import deque
from importlib import import_module, metadata
from pathlib import Path
from typing import Any

PROGRESS, READY = "nbcluster builds: ", "ready"
BLUEPRINT, SOURCE, FETCH = "blueprint.json", "source.tar.gz", "fetch_source.py"
# Older environments go once this many are newer, and no launch can still be using them.
KEPT, KEPT_SECONDS = 3, 14 * 86400
_PULSE_SECONDS, _LINES_KEPT = 20, 10
_PCI_DEVICES = Path("/sys/bus/pci/devices")
_GPU_EXTRAS = {"tensorflow": "[and-cuda]", "jax": "[cuda12]"}
_NO_INDEX = (
    "It needs a package index: name one in its pip settings, or give it an environment that has "
    "nbcluster already, with --python or --image."
)


class BuildError(Exception):
    pass


class Builder:
    def __init__(self, bundle: Path, *, with_frameworks: bool, scheduler: str = "") -> None:
        self._bundle, self._files = bundle, zipfile.ZipFile(bundle)
        self.blueprint: dict[str, Any] = json.loads(self._files.read(BLUEPRINT))
        self._with_frameworks, self._scheduler = with_frameworks, scheduler
        self._environment, self._step = dict(os.environ), "starting"
        # A bundle from the notebook has a pip, for a Python that has none.
        paths = [self._environment.get("PYTHONPATH", ""), str(bundle)]
        self._with_pip = {**self._environment, "PYTHONPATH": os.pathsep.join(filter(None, paths))}

    def build(self, folder: Path) -> None:
        """It appears only once it is whole. Machines that share a home wait for the first."""
        # Here, since a notebook on Windows imports this file for its names.
        import fcntl

        folder.parent.mkdir(parents=True, exist_ok=True)
        threading.Thread(target=self._pulse, daemon=True).start()
        with (folder.parent / ".lock").open("w") as lock:
            self._say("waiting for another build")
            # Some cluster file systems have no locks, and then each builds its own.
            with contextlib.suppress(OSError):
                fcntl.flock(lock, fcntl.LOCK_EX)
            is_usable = (folder / "bin" / "python").exists()
            if is_usable and (folder / READY).exists():
                return
            _prune(folder.parent)
            with tempfile.TemporaryDirectory(prefix="draft-", dir=folder.parent) as scratch:
                self._find_uv(Path(scratch))
                if not is_usable:
                    self._make(folder, Path(scratch, "environment"))
                if self._add_frameworks(str(folder / "bin" / "python")):
                    (folder / READY).touch()

    def _make(self, folder: Path, draft: Path) -> None:
        plan, python = self.blueprint, str(draft / "bin" / "python")
        ours = ".".join(map(str, sys.version_info[:2]))
        base = sys.executable if ours == plan["python"] else plan["python"]
        options = ["--quiet", "--relocatable", "--no-project", f"--python={base}"]
        self._run(
            f"finding Python {plan['python']}",
            [*self._uv, "venv", *options, str(draft)],
            f"It has Python {ours}, but the notebook has {plan['python']}, and code cannot travel "
            f"between minor versions. Install Python {plan['python']} there, or give --python.",
        )
        self._install("nbcluster's packages", python, plan["packages"])
        site = draft / "lib" / f"python{plan['python']}" / "site-packages"
        with tarfile.open(fileobj=io.BytesIO(self._source(python))) as source:
            source.extraction_filter = getattr(tarfile, "data_filter", None)
            source.extractall(site)
        # With no lock, another machine may have been quicker.
        if not (folder / "bin" / "python").exists():
            # What is there has lost the Python that it was made from.
            shutil.rmtree(folder, ignore_errors=True)
            draft.rename(folder)

    def _add_frameworks(self, python: str) -> bool:
        """If it fails, the next start tries again, and a cell that needs one gets it by itself."""
        extras = _GPU_EXTRAS if shutil.which("nvidia-smi") else {}
        if any(_ids(each) in self.blueprint["tpus"] for each in _PCI_DEVICES.glob("*")):
            extras = {"jax": "[tpu]"}
        pins = self.blueprint["frameworks"] if self._with_frameworks else []
        wanted = [pin.replace("=", extras.get(pin.split("=")[0], "") + "=", 1) for pin in pins]
        try:
            if wanted:
                self._install(", ".join(wanted).replace("==", " "), python, wanted)
        except BuildError:
            return False
        return True

    def _install(self, what: str, python: str, names: list[str]) -> None:
        command = [*self._uv, "pip", "install", *self._options, f"--python={python}", *names]
        try:
            self._run(f"installing {what}", [*command, "--constraints", str(self._pins)], "")
        except BuildError:
            # The notebook's versions may contradict one another. A cell gets them all the same.
            self._run(f"installing {what}, with looser versions", command, _NO_INDEX)

    def _find_uv(self, scratch: Path) -> None:
        self._options, settings = import_module("index").uv_settings(self._with_pip)
        self._environment = {**settings, "PYTHONPATH": os.environ.get("PYTHONPATH", "")}
        self._pins = scratch / "pins.txt"
        self._pins.write_text("\n".join(self.blueprint["pins"]))
        if not (uv := shutil.which("uv")):
            command = [sys.executable, "-m", "pip", "install", "--quiet", "--only-binary=:all:"]
            command += ["--disable-pip-version-check", f"--target={scratch / 'uv'}", "uv"]
            self._run("getting uv", command, _NO_INDEX, self._with_pip)
        self._uv = [uv or str(scratch / "uv" / "bin" / "uv"), "--no-progress"]

    def _source(self, python: str) -> bytes:
        if SOURCE in self._files.namelist():
            return self._files.read(SOURCE)
        self._say("fetching nbcluster from the scheduler")
        command = [python, "-c", self._files.read(FETCH).decode(), self._scheduler]
        done = subprocess.run(command, stdout=subprocess.PIPE, check=False)
        if done.returncode:
            raise BuildError(f"The scheduler at {self._scheduler} did not answer.")
        return done.stdout

    def _run(
        self, step: str, command: list[str], fix: str, environment: dict[str, str] | None = None
    ) -> None:
        self._say(step)
        lines: deque[str] = deque(maxlen=_LINES_KEPT)
        with subprocess.Popen(
            command,
            env=environment or self._environment,
            # Not the home folder, where a project's settings for uv may lie.
            cwd=self._bundle.parent,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            errors="replace",
        ) as process:
            for line in process.stdout or ():
                lines.append(line.rstrip())
                if line.startswith("Downloading "):
                    self._say(f"{step}: d{line.strip()[1:]}")
        if process.returncode:
            raise BuildError("\n".join([*lines, f"This machine failed at {step}. {fix}"]))

    def _say(self, step: str) -> None:
        self._step = step
        print(f"{PROGRESS}{step}", file=sys.stderr, flush=True)

    def _pulse(self) -> None:
        while True:
            time.sleep(_PULSE_SECONDS)
            self._say(self._step)


def _ids(device: Path) -> list[int]:
    with contextlib.suppress(OSError, ValueError):
        return [int((device / name).read_text(), 16) for name in ("vendor", "device")]
    return []


def _prune(environments: Path) -> None:
    def used(folder: Path) -> float:
        return (folder / READY if (folder / READY).exists() else folder).stat().st_mtime

    folders = sorted(filter(Path.is_dir, environments.iterdir()), key=used, reverse=True)
    for number, folder in enumerate(folders):
        age = time.time() - used(folder)
        is_left_over = folder.name.startswith("draft-") and age > 86400
        if is_left_over or (number >= KEPT and age > KEPT_SECONDS):
            shutil.rmtree(folder, ignore_errors=True)


def _end_with_input() -> None:
    """Over SSH, a line or the end of the input means that the notebook has given up."""
    os.read(0, 1)
    os.killpg(0, signal.SIGTERM)


def _is_fit(blueprint: dict[str, Any]) -> bool:
    with contextlib.suppress(metadata.PackageNotFoundError):
        ours = ".".join(map(str, sys.version_info[:2])), metadata.version("nbcluster")
        return ours == (blueprint["python"], blueprint["release"])
    return False


def _contain(bundle: Path, role: str, *arguments: str) -> None:
    """As a container's first process: become the node, in the image's environment if it fits."""
    builder = Builder(bundle, with_frameworks=role == "worker", scheduler=arguments[0])
    python = sys.executable
    if not _is_fit(builder.blueprint):
        # Where GKE and Vertex AI mount the driver and nvidia-smi.
        for name, part in (("PATH", "bin"), ("LD_LIBRARY_PATH", "lib64")):
            paths = [os.environ.get(name, ""), f"/usr/local/nvidia/{part}"]
            os.environ[name] = os.pathsep.join(filter(None, paths))
        folder = Path(tempfile.mkdtemp(prefix="nbcluster-"), "environment")
        builder.build(folder)
        python = str(folder / "bin" / "python")
    bundle.unlink()
    os.execv(python, [python, "-m", "nbcluster.launch.container", role, *arguments])


def main(bundle: Path, how: str, *arguments: str) -> None:
    # So that a draft is deleted. A container's first process would ignore the signal.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(128 + signal.SIGTERM))
    try:
        if how == "container":
            _contain(bundle, *arguments)
        if how == "ssh":
            threading.Thread(target=_end_with_input, daemon=True).start()
        Builder(bundle, with_frameworks=True).build(Path(arguments[0]))
    except (BuildError, OSError) as error:
        sys.exit(f"nbcluster could not build an environment. {error}")


if __name__ == "__main__":
    main(Path(sys.argv[0]), *sys.argv[1:])
