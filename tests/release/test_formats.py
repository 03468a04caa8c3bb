"""Bytes that 0.1.0 wrote, with no field left at its default."""

import msgspec
import pytest

from nbcluster.client.run.record import RunRecord
from nbcluster.protocol.checkpoint import Checkpoint
from nbcluster.protocol.events import Event
from nbcluster.protocol.message import decode, encode
from nbcluster.protocol.summary import RecordHead
from tests.release import FROZEN

KINDS = {"checkpoint-1": Checkpoint, "record-head-1": RecordHead, "record-events-1": list[Event]}


def stored(name):
    return (FROZEN / f"{name}.msgpack").read_bytes()


def assert_holds(today, released, where):
    if isinstance(released, dict):
        for key, value in released.items():
            assert key in today, f"{where}.{key} was dropped"
            assert_holds(today[key], value, f"{where}.{key}")
    elif isinstance(released, list):
        for index, pair in enumerate(zip(today, released, strict=True)):
            assert_holds(*pair, f"{where}[{index}]")
    else:
        assert today == released, where


@pytest.mark.parametrize("name", KINDS)
def test_every_field_survives_decoding(name):
    """The decoder skips a field that it does not know, so decoding alone would prove little."""
    again = encode(decode(stored(name), KINDS[name]))
    assert_holds(msgspec.msgpack.decode(again), msgspec.msgpack.decode(stored(name)), name)


def test_a_checkpoint_means_the_same():
    checkpoint = decode(stored("checkpoint-1"), Checkpoint)
    assert checkpoint.format == 1
    assert str(checkpoint.position) == "at step 7 of epoch 3 of training loop 2"
    assert {blob.size for blob in checkpoint.blobs} == set(range(1, 9))


def test_a_record_means_the_same():
    head = decode(stored("record-head-1"), RecordHead)
    record = RunRecord(head.spec.name)
    for event in decode(stored("record-events-1"), list[Event]):
        record.apply(event)
    assert (head.format, record.name, record.state) == (1, "digits", "failed")
    assert (record.progress.completed_epochs, record.marks[0].label) == (5, "epochs 10")
    assert list(record.series["train/epoch_loss"].values) == [0.5]
    assert record.outcome.failure.ranks == [0, 1]
