"""The notebook's log levels and warning filters, so that a cell says as much as it would there."""

import logging
import warnings
from dataclasses import dataclass
from typing import Any


@dataclass
class Verbosity:
    levels: dict[str, int]
    logs_to_screen: bool
    filters: list[Any]

    @classmethod
    def here(cls) -> "Verbosity":
        root = logging.getLogger()
        loggers = [root, *root.manager.loggerDict.values()]
        levels = {x.name: x.level for x in loggers if isinstance(x, logging.Logger) and x.level}
        # Another package's category of warning would make the workers import that package.
        filters = [entry for entry in warnings.filters if entry[2].__module__ == "builtins"]
        return cls(levels, bool(root.handlers), filters)

    def apply(self) -> None:
        """The trainer puts its own filters back after the cell."""
        for name, level in self.levels.items():
            logging.getLogger(name).setLevel(level)
        logging.basicConfig(force=True, handlers=None if self.logs_to_screen else [])
        for action, message, category, module, line in reversed(self.filters):
            patterns = [getattr(pattern, "pattern", pattern) or "" for pattern in (message, module)]
            warnings.filterwarnings(action, patterns[0], category, patterns[1], line)
