"""The light install for training images, and the versions that the package accepts."""

import importlib.metadata
import subprocess
import sys
from pathlib import Path

import pytest
from packaging.requirements import Requirement

from tests.board.builder import recovered

ROOT = Path(__file__).parents[2]
LEFT_OUT = {"bokeh", "numpy", "pandas", "panel", "pillow", "prometheus-client", "torch"}
WITHOUT_THE_BOARD = """
import sys
sys.modules.update(dict.fromkeys(["bokeh", "pandas", "panel", "PIL", "prometheus_client"]))
from elasticboard.cli import main
sys.exit(main(sys.argv[1:]))
"""


def dependencies():
    listed = map(Requirement, importlib.metadata.requires("elasticboard"))
    return {item.name: item for item in listed if not item.marker}


def test_the_light_install_lists_every_other_dependency():
    lines = (ROOT / "requirements-training.txt").read_text().splitlines()
    listed = {Requirement(line) for line in lines if not line.startswith("#")}
    assert listed == {item for name, item in dependencies().items() if name not in LEFT_OUT}


def test_the_torch_of_nvidias_containers_is_accepted():
    assert dependencies()["torch"].specifier.contains("2.9.0a0+145a3a7bda.nv25.10")


@pytest.mark.parametrize(("command", "code"), [("status", 0), ("diagnose", 0), ("serve", 2), ("report", 2)])
def test_without_the_board_a_command_works_or_says_what_to_install(tmp_path, command, code):
    recovered().write(tmp_path / "log")
    done = subprocess.run(
        [sys.executable, "-c", WITHOUT_THE_BOARD, command, tmp_path / "log"], capture_output=True, text=True
    )
    assert "Traceback" not in done.stderr
    assert (done.returncode, "pip install ." in done.stderr) == (code, code == 2)
