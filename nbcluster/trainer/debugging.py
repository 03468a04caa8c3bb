"""A trainer's part in debugging: it hands each order to the prompts, stacks or post mortem."""

import bdb
import threading
from pathlib import Path

from msgspec.structs import replace

from nbcluster.protocol.debugging import Answer, DebuggingOrder, Examine, Locate, Release
from nbcluster.protocol.orders import Finished
from nbcluster.trainer.backend import Cell, Gang
from nbcluster.trainer.core import stacks
from nbcluster.trainer.core.channel import Channel
from nbcluster.trainer.core.outbox import Outbox
from nbcluster.trainer.core.post_mortem import PostMortem, has_users_frames
from nbcluster.trainer.core.prompts import Prompts
from nbcluster.trainer.core.workspace import Workspace


class Debugging:
    def __init__(self, channel: Channel, workspace: Workspace) -> None:
        self._channel, self._workspace = channel, workspace
        self._run = ""
        self._outbox: Outbox | None = None
        self._prompts: Prompts | None = None
        self._post_mortem: PostMortem | None = None
        stacks.dump_at_signal(Path.cwd())
        channel.on_debugging = self._obey

    def prompts(self, cell: Cell, gang: Gang) -> Prompts:
        self._outbox = cell.outbox
        self._run, folder = cell.spec.id, self._workspace.folder
        self._prompts = Prompts(self._channel, self._run, cell.reporter, gang.tally, folder)
        return self._prompts

    def keep_frames(self, run: str, error: BaseException, gang: Gang | None) -> None:
        if gang and has_users_frames(error) and not isinstance(error, bdb.BdbQuit):
            self._post_mortem = PostMortem(self._channel, run, error, gang.tally)

    def finish(self, report: Finished) -> None:
        """Returns once no post mortem needs the cell's names."""
        self._outbox = None
        self._channel.send(replace(report, keeps_frames=self._post_mortem is not None))
        if self._post_mortem:
            self._post_mortem.serve()
        self._prompts = self._post_mortem = None

    def _obey(self, order: DebuggingOrder) -> None:
        prompts, post_mortem = self._prompts, self._post_mortem
        match order:
            case Answer() if prompts and order.run == self._run:
                prompts.replies.put(order.reply)
            case Locate():
                # The channel's thread must go on reading.
                threading.Thread(target=self._locate, args=[order.run], daemon=True).start()
            case Examine() | Release() if post_mortem and order.run == post_mortem.run:
                post_mortem.tell(order)

    def _locate(self, run: str) -> None:
        # An abort may follow, and would lose the text that a large gang holds back.
        if outbox := self._outbox:
            outbox.flush()
        self._channel.send(stacks.locate(run, self._workspace.folder))
