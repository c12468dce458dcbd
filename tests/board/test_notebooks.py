"""The shipped notebooks, run from top to bottom."""

import re
from pathlib import Path

import nbformat
import pytest
from nbclient import NotebookClient

FOLDER = Path(__file__).parents[2] / "notebooks"
SHOWN = {
    "01_quick_start": ["node-2 joined", "was lost", "'stopped'"],
    "02_debugging_a_hung_job": ["mismatch [2] ['dist.barrier()', ", "'succeeded'"],
    "03_post_mortem": ["shard-0007.tar", "worker_failed", "goodput", "post-mortem.html"],
}
BLAMED = {"02_debugging_a_hung_job": "dist.barrier()", "03_post_mortem": "raise OSError"}


def test_each_notebook_is_tested_and_stored_without_outputs():
    assert {path.stem for path in FOLDER.glob("*.ipynb")} == set(SHOWN)
    for path in FOLDER.glob("*.ipynb"):
        assert not any(
            cell.get("outputs") or cell.get("execution_count") for cell in nbformat.read(path, 4).cells
        )


@pytest.mark.parametrize("name", SHOWN)
def test_a_notebook_runs(name, tmp_path, monkeypatch, no_leaks):
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path / "ipython"))
    monkeypatch.setenv("ELASTICBOARD_LOG", str(tmp_path / "elsewhere"))
    notebook = nbformat.read(FOLDER / f"{name}.ipynb", 4)
    first = next(cell for cell in notebook.cells if cell.cell_type == "code")
    first.source = "\n  \n" + first.source  # IPython drops these lines, and the editor counts them
    NotebookClient(notebook, timeout=180, resources={"metadata": {"path": str(tmp_path)}}).execute()
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    shown = "".join(item.get("text", "") + item.get("data", {}).get("text/html", "") for item in outputs)
    shown += "".join(item.get("data", {}).get("text/plain", "") for item in outputs)
    assert [part for part in SHOWN[name] if part not in shown] == []
    if statement := BLAMED.get(name):
        line = next(number for number, text in enumerate(first.source.splitlines(), 1) if statement in text)
        assert re.search(rf"cell_1.py:{line}\b.{{0,200}}{re.escape(statement)}", shown, re.DOTALL)
    assert "Traceback" not in "".join(item.get("text", "") for item in outputs)
