"""Watching plain cells for what the workers will need."""

import re

from IPython.core.interactiveshell import InteractiveShell

from nbcluster.client.connecting import current_session
from nbcluster.client.submit import variables


def watch(shell: InteractiveShell) -> None:
    variables.watch()
    shell.events.register("pre_run_cell", lambda cell: _warm_up(cell.raw_cell or ""))
    shell.events.register("post_run_cell", lambda result: _warm_up(""))


def _warm_up(source: str) -> None:
    if session := current_session():
        # A %%cluster cell asks for its own, and one that sets variables may need another import.
        session.warm_up("" if re.search(r"%%cluster|%env|environ", source) else source)
