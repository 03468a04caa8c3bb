"""The table of `%cluster`'s subcommands.

Each is a function of the shell and its flags, and its docstring is its help. The magic waits for
a run that one returns.
"""

import inspect
from collections.abc import Callable

from IPython.core.error import UsageError
from IPython.core.interactiveshell import InteractiveShell

from nbcluster.client.flags import flags_of, suggestion
from nbcluster.client.run.tracker import RunTracker
from nbcluster.notebook.magics import clusters, controls, debugging, forking, launching, runs
from nbcluster.notebook.magics.arguments import Parser

SUBCOMMANDS: dict[str, Callable[..., RunTracker | None]] = {
    handler.__name__.rstrip("_"): handler
    for handler in (
        *(clusters.connect, clusters.disconnect, clusters.status, clusters.doctor),
        *(runs.runs, runs.attach, runs.logs, runs.compare, runs.pull, forking.fork),
        *(controls.pause, controls.resume, controls.step, controls.stop, controls.set_),
        *(debugging.stack, debugging.debug),
        *(launching.start, launching.scale),
    )
}


def parser_of(name: str) -> Parser:
    if not (handler := SUBCOMMANDS.get(name)):
        is_flag = name.startswith("-")
        hint = "To run a cell, write %%cluster." if is_flag else suggestion(name, SUBCOMMANDS)
        raise UsageError(f"%cluster has no subcommand {name!r}. {hint}")
    kind = launching.StartParser if name == "start" else Parser
    return kind(f"%cluster {name}", flags_of(handler), inspect.getdoc(handler))


def run_subcommand(shell: InteractiveShell, name: str, words: list[str]) -> RunTracker | None:
    given = (parser := parser_of(name)).parse_words(words)
    defaults = {key: flag.default for key, flag in parser.declared.items() if given[key] is None}
    return SUBCOMMANDS[name](shell, **given | defaults)
