from unittest.mock import Mock

import pytest

from nbcluster.notebook.lab.transcripts import MOST_CHARACTERS, MOST_OUTPUTS, Transcripts
from nbcluster.notebook.panel.channel import LIVE_MIME


class Cell:
    def __init__(self):
        self.kernel = Mock()
        self.transcripts = Transcripts(self.kernel)

    def run(self, request, code="%%cluster"):
        self.header = {"msg_id": request, "session": "page"}
        parent = {"header": self.header, "metadata": {"cellId": "cell"}, "content": {"code": code}}
        self.kernel.get_parent.return_value = parent
        self.send("execute_input")

    def send(self, kind, **content):
        header = {"msg_type": kind}
        self.transcripts.note({"header": header, "parent_header": self.header, "content": content})

    def show(self, data, kind="display_data", **more):
        self.send(kind, data=data, metadata={}, **more)

    def outputs(self, since=0):
        outputs = self.transcripts.outputs("first", since)["outputs"]
        return [each and (each.get("text") or each["data"]) for each in outputs]


@pytest.fixture
def cell():
    made = Cell()
    made.run("first")
    return made


def test_outputs_are_kept_as_a_notebook_would_and_only_changes_are_sent_again(cell):
    cell.show({LIVE_MIME: {}}, transient={"display_id": "panel"})
    for text in ("one\n1/2", "\r2/2", "\n"):
        cell.send("stream", name="stdout", text=text)
    assert cell.outputs() == [{LIVE_MIME: {}}, "one\n2/2\n"]
    cell.send("execute_reply", execution_count=7)
    (before,) = cell.transcripts.describe()
    assert (before["count"], before["live"]) == (7, True)

    cell.header = {"msg_id": "a later cell"}
    cell.show({"image/png": ""}, "update_display_data", transient={"display_id": "panel"})
    assert cell.outputs(before["version"]) == [{"image/png": ""}, None]
    assert not cell.transcripts.describe()[0]["live"]


def test_a_clear_that_waits_takes_effect_with_the_next_output(cell):
    cell.send("stream", name="stdout", text="old")
    cell.send("clear_output", wait=True)
    assert cell.outputs() == ["old"]
    cell.send("stream", name="stdout", text="new")
    assert cell.outputs() == ["new"]


def test_a_cell_that_is_run_again_locally_is_forgotten(cell):
    cell.run("second", "print(1)")
    assert cell.transcripts.describe() == []


@pytest.mark.parametrize(("count", "size"), [(2000, 1), (100, 10**6)])
def test_a_flood_is_bounded_and_keeps_the_panel_and_the_end(cell, count, size):
    cell.show({LIVE_MIME: {}})
    for number in range(count):
        cell.show({"text/plain": f"{number}".ljust(size)})
    first, note, *_, last = outputs = cell.outputs()
    assert len(outputs) <= MOST_OUTPUTS
    assert len(str(outputs)) < 1.5 * MOST_CHARACTERS
    assert (LIVE_MIME in first, "left out" in str(note)) == (True, True)
    assert int(last["text/plain"]) == count - 1
