"""Blobs on disk and on their way."""

import os

import psutil
import pytest

from nbcluster import ClusterError
from nbcluster.protocol import blobs
from nbcluster.protocol.blobs import BlobStore, batches, blob_of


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


@pytest.mark.parametrize(("smallest_map", "files"), [(100, 0), (1, 5)])
def test_open_blobs_keep_few_files_open(tmp_path, monkeypatch, smallest_map, files):
    monkeypatch.setattr(blobs, "SMALLEST_MAP", smallest_map)
    monkeypatch.setattr(blobs, "MOST_MAPS", 5)
    store = BlobStore(tmp_path)
    stored = [store.add(bytes([number])) for number in range(50)]
    views = [store.open(blob) for blob in stored]
    assert sum(str(tmp_path) in file.path for file in psutil.Process().open_files()) <= files
    assert b"".join(views) == bytes(range(50))
    for view in views:
        view[0] = 255
    assert b"".join(map(store.open, stored)) == bytes(range(50))


def test_the_cache_drops_the_least_recently_used(tmp_path):
    store = BlobStore(tmp_path)
    needed, old, recent = stored = [store.add(letter * 10) for letter in (b"a", b"b", b"c")]
    for age, blob in enumerate(stored):
        os.utime(store.path(blob), (age, age))
    store.trim(20, keep=[needed])
    assert store.missing([needed, old, recent]) == [old]
