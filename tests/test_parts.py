"""Small parts that need no cluster."""

import ast
import asyncio
import os
import socket
import subprocess
import sys
import time
from contextlib import closing
from unittest.mock import Mock

import dask.config
import pytest

from nbcluster import ClusterError
from nbcluster.cluster.depot import Depot
from nbcluster.cluster.displays import SHOWN_SECONDS, DisplayBudget
from nbcluster.cluster.ports import reserved_address
from nbcluster.cluster.records import Record, expired
from nbcluster.protocol import blobs
from nbcluster.protocol.blobs import BlobStore, batches, blob_of
from nbcluster.protocol.events import Display, Event, Output
from nbcluster.protocol.message import decode, encode
from nbcluster.protocol.terminal import drop_overwritten
from nbcluster.shipping.reads import CellReads, to_python
from nbcluster.trainer import fence
from nbcluster.trainer.reporting import Reporter


@pytest.mark.parametrize(
    ("cell", "reads"),
    [
        ("a = b; a.c", "b"),
        ("a = a + 1; b += 1; del c", "a b c"),
        ("if c:\n a = b = 1\nelse:\n b = 2\na, b", "a c"),
        ("for i in items:\n total = i\ntotal", "items total"),
        ("def f(x=d):\n return x + late + outer\nlate = 1\nf()", "d outer"),
        ("def unused():\n return secret", ""),
        ("class A(Base):\n k = 1\n j = k + m", "Base m"),
        ("[x * y for x in xs]; lambda z: z + w", "w xs y"),
        ("import a.b, c as d\nwith e as f: a, d, f", "e"),
        ("try:\n a = 1\nexcept E as error:\n a = error\na", "E"),
        ("%time a = b\na", "b"),
        ("%timeit -n 3 f(x)", "f x"),
        ("!ls {folder} $name", "folder name"),
    ],
)
def test_a_cell_reads_only_what_it_has_not_assigned(cell, reads):
    names = CellReads(ast.parse(to_python(cell))).names
    assert sorted(names.keys() - {"get_ipython", "__name__"}) == reads.split()


def test_blobs_travel_in_bounded_batches(tmp_path, monkeypatch):
    monkeypatch.setattr(blobs, "BATCH_BYTES", 10)
    source, target = BlobStore(tmp_path / "a"), BlobStore(tmp_path / "b")
    contents = [b"", b"abc", bytes(range(25)), b"de"]
    stored = [source.add(content) for content in contents]
    for spans in batches(target.missing(stored)):
        data = source.read(spans)
        assert len(data) <= 10
        target.write("me", spans, data)
    assert [bytes(target.open(blob)) for blob in stored] == contents


def test_a_blob_that_changed_on_the_way_is_refused(tmp_path):
    store, blob = BlobStore(tmp_path), blob_of(b"abc")
    with pytest.raises(ClusterError, match="changed while it was being sent"):
        store.write("me", next(batches([blob])), b"abd")
    assert store.missing([blob]) == [blob]


def test_the_cache_drops_the_least_recently_used(tmp_path):
    store = BlobStore(tmp_path)
    needed, old, recent = stored = [store.add(letter * 10) for letter in (b"a", b"b", b"c")]
    for age, blob in enumerate(stored):
        os.utime(store.path(blob), (age, age))
    store.trim(20, keep=[needed])
    assert store.missing([needed, old, recent]) == [old]


@pytest.mark.parametrize(
    ("text", "shown"),
    [("a\nb", "a\nb"), ("\b\b\r1/3\b\b\b\r2/3\nok", "\r2/3\nok"), ("a\r\nb\r", "a\nb\r")],
)
def test_redrawn_lines_travel_once(text, shown):
    assert drop_overwritten(text) == shown


