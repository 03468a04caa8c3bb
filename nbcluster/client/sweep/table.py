"""A sweep's trials as rows."""

import html
from collections.abc import Collection, Sequence
from typing import Any

from nbcluster.client.sweep.trial import Trial, shown


class TrialTable(list[dict[str, Any]]):
    """A dict for each trial, which displays as a table and which pandas.DataFrame takes."""

    def __init__(self, trials: Sequence[Trial], names: Collection[str], metric: str) -> None:
        def own(label: str) -> str:
            return f"({label})" if label in names else label

        self._names = set(names)
        super().__init__(
            {
                own("trial"): trial._number,
                **trial.params,
                f"final {metric}": trial.value,
                "epochs run": trial._record.progress.completed_epochs,
                own("state"): trial._state,
            }
            for trial in trials
        )

    def __repr__(self) -> str:
        rows = self._texts()
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)

    def _repr_html_(self) -> str:
        def row(texts: list[str], tag: str) -> str:
            cells = (f'<{tag} style="text-align:left">{html.escape(t)}</{tag}>' for t in texts)
            return f"<tr>{''.join(cells)}</tr>"

        head, *body = self._texts()
        rows = "".join(row(texts, "td") for texts in body)
        return f"<table><thead>{row(head, 'th')}</thead><tbody>{rows}</tbody></table>"

    def _texts(self) -> list[list[str]]:
        rows = [[self._text(column, value) for column, value in row.items()] for row in self]
        return [list(self[0]) if self else [], *rows]

    def _text(self, column: str, value: object) -> str:
        if column in self._names or isinstance(value, float):
            return shown(value)
        return "-" if value is None else str(value)
