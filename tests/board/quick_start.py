"""The quick-start notebook on a scheduler: in a real JupyterLab, by the board's own buttons.

A test module imports the fixtures `browser`, `visit` and `lab`. The kernel gets the environment that this
process has when `lab` is first used.
"""

import re
from pathlib import Path

import nbformat
from playwright.sync_api import expect

import elasticboard as eb
from tests.board.driving import figure, latest_result, press
from tests.board.test_jupyter import Notebook
from tests.waiting import wait_for

PATH = Path(__file__).parents[2] / "notebooks/01_quick_start.ipynb"
SAVED_EVERY = 20  # steps, by the notebook's function


def quick_start_on(lab, visit, cluster, log=None):
    """Trains on one node, scales to two, kills node-0, reattaches from a new kernel, and closes the cluster.

    `cluster` replaces the notebook's `eb.LocalCluster(…)`, and must ask for one node and allow a second.
    `log` is the job's log, by default the lab's. Returns the job, which has ended.
    """
    code = [cell.source for cell in nbformat.read(PATH, 4).cells if cell.cell_type == "code"]
    start, changes = re.subn(r"eb\.LocalCluster\(.*\)", lambda _: cluster, code[1])
    assert changes == 1
    cells = {
        "function": code[0],
        "cluster": start,
        "again": f"import elasticboard as eb\ncluster = {cluster.partition('(')[0]}.from_job()\n"
        "job = cluster.job\ncluster",
        "close": code[-1],
    }
    notebook = Notebook(lab, visit, "quick_start", cells)
    notebook.run("function")
    board = notebook.run("cluster").locator(".board")
    expect(board).to_be_visible()
    job = eb.open(log or lab.folder / "log")

    def trains(world_size, version):
        """Waits until the job has gone past its next checkpoint, and the board shows it running."""
        wait_for(
            lambda: (job.round, job.world_size, job.state) == (version, world_size, "running"), "training"
        )
        step = job.step
        wait_for(lambda: job.step > step + SAVED_EVERY, "a checkpoint")
        expect(figure(board, "Rendezvous")).to_have_text(f"v{version}")
        expect(board.locator(".state")).to_contain_text("running")

    trains(1, version=1)
    board.get_by_label("Number of nodes").fill("2")
    press(board, "Scale", "Scale to 2 nodes?")
    expect(latest_result(board)).to_contain_text("Submitted node-1")
    trains(2, version=2)

    board.locator(".controls").get_by_label("Node", exact=True).select_option("node-0")
    press(board, "Kill", "Kill node-0?")
    expect(latest_result(board)).to_contain_text("Killed node-0")
    trains(1, version=3)
    assert job.rounds().end_reason.iloc[-2] == "node_lost"  # and so it had no time to leave
    assert list(job.ranks().node) == ["node-1"]
    assert job.rounds().from_step.iloc[-1] >= 2 * SAVED_EVERY

    notebook.clear_outputs()
    notebook.restart_kernel()
    board = notebook.run("again").locator(".board")
    expect(board.locator(".title .id")).to_have_text(job.id)
    trains(1, version=3)
    expect(notebook.run("close")).to_contain_text("'stopped'")
    return job
