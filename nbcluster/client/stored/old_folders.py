"""A log folder that has only event files, as release 0.1 left them. It opens as curves."""

from dataclasses import dataclass
from pathlib import Path

from google.protobuf.message import DecodeError

from nbcluster.client.run.eventfiles import events_in
from nbcluster.protocol.errors import ClusterError
from nbcluster.protocol.events import Scalars

# Deeper ones are rare, and would have it search whatever folder it is given.
_PLACES = ("", "*/", "*/*/", "*/*/*/")
# Ours end with their run's id.
_NAME = "events.out.tfevents.*." + "[0-9a-f]" * 32 + "*"


@dataclass
class OldFolder:
    folder: Path
    files: list[Path]
    updated: float

    @classmethod
    def open(cls, folder: Path) -> "OldFolder | None":
        try:
            files = sorted(file for place in _PLACES for file in folder.glob(place + _NAME))
            return cls(folder, files, max(f.stat().st_mtime for f in files)) if files else None
        except OSError:
            return None

    @property
    def name(self) -> str:
        return self.folder.name

    def scalars(self) -> Scalars:
        found = Scalars({}, {})
        for file in self.files:
            inner = file.parent.relative_to(self.folder).parts
            try:
                values = [(e, value) for e in events_in(file) for value in e.summary.value]
            except (OSError, DecodeError) as error:
                raise ClusterError(f"The event file {file} cannot be read: {error}") from None
            for event, value in (pair for pair in values if pair[1].HasField("simple_value")):
                found.folders[key := "/".join([*inner, value.tag])] = "/".join(inner)
                point = event.step, value.simple_value, event.wall_time
                found.points.setdefault(key, []).append(point)
        return found
