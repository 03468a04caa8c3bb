"""A training or test step on this rank's rows."""

import contextlib
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from nbcluster.keras_compat import python_utils
from nbcluster.protocol.errors import ClusterError
from nbcluster.trainer.backends.keras_torch import gradients, logs, randomness
from nbcluster.trainer.backends.keras_torch.context import Context
from nbcluster.trainer.backends.keras_torch.split_check import Examiner
from nbcluster.trainer.backends.keras_torch.step import Step
from nbcluster.trainer.backends.keras_torch.tensors import as_tensors
from nbcluster.trainer.core.overrides import overridden
from nbcluster.trainer.host.batches import map_leaves
from nbcluster.trainer.keras.balance import Balancer
from nbcluster.trainer.keras.seam import Batch, StepResults
from nbcluster.trainer.keras.separability import is_default
from nbcluster.trainer.keras.splitting.plan import Plan, Share, Slot
from nbcluster.trainer.keras.splitting.planner import Planner

# How many batches to check, at most, in search of a backward pass that only some steps take.
_MOST_SEARCHES = 32
_MAKE_LOGS = ("compute_metrics", "get_metrics_result")
_UNEQUAL_UPDATES = (
    "The step of {} applies an optimizer on only some ranks, so their weights would drift apart. "
    "Decide by what all ranks share, such as a count of steps or a Keras metric's `result()`, and "
    "not by a rank's own loss or PyTorch's random numbers; or use `-n 1`."
)


class _Launch(NamedTuple):
    logs: Any
    # For each step. Rank 0's: a control waits; a check is due. Then the sums of the ranks' updates
    # in the step before, and of their squares.
    flags: list[Any]
    steps: int
    rows: int
    own_rows: int
    gathering_seconds: float
    seconds: float
    network_seconds: float


