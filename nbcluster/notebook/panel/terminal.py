"""Turns what a rank printed into what a terminal would have left on the screen."""

import re

MAX_CHARACTERS = 50_000
# Progress bars write many characters for each one that stays.
_MAX_RAW_CHARACTERS = 20 * MAX_CHARACTERS

_ERASE_LINE_END = ("\x1b[K", "\x1b[0K")
_ERASE_LINE = "\x1b[2K"
_CONTROL = re.compile(
    r"(\r|\x08+|\x1b\[[0-?]*[ -/]*[@-~]|\x1b\][^\x07\x1b]*(?:\x07|\x1b\\)|[\x00-\x07\x0b-\x1f])"
)


def screen_text(output: str) -> str:
    """The end of `output`, with carriage returns, backspaces and ANSI codes resolved."""
    raw = output[-_MAX_RAW_CHARACTERS:]
    text = "\n".join(_resolve(line) for line in raw.split("\n"))
    if len(raw) == len(output) and len(text) <= MAX_CHARACTERS:
        return text
    return "[Earlier output is left out here; %cluster logs shows it.]\n" + text[-MAX_CHARACTERS:]


def _resolve(line: str) -> str:
    shown, cursor = "", 0
    # Splitting on a group gives text and control sequences in turn.
    for position, piece in enumerate(_CONTROL.split(line)):
        if position % 2 == 0:
            shown = shown[:cursor] + piece + shown[cursor + len(piece) :]
            cursor += len(piece)
        elif piece == "\r":
            cursor = 0
        elif piece.startswith("\b"):
            cursor = max(cursor - len(piece), 0)
        elif piece in _ERASE_LINE_END:
            shown = shown[:cursor]
        elif piece == _ERASE_LINE:
            shown = " " * cursor
    return shown
