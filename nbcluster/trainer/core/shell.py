"""An IPython shell in the trainer, so that magics, `display` and plots work in a cell."""

import ast
import io
import json
import sys
import tokenize
from collections.abc import Callable
from types import ModuleType
from typing import Any

from IPython.core.displaypub import DisplayPublisher
from IPython.core.interactiveshell import InteractiveShell
from jupyter_client.jsonutil import json_default
from traitlets import Type
from traitlets.config import Config

from nbcluster.protocol.events import ClearOutput, Display
from nbcluster.trainer.core import debugger, forked_child
from nbcluster.trainer.core.outbox import Outbox
from nbcluster.trainer.core.rank_writes import meet_after_writes

_SHARE_FILES, _LAST_VALUE = "__share_files__", "__last_value__"


class _Publisher(DisplayPublisher):
    outbox: Outbox | None = None

    def publish(  # type: ignore[override]
        self,
        data: dict[str, Any],
        metadata: dict[str, Any] | None = None,
        *,
        transient: dict[str, str] | None = None,
        update: bool = False,
        **kwargs: Any,
    ) -> None:
        if self.outbox:
            display_id = (transient or {}).get("display_id")
            # A widget's model would live here, where no browser can reach it.
            shown = {mime: value for mime, value in data.items() if "jupyter.widget" not in mime}
            self.outbox.add(Display(_plain(shown), _plain(metadata or {}), display_id, update))

    def clear_output(self, wait: bool = False) -> None:
        if self.outbox:
            self.outbox.add(ClearOutput(wait))


def _plain(bundle: dict[str, Any]) -> dict[str, Any]:
    plain: dict[str, Any] = json.loads(json.dumps(bundle, default=json_default))
    return plain


def _ends_in_semicolon(source: str) -> bool:
    """IPython 7 can tell this only of a cell in its own history."""
    blank = (tokenize.ENDMARKER, tokenize.NL, tokenize.NEWLINE, tokenize.COMMENT)
    tokens = tokenize.generate_tokens(io.StringIO(source).readline)
    return [token.string for token in tokens if token.type not in blank][-1:] == [";"]


class ZMQInteractiveShell(InteractiveShell):
    """Libraries such as rich, which draws `model.summary()`, know a notebook by this name."""

    display_pub_class = Type(_Publisher)

    def enable_gui(self, gui: str | None = None) -> None:
        """There is no window to run an event loop for; `%matplotlib inline` still asks."""


class Shell:
    """The namespace is one dict for life, since functions that stay here refer to it."""

    def __init__(self) -> None:
        config = Config({"HistoryManager": {"enabled": False}})
        # Held here, because the shell replaces it in sys.modules.
        self._our_main = sys.modules["__main__"]
        self._shell = ZMQInteractiveShell.instance(
            config=config, user_module=ModuleType("__main__")
        )
        self.namespace: dict[str, Any] = self._shell.user_ns
        self._shell.builtin_trap.activate()
        debugger.install(self._shell)
        self._fresh = dict(self.namespace)

    def reset(self) -> None:
        self.namespace.clear()
        self.namespace.update(self._fresh)

    def run(self, source: str, filename: str, outbox: Outbox, share: Callable[[], None]) -> object:
        """Returns the value of the last expression, if a notebook would show it."""
        self.namespace[_SHARE_FILES] = share
        body = meet_after_writes(ast.parse(source, filename).body, _SHARE_FILES)
        if body and isinstance(last := body[-1], ast.Expr) and not _ends_in_semicolon(source):
            # The cell stays one frame, for a debugger to step through.
            kept = ast.Assign([ast.Name(_LAST_VALUE, ast.Store())], last.value)
            body[-1] = ast.fix_missing_locations(ast.copy_location(kept, last))
        _Publisher.outbox = outbox
        self._shell.events.trigger("pre_execute")
        try:
            with forked_child.ends_here():
                code = compile(ast.Module(body, []), filename, "exec", dont_inherit=True)
                exec(code, self.namespace)
                return self.namespace.pop(_LAST_VALUE, None)
        finally:
            # This is where matplotlib shows the figures that are still open.
            self._shell.events.trigger("post_execute")
            _Publisher.outbox = None
