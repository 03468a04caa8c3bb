"""Writing a run's scalars and media as TensorBoard event files."""

import json
import os
import shutil
import socket
import struct
import time
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO

from nbcluster.client.filenames import local_path
from nbcluster.protocol.events import Ended, Scalars
from nbcluster.protocol.media import Media, Spread
from nbcluster.store.folder import LocalFolder


class EventFiles(ExitStack):
    """One file for each writer's folder. A run with no scalars or media leaves nothing on disk."""

    def __init__(self, logdir: Path, run: str) -> None:
        super().__init__()
        self._logdir, self._run = logdir, run
        self._writers: dict[str, Any] = {}
        self._streams: dict[str, BinaryIO] = {}
        self._earlier: dict[str, set[tuple[str, int, float]]] = {}
        self._spread: Spread[str] = Spread()
        # By series: its latest, where that is written only if no other follows.
        self._held: dict[str, Media] = {}

    def write(self, event: Scalars | Media | Ended) -> None:
        match event:
            case Scalars():
                self._write_scalars(event)
            case Media() if self._spread.is_new(event):
                self._take_media(event)
            case Ended():
                while self._held:
                    self._write_media(self._held.popitem()[1])

    def go_back_to(self, history: list[Scalars], counts: Mapping[str, int]) -> None:
        """Before all else: earlier files lose what a resumed run will write again."""
        kept = {(step, time) for s in history for p in s.points.values() for step, _, time in p}
        stays = partial(_is_within, points=kept, counts=counts)
        for file in self._own_files():
            if not all(map(stays, events_in(file))):
                records = (event.SerializeToString() for event in filter(stays, events_in(file)))
                LocalFolder(file.parent).write(file.name, map(_framed, records))
        for scalars in history:
            self._write_scalars(scalars)

    def media(self) -> Iterator[Media]:
        """What its files hold, oldest first."""
        for file in self._own_files():
            yield from filter(None, map(_media_in, events_in(file)))

    def _own_files(self) -> list[Path]:
        return sorted(self._logdir.rglob(f"events.out.tfevents.*.{self._run}*"))

    def _take_media(self, media: Media) -> None:
        """Only a spread, or a large image at every step would fill the disk."""
        self._held[media.series] = media
        for series in self._spread.add(media, media.series):
            if series not in self._spread and series in self._held:
                self._write_media(self._held.pop(series))
        if self._spread.latest_lasts(media.series):
            self._write_media(self._held.pop(media.series))

    def _write_media(self, media: Media) -> None:
        from tensorboard.compat.proto.summary_pb2 import Summary

        if (media.tag, media.step, media.wall_time) not in self._written(media.folder):
            writer, value = self.writer(media.folder), Summary.Value.FromString(media.value)
            # TensorBoard has no use for this field of a value that has a tag.
            value.node_name = json.dumps([media.kind, media.folder, media.number])
            summary = Summary(value=[value])
            writer.write(_event(wall_time=media.wall_time, step=media.step, summary=summary))
            writer.flush()

    def _write_scalars(self, scalars: Scalars) -> None:
        for key, points in scalars.points.items():
            folder = scalars.folders.get(key, "")
            tag = key.removeprefix(f"{folder}/") if folder else key
            written = self._written(folder)
            if not (points := [p for p in points if (tag, p[0], p[2]) not in written]):
                continue
            writer = self.writer(folder)
            for step, value, wall_time in points:
                summary = {"value": [{"tag": tag, "simple_value": value}]}
                writer.write(_event(wall_time=wall_time, step=step, summary=summary))
            writer.flush()

    def writer(self, folder: str) -> Any:
        if folder not in self._writers:
            name = f"events.out.tfevents.{int(time.time())}.{socket.gethostname()}.{self._run}"
            # An earlier kernel's file of this name may end in half a record.
            while (self._place(folder) / name).exists():
                name += "+"
            self._open(folder, self._place(folder) / name)
            self._writers[folder].write(_event(wall_time=time.time(), file_version="brain.Event:2"))
        return self._writers[folder]

    def restore(self) -> bool:
        """Copy deleted files back from their open streams. Returns whether there were any."""
        gone = {f: old for f, old in self._streams.items() if not Path(old.name).exists()}
        for folder, old in gone.items():
            with old:
                old.seek(0)
                shutil.copyfileobj(old, self._open(folder, Path(old.name)))
            self._streams[folder].flush()
        return bool(gone)

    def _place(self, folder: str) -> Path:
        parts = local_path(folder).split("/")
        return self._logdir.joinpath(*(part for part in parts if part not in ("", os.pardir)))

    def _written(self, folder: str) -> set[tuple[str, int, float]]:
        """By an earlier kernel. Its files stay, since the scheduler may have thinned its points."""
        if folder not in self._earlier:
            files = self._place(folder).glob(f"events.out.tfevents.*.{self._run}*")
            self._earlier[folder] = {point for file in files for point in _points_in(file)}
        return self._earlier[folder]

    def _open(self, folder: str, path: Path) -> BinaryIO:
        path.parent.mkdir(parents=True, exist_ok=True)
        self._streams[folder] = stream = self.enter_context(path.open("a+b"))
        self._writers[folder] = _RecordWriter(stream)
        return stream