@pytest.mark.parametrize(
    ("waiting", "steps", "sync_every", "advice"),
    [
        (15, None, 1, "a larger batch, `--sync-every 8`, `--compress fp16`"),
        (15, 20, 8, "`--sync-every 20`"),
        (15, 8, 8, "a larger batch, `--compress fp16`"),
        (5, None, 1, None),
    ],
)
def test_a_run_says_when_the_network_dominates(waiting, steps, sync_every, advice):
    reporter = Reporter(outbox := Mock(), [])
    reporter.begin_epoch(0, 1, steps, None)
    reporter.time_step(samples=8, own=4, fetch=0, call=20, wait=waiting)
    reporter.advise(ranks=2, sync_every=sync_every)
    assert advice in outbox.notice.call_args.args[0] if advice else not outbox.notice.called


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux has socket filters")
def test_the_collective_port_admits_only_the_gang(cells):
    cells.remote("""
        import psutil, socket
        (port,) = {c.laddr.port for c in psutil.Process().net_connections() if c.status == "LISTEN"}
    """)
    address = ("127.0.0.1", cells["port"])
    socket.create_connection(address, timeout=10).close()
    with pytest.raises(TimeoutError):
        socket.create_connection(address, timeout=0.5, source_address=("127.0.0.2", 0))

    with socket.create_server(("127.0.0.1", 0)) as server:
        fence.admit_only(server.getsockname()[1], ["127.0.0.3", "fd00::1"])
        socket.create_connection(server.getsockname(), 10, source_address=("127.0.0.3", 0)).close()


def test_an_untested_keras_version_is_refused():
    script = "import keras; keras.__version__ = '3.99.0'; import nbcluster.trainer.tf"
    ended = subprocess.run(
        [sys.executable, "-c", script], capture_output=True, text=True, check=False
    )
    assert ended.returncode == 1
    assert "pip install 'keras==3.16.*'" in ended.stderr


def test_ended_runs_expire_by_number_size_and_age():
    def record(size, age=0, is_claimed=True):
        return Record(Mock(), size=size, ended_at=time.monotonic() - age, is_claimed=is_claimed)

    records = {
        "unclaimed": record(400, age=50, is_claimed=False),
        "old": record(400, age=40),
        "new": record(400),
        "live": Record(Mock(), size=10**9),
    }
    assert expired(records) == []
    for setting, value, dropped in [
        ("runs-kept", 2, ["old"]),
        ("runs-kept-size", "1 kB", ["old"]),
        ("runs-kept-size", "1 B", ["old", "new"]),
        ("runs-kept-for", "45s", ["unclaimed"]),
    ]:
        with dask.config.set({f"nbcluster.{setting}": value}):
            assert expired(records) == dropped


def test_a_record_drops_its_oldest_displays_once_they_have_been_shown():
    clock = Mock(return_value=0)
    with dask.config.set({"nbcluster.output.keep-rich": "25 kB"}):
        record = Record(Mock(), displays=DisplayBudget(clock))
    plots = [Display({"image/png": letter * 10_000}, {}, "plot", letter > "a") for letter in "abcd"]
    text = Output(0, "stdout", "stays")
    for event in (text, *plots[:3]):
        record.add(event)
    assert [decode(event, Event) for event in record.events] == [text, *plots[:3]]

    clock.return_value = SHOWN_SECONDS + 1
    record.add(plots[3])
    kept, first, second, *latest = (decode(event, Event) for event in record.events)
    assert (kept, latest) == (text, plots[2:])
    assert [(d.display_id, d.update) for d in (first, second)] == [("plot", False), ("plot", True)]
    assert "nbcluster.output.keep-rich" in first.data["text/plain"]
    assert record.size == sum(map(len, record.events)) < 25_000


def test_a_reserved_port_opens_only_for_its_trainer():
    with reserved_address("127.0.0.1") as address:
        place = "127.0.0.1", int(address.rpartition(":")[2])
        with socket.socket() as other, pytest.raises(OSError, match="in use"):
            other.bind(place)
        with socket.create_server(place):
            socket.create_connection(place, 10).close()


def test_a_gang_that_has_ended_takes_no_blob_from_the_next():
    blobs = encode([blob_of(b"weights")])

    async def scenario(depot):
        is_current = Mock(return_value=True)
        async with depot._deleting:
            late = asyncio.create_task(depot.undertake("run", 1, blobs, is_current))
            await asyncio.sleep(0)
            is_current.return_value = False
        return await late, await depot.undertake("run", 1, blobs, lambda: True)

    with closing(Depot(list)) as depot:
        assert asyncio.run(scenario(depot)) == (encode([]), blobs)
