"""The classic Notebook, which is the front end in Colab's set that we can run."""

import ast

from playwright.sync_api import Locator, Page, expect

from tests.support.browser import TIMEOUT_SECONDS, Lab


class ClassicNotebook:
    def __init__(self, page: Page, lab: Lab, name: str) -> None:
        self.page = page
        page.goto(f"{lab.url}notebooks/{name}?token={lab.token}")
        self._wait_for_kernel()

    def start(self, source: str) -> Locator:
        """Run a new cell at the end, without waiting for it."""
        index = self.page.evaluate(
            """(source) => {
                const cell = Jupyter.notebook.insert_cell_at_bottom("code");
                cell.set_text(source);
                cell.execute(false);
                return Jupyter.notebook.ncells() - 1;
            }""",
            source,
        )
        return self.page.locator(".cell").nth(index)

    def finish(self, cell: Locator) -> Locator:
        expect(cell.locator(".input_prompt")).not_to_contain_text("*")
        return cell

    def run_all(self) -> None:
        self.page.evaluate("Jupyter.notebook.execute_all_cells()")
        prompt = self.page.locator(".code_cell .input_prompt").last
        # A new environment has no bytecode yet, so TensorFlow is slow to import.
        expect(prompt).not_to_contain_text("*", timeout=4 * TIMEOUT_SECONDS * 1000)

    def value(self, expression: str) -> object:
        printed = self.start(f"print(repr({expression}))").locator(".output_stdout")
        return ast.literal_eval(printed.inner_text())

    def completions(self, code: str) -> list[str]:
        self.page.evaluate(
            """(code) => {
                window.reply = null;
                Jupyter.notebook.kernel.complete(code, code.length, (got) => (window.reply = got));
            }""",
            code,
        )
        reply = self.page.wait_for_function("window.reply?.content").json_value()
        return [code[: reply["cursor_start"]] + match for match in reply["matches"]]

    def interrupt(self) -> None:
        self.page.evaluate("new Promise((done) => Jupyter.notebook.kernel.interrupt(done))")

    def save_and_reload(self) -> None:
        self.page.evaluate("Jupyter.notebook.save_notebook()")
        self.page.reload()
        self._wait_for_kernel()

    def _wait_for_kernel(self) -> None:
        widgets = "Jupyter.notebook.kernel.comm_manager.targets['jupyter.widget']"
        kernel = "window.Jupyter?.notebook?.kernel?.info_reply?.status"
        self.page.wait_for_function(f"Boolean({kernel} && {widgets})")
