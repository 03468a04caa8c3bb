"""Progress bars, shortened."""

import pytest

from nbcluster.protocol.terminal import drop_overwritten


@pytest.mark.parametrize(
    ("text", "shown"),
    [("a\nb", "a\nb"), ("\b\b\r1/3\b\b\b\r2/3\nok", "\r2/3\nok"), ("a\r\nb\r", "a\nb\r")],
)
def test_redrawn_lines_travel_once(text, shown):
    assert drop_overwritten(text) == shown
