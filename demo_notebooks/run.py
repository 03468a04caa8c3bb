"""Run a notebook from top to bottom and print what it prints: `python run.py NOTEBOOK`."""

import sys
from pathlib import Path

import nbformat
from nbclient import NotebookClient


def main(path: Path) -> None:
    notebook = nbformat.read(path, as_version=4)

    def show(cell: nbformat.NotebookNode, **_: object) -> None:
        for output in cell.get("outputs", []):
            # TensorFlow logs its start-up to stderr.
            if output.get("name") != "stderr":
                text = output.get("text") or output.get("data", {}).get("text/plain", "")
                print(text.rstrip(), flush=True)

    resources = {"metadata": {"path": path.parent}}
    NotebookClient(notebook, resources=resources, on_cell_executed=show).execute()


if __name__ == "__main__":
    main(Path(sys.argv[1]))
