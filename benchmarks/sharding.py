"""Each rank's peak memory under `fully_shard`, against DistributedDataParallel.

`python -m benchmarks.sharding`. Each case has new trainers, and saves a checkpoint at each epoch.
"""

import argparse
import contextlib
import json
import tempfile
import warnings

import dask.config

import nbcluster

LAYERS, WIDTH = 24, 1536
# The head of a cell's `main`.
MEASURING = """
    def status(key):
        with open("/proc/self/status") as file:
            return int(re.search(key + r":\\s+(\\d+)", file.read())[1]) * 1024

    def peak():
        '''Since the last call.'''
        found = status("VmHWM")
        with open("/proc/self/clear_refs", "w") as file:
            file.write("5")
        return found - base

    base, peaks = status("VmRSS"), {"training": 0, "saving": 0}
    peak()
"""
CELL = f"""
import json, re, time, nbcluster, torch
import torch.distributed.checkpoint
from torch.distributed.fsdp import fully_shard

def main():
    {MEASURING}
    with torch.device("meta"):
        model = torch.nn.Sequential(*(torch.nn.Linear(width, width) for _ in range(layers)))
    for module in (*model, model) if is_sharded else ():
        fully_shard(module)
    for layer in model.to_empty(device="cpu"):
        layer.reset_parameters()
    if not is_sharded:
        model = torch.nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True)
    optimizer = torch.optim.AdamW(model.parameters())
    for epoch in nbcluster.epochs(1, state=[model, optimizer]):
        for _ in range(3):
            optimizer.zero_grad()
            model(torch.ones(8, width)).sum().backward()
            optimizer.step()
        peaks["training"] = peak()
    peaks["saving"] = peak()
    print(json.dumps(peaks))

main()
"""


def compare(cell, titles, description, *, stores=False):
    """`titles` are those of the whole model and of the sharded one."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--workers", type=int, nargs="+", default=[2, 4])
    counts = parser.parse_args().workers
    weights = 4 * LAYERS * (WIDTH + 1) * WIDTH
    print(f"{weights / 1e6:.0f} MB of weights. Each rank's peak, over its memory before the cell:")
    warnings.simplefilter("ignore", nbcluster.ClusterWarning)
    settings = {"checkpoint.share": 1, "store.runs": stores}
    with (
        tempfile.TemporaryDirectory() as folder,
        contextlib.chdir(folder),
        dask.config.set({f"nbcluster.{key}": value for key, value in settings.items()}),
    ):
        for workers, is_sharded in [(counts[0], False), *((count, True) for count in counts)]:
            names = {"layers": LAYERS, "width": WIDTH, "is_sharded": is_sharded}
            with nbcluster.connect(workers=workers) as cluster:
                (run := cluster.submit(cell, names, workers=workers)).result()
                peaks = [json.loads(run.logs(rank).splitlines()[-1]) for rank in range(workers)]
            for phase in peaks[0]:
                each = ", ".join(f"{peak[phase] / 1e6:.0f}" for peak in peaks)
                print(
                    f"{titles[is_sharded]:13} {workers} ranks, {phase:8}: "
                    f"{each} MB; at most {max(p[phase] for p in peaks) / weights:.2f} x the weights"
                )


if __name__ == "__main__":
    compare(CELL, ("DDP", "fully_shard"), __doc__)
