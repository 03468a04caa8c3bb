"""Reading `--sweep NAME=VALUES`. Nothing here evaluates what the user typed."""

import ast
import keyword
import math
import re
import warnings
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from nbcluster.protocol.errors import ClusterError

MOST_TRIALS = 500

_EXAMPLE = "such as lr=1e-3,1e-2"
_NOT_LITERAL = object()


@dataclass(frozen=True)
class Range:
    """Both ends are included. Between two whole numbers, it holds whole numbers."""

    low: float
    high: float
    log: bool

    @property
    def is_whole(self) -> bool:
        return isinstance(self.low, int) and isinstance(self.high, int)


Space = dict[str, list[Any] | Range]


def size_of(space: Space) -> float:
    """How many combinations there are."""
    sizes = [_size(values) for values in space.values()]
    return math.inf if math.inf in sizes else math.prod(sizes)


def _size(values: list[Any] | Range) -> float:
    if isinstance(values, Range):
        return values.high - values.low + 1 if values.is_whole else math.inf
    return len(values)


def read_space(given: Any) -> Space:
    """From "NAME=VALUES", a list of those, or a dict of lists."""
    space: Space = {}
    for name, values in _pairs(given):
        if not isinstance(name, str) or not name.isidentifier() or keyword.iskeyword(name):
            raise ClusterError(f"--sweep needs a variable's name, {_EXAMPLE}, not {name!r}.")
        if name == "sweep":
            raise ClusterError("`sweep` cannot be swept: that name is given to the sweep itself.")
        if name in space:
            raise ClusterError(f"`{name}` is swept twice. List all its values in one --sweep.")
        read = _read_text(name, values) if isinstance(values, str) else _read_list(name, values)
        space[name] = read if isinstance(read, Range) else _distinct(name, read)
    return space


def outermost(text: str) -> Iterator[tuple[int, str]]:
    """The characters that are in no quotes or brackets, with their positions."""
    depth, quote, escaped, before = 0, "", False, ","
    for position, character in enumerate(text):
        if quote:
            quote = "" if character == quote and not escaped else quote
            escaped = character == "\\" and not escaped
        # In the middle of bare text, a quote is an apostrophe.
        elif character in "'\"" and (depth or before in ",="):
            quote = character
        elif character in "([{":
            depth += 1
        elif character in ")]}" and depth:
            depth -= 1
        elif not depth:
            yield position, character
        before = before if character.isspace() else character
    if quote or depth:
        raise ClusterError(f"A {'quote' if quote else 'bracket'} is not closed in: {text}")


def _pairs(given: Any) -> Iterable[tuple[Any, Any]]:
    if isinstance(given, Mapping):
        return given.items()
    pairs = []
    for text in given if isinstance(given, list | tuple) else [given]:
        if not isinstance(text, str) or "=" not in text:
            raise ClusterError(f"--sweep takes NAME=V1,V2, {_EXAMPLE}, not {text!r}.")
        name, _, values = text.partition("=")
        pairs.append((name.strip(), values))
    return pairs


def _read_text(name: str, text: str) -> list[Any] | Range:
    commas = [position for position, character in outermost(text) if character == ","]
    ends = zip([-1, *commas], [*commas, len(text)], strict=True)
    pieces = [text[start + 1 : stop].strip() for start, stop in ends]
    if commas and not pieces[-1]:
        pieces.pop()
    if not all(pieces):
        raise ClusterError(f"A value is missing in {name}={text}. Write '' for empty text.")
    if ranges := [found for piece in pieces if (found := _read_range(name, piece))]:
        if len(pieces) > 1:
            raise ClusterError(
                f"{name}={text} mixes a range with other values. Give one range, or a list in "
                "which text with a colon is in quotes."
            )
        return ranges[0]
    values = [_read_value(name, piece) for piece in pieces]
    lone = values[0]
    is_several = isinstance(lone, list | tuple | set) or (isinstance(lone, str) and "," in lone)
    if is_several and not commas:
        raise ClusterError(
            f"{name}={pieces[0]} is a single value. To try each part, leave out the outer "
            "brackets or quotes. To try it whole, put a comma after it."
        )
    return values


def _read_value(name: str, text: str) -> Any:
    if (value := _literal(text)) is not _NOT_LITERAL:
        return _checked(name, value)
    if text[0] in "([{'\"$" or re.fullmatch(r"[\w.]+\(.*\)", text):
        raise ClusterError(
            f"{text} is not a Python literal, and --sweep never evaluates a value of `{name}`. "
            "Write the value out, with any text inside brackets in quotes, or put all of it in "
            "quotes to pass it as text."
        )
    if all(_literal(word) is not _NOT_LITERAL for word in text.split()):
        raise ClusterError(f"Separate the values with commas: {name}={','.join(text.split())}")
    return text


def _read_range(name: str, text: str) -> Range | None:
    parts = [part.strip() for part in text.split(":")]
    log = len(parts) > 1 and parts[0].lower() == "log"
    ends = [_literal(part) for part in parts[log:]]
    are_numbers = all(type(end) in (int, float) for end in ends)
    if not log and (len(parts) == 1 or not are_numbers):
        return None
    if len(ends) != 2 or not are_numbers or not all(abs(end) < 1e18 for end in ends):
        raise ClusterError(
            f"{name}={text} is not a range. Write LOW:HIGH or log:LOW:HIGH, such as "
            "units=16:128 or lr=log:1e-4:1e-1, or put it in quotes to pass it as text."
        )
    low, high = ends
    if low >= high:
        raise ClusterError(f"In {name}={text}, the first end must be below the second.")
    if log and low <= 0:
        raise ClusterError(f"In {name}={text}, a log range must begin above 0.")
    if (found := Range(low, high, log)).is_whole and high - low == 1:
        raise ClusterError(
            f"{name}={text} holds only two whole numbers. Write {low}.0:{high}.0 for all that "
            f"lies between, or {low},{high} for those two."
        )
    return found


def _read_list(name: str, values: Any) -> list[Any]:
    if isinstance(values, Mapping | bytes) or not hasattr(values, "__len__"):
        raise ClusterError(f"Give the values of `{name}` as a list, not {values!r}.")
    if not 0 < len(values) <= MOST_TRIALS:
        raise ClusterError(f"`{name}` needs 1 to {MOST_TRIALS} values, not {len(values):,}.")
    # NumPy's numbers become Python's.
    return [_checked(name, v.tolist() if hasattr(v, "tolist") else v) for v in values]


def _checked(name: str, value: Any) -> Any:
    """A value goes into the cell as its repr. This is a copy, made in that way."""
    copy = _literal(repr(value))
    if copy is _NOT_LITERAL or type(copy) is not type(value):
        raise ClusterError(
            f"{value!r:.80} cannot be a value of `{name}`. Values are finite numbers, text, "
            "True, False, None, or tuples, lists and dicts of those. To choose among objects, "
            "sweep over the keys of a dict that holds them."
        )
    return copy


def _distinct(name: str, values: list[Any]) -> list[Any]:
    seen = set()
    for code in map(repr, values):
        if code in seen:
            raise ClusterError(
                f"`{name}` has the value {code} twice. Trials share a seed, so both would be alike."
            )
        seen.add(code)
    return values


def _literal(text: str) -> Any:
    try:
        with warnings.catch_warnings(action="ignore"):
            # In brackets, so that `1#2` is not a number and a comment.
            [value] = ast.literal_eval(f"[{text}]")
    except (SyntaxError, ValueError, TypeError, MemoryError, RecursionError):
        return _NOT_LITERAL
    return value
