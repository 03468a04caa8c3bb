"""Progress bars redraw their line many times a second. Only the last drawing needs to travel."""

import re

_BACKSPACES_BEFORE_RETURN = re.compile("\x08+\r")


def drop_overwritten(text: str) -> str:
    """Shorten text to what a terminal would end up showing of each line."""
    if "\r" not in text:
        return text
    lines = _BACKSPACES_BEFORE_RETURN.sub("\r", text).replace("\r\n", "\n").split("\n")
    return "\n".join(map(_last_drawing, lines))


def _last_drawing(line: str) -> str:
    body = line.rstrip("\r")
    return line[max(body.rfind("\r"), 0) :]
