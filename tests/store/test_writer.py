"""What is on the disk, whatever happens to the disk or to the writer."""

import errno
import json
import os
import shutil
import uuid
from itertools import pairwise
from pathlib import Path

import pytest

import nbcluster
from nbcluster.protocol.events import State
from nbcluster.protocol.history import Origin
from nbcluster.store import journal
from nbcluster.store.folder import LocalFolder
from nbcluster.store.reading import Stored
from tests.store.scheduler import WEIGHT_BYTES, Played, losses, whole_epochs
from tests.support import PATIENCE

# Its weights are there twice: in the state, and in a file of their own.
CHECKPOINT_BYTES = 2 * WEIGHT_BYTES + 1000


def files_in(stored):
    root = stored.folder.path
    return {path.relative_to(root).as_posix() for path in root.rglob("*") if path.is_file()}


def origin_of(stored, index=-1):
    entry = stored.record.checkpoints[index]
    return Origin(stored.checkpoint(entry).counts, [], stored.record.run)


@pytest.mark.parametrize("place", ["folder", "url"])
def test_every_epoch_is_kept_while_they_are_small(tmp_path, place):
    logdir = tmp_path if place == "folder" else f"memory://{uuid.uuid4().hex}/logs"
    stored = Played(logdir).train(5, 4, 3).end()
    assert (whole_epochs(stored), losses(stored)) == ([1, 2, 3], [5, 4, 3])
    assert repr(nbcluster.load(logdir)) == "<StoredRun played: finished, 3 epochs>"


def test_beyond_the_limit_it_keeps_the_latest_the_best_and_a_spread(tmp_path):
    values = [abs(epoch - 13) + 1.0 for epoch in range(1, 40)] + [float("nan")]
    stored = Played(tmp_path, keep=6 * CHECKPOINT_BYTES).train(*values).end()
    kept = whole_epochs(stored)
    assert len(kept) == 6
    assert {13, 40} < set(kept)
    assert max(b - a for a, b in pairwise([0, *kept])) <= 12
    sizes = [(stored.folder.path / name).stat().st_size for name in files_in(stored)]
    assert sum(sizes) < 7 * CHECKPOINT_BYTES
    assert whole_epochs(Played(tmp_path, keep=0).train(3, 1, 2, 4).end()) == [2, 4]


def test_pruning_touches_no_file_that_we_did_not_write(tmp_path):
    run = Played(tmp_path, keep=0).train(9)
    root = run.stored().folder.path
    theirs = ["weights/epoch-0001.pt", "weights/epoch-0002.pt", "notes.txt", f"blobs/{'0' * 32}"]
    for name in theirs:
        (root / name).write_text("mine")
    stored = run.train(8).end(State.FAILED)
    assert list(stored.record.checkpoints[-1].weights) == ["epoch-0002-2.pt"]
    resumed = Played(tmp_path, origin=origin_of(stored), storage=run.spec.storage).train(7).end()
    assert whole_epochs(resumed) == [3]
    assert [(root / name).read_text() for name in theirs] == ["mine"] * 4
    assert not (root / "weights/epoch-0002-2.pt").exists()


def test_a_cut_at_any_operation_leaves_a_whole_run(tmp_path, monkeypatch):
    """As the folder is before each rename and each removal, and with any draft half written."""
    copies, logs = [], tmp_path / "logs"

    def after_a_copy(operation):
        def call(path, *arguments, **options):
            if path.is_relative_to(logs):
                copies.append(shutil.copytree(logs, tmp_path / f"cut-{len(copies)}"))
            return operation(path, *arguments, **options)

        return call

    with monkeypatch.context() as patch:
        patch.setattr(journal, "PAGE_BYTES", 200)
        for name in ("replace", "unlink"):
            patch.setattr(Path, name, after_a_copy(getattr(Path, name)))
        run = Played(logs, keep=0).train(4, 3, 5)
        origin = origin_of(run.end(State.FAILED), 0)
        Played(logs, origin=origin, storage=run.spec.storage).train(2).end()
    seen = []
    for stored in filter(None, (Stored.open(LocalFolder(next(c.iterdir()))) for c in copies)):
        if not seen or seen[-1] != (kept := whole_epochs(stored)):
            seen.append(kept := whole_epochs(stored))
        assert len(losses(stored)) >= max(kept, default=0)
    assert seen == [[], [1], [2], [2, 3], [2], [3]]


