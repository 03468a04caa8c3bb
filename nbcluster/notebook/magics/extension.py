"""`%cluster` and `%%cluster`."""

import ast
import inspect
import re
import threading
from contextlib import closing
from typing import Any

from IPython.core.error import UsageError
from IPython.core.interactiveshell import InteractiveShell
from IPython.core.magic import Magics, cell_magic, line_magic, magics_class, no_var_expand
from IPython.display import display

from nbcluster.client.connect import gpu_memory
from nbcluster.client.connecting import connecting, current_session, open_session
from nbcluster.client.options import RunOptions
from nbcluster.client.session import Session
from nbcluster.client.sweep.definition import Definition
from nbcluster.notebook import inbox
from nbcluster.notebook.follow.background import Background
from nbcluster.notebook.follow.sweeping import SweepWork, Work
from nbcluster.notebook.follow.waiting import Waiting
from nbcluster.notebook.follow.work import RunWork
from nbcluster.notebook.magics import arguments, completion, preparing
from nbcluster.notebook.magics.clusters import connected
from nbcluster.notebook.magics.subcommands import SUBCOMMANDS, run_subcommand
from nbcluster.notebook.magics.sweep_line import take_sweeps
from nbcluster.notebook.panel.channel import forget_cell
from nbcluster.notebook.shell import hide_startup_noise, in_kernel, interruptible
from nbcluster.notebook.views.tables import workers_table
from nbcluster.notebook.views.text import UploadProgress
from nbcluster.shipping import random_state
from nbcluster.shipping.kinds import hooks

_BLOCKING_CALL = "get_ipython().run_cell_magic('cluster', "
_ATTACH_CALL = re.compile(
    r"^get_ipython\(\)\.run_line_magic\('cluster', (['\"](?:attach|fork)\b.*)\)$"
)
_AWAITED = "await get_ipython().magics_manager.registry['ClusterMagics']."


class _Nesting(threading.local):
    """Cells in progress. A subshell, which is a thread, has its own."""

    depth = 0

    def enter(self) -> None:
        self.depth += 1

    def leave(self) -> None:
        # We did not see the start of the cell that loaded us.
        self.depth = max(0, self.depth - 1)


@magics_class
class ClusterMagics(Magics):
    shell: InteractiveShell
    nesting = _Nesting()

    # IPython's types for these decorators do not cover giving a name.
    @line_magic("cluster")  # type: ignore[arg-type]
    def cluster_line(self, line: str) -> Any:
        """Connect to workers, and look at or control runs.

        ::

          %cluster connect                    start local workers
          %cluster connect tcp://head:8786    join a Dask cluster
          %cluster connect FILE --user NAME   join a shared cluster
          %cluster start KIND [--dry-run]     launch workers: ssh, slurm, kubernetes, gke, vertex
          %cluster scale N                    resize a cluster that this notebook started
          %cluster doctor [TARGET]            check versions, devices, disks and the network
          %cluster status                     workers and runs in progress; also bare %cluster
          %cluster status --all               everyone's runs and curves
          %cluster runs                       your runs, also those that are stored
          %cluster attach [RUN]               rejoin a run that an earlier kernel started
          %cluster fork [RUN] epoch=5 learning_rate=1e-4    go back, and train on from there
          %cluster logs [RUN] [--rank R]      what a rank printed
          %cluster stack [RUN]                where each rank is now
          %cluster debug [RUN] [--rank R]     a debugger in a cell that has failed
          %cluster compare [RUN...]           the runs' curves, laid over each other
          %cluster pull NAME...               fetch values that stayed on the workers
          %cluster pause|resume|step|stop [RUN]
          %cluster stop --all                 stop everyone's runs
          %cluster set [RUN] epochs=20 learning_rate=1e-3
          %cluster disconnect

        For example, to change a run while it trains::

          %cluster pause digits
          %cluster set digits learning_rate=1e-4
          %cluster resume digits

        `%cluster connect --help` shows a subcommand's flags, and `%%cluster?` the cell's.
        """
        waiter = self._run_subcommand(line)
        return waiter.block() if waiter else None

    async def run_line(self, line: str) -> Any:
        """The same, for a line that `await_in_kernel` has rewritten."""
        waiter = self._run_subcommand(self.shell.var_expand(line))
        return await waiter.wait() if waiter else None

    @interruptible("`%cluster` was interrupted.")
    def _run_subcommand(self, line: str) -> Waiting | None:
        name, *words = arguments.split_words(line) or ["status"]
        if name in ("-h", "--help", "help"):
            self.shell.run_line_magic("pinfo", "%cluster")
            return None
        try:
            run = run_subcommand(self.shell, name, words)
        except arguments.HelpRequestedError as text:
            print(text)
            return None
        return Waiting(RunWork(self.shell, connected(), run)) if run else None

    @no_var_expand
    @cell_magic("cluster")  # type: ignore[arg-type]
    def cluster_cell(self, line: str, cell: str) -> Any:
        """Run this cell on the workers, as if it ran here.

        ::

          %%cluster
          model = keras.Sequential([...])
          model.compile("adam", "sparse_categorical_crossentropy")
          history = model.fit(x, y, batch_size=64, epochs=5)

        What the cell reads is sent, and what it assigns comes back. `batch_size` is the global
        batch. Interrupt once to stop training and keep the model, twice to kill the run.

        Examples::

          %%cluster -n 2 --name digits        on two workers, under this name
          %%cluster -n 2:4 --background       on two to four, while you go on working
          %%cluster --resume digits           go on from its last stored checkpoint
          %%cluster -o table --upload data    bring back a large value; send a folder
          %%cluster --sweep lr=1e-3,1e-2      once for each value of `lr`; the best comes back
        """
        waiter = self._start(line, cell)
        return waiter.block() if waiter else None

    async def run_cell(self, line: str, cell: str) -> Any:
        """The same, for a cell that `await_in_kernel` has rewritten."""
        waiter = self._start(line, cell)
        return await waiter.wait() if waiter else None

    @interruptible("The cell had not reached the workers, so none of it has run.")
    def _start(self, line: str, cell: str) -> Waiting | None:
        """Returns what the cell is to wait for, if anything."""
        rest, sweeps = take_sweeps(line)
        words = arguments.split_words(self.shell.var_expand(rest))
        if words and words[0] in SUBCOMMANDS:
            raise UsageError(f"`{words[0]}` is a subcommand: write `%cluster {line}`, with one %.")
        try:
            flags = arguments.cell_parser().parse_words(words)
        except arguments.HelpRequestedError as text:
            print(text)
            return None
        background = flags.pop("background")
        flags["sweep"] = [*sweeps, *(flags["sweep"] or [])] or None
        # A wrong flag should not have to wait for workers to start.
        options = RunOptions.from_flags(flags)
        # The line of the magic, so that line numbers are those in the editor.
        source, shell, most = f"\n{cell}", self.shell, options.most_workers
        work: Work
        if options.is_sweep:
            definition = Definition(source, options)
            work = SweepWork(shell, _session(None if most == 1 else most), definition)
        else:
            session = _session(most)
            with closing(UploadProgress()) as bar:
                run = session.submit(source, shell.user_ns, options, in_place=True, on_progress=bar)
            work = RunWork(shell, session, run)
        if not background:
            return Waiting(work)
        Background(work).start()
        return None

    def await_in_kernel(self, lines: list[str]) -> list[str]:
        """A magic cannot await, so the cell is rewritten to. Not inside `%%time` and the like,
        which run their body without an event loop."""
        if self.nesting.depth or not self.shell.autoawait:
            return lines
        if len(lines) == 1 and _is_whole_magic_call(lines[0]):
            return [f"{_AWAITED}run_cell({lines[0].removeprefix(_BLOCKING_CALL)}"]
        return [_ATTACH_CALL.sub(lambda call: f"{_AWAITED}run_line({call[1]})", s) for s in lines]


