"""Writing a run's scalars as TensorBoard event files."""

import os
import shutil
import socket
import time
from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any, BinaryIO

from nbcluster.protocol.events import Scalars


class EventFiles(ExitStack):
    """One file for each writer's folder. A run with no scalars leaves nothing on disk."""

    def __init__(self, logdir: Path, run: str) -> None:
        super().__init__()
        self._logdir, self._run = logdir, run
        self._writers: dict[str, Any] = {}
        self._streams: dict[str, BinaryIO] = {}

    def write(self, scalars: Scalars) -> None:
        for key, points in scalars.points.items():
            folder = scalars.folders.get(key, "")
            tag = key.removeprefix(f"{folder}/") if folder else key
            writer = self.writer(folder)
            for step, value, wall_time in points:
                summary = {"value": [{"tag": tag, "simple_value": value}]}
                writer.write(_event(wall_time=wall_time, step=step, summary=summary))
            writer.flush()

    def writer(self, folder: str) -> Any:
        if folder not in self._writers:
            inside = [part for part in folder.split("/") if part not in ("", os.pardir)]
            name = f"events.out.tfevents.{int(time.time())}.{socket.gethostname()}.{self._run}"
            self._open(folder, self._logdir.joinpath(*inside, name))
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

    def _open(self, folder: str, path: Path) -> BinaryIO:
        from tensorboard.summary.writer.record_writer import RecordWriter

        path.parent.mkdir(parents=True, exist_ok=True)
        self._streams[folder] = stream = self.enter_context(path.open("a+b"))
        self._writers[folder] = RecordWriter(stream)
        return stream


def _event(**fields: Any) -> bytes:
    # Here, because the import is slow and a trivial cell should not wait for it.
    from tensorboard.compat.proto.event_pb2 import Event

    return bytes(Event(**fields).SerializeToString())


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
