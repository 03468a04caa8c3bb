"""The flags of a run, checked."""

import difflib
import math
import numbers
import os
import re
import unicodedata
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, fields
from typing import Any, Literal, get_args

from nbcluster.protocol.errors import ClusterError
from nbcluster.protocol.spec import StrategyName

SEEDS = 2**31
ONE_WORKER = ("mirrored", "tpu")
SWEEP_FLAGS = ("sweep", "trials", "metric")
_LONGEST_NAME = 100


@dataclass
class RunOptions:
    # A number, or a range as "MIN:MAX" or a pair. Held as a pair.
    workers: Any = None
    name: str | None = None
    logdir: str | os.PathLike[str] | None = None
    seed: int | None = None
    strategy: StrategyName = "auto"
    input: Any = ()
    output: Any = ()
    upload: Any = ()
    step: bool = False
    max_restarts: int = 3
    sync_every: int = 1
    compress: Literal["fp16"] | None = None

    @classmethod
    def from_flags(cls, flags: dict[str, Any]) -> "RunOptions":
        known = [field.name for field in fields(cls)]
        for flag in flags.keys() - {*known, *SWEEP_FLAGS}:
            hint = suggestion(flag, [*known, *SWEEP_FLAGS])
            raise ClusterError(f"There is no flag {flag!r}. {hint}")
        return cls(**{flag: flags[flag] for flag in known if flags.get(flag) is not None})

    @property
    def most_workers(self) -> int | None:
        return self.workers[1] if self.workers else None

    def __post_init__(self) -> None:
        if self.workers is not None:
            self.workers = _worker_range(self.workers)
        self.max_restarts = whole_number("max_restarts", self.max_restarts, lowest=0)
        if self.seed is not None:
            self.seed = whole_number("seed", self.seed, lowest=0, highest=2**32 - 1)
        self.sync_every = whole_number("sync_every", self.sync_every)
        _check_choice("strategy", self.strategy, get_args(StrategyName))
        if self.compress is not None:
            _check_choice("compress", self.compress, ["fp16"])
        if self.strategy in ONE_WORKER and self.most_workers not in (None, 1):
            raise ClusterError(
                f"The strategy {self.strategy!r} uses the devices of one worker. Leave out the "
                "number of workers, or use 'multiworker'."
            )
        if self.name is not None:
            _check_name(self.name)
        self.input, self.output = _names("input", self.input), _names("output", self.output)
        uploads = [self.upload] if isinstance(self.upload, str | os.PathLike) else self.upload
        self.upload = [os.fspath(path) for path in uploads]


def is_sweep(flags: dict[str, Any]) -> bool:
    return any(flags.get(flag) is not None for flag in SWEEP_FLAGS)


def _worker_range(given: Any) -> tuple[int, int]:
    ends = given
    if isinstance(given, str):
        if not re.fullmatch(r"\s*\d{1,9}\s*(:\s*\d{1,9}\s*)?", given):
            raise ClusterError(
                f"workers must be a whole number, or a range such as 2:4, not {given!r}."
            )
        ends = [int(end) for end in given.split(":")]
    if not isinstance(ends, list | tuple) or len(ends) not in (1, 2):
        ends = [ends]
    fewest, most = whole_number("workers", ends[0]), whole_number("workers", ends[-1])
    if fewest > most:
        raise ClusterError(f"A range of workers is MIN:MAX. Did you mean {most}:{fewest}?")
    return fewest, most


def suggestion(word: str, choices: Iterable[str]) -> str:
    choices = list(choices)
    close = difflib.get_close_matches(word.lower(), choices, n=1)
    return f"Did you mean {close[0]}?" if close else f"Choose from: {', '.join(choices)}."


def plain_name(text: str) -> str:
    """However it was typed, the same name must find the same runs."""
    return unicodedata.normalize("NFC", " ".join(text.split()))


def whole_number(what: str, value: Any, lowest: int = 1, highest: int = SEEDS - 1) -> int:
    is_whole = isinstance(value, numbers.Integral) and not isinstance(value, bool)
    if not is_whole or not lowest <= value <= highest:
        raise ClusterError(
            f"{what} must be a whole number from {lowest} to {highest}, not {value!r}."
        )
    return int(value)


def learning_rate(value: Any) -> float:
    is_number = isinstance(value, numbers.Real) and not isinstance(value, bool)
    if not is_number or not 0 <= value < math.inf:
        raise ClusterError(
            f"learning_rate must be a number from 0 up, such as 1e-3, not {value!r}."
        )
    return float(value)


def _check_choice(what: str, value: object, choices: Sequence[str]) -> None:
    if value not in choices:
        raise ClusterError(f"{what} cannot be {value!r}. {suggestion(str(value), choices)}")


def _check_name(name: object) -> None:
    usable = isinstance(name, str) and re.fullmatch(r"[^/\\\x00-\x1f]+", name) and name.strip(". ")
    if not usable or len(str(name).encode()) > _LONGEST_NAME:
        raise ClusterError(
            f"{name!r} cannot be a run's name, which is also its log folder's. Use up to "
            f"{_LONGEST_NAME} characters and no slash; --logdir chooses another folder."
        )


def _names(what: str, given: str | Iterable[str]) -> list[str]:
    listed = ",".join([given] if isinstance(given, str) else given)
    names = [name.strip() for name in listed.split(",") if name.strip()]
    for name in names:
        if not name.isidentifier():
            raise ClusterError(f"{what} takes variable names, such as `x,y`, not {name!r}.")
    return names