class StepFunction:
    def __init__(self, context: Context, model: Any, function: Callable[[Any], Any]) -> None:
        self._context, self._gang = context, context.gang
        self._model, self._function = model, function
        self._trains, self._defers = function == model.train_step, gradients.can_defer(model)
        # Keras's own logs are its metrics' results, which some versions turn into numbers.
        logging = ("train_step" if self._trains else "test_step", *_MAKE_LOGS)
        self._logs_results = all(is_default(model, method) for method in logging)
        self._examiner = Examiner(context, model, self._run)
        self._planner = Planner(context, model, self._examiner, trains=self._trains)
        self._balancer = Balancer(self._gang)
        self._plan: Plan | None = None
        self._latest: Batch | None = None
        self._updates = 0
        self._steps, self._searches, self._unmet = 0, 0, dict[Slot, int]()
        # Only `call`, since the rest of a step waits for the other ranks.
        compiles = model.jit_compile and not model.run_eagerly
        self._compiled = torch.compile(model.call) if compiles else None

    def launch(self, batches: Sequence[Batch], has_control: bool | None) -> _Launch:
        self._plan = self._plan or self._planner.first(batches[0])
        gathering, seconds, network, own_rows = 0.0, 0.0, 0.0, 0
        flags: list[Any] = []
        for batch in batches:
            began, share = time.perf_counter(), self._share(batch.total, self._plan)
            data = as_tensors(batch.rows(share.start, share.start + share.rows))
            gathered, step = time.perf_counter(), Step(self._gang, self._plan, share)
            is_due = has_control is not None and self._planner.is_due(data)
            updates = self._updates, self._updates**2
            own = torch.tensor([bool(has_control), is_due, *updates], dtype=torch.float32)
            step.bucket.add([own.to(self._gang.device)], 1, flags.extend)
            with randomness.apart(step), self._compiling():
                result = self._run(step, data) if self._gang.ranks > 1 else self._alone(step, data)
            gathering += gathered - began
            seconds += time.perf_counter() - gathered
            network, own_rows = network + step.network_seconds, own_rows + share.rows
            self._steps, self._latest = self._steps + 1, batch
            # Small enough to add up exactly.
            self._updates = step.updates % 64
            self._note_unmet(step)
        rows = sum(batch.total for batch in batches)
        return _Launch(result, flags, len(batches), rows, own_rows, gathering, seconds, network)

    def read(self, launches: Sequence[_Launch]) -> StepResults:
        began = time.perf_counter()
        flags = [each.tolist() for launch in launches for each in launch.flags]
        if any(total**2 != self._gang.ranks * squares for *_, total, squares in flags):
            self._updates = 0
            raise ClusterError(_UNEQUAL_UPDATES.format(self._model.name))
        has_control, is_check_due = flags[-1][:2]
        read = [python_utils.pythonify_logs(map_leaves(_detach, each.logs)) for each in launches]
        steps, rows = sum(x.steps for x in launches), sum(x.rows for x in launches)
        own, network = sum(x.own_rows for x in launches), sum(x.network_seconds for x in launches)
        gathering = sum(x.gathering_seconds for x in launches)
        seconds = sum(x.seconds for x in launches) + time.perf_counter() - began
        # The first step allocates, and the second may compile.
        is_timed = self._steps - steps > bool(self._compiled)
        batch, self._latest, is_balanced = self._latest, None, self._is_balanced
        if rechecks := self._planner.rechecks:
            rechecks.note_step(seconds, steps)
            if batch and (is_check_due or (self._unmet and self._searches < _MOST_SEARCHES)):
                self._check_again(batch)
        if is_balanced:
            self._balancer.note_step(own, gathering + seconds - network if is_timed else None)
        # A GPU's collective is only launched here.
        times = seconds, None if self._gang.has_devices else network
        return StepResults(read, bool(has_control), rows, own, times if is_timed else None)

    @property
    def _is_balanced(self) -> bool:
        is_shared = self._gang.ranks > 1 and self._plan is not None and not self._plan.whole
        return is_shared and self._context.cell.spec.balance

    def _share(self, total: int, plan: Plan) -> Share:
        rank, ranks = self._gang.rank, self._gang.ranks
        if self._is_balanced and total >= ranks:
            start, end = self._balancer.bounds(total)[rank : rank + 2]
            return Share(start, end - start, total, 1)
        return Share.of(rank, ranks, total, whole=plan.whole)

    def _compiling(self) -> contextlib.AbstractContextManager[None]:
        """Not in the first step, which builds layers and gives notices."""
        compiled = self._compiled
        if compiled is None or not self._steps:
            return contextlib.nullcontext()
        return overridden(self._model, "call", lambda _, *args, **kwargs: compiled(*args, **kwargs))

    def _alone(self, step: Step, data: Any) -> Any:
        for load in step.bucket.loads:
            load.arrive(list(load.values))
        with contextlib.nullcontext() if self._trains else torch.no_grad():
            return self._function(data)

    def _run(self, step: Step, data: Any) -> Any:
        context = self._context
        context.model, step.defers_gradients = self._model, self._defers
        try:
            # A GPU's backward pass would run in a thread of its own, outside the step.
            with context.inside(step), torch.autograd.set_multithreading_enabled(False):
                with contextlib.nullcontext() if self._trains else torch.no_grad():
                    result = self._function(data)
                whole = result if self._logs_results else logs.combined(step, result)
                step.flush()
                return whole
        finally:
            context.model = None

    def _note_unmet(self, step: Step) -> None:
        """A backward pass that no check has met, as in a step that trains a generator every fifth
        time, may be of a sum and not a mean. A check runs the step that would come next."""
        for slot in step.slots():
            if slot.kind == "backward" and slot not in self._examiner.slots:
                self._unmet.setdefault(slot, self._steps)

    def _check_again(self, batch: Batch) -> None:
        assert self._plan is not None
        since = min(self._unmet.values(), default=None)
        self._plan = self._planner.again(batch, self._plan, since) or self._plan
        self._searches += bool(self._unmet)
        self._unmet = {s: at for s, at in self._unmet.items() if s not in self._examiner.slots}


def _detach(value: Any) -> Any:
    return value.detach() if isinstance(value, torch.Tensor) else value
