"""The scheduler's state machine, with a clock and workers that a test plays by hand."""

from nbcluster.cluster.scheduler.instructions import Publish, Send
from nbcluster.cluster.scheduler.quotas import Quotas
from nbcluster.cluster.scheduler.state import ClusterState
from nbcluster.protocol import events, orders
from nbcluster.protocol.checkpoint import Part, Position
from nbcluster.protocol.spec import Blob, Failure, Limits, Outcome, Parcel, RunSpec

EMPTY = Parcel(Blob("0" * 32, 0), [])


class Machine:
    def __init__(self, workers, **quotas):
        self.now, self.log = 1.0, []
        self.state = ClusterState(Quotas(**quotas), lambda: self.now)
        self.state.kernel_joined("k")
        for worker in workers:
            self.join(worker)

    def note(self, todo):
        self.log += todo
        return todo

    def join(self, worker, gpus=()):
        return self.note(self.state.report(worker, orders.Joined("host", list(gpus), 0)))

    def submit(self, run, workers, **options):
        cell = ("", "", EMPTY, [], [], [], [])
        spec = RunSpec(run, run, "user", "k", *cell, workers, "auto", 0, Limits(1, 1, 1), **options)
        return self.note(self.state.submit(spec))

    def wait(self, seconds):
        self.now += seconds
        return self.note(self.state.tick())

    def report(self, worker, report):
        (rank,) = (
            s.rank for s in self.state.run_on(worker).attempt.placements if s.worker == worker
        )
        return self.note(self.state.report(worker, orders.FromRank(rank, report)))

    def start(self, *, runs=True):
        todo = []
        for run in list(self.state.runs.values()):
            for worker in run.gang if run.attempt and not run.attempt.has_started else []:
                todo += self.report(worker, orders.Ready(run.id, f"{worker}:1", None))
            if runs and run.attempt and run.attempt.has_started and run.gang:
                running = events.StateChanged(events.State.RUNNING)
                self.report(run.gang[0], orders.Emitted(run.id, [running]))
        return todo

    def save(self, workers, epochs, **options):
        todo = []
        for worker in workers:
            run, part = self.state.run_on(worker).id, Part(EMPTY, EMPTY.stream, [])
            saved = orders.Saved(run, epochs, Position(0, epochs), part, **options)
            todo += self.report(worker, saved)
        return todo

    def finish(self, worker, message=None, **options):
        run = self.state.run_on(worker)
        if not run or not run.attempt:
            return []
        outcome = Outcome(EMPTY, failure=message and Failure("", message))
        return self.report(
            worker, orders.Finished(run.id, outcome, None if message else 1, **options)
        )


def sent(instructions, kind):
    return [i.worker for i in instructions if isinstance(i, Send) and isinstance(i.order, kind)]


def _published(instructions, kind):
    return [i for i in instructions if isinstance(i, Publish) and isinstance(i.event, kind)]


def ended(instructions):
    return {i.run: i.event for i in _published(instructions, events.Ended)}


def notices(instructions):
    return [i.event.text for i in _published(instructions, events.Notice)]
