"""The notebook's environment variables in a trainer."""

import os

from nbcluster.protocol.variables import Variables


class AppliedVariables:
    """Only the notebook's changes are applied, so what a cell sets lasts, as in the notebook."""

    def __init__(self) -> None:
        self._workers = dict(os.environ)
        self._applied = self._workers

    def apply(self, variables: Variables) -> None:
        before, self._applied = self._applied, variables.over(self._workers)
        for name in before.keys() - self._applied.keys():
            os.environ.pop(name, None)
        os.environ.update(self._applied.items() - before.items())
