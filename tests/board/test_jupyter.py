"""The board in a real JupyterLab, on a real job."""

import json
import os
import re
import sys

import nbformat
import pytest
from playwright.sync_api import expect

import elasticboard as eb
from tests.board.driving import figure, latest_result, open_tab, press, running
from tests.waiting import wait_for

CELLS = {
    "start": """
import threading
import elasticboard as eb
from elasticboard.scenarios import SCENARIOS
cluster = eb.LocalCluster(SCENARIOS["train"].path, nodes=1, max_nodes=2, args=["--checkpoint", "model.pt"])
cluster""",
    "page": "cluster.dashboard()",
    "wait": "cluster.wait()",
    "threads": "print('threads:', [t.name for t in threading.enumerate() if 'elasticboard' in t.name])",
    "views": """
names = "jobs header verdict timeline ranks rendezvous hang checkpoints events output replay controls"
for name in names.split():
    display(getattr(cluster.job.views, name)())""",
}
SETTINGS = {
    "apputils-extension/notification": {"fetchNews": "false", "checkForUpdates": False},
    "notebook-extension/tracker": {"windowingMode": "none"},
}


@pytest.fixture
def lab(tmp_path, no_leaks):
    """The notebook's URL, on a server with a base URL, as under a hub."""
    cells = [nbformat.v4.new_code_cell(source.strip()) for source in CELLS.values()]
    kernel = {"kernelspec": {"name": "python3", "display_name": "Python 3"}}
    nbformat.write(nbformat.v4.new_notebook(cells=cells, metadata=kernel), tmp_path / "board.ipynb")
    for name, values in SETTINGS.items():
        path = tmp_path / f"home/lab/user-settings/@jupyterlab/{name}.jupyterlab-settings"
        path.parent.mkdir(parents=True)
        path.write_text(json.dumps(values))
    homes = ("JUPYTER_CONFIG_DIR", "JUPYTER_DATA_DIR", "JUPYTER_RUNTIME_DIR", "IPYTHONDIR")
    environment = os.environ | dict.fromkeys(homes, str(tmp_path / "home"))
    options = [
        "--no-browser", "--allow-root", "--ip=127.0.0.1", "--port=0", "--ServerApp.base_url=/user/me/",
        "--IdentityProvider.token=lab", "--LabApp.news_url=", "--LabApp.extension_manager=readonly",
        "--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate",
    ]  # fmt: skip
    command = [sys.executable, "-m", "jupyterlab", *options]
    with running(
        command, r"(http://127\.0\.0\.1:[1-9]\d*)/", tmp_path / "lab.txt", env=environment
    ) as origin:
        yield f"{origin}/user/me/lab/tree/board.ipynb?token=lab"


def run(page, name):
    """Starts a cell and gives its output area."""
    cell = page.locator(".jp-CodeCell").nth(list(CELLS).index(name))
    cell.locator(".cm-content").click()
    page.keyboard.press("Control+Enter")
    return cell.locator(".jp-OutputArea")


def test_the_board_in_jupyterlab(lab, visit):
    page = visit(lab)
    expect(page.get_by_text("(ipykernel) | Idle")).to_be_visible()
    board = run(page, "start").locator(".board")
    expect(board.locator(".state")).to_contain_text("running")
    job = eb.open()

    press(board, "Take stacks")
    expect(latest_result(board)).to_contain_text("done")
    open_tab(board, "Events")
    board.get_by_role("searchbox").press_sequentially("command_result add")  # "a" and "dd" are Lab's keys
    expect(board.get_by_role("searchbox")).to_have_value("command_result add")
    expect(page.locator(".jp-CodeCell")).to_have_count(len(CELLS))
    open_tab(board, "Overview")

    frame = run(page, "page").locator("iframe")
    expect(frame).to_have_attribute("src", re.compile(r"^/user/me/proxy/\d+/"))
    full = frame.content_frame
    expect(full.locator(".state")).to_contain_text("running")

    # While the kernel is busy, the inline board goes on updating and the full page's buttons work.
    waiting = run(page, "wait")
    expect(waiting).to_contain_text("train: running, version 1")
    press(board, "Kill", "Kill node-0?")
    expect(board.get_by_role("alert")).to_contain_text("The kernel is busy")
    press(full, "Restart workers", "Restart all workers?")
    expect(latest_result(full)).to_contain_text("done")
    expect(figure(board, "Rendezvous")).to_have_text("v2")
    expect(waiting).to_contain_text("version 2")

    # The interrupt ends only the wait. The queued click comes too late, and is refused.
    page.locator("[data-command='notebook:interrupt-kernel']").click()
    expect(waiting).to_contain_text("KeyboardInterrupt")
    expect(latest_result(board)).to_contain_text(re.compile("refused.*Kill node-0.*(expired|version 1)"))
    wait_for(lambda: job.state == "running", "the job to go on")

    views = run(page, "views").locator(".board")
    expect(views).to_have_count(12)
    expect(views.nth(5)).to_contain_text("Rank map of version 2")
    views.nth(4).get_by_role("button", name="Memory").click()
    expect(views.nth(4).locator(".rank")).to_contain_text("MiB")

    # Running the first cell again replaces the cluster, and its dashboard goes with it.
    page.locator(".jp-CodeCell iframe").evaluate("frame => frame.remove()")
    board = run(page, "start").locator(".board")
    wait_for(lambda: eb.open().id != job.id, "a new job")
    expect(board.locator(".title .id")).to_have_text(eb.open().id)
    assert job.state == "stopped"
    expect(views.nth(1)).to_contain_text("stopped")
    expect(run(page, "threads")).to_contain_text("threads: ['elasticboard-views']")