ClusterMagics.cluster_cell.__doc__ = "\n\n".join(  # type: ignore[assignment]
    [
        inspect.cleandoc(ClusterMagics.cluster_cell.__doc__ or ""),
        arguments.cell_parser().format_help(),
    ]
)


def _session(workers: int | None) -> Session:
    """The current one, or else a new one."""
    with connecting:
        if (session := current_session()) is None:
            session = open_session(None, workers)
            display(workers_table(session.connection, session.user))
    return session


def _is_whole_magic_call(line: str) -> bool:
    """A user's own call may begin as IPython's does, and then go on to use the result."""
    if not line.startswith(_BLOCKING_CALL):
        return False
    try:
        ast.literal_eval(f"({line.removeprefix(_BLOCKING_CALL)}")
    except (SyntaxError, ValueError):
        return False
    return True


def _put_magic_first(lines: list[str]) -> list[str]:
    """Above any comments, which IPython would take for code. The lines below keep their numbers."""
    at = next((n for n, line in enumerate(lines) if line.strip()[:1] not in ("", "#")), 0)
    if at and re.match(r"%%cluster(\s|$)", lines[at]):
        return [lines[at].rstrip("\n") + "\n", *lines[:at], *lines[at + 1 :]]
    return lines


def _misplaced(line: str) -> None:
    raise UsageError(
        "%%cluster must be the first line of its cell. Move what is above it to a cell of its own."
    )


def load(shell: InteractiveShell) -> None:
    if "ClusterMagics" in shell.magics_manager.registry:
        return
    gpu_memory.take_only_as_needed()
    hide_startup_noise()
    hooks.install()
    random_state.watch()
    preparing.watch(shell)
    magics = ClusterMagics(shell)
    shell.register_magics(magics)
    shell.input_transformers_cleanup.append(_put_magic_first)
    # Below other code, IPython takes it for a line magic of this name.
    shell.register_magic_function(_misplaced, "line", "%cluster")
    completion.install(shell)
    if in_kernel(shell):
        # Here, because a terminal never needs it.
        from nbcluster.notebook.lab.sidebar import Sidebar

        shell.input_transformers_post.append(magics.await_in_kernel)
        shell.events.register("pre_execute", magics.nesting.enter)
        shell.events.register("post_execute", magics.nesting.leave)
        shell.events.register("pre_run_cell", forget_cell)
        inbox.install(shell.kernel)  # type: ignore[attr-defined]
        Sidebar(shell).open()
