"""The life cycle of runs: a state machine with no I/O. Stimuli go in, instructions come out."""

import logging
import time
from collections.abc import Callable

from msgspec.structs import replace

from nbcluster.cluster import logs
from nbcluster.cluster.scheduler import loans, recovery
from nbcluster.cluster.scheduler.attempt import Attempt
from nbcluster.cluster.scheduler.failures import cut_off
from nbcluster.cluster.scheduler.instructions import Instruction, Publish, Send
from nbcluster.cluster.scheduler.live_run import LiveRun
from nbcluster.cluster.scheduler.placement import place_ranks, workers_wanted
from nbcluster.cluster.scheduler.queue import FairQueue, Request
from nbcluster.cluster.scheduler.quotas import WIND_DOWN_SECONDS, Quotas
from nbcluster.protocol import events, orders
from nbcluster.protocol.checkpoint import Checkpoint
from nbcluster.protocol.controls import Control, Kill, Stop
from nbcluster.protocol.debugging import Asking, Located
from nbcluster.protocol.errors import ClusterError, too_few_workers
from nbcluster.protocol.events import State
from nbcluster.protocol.spec import Failure, Outcome, RunSpec
from nbcluster.protocol.variables import Variables

logger = logging.getLogger(__name__)

_ANY_NUMBER = 2**31
# Nobody waits for the workers of a run that has been paused this long.
LONG_PAUSE_SECONDS = 120


