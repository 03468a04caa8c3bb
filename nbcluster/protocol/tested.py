"""The versions of TensorFlow and Keras that the overrides are tested with."""

import re

Series = tuple[int, int]

TITLES = {"tensorflow": "TensorFlow", "keras": "Keras"}
OLDEST: dict[str, Series] = {"tensorflow": (2, 18), "keras": (3, 8)}
# A later one is not refused: a trainer first checks the overrides against it.
NEWEST: dict[str, Series] = {"tensorflow": (2, 22), "keras": (3, 16)}


def series(version: str) -> Series:
    """(0, 0) for what is no version."""
    found = re.match(r"(\d+)\.(\d+)", version)
    return (int(found[1]), int(found[2])) if found else (0, 0)


def spelled(numbers: Series) -> str:
    return ".".join(map(str, numbers))


def upgrade(*names: str) -> str:
    """The command that installs versions which are new enough."""
    return "pip install " + " ".join(f"'{name}>={spelled(OLDEST[name])}'" for name in names)


def too_old(name: str, version: str) -> str | None:
    if series(version) >= OLDEST[name]:
        return None
    return f"{TITLES[name]} {version}, but nbcluster needs {spelled(OLDEST[name])} or later"
