"""The flags of `%%cluster` and the subcommands of `%cluster`."""

import argparse
import shlex
from typing import Any, NoReturn

from IPython.core.error import UsageError

from nbcluster.client.options import suggestion

# What word processors and slides make of dashes, quotes and spaces.
TYPOGRAPHY = str.maketrans(
    {"\u2014": "--", "\u2013": "-", "\u2212": "-", "\u00a0": " "}
    | dict.fromkeys("\u201c\u201d", '"')
    | dict.fromkeys("\u2018\u2019", "'")
)


class HelpRequestedError(Exception):
    pass


class Parser(argparse.ArgumentParser):
    def __init__(self, prog: str, description: str | None = None) -> None:
        # An abbreviation that works today could stop working when a flag is added.
        super().__init__(prog, description=description, allow_abbrev=False)
        # Advice on flags that belong to another command.
        self.misplaced: dict[str, str] = {}

    @property
    def flags(self) -> list[str]:
        return [flag for action in self._actions for flag in action.option_strings]

    def action_of(self, flag: str) -> argparse.Action | None:
        return self._option_string_actions.get(flag)

    @property
    def takes_run(self) -> bool:
        return any("RUN" in str(action.metavar) for action in self._actions)

    def parse_words(self, words: list[str]) -> argparse.Namespace:
        # An autocorrected "--name" has a single dash.
        words = [
            f"-{word}" if f"-{word.partition('=')[0]}" in self.flags else word for word in words
        ]
        for flag in (word.partition("=")[0] for word in words if word.startswith("--")):
            if flag not in self.flags:
                advice = self.misplaced.get(flag) or suggestion(flag, self.flags)
                self.error(f"there is no flag {flag}. {advice}")
        return self.parse_args(words)

    def error(self, message: str) -> NoReturn:
        if message.startswith("unrecognized arguments"):
            message += ". A value with spaces needs quotes."
        raise UsageError(f"{message}\n{self.format_usage().rstrip()}")

    def print_help(self, file: Any = None) -> NoReturn:
        raise HelpRequestedError(self.format_help())


def split_words(line: str) -> list[str]:
    try:
        return shlex.split(line.translate(TYPOGRAPHY), comments=True)
    except ValueError as error:
        raise UsageError(f"{error} in: {line}") from None


def _number(text: str) -> int:
    try:
        return int(text)
    except ValueError:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number") from None


def cell_parser() -> Parser:
    parser = Parser("%%cluster")
    parser.misplaced["--user"] = "Give your name once, with `%cluster connect FILE --user NAME`."
    add = parser.add_argument
    add(
        "-n", "--workers", metavar="N|MIN:MAX", help="how many workers; default: all, or your share"
    )
    add("--name", help="the run's name")
    add("--logdir", help="where its event files go; default: logs/nbcluster/NAME")
    add("--seed", type=_number, help="default: drawn from the notebook's random state")
    add("--strategy", help="auto (the default), multiworker, mirrored, tpu or none")
    add("--background", action="store_true", help="return at once; names arrive at the end")
    add("--step", action="store_true", help="pause after every epoch")
    names: dict[str, Any] = {"action": "extend", "nargs": "+", "metavar": "NAME"}
    add("-i", "--input", **names, help="also send these variables")
    add("-o", "--output", **names, help="bring these back, whatever their size")
    add("--upload", action="extend", nargs="+", metavar="PATH", help="also send these paths")
    add("--max-restarts", type=_number, metavar="N", help="recoveries from lost ranks; default: 3")
    add("--sync-every", type=_number, metavar="K", help="average the weights every K steps")
    add("--compress", metavar="fp16", help="send gradients in half precision")
    add(
        "--sweep",
        action="append",
        metavar="NAME=V1,V2",
        help="a trial for each combination; sets `sweep`",
    )
    add("--trials", type=_number, metavar="N", help="search --sweep's ranges with N trials")
    add("--metric", metavar="[min:|max:]NAME", help="what makes a trial best; default: val_loss")
    return parser


def subcommand_parsers() -> dict[str, Parser]:
    parsers: dict[str, Parser] = {}

    def subcommand(name: str, description: str, *, takes_run: bool = False) -> Any:
        parsers[name] = Parser(f"%cluster {name}", description)
        if takes_run:
            parsers[name].add_argument("run", nargs="?", metavar="RUN", help="default: the latest")
        return parsers[name].add_argument

    add = subcommand("connect", "Join a Dask cluster, or start local workers.")
    # Several words are one file's name, such as a browser's "cluster (1).json".
    add("target", nargs="*", metavar="TARGET", help="a cluster file, address or Dask variable")
    add(
        "-n",
        "--workers",
        type=_number,
        metavar="N",
        help="to start; default: one per GPU, else 2. With TARGET: to require",
    )
    add("--user", metavar="NAME", help="default: your login name")
    subcommand("disconnect", "Leave the cluster, and stop what this notebook started.")
    add = subcommand("status", "Show the workers and the runs in progress.")
    add("--all", action="store_true", help="everyone's runs and their curves, kept up to date")
    subcommand("runs", "List this notebook's runs, and yours from earlier kernels.")
    subcommand("attach", "Rejoin a run that an earlier kernel started.", takes_run=True)
    add = subcommand("logs", "Show what a rank printed.", takes_run=True)
    add("--rank", type=_number, default=0, metavar="R")
    add = subcommand("compare", "Lay the curves of several runs over each other.")
    add("runs", nargs="*", metavar="RUN", help="default: the latest that have curves")
    add = subcommand("pull", "Fetch values that stayed on the workers.")
    add("names", nargs="+", metavar="NAME")
    subcommand("pause", "Hold a run after its current step.", takes_run=True)
    subcommand("resume", "Let a paused run go on.", takes_run=True)
    subcommand("step", "Train to the end of an epoch, then pause.", takes_run=True)
    add = subcommand("stop", "End a run's training; its results come back.")
    add(
        "run",
        nargs="*",
        metavar="RUN",
        help="a run or sweep; another user's is USER/NAME; default: your latest",
    )
    add("--all", action="store_true", help="every user's runs, and those in line")
    add = subcommand("set", "Change a run's total epochs or learning rate.")
    add("words", nargs="+", metavar="[RUN] epochs=N learning_rate=X")
    return parsers
