"""`async_save`, whose thread enters collectives while the cell goes on with its own."""

from concurrent import futures
from typing import Any

import torch.distributed as dist

from nbcluster.trainer.backends.torch.context import Context
from nbcluster.trainer.core.overrides import override


class BackgroundSaves:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._group: Any = None
        self._pending: list[Any] = []

    def install(self, package: Any) -> None:
        override(package, "async_save", self._save)
        package.state_dict_saver.async_save = package.async_save

    def begin(self) -> None:
        self._group, self._pending = None, []

    def wait(self) -> None:
        futures.wait(self._pending)
        self._pending = []

    def _save(self, original: Any, *args: Any, **kwargs: Any) -> Any:
        if not self._context.running:
            return original(*args, **kwargs)
        if not kwargs.get("no_dist") and kwargs.get("process_group") in (None, dist.group.WORLD):
            # Two at once would mix their collectives.
            self.wait()
            self._context.gang.meet("async_save")
            self._group = kwargs["process_group"] = self._group or dist.new_group(backend="gloo")
        result = original(*args, **kwargs)
        self._pending.append(getattr(result, "upload_completion", result))
        return result
