"""Rows under a header, as aligned text and as an HTML table."""

import html
from collections.abc import Sequence
from dataclasses import dataclass


@dataclass
class Table:
    """A cell is text, unless it has an `__html__` method. With no rows, only the caption shows."""

    caption: str
    header: Sequence[str] = ()
    rows: Sequence[Sequence[object]] = ()

    def __repr__(self) -> str:
        rows = [list(map(_as_text, row)) for row in (self.header, *self.rows)] if self.rows else []
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines = ("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)
        return "\n".join([self.caption, *lines] if self.caption else lines)

    def _repr_html_(self) -> str:
        caption = f"<p>{html.escape(self.caption)}</p>" if self.caption else ""
        body = "".join(_row(cells, "td") for cells in self.rows)
        table = f"<table><thead>{_row(self.header, 'th')}</thead><tbody>{body}</tbody></table>"
        return caption + (table if self.rows else "")


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'' if count == 1 else 's'}"


def _as_text(cell: object) -> str:
    # Other users choose some of it, and a terminal would obey their control characters.
    return "".join(letter if letter.isprintable() else "?" for letter in str(cell))


def _row(cells: Sequence[object], tag: str) -> str:
    texts = (c.__html__() if hasattr(c, "__html__") else html.escape(str(c)) for c in cells)
    inner = "".join(f'<{tag} style="text-align:left">{text}</{tag}>' for text in texts)
    return f"<tr>{inner}</tr>"
