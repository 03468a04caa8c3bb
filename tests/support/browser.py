"""Real JupyterLab on loopback, driven through the Chromium on PATH."""

import ast
import json
import os
import secrets
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import nbformat
import psutil
from playwright.sync_api import Browser, Locator, Page, expect, sync_playwright

TIMEOUT_SECONDS = 120

_CURRENT = "jupyterapp.shell.currentWidget"
_SETTINGS = {
    "apputils-extension/notification": {"fetchNews": "false", "checkForUpdates": False},
    # Cells out of view must be in the page for a test to find them.
    "notebook-extension/tracker": {"windowingMode": "none"},
}


@dataclass
class Lab:
    url: str
    token: str
    folder: Path


@contextmanager
def jupyter_lab(folder: Path, python: Path | str = sys.executable) -> Iterator[Lab]:
    """Serve `folder` with private settings, and `python` as the server and the kernel."""
    token = secrets.token_hex()
    with tempfile.TemporaryDirectory() as private:
        home = Path(private)
        log = home / "server.log"
        command = [
            *(str(python), "-m", "jupyterlab", "--no-browser", "--allow-root"),
            *("--ip=127.0.0.1", "--port=0", f"--ServerApp.root_dir={folder}"),
            "--LabApp.expose_app_in_browser=True",
            "--JupyterNotebookApp.expose_app_in_browser=True",
            "--LabApp.extension_manager=readonly",
            "--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate",
        ]
        environment = os.environ | _configure(home, python) | {"JUPYTER_TOKEN": token}
        with log.open("w") as output:
            server = psutil.Popen(command, env=environment, stdout=output, stderr=subprocess.STDOUT)
        try:
            yield Lab(_wait_for_url(server, home / "runtime", log), token, folder)
        finally:
            _stop(server)


@contextmanager
def chromium_page(width: int = 1280, height: int = 1000, scale: float = 1) -> Iterator[Page]:
    executable = shutil.which("chromium") or shutil.which("chromium-browser")
    if not executable:
        raise RuntimeError("Browser tests need `chromium` on PATH.")
    with (
        sync_playwright() as playwright,
        playwright.chromium.launch(executable_path=executable) as browser,
    ):
        yield new_page(browser, width, height, scale)


def new_page(browser: Browser, width: int = 1280, height: int = 1000, scale: float = 1) -> Page:
    page = browser.new_page(viewport={"width": width, "height": height}, device_scale_factor=scale)
    page.set_default_timeout(TIMEOUT_SECONDS * 1000)
    # JupyterLab asks before a page with unsaved changes is left.
    page.on("dialog", lambda dialog: dialog.accept())
    return page


class Notebook:
    """A notebook that is open in `page`. Given `cells`, it is written first.

    `app` begins its URL: "lab/tree", a workspace's, or Notebook 7's "notebooks".
    """

    def __init__(
        self,
        page: Page,
        lab: Lab,
        name: str = "test.ipynb",
        cells: Sequence[str] | None = None,
        app: str = "lab/tree",
    ) -> None:
        self.page, self.lab = page, lab
        self.path = lab.folder / name
        if cells is not None:
            notebook = nbformat.v4.new_notebook(
                cells=[nbformat.v4.new_code_cell(source) for source in cells],
                metadata={"kernelspec": {"name": "python3", "display_name": "Python 3"}},
            )
            nbformat.write(notebook, self.path)
        self._url = f"{lab.url}{app}/{name}?token={lab.token}"
        self.open()
        page.evaluate("jupyterapp.shell.collapseLeft()")

    def open(self) -> None:
        self.page.goto(self._url)
        self._wait_for_kernel()

    def cell(self, index: int) -> Locator:
        return self.page.locator(".jp-NotebookPanel:visible .jp-Cell").nth(index)

    def output(self, index: int) -> Locator:
        return self.cell(index).locator(".jp-OutputArea")

    def set_cells(self, *sources: str) -> None:
        """Replace every cell. The kernel goes on."""
        self.page.evaluate(
            f"""(sources) => {{
                const shared = {_CURRENT}.model.sharedModel;
                const old = shared.cells.length;
                const blank = {{ cell_type: "code", metadata: {{ trusted: true }} }};
                shared.insertCells(old, sources.map((source) => ({{ ...blank, source }})));
                shared.deleteCellRange(0, old);
            }}""",
            sources,
        )

    def source(self, index: int) -> str:
        return self.page.evaluate(f"{_CURRENT}.model.cells.get({index}).sharedModel.getSource()")

    def evaluate(self, expression: str) -> Any:
        """The value of `expression` in the kernel, once the cells before it have ended."""
        reply = self.page.evaluate(
            f"""async (value) => {{
                const request = {{ code: "", silent: true, user_expressions: {{ value }} }};
                const kernel = {_CURRENT}.sessionContext.session.kernel;
                for (;;) {{
                    // A cell that fails aborts what was queued behind it.
                    const {{ content }} = await kernel.requestExecute(request).done;
                    if (content.status !== "aborted") return content;
                }}
            }}""",
            f"__import__('json').dumps({expression})",
        )
        value = reply.get("user_expressions", {}).get("value", reply)
        if value["status"] != "ok":
            raise RuntimeError(f"{expression} gave {value}")
        return json.loads(ast.literal_eval(value["data"]["text/plain"]))

    def saved_outputs(self, index: int) -> list[Any]:
        self.save()
        return nbformat.read(self.path, as_version=4).cells[index].outputs

    def run(self, index: int) -> None:
        """Start one cell, without waiting for it."""
        self.page.evaluate(f"{_CURRENT}.content.activeCellIndex = {index}")
        self.command("notebook:run-cell", wait=False)

    def run_all(self) -> None:
        """Start every cell, without waiting for them."""
        self.command("notebook:run-all-cells", wait=False)

    def wait_for_cell(self, index: int) -> None:
        """Wait until a cell that was started has ended."""
        model = f"{_CURRENT}.content.widgets[{index}].model"
        self.page.wait_for_function(f"{model}.executionCount && {model}.executionState == 'idle'")

    def interrupt(self) -> None:
        self.command("notebook:interrupt-kernel")

    def save(self) -> None:
        self.page.evaluate(f"{_CURRENT}.context.save()")

    def reload(self) -> None:
        """Reload the page, without saving. The kernel goes on."""
        self.page.reload()
        self._wait_for_kernel()

    def restart_kernel(self) -> None:
        self.page.evaluate(f"{_CURRENT}.sessionContext.restartKernel()")

    def shut_down_kernel(self) -> None:
        self.page.evaluate(f"{_CURRENT}.sessionContext.shutdown()")

    def set_theme(self, theme: str) -> None:
        """`theme` is "JupyterLab Light" or "JupyterLab Dark"."""
        self.command("apputils:change-theme", theme=theme)
        self.page.locator(f"body[data-jp-theme-name='{theme}']").wait_for(state="attached")
        self.page.locator("#jupyterlab-splash").wait_for(state="detached")

    def command(self, name: str, *, wait: bool = True, **arguments: object) -> None:
        call = f"jupyterapp.commands.execute({json.dumps(name)}, {json.dumps(arguments)})"
        self.page.evaluate(f"async () => {{ {'await' if wait else 'void'} {call} }}")

    def _wait_for_kernel(self) -> None:
        kernel = f"window.jupyterapp && {_CURRENT}?.sessionContext?.session?.kernel"
        self.page.wait_for_function(f"{kernel}?.connectionStatus == 'connected'")
        self.page.locator("#jupyterlab-splash").wait_for(state="detached")


