"""nbcluster and its rivals, taking turns on the same seats, and each case's row of the table."""

import json
import select
import tempfile
import time
import warnings
from collections import defaultdict
from functools import cached_property
from statistics import median

from benchmarks import input_kinds, workload
from benchmarks.harness import Seat, free_port, pinned_cluster, python
from nbcluster.client.in_use import keras_backend

HEADER = """\
| Case | Milliseconds a step | Speed over stock | Share of the limit | Also |
|---|---|---|---|---|"""


class Contest:
    """Each variant evaluates an expression, in which `keras` is that variant's own."""

    def __init__(self, stack, seats, rounds, *, has_stock=True):
        self.stack, self.seats, self._rounds, self._has_stock = stack, seats, rounds, has_stock
        self.backend = keras_backend()
        self.cluster, _ = pinned_cluster(stack, seats)
        self._logdir = stack.enter_context(tempfile.TemporaryDirectory())
        x, y = workload.load()
        rows = workload.BATCH * max(workload.STEPS.values())
        self._names = {"workload": workload, "input_kinds": input_kinds}
        self._names |= {"x": x[:rows], "y": y[:rows]}
        warnings.filterwarnings("ignore", "(?s).*of the training time")

    def ours(self, expression, names=None, **flags):
        names = self._names | (names or {})
        imports = "keras, tensorflow as tf" if self.backend == "tensorflow" else "keras"
        cell = f"import {imports}\nresult = {expression}\nkeras = tf = None"
        run = self.cluster.submit(cell, names, logdir=self._logdir, **flags)
        return run.result()["result"]

    @cached_property
    def stock(self):
        """The back end's own way. Keras 3 cannot `fit` under TensorFlow's, so that is tf-keras."""
        if self.backend != "tensorflow":
            gang = {"MASTER_ADDR": self.seats[0].host, "MASTER_PORT": str(free_port())}
            gang |= {"WORLD_SIZE": str(len(self.seats)), "LOCAL_RANK": "0"}
            ranks = [gang | {"RANK": str(rank)} for rank in range(len(self.seats))]
            return self._rivals("stock", self.seats, ranks)
        peers = {"worker": [f"{seat.host}:{free_port()}" for seat in self.seats]}
        tasks = ({"type": "worker", "index": index} for index in range(len(self.seats)))
        configs = (json.dumps({"cluster": peers, "task": task}) for task in tasks)
        variables = [{"TF_CONFIG": config, "TF_USE_LEGACY_KERAS": "1"} for config in configs]
        return self._rivals("stock", self.seats, variables)

    @cached_property
    def apart(self):
        """Plain Keras on each seat, never synchronised. It takes an expression, or one each."""
        return self._rivals("keras", self.seats, [{}] * len(self.seats))

    @cached_property
    def plain(self):
        """One process of plain Keras with all cores, and the first GPU."""
        cores = [core for seat in self.seats for core in seat.cores]
        return self._rivals("keras", [Seat(cores, self.seats[0].gpu)], [{}])

    def start_rivals(self):
        return self.apart, self._has_stock and self.stock

    def _rivals(self, role, seats, variables):
        processes = [
            self.stack.enter_context(
                python(["benchmarks.rival", role], seat.cores, seat.variables | own, seat.prefix)
            )
            for seat, own in zip(seats, variables, strict=True)
        ]

        def slowest(*expressions):
            for index, process in enumerate(processes):
                print(expressions[index % len(expressions)], file=process.stdin, flush=True)
            # One that has lost its peer would wait for ever.
            while len(select.select([p.stdout for p in processes], [], [], 0)[0]) < len(processes):
                if any(process.poll() is not None for process in processes):
                    raise SystemExit(f"A process of the variant {role!r} has ended.")
                time.sleep(0.2)
            return max(float(process.stdout.readline()) for process in processes)

        slowest("0")
        return slowest

    def in_turn(self, closer=1, **variants):
        """Each gives the seconds of a step. `ours` and `limit` get `closer` times the rounds."""
        times = Times(dict)
        for number in range(closer * self._rounds):
            for name, measure in variants.items():
                if name == "stock":
                    # It takes as long as all the others, and is far from them.
                    is_due = self._has_stock and number % 3 == 0
                else:
                    is_due = number < self._rounds or name in ("ours", "limit")
                if is_due:
                    times[name][number] = measure()
        return times


class Times(defaultdict):
    """Each variant's seconds, by round."""

    def ratio(self, variant, to="ours"):
        rounds = self[variant].keys() & self[to].keys()
        return median(self[variant][number] / self[to][number] for number in rounds)

    def print_row(self, case, also):
        stock = f"{self.ratio('stock'):.1f}x" if self["stock"] else ""
        cells = (
            case,
            f"{1000 * median(self['ours'].values()):.1f}",
            stock,
            f"{self.ratio('limit'):.0%}",
            also,
        )
        print(f"| {' | '.join(cells)} |", flush=True)