def test_a_file_is_on_the_disk_before_a_record_names_it(tmp_path, monkeypatch):
    synced, fsync, rename = set(), os.fsync, Path.replace

    def note(descriptor):
        fsync(descriptor)
        synced.add(os.fstat(descriptor).st_ino)

    def checked(draft, target):
        renamed.append(draft.stat().st_ino in synced)
        synced.discard(draft.stat().st_ino)
        return rename(draft, target)

    renamed = []
    monkeypatch.setattr(os, "fsync", note)
    monkeypatch.setattr(Path, "replace", checked)
    Played(tmp_path).train(2, 1).end()
    assert len(renamed) > 10
    assert all(renamed)


def test_a_full_disk_loses_nothing_and_storing_goes_on_afterwards(tmp_path, monkeypatch):
    run, write = Played(tmp_path, keep=0).train(5), LocalFolder.write
    before = files_in(run.stored())

    def until_full(folder, name, pieces):
        def cut_short():
            yield b"half"
            raise OSError(errno.ENOSPC, "No space left on device")

        write(folder, name, pieces if name.startswith("blobs") else cut_short())

    with monkeypatch.context() as patch:
        patch.setattr(LocalFolder, "write", until_full)
        run.train(4, 3)
        assert (whole_epochs(run.stored()), losses(run.stored())) == ([1], [5])
        assert not [name for name in files_in(run.stored()) - before if "draft" in name]
    (said,) = run.said
    assert "its disk is full. What is there stays, and training goes on" in said
    stored = run.end()
    assert (whole_epochs(stored), losses(stored)) == ([3], [5, 4, 3])
    assert len(files_in(stored)) == len(before)


def test_a_deleted_folder_is_stored_again(tmp_path):
    run = Played(tmp_path / "logs").train(3, 2)
    shutil.rmtree(tmp_path / "logs")
    assert whole_epochs(run.train(1).end()) == [3]
    assert "was deleted while it trained" in run.said[0]


def test_a_resumed_run_changes_nothing_until_it_runs_and_then_ousts_the_old_writer(tmp_path):
    first = Played(tmp_path).train(5, 4, 3)
    origin, storage = origin_of(first.stored(), 1), first.spec.storage
    record = first.stored().record
    assert Played(tmp_path, origin=origin, storage=storage).end(State.FAILED).record == record

    second = Played(tmp_path, origin=origin, storage=storage).train(2)
    first.train(9)
    assert "has taken it over" in first.said[0]
    stored = second.train(1).end()
    assert (whole_epochs(stored), losses(stored)) == ([1, 2, 3, 4], [5, 4, 2, 1])


def test_a_run_whose_writer_has_gone_is_interrupted(tmp_path):
    run = Played(tmp_path).train(1)
    assert nbcluster.load(tmp_path).state == "running"
    assert run.stored().record.is_live
    assert run.writer.flush(PATIENCE, close=True)
    assert nbcluster.load(tmp_path).state == "interrupted"


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda fields: fields | {"format": 2}, "has format 2.*upgrade nbcluster"),
        (lambda fields: [], "is damaged.*still open with Keras or PyTorch"),
        (
            lambda fields: fields | {"journal": [{"digest": "../x", "size": 1}]},
            "not a content hash",
        ),
        (
            lambda fields: (
                fields
                | {
                    "checkpoints": [
                        fields["checkpoints"][0] | {"weights": {"../x": fields["spec"]}}
                    ]
                }
            ),
            "is damaged",
        ),
    ],
)
def test_a_record_that_is_not_ours_is_refused(tmp_path, change, message):
    file = Played(tmp_path).train(1).end().folder.path / "run.json"
    file.write_text(json.dumps(change(json.loads(file.read_text()))))
    with pytest.raises(nbcluster.ClusterError, match=message):
        nbcluster.load(tmp_path)
