"""Cells on workers that have only what a node needs: `python -m benchmarks.packages`.

It builds their environment from this machine's package index.
"""

import subprocess
import sys
import tempfile
import warnings
from contextlib import ExitStack, chdir
from pathlib import Path
from statistics import median

from distributed import Client

import nbcluster
from benchmarks.harness import CORES, free_port, pinned_cluster
from benchmarks.starting import timed
from nbcluster.launch.bare.bundle import Bundle
from nbcluster.packages import environment

ROUNDS = 15
CELL = """
import pandas
from sklearn.linear_model import Ridge
score = Ridge().fit(x := pandas.DataFrame({"a": range(9)}), range(9)).score(x, range(9))
del pandas, Ridge, x
"""


def bare_cluster(stack, folder):
    bundle = Bundle()
    bundle._blueprint["frameworks"] = []
    (folder / "bundle.zip").write_bytes(bundle.pack())
    build = [sys.executable, folder / "bundle.zip", "file", folder / "bare"]
    subprocess.run(build, check=True, capture_output=True)
    address = f"tcp://127.0.0.1:{(port := free_port())}"
    listen = ["--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"]
    for role in [
        ["scheduler", "--port", str(port)],
        *[["worker", address, "--no-nanny"]] * len(CORES),
    ]:
        command = [folder / "bare" / "bin" / "python", "-m", "dask", *role, *listen]
        node = stack.enter_context(subprocess.Popen(command, stderr=subprocess.DEVNULL))
        stack.callback(node.terminate)
    client = stack.enter_context(Client(address, timeout=60))
    client.wait_for_workers(len(CORES))
    return stack.enter_context(nbcluster.connect(client))


def main():
    warnings.simplefilter("ignore", nbcluster.ClusterWarning)
    with ExitStack() as stack:
        full, _ = pinned_cluster(stack)
        stack.enter_context(chdir(folder := stack.enter_context(tempfile.TemporaryDirectory())))
        bare = bare_cluster(stack, Path(folder))

        def cell(cluster):
            return timed(lambda: cluster.submit(CELL).result())

        def newcomer(cluster):
            with nbcluster.connect(cluster.client.scheduler.address, user="new") as own:
                return cell(own)

        print(f"The notebook has {len(environment.current().catalog.packages)} packages.")
        for name, measure, rounds in (
            ("first cell", cell, 1),
            ("new notebook", newcomer, 3),
            ("warm cell", cell, ROUNDS),
        ):
            pairs = [(measure(bare), measure(full)) for _ in range(rounds)]
            ours, theirs = (median(times) for times in zip(*pairs, strict=True))
            print(f"{name:12} {ours:.2f} s bare, {theirs:.2f} s installed, {ours / theirs:.1f}x")


if __name__ == "__main__":
    main()
