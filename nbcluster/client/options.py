"""The flags of a run, checked."""

import difflib
import math
import numbers
import os
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, fields
from typing import Any, Literal, get_args

from nbcluster.protocol.errors import ClusterError
from nbcluster.protocol.spec import StrategyName

SEEDS = 2**31
_LONGEST_NAME = 100


@dataclass
class RunOptions:
    workers: int | None = None
    name: str | None = None
    logdir: str | os.PathLike[str] | None = None
    seed: int | None = None
    strategy: StrategyName = "auto"
    input: Any = ()
    output: Any = ()
    upload: Any = ()
    step: bool = False
    sync_every: int = 1
    compress: Literal["fp16"] | None = None

    @classmethod
    def from_flags(cls, flags: dict[str, Any]) -> "RunOptions":
        known = [field.name for field in fields(cls)]
        for flag in flags.keys() - known:
            raise ClusterError(f"There is no flag {flag!r}. {suggestion(flag, known)}")
        return cls(**{flag: value for flag, value in flags.items() if value is not None})

    def __post_init__(self) -> None:
        if self.workers is not None:
            self.workers = whole_number("workers", self.workers)
        if self.seed is not None:
            self.seed = whole_number("seed", self.seed, lowest=0, highest=2**32 - 1)
        self.sync_every = whole_number("sync_every", self.sync_every)
        _check_choice("strategy", self.strategy, get_args(StrategyName))
        if self.compress is not None:
            _check_choice("compress", self.compress, ["fp16"])
        if self.strategy == "mirrored" and self.workers not in (None, 1):
            raise ClusterError(
                "The strategy 'mirrored' uses the devices of one worker. Leave out the number "
                "of workers, or use 'multiworker'."
            )
        if self.name is not None:
            _check_name(self.name)
        self.input, self.output = _names("input", self.input), _names("output", self.output)
        uploads = [self.upload] if isinstance(self.upload, str | os.PathLike) else self.upload
        self.upload = [os.fspath(path) for path in uploads]


def suggestion(word: str, choices: Iterable[str]) -> str:
    choices = list(choices)
    close = difflib.get_close_matches(word.lower(), choices, n=1)
    return f"Did you mean {close[0]}?" if close else f"Choose from: {', '.join(choices)}."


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
