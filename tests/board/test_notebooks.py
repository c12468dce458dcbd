"""The shipped notebooks, run from top to bottom."""

from pathlib import Path

import nbformat
import pytest
from nbclient import NotebookClient

FOLDER = Path(__file__).parents[2] / "notebooks"
SHOWN = {
    "01_quick_start": ["node-2 joined", "was lost", "'stopped'"],
    "02_debugging_a_hung_job": ["mismatch [2] ['dist.barrier()', ", "cell_1.py:", "'succeeded'"],
    "03_post_mortem": ["shard-0007.tar", "worker_failed", "goodput", "post-mortem.html"],
}


def test_each_notebook_is_tested_and_stored_without_outputs():
    assert {path.stem for path in FOLDER.glob("*.ipynb")} == set(SHOWN)
    for path in FOLDER.glob("*.ipynb"):
        assert not any(
            cell.get("outputs") or cell.get("execution_count") for cell in nbformat.read(path, 4).cells
        )


@pytest.mark.parametrize("name", SHOWN)
def test_a_notebook_runs(name, tmp_path, monkeypatch, no_leaks):
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path / "ipython"))
    notebook = nbformat.read(FOLDER / f"{name}.ipynb", 4)
    NotebookClient(notebook, timeout=180, resources={"metadata": {"path": str(tmp_path)}}).execute()
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    shown = "".join(item.get("text", "") + item.get("data", {}).get("text/html", "") for item in outputs)
    shown += "".join(item.get("data", {}).get("text/plain", "") for item in outputs)
    assert [part for part in SHOWN[name] if part not in shown] == []
    assert "Traceback" not in "".join(item.get("text", "") for item in outputs)