class ClusterState:
    """Invariant: a worker is in the gang of at most one live run."""

    def __init__(self, quotas: Quotas, clock: Callable[[], float] = time.monotonic) -> None:
        self._quotas, self._clock = quotas, clock
        self._queue = FairQueue()
        self.workers: dict[str, orders.Joined] = {}
        self._leaving: set[str] = set()
        # When the number of workers last fell.
        self._shrank = clock()
        self.kernels: set[str] = set()
        self.runs: dict[str, LiveRun] = {}
        # By kernel, for workers that join later.
        self._warm_ups: dict[str, orders.WarmUp] = {}
        # By run, and apart from it, since a run's record outlasts it and others may read that.
        self._variables: dict[str, Variables] = {}
        # For each kernel: its sweeps that may begin no more trials, and who stopped them.
        self._halted: dict[str, dict[str, str]] = {}

    def run_on(self, worker: str) -> LiveRun | None:
        return next((run for run in self.runs.values() if worker in run.gang), None)

    def kernel_joined(self, kernel: str, warm_up: orders.WarmUp | None = None) -> list[Instruction]:
        self.kernels.add(kernel)
        self._warm_ups[kernel] = warm_up = warm_up or self._warm_ups.get(kernel, orders.WarmUp())
        return [Send(worker, warm_up) for worker in self.workers]

    def kernel_left(self, kernel: str) -> list[Instruction]:
        """Its runs go on, for another kernel to attach to."""
        if kernel not in self.kernels:
            return []
        self.kernels.remove(kernel)
        del self._warm_ups[kernel]
        self._halted.pop(kernel, None)
        return self._release(kernel)

    def worker_left(self, worker: str, how: str = "left the cluster") -> list[Instruction]:
        if self.workers.pop(worker, None) is None:
            return []
        logger.info("Worker %s %s", worker, how)
        self._leaving.discard(worker)
        self._shrank = self._clock()
        todo: list[Instruction] = []
        if run := self.run_on(worker):
            run.gang.remove(worker)
            lost = orders.Finished(run.id, _failed(f"Its worker, {worker}, {how}."), blame="loss")
            attempt = run.attempt
            for place in attempt.placements if attempt else []:
                if attempt and place.worker == worker and place.rank not in attempt.finished:
                    todo += self._finished(run, attempt, place.rank, lost)
        return todo + self._schedule()

    def submit(
        self,
        spec: RunSpec,
        variables: Variables | None = None,
        checkpoint: Checkpoint | None = None,
    ) -> list[Instruction]:
        if by := self._halted.get(spec.kernel, {}).get(spec.sweep or ""):
            raise ClusterError(f"{by} stopped this sweep.")
        spec = replace(spec, workers=workers_wanted(spec, self.workers))
        fewest, most = spec.workers or (1, _ANY_NUMBER)
        limit = self._quotas.most_workers or _ANY_NUMBER
        if fewest > limit:
            raise ClusterError(
                f"This cluster gives a run at most {limit} of its workers. Use `-n {limit}`."
            )
        if fewest > len(self.workers):
            raise ClusterError(too_few_workers(fewest, len(self.workers)))
        self.runs[spec.id] = run = LiveRun(spec, self._clock(), fewest, min(most, limit))
        run.begin_at(checkpoint)
        self._variables[spec.id] = variables or Variables()
        takes_share, is_trial = spec.workers is None, spec.sweep is not None
        request = Request(spec.id, spec.user, spec.kernel, fewest, run.most, takes_share, is_trial)
        self._queue.add(request, self._clock())
        # After a dropped link, Dask's client comes back without a word to us.
        todo = [] if spec.kernel in self.kernels else self.kernel_joined(spec.kernel)
        return todo + self._schedule()

    def halt_sweep(self, trial: RunSpec, by: str) -> None:
        """Its kernel submits the trials, and between two of them it may have none to stop."""
        if trial.sweep and trial.kernel in self.kernels:
            self._halted.setdefault(trial.kernel, {})[trial.sweep] = by or trial.user

    def control(self, run_id: str, control: Control) -> list[Instruction]:
        run = self.runs.get(run_id)
        if run is None:
            return []
        run.log("got the control %s", control)
        if isinstance(control, Kill):
            return self._overrule(run, _failed("The run was killed."))
        todo = run.take_control(control, self._clock())
        todo += loans.recall(run, self._clock())
        if isinstance(control, Stop) and control.by:
            run.limited_at = run.limited_at or self._clock()
            todo += run.say(f"{control.by} stopped this run.")
        if isinstance(control, Stop) and run.attempt is None:
            # One that waits for workers can then finish its cell on those that it has.
            run.fewest = run.most = max(1, len(run.gang))
            todo += self._overrule(run, Outcome(stopped=True)) if run.admitted is None else []
            todo += self._schedule()
        return todo

    def report(self, worker: str, report: orders.Report) -> list[Instruction]:
        if isinstance(report, orders.Joined):
            logger.info("Worker %s joined: %s, %d GPUs", worker, report.host, len(report.gpus))
            self.workers[worker] = report
            return [*(Send(worker, order) for order in self._in_use()), *self._schedule()]
        run = self.run_on(worker)
        attempt = run.attempt if run else None
        if isinstance(report, orders.Leaving):
            self._leaving |= {worker} & self.workers.keys()
            if run and attempt:
                who = f"The worker {worker}"
                return recovery.take_notice(run, attempt, who, self._clock(), is_excused=True)
            return self._schedule()
        if not run or not attempt or run.id != report.report.run or report.rank in attempt.finished:
            return []
        return self._from_rank(run, attempt, report.rank, report.report)

    def tick(self) -> list[Instruction]:
        """Apply what has become due."""
        now = self._clock()
        todo: list[Instruction] = []
        for run in list(self.runs.values()):
            todo += recovery.when_due(run, now)
            if run.limited_at is None and (limit := self._quotas.breach(run, now)):
                run.limited_at = now
                run.log("has reached %s", limit)
                todo += run.say(f"The run has reached {limit}, and is stopped.")
                todo += self.control(run.id, Stop())
            elif run.limited_at and now - run.limited_at > WIND_DOWN_SECONDS and not run.verdict:
                late = f"The cell was still running {WIND_DOWN_SECONDS} s after it was stopped."
                run.is_late = True
                todo += self._overrule(run, _failed(late))
        return todo + self._schedule()

    def _in_use(self) -> list[orders.WarmUp]:
        """One for each framework. A worker that joins may be about to replace a lost one."""
        of_runs = (
            orders.WarmUp(run.spec.framework, self._variables[run.id].read_at_import())
            for run in self.runs.values()
        )
        return list({w.framework: w for w in (*self._warm_ups.values(), *of_runs)}.values())

    def _from_rank(
        self, run: LiveRun, attempt: Attempt, rank: int, report: orders.RankReport
    ) -> list[Instruction]:
        now = self._clock()
        match report:
            case orders.Ready():
                return attempt.note_ready(rank, report) + run.pending_controls()
            case orders.Emitted():
                if events.StateChanged(State.RUNNING) in report.events:
                    attempt.forget_idleness()
                return [i for event in report.events for i in run.publish(event, now)]
            case orders.Waiting() | Asking() | Located():
                return recovery.note_whereabouts(run, attempt, rank, report, now)
            case orders.Signalled():
                return recovery.take_notice(run, attempt, f"Rank {rank}", now, is_excused=False)
            case orders.Unsaved():
                attempt.saved.pop(report.number, None)
                return attempt.tell_leader(orders.Stored(run.id))
            case orders.Saved():
                if not (whole := attempt.note_saved(rank, report)):
                    return []
                run.commit(*whole)
                todo = run.publish(events.Checkpointed(report.position), now)
                stored = orders.Stored(run.id)
                return todo + (attempt.abort() if report.is_last else attempt.tell_leader(stored))
            case orders.Finished():
                return self._finished(run, attempt, rank, report) + self._schedule()

    def _finished(
        self, run: LiveRun, attempt: Attempt, rank: int, report: orders.Finished
    ) -> list[Instruction]:
        attempt.finished[rank] = report
        attempt.waiting.pop(rank, None)
        if len(attempt.finished) < len(attempt.placements):
            return recovery.after_a_rank(run, attempt, self._clock(), self._quotas.failure_grace)

        todo: list[Instruction] = []
        tallies = {report.tally for report in attempt.finished.values()}
        if len(tallies) > 1 or None in tallies or attempt.finished[0].is_worn:
            todo += [Send(w, orders.Retire(run.spec.kernel, attempt.key, run.id)) for w in run.gang]
        if not run.verdict and loans.is_due(run, attempt):
            self._queue.resize(run.id, 0, self._clock())
            return todo + loans.lend(run)
        if recovery.goes_on(run, attempt):
            if (isolated := cut_off(attempt.finished)) is not None:
                run.avoided.add(attempt.placements[isolated].worker)
            return todo + recovery.begin(run, attempt, self._clock())
        outcome = attempt.finished[0].outcome
        if failure := recovery.final_failure(run, attempt):
            outcome = replace(outcome, values=None, failure=failure)
        if run.is_late and run.verdict:
            # With no failure, the cell had ended, and only its results were still on their way.
            run.verdict = replace(run.verdict, files=outcome.files) if failure else None
        return todo + self._end(run, run.verdict or outcome)

    def _schedule(self) -> list[Instruction]:
        """Runs that have lost workers come first, then the queue, then runs that can grow."""
        now = self._clock()
        todo: list[Instruction] = []
        for run in [run for run in self.runs.values() if run.state is State.RECOVERING]:
            todo += [] if run.attempt else self._regroup(run, now)
        free = self._free()
        paused = (run for run in self.runs.values() if run.paused_for(now) > LONG_PAUSE_SECONDS)
        attainable = len(self.workers) - sum(len(run.gang) for run in paused)
        for run_id, size in self._queue.admit(len(free), attainable, now):
            run = self.runs[run_id]
            run.admitted, run.gang, free = now, free[:size], free[size:]
            if run.spec.workers is None:
                # PyTorch's batch is per rank, so another number of ranks is another result.
                run.most, run.fewest = size, size if run.spec.framework == "torch" else 1
            todo += run.publish(events.StateChanged(State.STARTING), now) + self._form(run)
        line = self._queue.line(now)
        for place, run_id in enumerate(line, 1):
            todo += self._wait_in_line(self.runs[run_id], events.Queued(place, len(line)), now)
        return todo + (loans.ask(self.runs.values()) if line else self._grow(free))

    def _free(self) -> list[str]:
        taken = self._leaving.union(*(run.gang for run in self.runs.values()))
        return [worker for worker in self.workers if worker not in taken]

    def _form(self, run: LiveRun) -> list[Instruction]:
        taken = (
            s for other in self.runs.values() if other.attempt for s in other.attempt.placements
        )
        placements = place_ranks(run.gang, run.spec.framework, self.workers, taken)
        is_new = not (run.attempts or run.spec.origin)
        resumption = None if is_new else orders.Resumption(run.checkpoint, dict(run.points))
        run.attempts += 1
        run.log("starts attempt %d on %s", run.attempts, ", ".join(run.gang))
        run.attempt = Attempt(
            run.spec, run.attempts, placements, resumption, self._variables[run.id]
        )
        formed = Publish(run.id, events.Formed(len(placements), len(run.gang)))
        return [formed, *run.attempt.prepare(fresh=run.attempts > 1)]

    def _regroup(self, run: LiveRun, now: float) -> list[Instruction]:
        if loans.is_out(run, self.runs.values()):
            return run.say("Waiting for the workers that its fork has.", topic=run.attempts)
        usable = [worker for worker in run.gang if worker not in self._leaving] + self._free()
        usable += self._take_from_the_stuck(run, run.fewest - len(usable), now)
        # An avoided worker is a last resort: its link may have come back.
        best = [worker for worker in usable if worker not in run.avoided]
        chosen = best if len(best) >= run.fewest else usable
        run.gang = chosen[: run.most]
        self._queue.resize(run.id, len(run.gang), now)
        if len(run.gang) >= run.wants(now):
            return self._form(run)
        # Workers that other runs hold will come free, however long that takes.
        is_hopeless = len(self.workers.keys() - self._leaving) < run.fewest
        if is_hopeless and now - max(run.lost_at, self._shrank) > run.spec.limits.wait_seconds:
            return self._end(run, Outcome(failure=recovery.no_replacement(run)))
        waiting = f"Waiting for workers: the run has {len(run.gang)} of {run.wants(now)}."
        if todo := run.say(waiting, topic=("waiting", run.lost_at)):
            run.log("waits for workers: it has %d of %d", len(run.gang), run.wants(now))
        return todo

    def _take_from_the_stuck(self, run: LiveRun, lacking: int, now: float) -> list[str]:
        """Runs that each hold too few workers would wait for one another. They go in turn."""
        stuck = [o for o in self.runs.values() if o is not run and o.is_short_of_workers]
        idle = [w for other in reversed(stuck) for w in other.gang if w not in self._leaving]
        taken = idle[:lacking] if 0 < lacking <= len(idle) else []
        for other in stuck:
            other.gang = [worker for worker in other.gang if worker not in taken]
            self._queue.resize(other.id, len(other.gang), now)
        return taken

    def _wait_in_line(self, run: LiveRun, place: events.Queued, now: float) -> list[Instruction]:
        if run.fewest > len(self.workers) and now - self._shrank > run.spec.limits.wait_seconds:
            return self._end(run, _failed(too_few_workers(run.fewest, len(self.workers))))
        # Not for every small move far back, which would fill the logs of a long queue.
        if run.place and abs(run.place.place - place.place) <= place.place // 20:
            return []
        if run.place is None:
            counts = place.place, run.fewest, len(self._free()), len(self.workers)
            run.log("is queued at place %d: it needs %d workers, and %d of %d are free", *counts)
        run.place = place
        return run.publish(place, now)

    def _grow(self, free: list[str]) -> list[Instruction]:
        todo: list[Instruction] = []
        for run in self.runs.values():
            attempt, usable = run.attempt, [w for w in free if w not in run.avoided]
            wanted = usable[: run.most - len(run.gang)]
            is_training = attempt and run.state in (State.RUNNING, State.PAUSED)
            if not wanted or not attempt or not is_training or attempt.finished:
                continue
            if run.spec.kept:
                why = "values that earlier cells left on its workers would be lost"
                todo += run.say(f"More workers are free, but the run does not grow: {why}.")
                continue
            free = [worker for worker in free if worker not in wanted]
            if attempt.regrouping is None:
                attempt.regrouping = "growth"
                run.log("grows after this epoch, since %d more workers are free", len(wanted))
                todo += attempt.tell_leader(orders.Regroup(run.id, at_once=False))
        return todo

    def _overrule(self, run: LiveRun, verdict: Outcome) -> list[Instruction]:
        if run.attempt is None:
            return self._end(run, verdict) + self._schedule()
        run.verdict = run.verdict or verdict
        return run.attempt.abort(salvage=run.is_late)

    def _end(self, run: LiveRun, outcome: Outcome) -> list[Instruction]:
        del self.runs[run.id], self._variables[run.id]
        if run.attempt:
            run.attempt.variables = Variables()
        self._queue.remove(run.id, self._clock())
        state = State.STOPPED if outcome.stopped else State.FINISHED
        if failure := outcome.failure:
            # An exception's message may hold its user's data.
            run.log("failed: %s", failure.kind or logs.summary(failure.message))
            state = State.FAILED
        else:
            run.log("has %s", state)
        todo = run.publish(events.Ended(state, outcome), self._clock())
        kernel = run.spec.kernel
        return todo if kernel in self.kernels else todo + self._release(kernel, spare=run.id)

    def _release(self, kernel: str, spare: str = "") -> list[Instruction]:
        retire = orders.Retire(kernel, spare=spare)
        todo: list[Instruction] = [Send(worker, retire) for worker in self.workers]
        if not self.kernels and not self.runs:
            todo += [Send(worker, orders.Rest()) for worker in self.workers]
        return todo


def _failed(message: str) -> Outcome:
    return Outcome(failure=Failure("", message))
