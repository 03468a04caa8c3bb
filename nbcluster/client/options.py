"""The flags of a run, for both `%%cluster` and `Cluster.submit`."""

import contextlib
import math
import numbers
import os
import re
import unicodedata
from collections.abc import Container, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal, Self, get_args

from nbcluster.client.flags import cleaned, flag, whole_number
from nbcluster.protocol.errors import ClusterError
from nbcluster.protocol.spec import FrameworkName, StrategyName
from nbcluster.store.folder import is_url

SEEDS = 2**31
_LONGEST_NAME = 100
_NAME = re.compile(r"[^/\\\x00-\x1f\ud800-\udfff]+")
_DILOCO = 0.7, 0.9
_from_zero = partial(whole_number, lowest=0)


def _worker_range(what: str, given: Any) -> tuple[int, int]:
    """From a number, "MIN:MAX" or a pair."""
    ends = given
    if isinstance(given, str):
        if not re.fullmatch(r"\s*\d{1,9}\s*(:\s*\d{1,9}\s*)?", given):
            raise ClusterError(
                f"{what} must be a whole number, or a range such as 2:4, not {given!r}."
            )
        ends = [int(end) for end in given.split(":")]
    if not isinstance(ends, list | tuple) or len(ends) not in (1, 2):
        ends = [ends]
    fewest, most = whole_number(what, ends[0]), whole_number(what, ends[-1])
    if fewest > most:
        raise ClusterError(f"A range of workers is MIN:MAX. Did you mean {most}:{fewest}?")
    return fewest, most


def run_name(what: str, name: object) -> str:
    usable = isinstance(name, str) and _NAME.fullmatch(name) and name.strip(". ")
    if not usable or len(str(name)) > _LONGEST_NAME:
        raise ClusterError(
            f"{name!r} cannot be a run's name, which is also its log folder's. Use up to "
            f"{_LONGEST_NAME} characters and no slash; --logdir chooses another folder."
        )
    return str(name)


def _variables(what: str, given: str | Iterable[str]) -> list[str]:
    listed = ",".join([given] if isinstance(given, str) else given)
    names = [name.strip() for name in listed.split(",") if name.strip()]
    for name in names:
        if not name.isidentifier():
            raise ClusterError(f"{what} takes variable names, such as `x,y`, not {name!r}.")
    return names


def _paths(what: str, given: Any) -> list[str]:
    listed: Iterable[Any] = [given] if isinstance(given, str | os.PathLike) else given
    return [os.fspath(path) for path in listed]


def _outer_optimizer(what: str, given: Any) -> tuple[float, float] | None:
    if isinstance(given, bool):
        return _DILOCO if given else None
    with contextlib.suppress(TypeError, ValueError):
        rate, momentum = map(float, given.split(",") if isinstance(given, str) else given)
        if 0 < rate < math.inf and 0 <= momentum < 1:
            return rate, momentum
    raise ClusterError(
        f"{what} takes two numbers, a rate above 0 and a momentum below 1, such as 0.7,0.9, "
        f"not {given!r}."
    )


def _stored_run(what: str, given: Any) -> Any:
    if not isinstance(given, bool | str | os.PathLike) or not str(given).strip():
        raise ClusterError(f"{what} takes a run's name, its log folder or True, not {given!r}.")
    return given