def start(notebook: Notebook, *cells: str) -> Locator:
    """Run All, and return the first cell's panel."""
    notebook.set_cells(*cells)
    notebook.run_all()
    return notebook.output(0).locator(".nbc-panel")


def click(scope: Locator, name: str) -> None:
    scope.get_by_role("button", name=name, exact=True).click()


def apply(scope: Locator, field: str, value: str) -> None:
    scope.get_by_label(field, exact=True).fill(value)
    click(scope, "Apply")


def expect_state(scope: Locator, state: str, text: str = "") -> None:
    expect(scope).to_contain_text(text)
    expect(scope).to_have_attribute("data-state", state)


def expect_chart_to_move(panel: Locator) -> None:
    canvas = panel.locator("[data-title=batch_loss] canvas")
    drawn = [canvas.element_handle(), canvas.evaluate("(canvas) => canvas.toDataURL()")]
    panel.page.wait_for_function("([canvas, old]) => canvas.toDataURL() !== old", arg=drawn)


def open_sidebar(notebook: Notebook) -> Locator:
    notebook.command("nbcluster:show-sidebar")
    return notebook.page.locator(".nbc-sidebar")


def _configure(home: Path, python: Path | str) -> dict[str, str]:
    """Write private settings, and return the variables that point Jupyter to them."""
    kernel = {
        "argv": [str(python), "-m", "ipykernel_launcher", "-f", "{connection_file}"],
        "display_name": "Python 3",
        "language": "python",
    }
    files: dict[str, object] = {"data/kernels/python3/kernel.json": kernel}
    for plugin, settings in _SETTINGS.items():
        files[f"config/lab/user-settings/@jupyterlab/{plugin}.jupyterlab-settings"] = settings
    for name, content in files.items():
        (home / name).parent.mkdir(parents=True, exist_ok=True)
        (home / name).write_text(json.dumps(content))
    return {
        "JUPYTER_CONFIG_DIR": str(home / "config"),
        "JUPYTER_DATA_DIR": str(home / "data"),
        "JUPYTER_RUNTIME_DIR": str(home / "runtime"),
        "JUPYTER_PREFER_ENV_PATH": "0",
        "IPYTHONDIR": str(home / "ipython"),
    }


def _wait_for_url(server: psutil.Popen, runtime: Path, log: Path) -> str:
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while server.poll() is None and time.monotonic() < deadline:
        # The file may be half written.
        with suppress(FileNotFoundError, ValueError):
            if "is running at" in log.read_text():
                return json.loads((runtime / f"jpserver-{server.pid}.json").read_text())["url"]
        time.sleep(0.1)
    raise RuntimeError(f"JupyterLab did not start:\n{log.read_text()}")


def _stop(server: psutil.Popen) -> None:
    if server.poll() is not None:
        return
    processes = [server, *server.children(recursive=True)]
    server.terminate()
    _, alive = psutil.wait_procs(processes, timeout=15)
    for process in alive:
        with suppress(psutil.NoSuchProcess):
            process.kill()
