"""Reading a magic's line, by the flags that are declared for it."""

import argparse
import shlex
import sys
from collections.abc import Mapping
from typing import Any, NoReturn

from IPython.core.error import UsageError

from nbcluster.client.flags import Flag, flags_of, option, suggestion
from nbcluster.client.options import RunOptions
from nbcluster.protocol.durations import duration, spell

# What word processors and slides make of dashes, quotes and spaces.
TYPOGRAPHY = str.maketrans(
    {"\u2014": "--", "\u2013": "-", "\u2212": "-", "\u00a0": " "}
    | dict.fromkeys("\u201c\u201d", '"')
    | dict.fromkeys("\u2018\u2019", "'")
)


class HelpRequestedError(Exception):
    pass


class Parser(argparse.ArgumentParser):
    """A flag that the line does not name is None, or False for a switch."""

    def __init__(self, prog: str, flags: Mapping[str, Flag], about: str | None = None) -> None:
        # An abbreviation that works today could stop working when a flag is added.
        super().__init__(prog, description=about, allow_abbrev=False)
        self.declared = flags
        self.spellings = dict.fromkeys(("-h", "--help"), Flag("", default=False))
        # Advice on flags that belong to another command.
        self.misplaced: dict[str, str] = {}
        for name, flag in flags.items():
            names = [name] if flag.positional else [*filter(None, [flag.short]), option(name)]
            self.spellings |= {} if flag.positional else dict.fromkeys(names, flag)
            self.add_argument(*names, help=_help(flag), **_reading(flag))

    def parse_words(self, words: list[str]) -> dict[str, Any]:
        # An autocorrected "--name" has a single dash.
        words = [
            f"-{word}" if f"-{word.partition('=')[0]}" in self.spellings else word for word in words
        ]
        for flag in (word.partition("=")[0] for word in words if word.startswith("--")):
            if flag not in self.spellings:
                advice = self.misplaced.get(flag) or suggestion(flag, self.spellings)
                self.error(f"there is no flag {flag}. {advice}")
        return vars(self.parse_args(words))

    def error(self, message: str) -> NoReturn:
        if message.startswith("unrecognized arguments"):
            message += ". A value with spaces needs quotes."
        raise UsageError(f"{message}\n{self.format_usage().rstrip()}")

    def print_help(self, file: Any = None) -> NoReturn:
        raise HelpRequestedError(self.format_help())


def split_words(line: str) -> list[str]:
    words = shlex.shlex(line.translate(TYPOGRAPHY), posix=True)
    words.whitespace_split = True
    if sys.platform == "win32":
        # A backslash is part of a path there.
        words.escape = ""
    try:
        return list(words)
    except ValueError as error:
        raise UsageError(f"{error} in: {line}") from None


def cell_parser() -> Parser:
    background = Flag("return at once; names arrive at the end", default=False)
    parser = Parser("%%cluster", flags_of(RunOptions) | {"background": background})
    parser.misplaced["--user"] = "Give your name once, with `%cluster connect FILE --user NAME`."
    return parser


def _help(flag: Flag) -> str:
    default = spell(flag.default) if flag.default and flag.check is duration else flag.default
    return flag.description.replace("%", "%%") + (f"; default: {default}" if default else "")


def _reading(flag: Flag) -> dict[str, Any]:
    if flag.default is False:
        return {"action": "store_true"}
    value = {"metavar": flag.metavar, "type": _number if flag.parse is int else flag.parse}
    if flag.positional:
        nargs = ("+" if flag.many else None) if flag.required else ("*" if flag.many else "?")
        return value | {"nargs": nargs}
    if flag.alone is not None:
        return value | {"nargs": "?", "const": flag.alone}
    if flag.many:
        return value | {"action": "extend", "nargs": "+"}
    return value | {"action": "append" if flag.repeats else "store"}


def _number(text: str) -> int:
    try:
        return int(text)
    except ValueError:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number") from None
