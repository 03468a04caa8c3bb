"""The latest of a run's images, histograms and text, for a saved notebook."""

import base64
import html

from nbcluster.client.run.album import Album
from nbcluster.notebook.panel import contents, gallery, picture
from nbcluster.protocol.media import Media

MOST_STEP_BYTES = 40_000
MOST_CHARACTERS = 1000
_WIDTH, _HEIGHT = 280, 200


def latest(album: Album) -> tuple[str, str]:
    """As lines of text, and as HTML."""
    series = gallery.in_order(album)
    shown = series[: gallery.PAGE_SIZE]
    lines = "".join(f"\n  {_caption(steps[-1])}: {steps[-1].kind}" for steps in shown)
    cards = "".join(
        '<div style="display: inline-block; vertical-align: top; margin: 4px 10px; '
        f'width: {_WIDTH}px"><div><small>{html.escape(_caption(steps[-1]))}</small></div>'
        f"{_content(steps)}</div>"
        for steps in shown
    )
    if more := len(series) - len(shown):
        note = f"{more:,} more images, histograms or texts are in the run's event files."
        lines, cards = f"{lines}\n  {note}", f"{cards}<div>{note}</div>"
    return lines, cards and f"<div>{cards}</div>"


def _caption(media: Media) -> str:
    return f"{contents.title(media)}, at step {media.step}"


def _content(steps: list[Media]) -> str:
    media = steps[-1]
    try:
        if media.kind == "text":
            text = html.escape(contents.text(media, MOST_CHARACTERS))
            return f'<pre style="white-space: pre-wrap; margin: 0">{text}</pre>'
        if media.kind == "histogram":
            png = picture.draw_histogram(contents.histogram(steps, media))
            return _image(media, png, "image/png", _WIDTH)
        pictures, _ = contents.pictures(media, MOST_STEP_BYTES)
    except contents.UnreadableError as error:
        return f"<div>{error}</div>"
    room = _WIDTH // min(len(pictures) or 1, 3) - 5
    return " ".join(
        _image(media, each.data, each.mime, min(room, _HEIGHT * each.width // each.height or 1))
        for each in pictures
    )


def _image(media: Media, data: bytes, mime: str, width: int) -> str:
    return (
        f'<img src="data:{mime};base64,{base64.b64encode(data).decode()}" width="{width}" '
        f'alt="{html.escape(_caption(media))}" '
        'style="display: inline; margin: 0; image-rendering: pixelated">'
    )