@dataclass(frozen=True)
class RunOptions:
    workers: tuple[int, int] | None = flag(
        "how many workers; default: all, or your share", "N|MIN:MAX", _worker_range, short="-n"
    )
    name: str | None = flag("the run's name", check=run_name)
    logdir: str | os.PathLike[str] | None = flag(
        "the folder or URL where it is stored; default: logs/nbcluster/NAME"
    )
    seed: int | None = flag(
        "default: drawn from the notebook's random state",
        check=partial(_from_zero, highest=2**32 - 1),
        parse=int,
    )
    strategy: StrategyName = flag(
        "multiworker, mirrored, tpu or none", default="auto", choices=get_args(StrategyName)
    )
    framework: FrameworkName | None = flag(
        "tensorflow, jax, torch or none; default: the one that the cell uses",
        choices=get_args(FrameworkName),
    )
    step: bool = flag("pause after every epoch", default=False)
    input: Sequence[str] = flag(
        "also send these variables", "NAME", _variables, default=(), short="-i", many=True
    )
    output: Sequence[str] = flag(
        "return these, whatever their size", "NAME", _variables, default=(), short="-o", many=True
    )
    upload: Sequence[str] = flag("also send these paths", "PATH", _paths, default=(), many=True)
    max_restarts: int = flag("recoveries from lost ranks", "N", _from_zero, default=3, parse=int)
    sync_every: int = flag(
        "average the weights every K steps", "K", whole_number, default=1, parse=int
    )
    outer_optimizer: tuple[float, float] | None = flag(
        "with --sync-every, move the average on with momentum; default: 0.7,0.9",
        "RATE,MOMENTUM",
        _outer_optimizer,
        alone=True,
    )
    balance: bool = flag("give faster workers more rows of each batch", default=False)
    compress: Literal["fp16"] | None = flag(
        "send gradients in half precision", "fp16", choices=["fp16"]
    )
    sync_batchnorm: bool = flag("normalize by the whole batch, as one process does", default=False)
    resume: bool | str | os.PathLike[str] | None = flag(
        "go on from a stored run; default: this cell's last", "RUN", _stored_run, alone=True
    )
    # A sweep's `Definition` checks these.
    sweep: object = flag("a trial for each combination; sets `sweep`", "NAME=V1,V2", repeats=True)
    trials: object = flag("search --sweep's ranges with N trials", "N", parse=int)
    metric: object = flag("what makes a trial best; default: val_loss", "[min:|max:]NAME")

    @classmethod
    def from_flags(cls, flags: Mapping[str, Any]) -> Self:
        return cls(**cleaned(cls, flags, label=str))

    def __post_init__(self) -> None:
        if self.strategy == "mirrored":
            self.require_one_worker()
        if self.outer_optimizer and self.sync_every == 1:
            raise ClusterError("--outer-optimizer acts on averaged weights. Add --sync-every 32.")
        if self.balance and self.sync_every > 1:
            raise ClusterError("--balance evens out each step, so it cannot go with --sync-every.")
        if self.is_sweep and self.resume:
            raise ClusterError(
                "A sweep cannot be resumed. `%cluster fork` goes on from one of its trials."
            )
        if self.is_sweep and is_url(self.logdir):
            raise ClusterError("A sweep's --logdir must be a folder, and not a URL.")

    def require_one_worker(self) -> None:
        if self.most_workers not in (None, 1):
            other = "JAX" if self.strategy == "tpu" else "'multiworker'"
            raise ClusterError(
                f"The strategy {self.strategy!r} uses the devices of one worker. Leave out the "
                f"number of workers, or use {other}."
            )

    def check_inputs(self, variables: Container[str]) -> None:
        for name in self.input:
            if name not in variables:
                raise ClusterError(f"There is no variable `{name}` to send as an input.")

    @property
    def most_workers(self) -> int | None:
        return self.workers[1] if self.workers else None

    @property
    def is_sweep(self) -> bool:
        return any(given is not None for given in (self.sweep, self.trials, self.metric))


def plain_name(text: str) -> str:
    """However it was typed, the same name must find the same runs."""
    return unicodedata.normalize("NFC", " ".join(text.split()))


def learning_rate(value: Any) -> float:
    is_number = isinstance(value, numbers.Real) and not isinstance(value, bool)
    if not is_number or not 0 <= value < math.inf:
        raise ClusterError(
            f"learning_rate must be a number from 0 up, such as 1e-3, not {value!r}."
        )
    return float(value)
