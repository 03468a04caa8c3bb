"""A sweep's flags and cell, checked as far as they can be without a cluster."""

import re
from importlib.util import find_spec

from nbcluster.client.flags import whole_number
from nbcluster.client.options import RunOptions
from nbcluster.client.sweep.binding import CellTemplate
from nbcluster.client.sweep.metric import Metric
from nbcluster.client.sweep.values import MOST_TRIALS, Range, read_space, size_of
from nbcluster.protocol.errors import ClusterError

# As JSON and YAML spell them, or numbers joined by something other than a comma.
_LIKE_A_SLIP = re.compile(r"(?i)true|false|none|null|yes|no|[\d.e-]*\d[;|/*^ -]+\d[\d.e;|/*^ -]*")


class Definition:
    def __init__(self, source: str, options: RunOptions) -> None:
        self.options = options
        sweep, trials, metric = options.sweep, options.trials, options.metric
        self.space = {} if sweep is None else read_space(sweep)
        if not self.space:
            raise ClusterError(
                "There is nothing to sweep: --trials and --metric need at least one --sweep, "
                "such as --sweep lr=1e-3,1e-2."
            )
        if self.options.step:
            raise ClusterError("--step cannot go with --sweep: trials run without pausing.")
        self.has_own_metric = metric is not None
        self.metric = Metric("val_loss") if metric is None else Metric.read(metric)
        self.searches = trials is not None
        self.cell = CellTemplate(source, self.space.keys())
        self.notices = self._doubts()
        self.total = self._search_size(trials) if self.searches else self._grid_size()

    def _grid_size(self) -> int:
        for name, values in self.space.items():
            if isinstance(values, Range):
                raise ClusterError(
                    f"`{name}` has a range, so say how many trials may search it: add "
                    "--trials 20. If the value is text, put it in quotes."
                )
        if (size := int(size_of(self.space))) > MOST_TRIALS:
            raise ClusterError(
                f"These values make {size:,} combinations, over the limit of {MOST_TRIALS}. "
                "List fewer, or add --trials N to search among them."
            )
        return size

    def _search_size(self, trials: object) -> int:
        wanted = whole_number("trials", trials, highest=MOST_TRIALS)
        if find_spec("optuna") is None:
            raise ClusterError(
                "--trials searches with Optuna, which is not installed. Run `%pip install optuna` "
                "here; the workers do not need it. Lists of values work without --trials."
            )
        if (size := size_of(self.space)) < wanted:
            self.notices.append(f"There are only {size} combinations, so no more trials will run.")
        return int(min(wanted, size))

    def _doubts(self) -> list[str]:
        """A mistyped number is valid text, and `false` is text that counts as true."""
        doubts = []
        for name, values in self.space.items():
            listed = [] if isinstance(values, Range) else values
            others = [*listed, self.cell.replaced.get(name)]
            among_numbers = any(isinstance(value, int | float) for value in others)
            texts = [
                repr(value)
                for value in listed
                if isinstance(value, str) and (among_numbers or _LIKE_A_SLIP.fullmatch(value))
            ]
            if texts:
                doubts.append(
                    f"`{name}` will be text, and not a number, True, False or None, "
                    f"for {', '.join(texts)}."
                )
        return doubts