class _RecordWriter:
    """TensorBoard's own sums its checksums in Python, which takes seconds for large images."""

    def __init__(self, stream: BinaryIO) -> None:
        self._stream, self.flush = stream, stream.flush

    def write(self, data: bytes) -> None:
        self._stream.write(_framed(data))


def _framed(data: bytes) -> bytes:
    length = struct.pack("<Q", len(data))
    return length + _checksum(length) + data + _checksum(data)


def _checksum(data: bytes) -> bytes:
    import google_crc32c

    crc = google_crc32c.value(data)
    return struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF)


def _event(**fields: Any) -> bytes:
    # Here, because the import is slow and a trivial cell should not wait for it.
    from tensorboard.compat.proto.event_pb2 import Event

    return bytes(Event(**fields).SerializeToString())


def _is_within(event: Any, points: set[tuple[int, float]], counts: Mapping[str, int]) -> bool:
    if media := _media_in(event):
        return media.number <= counts.get(media.series, 0)
    is_point = any(value.HasField("simple_value") for value in event.summary.value)
    return not is_point or (event.step, event.wall_time) in points


def _media_in(event: Any) -> Media | None:
    for value in (each for each in event.summary.value if each.node_name):
        with suppress(TypeError, ValueError):
            kind, folder, number = json.loads(value.node_name)
            data = value.SerializeToString()
            return Media(kind, folder, value.tag, number, event.step, event.wall_time, data)
    return None


def _points_in(file: Path) -> Iterator[tuple[str, int, float]]:
    """Each one's tag, step and time."""
    for event in events_in(file):
        yield from ((value.tag, event.step, event.wall_time) for value in event.summary.value)


def events_in(file: Path) -> Iterator[Any]:
    """TensorBoard's own reader is slow, or imports TensorFlow."""
    from tensorboard.compat.proto.event_pb2 import Event

    left = file.stat().st_size
    with file.open("rb") as stream:
        # A record is its length in 8 bytes, a checksum in 4, the event, and another checksum.
        while (left := left - 16 - (length := int.from_bytes(stream.read(12)[:8], "little"))) >= 0:
            yield Event.FromString(stream.read(length + 4)[:length])


def write_hparams(logdir: Path, run: str, values: Mapping[str, bool | float | str]) -> None:
    """Make `logdir` a row of the HParams view. TensorBoard's own helper would import TensorFlow."""
    from tensorboard.plugins.hparams import metadata
    from tensorboard.plugins.hparams.plugin_data_pb2 import HParamsPluginData

    data = HParamsPluginData()
    data.session_start_info.start_time_secs = time.time()
    for name, value in values.items():
        field = {bool: "bool_value", str: "string_value"}.get(type(value), "number_value")
        setattr(data.session_start_info.hparams[name], field, value)
    row = {"tag": metadata.SESSION_START_INFO_TAG, "tensor": metadata.NULL_TENSOR}
    row["metadata"] = metadata.create_summary_metadata(data)
    # TensorBoard follows only a folder's last file, so this one's name sorts before the run's own.
    with EventFiles(logdir, f"-hparams.{run}") as files:
        files.writer("").write(_event(wall_time=time.time(), summary={"value": [row]}))
