"""A sweep's trials as rows."""

from collections.abc import Collection, Sequence
from typing import Any

from nbcluster.client.sweep.trial import TrialState, shown
from nbcluster.client.tables import Table


class TrialTable(list[dict[str, Any]]):
    """A dict for each trial, which displays as a table and which pandas.DataFrame takes."""

    def __init__(self, trials: Sequence[TrialState], names: Collection[str], metric: str) -> None:
        def own(label: str) -> str:
            return f"({label})" if label in names else label

        self._names = set(names)
        super().__init__(
            {
                own("trial"): trial.number,
                **trial.params,
                f"final {metric}": trial.value,
                "epochs run": trial.record.progress.completed_epochs,
                own("state"): trial.state,
            }
            for trial in trials
        )

    def __repr__(self) -> str:
        return repr(self._drawn())

    def _repr_html_(self) -> str:
        return self._drawn()._repr_html_()

    def _drawn(self) -> Table:
        rows = [[self._text(column, value) for column, value in row.items()] for row in self]
        return Table("", list(self[0]) if self else [], rows)

    def _text(self, column: str, value: object) -> str:
        if column in self._names or isinstance(value, float):
            return shown(value)
        return "-" if value is None else str(value)
