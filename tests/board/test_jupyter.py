"""The board in a real JupyterLab, on a real job."""

import base64
import itertools
import json
import os
import re
import sys
from pathlib import Path
from typing import NamedTuple

import nbformat
import pytest
from playwright.sync_api import expect

import elasticboard as eb
from tests.board.builder import Story
from tests.board.conftest import no_module_leaks
from tests.board.driving import figure, latest_result, open_tab, press, running, wait_for_chart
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
    "views": "views = cluster.job.views\ndisplay(views.header(), views.ranks(), views.rendezvous())",
}
SETTINGS = {
    "apputils-extension/notification": {"fetchNews": "false", "checkForUpdates": False},
    "notebook-extension/tracker": {"windowingMode": "none"},
}
UPDATE = '\\"msgtype\\": \\"PATCH-DOC'  # the first of its three parts, as the kernel quotes it
ECHO = '"beat"'  # the browser must not send the kernel's own changes back
BINARY = 2  # the kind of web socket frame that carries a kernel's messages
SLOWDOWN = 4  # of the browser's CPU, so that the first drawing takes several of the kernel's updates


class Lab(NamedTuple):
    folder: Path
    origin: str


@pytest.fixture(scope="module")
def lab(tmp_path_factory, browser):
    """A server with a base URL, as under a hub."""
    folder = tmp_path_factory.mktemp("lab")
    for name, values in SETTINGS.items():
        path = folder / f"home/lab/user-settings/@jupyterlab/{name}.jupyterlab-settings"
        path.parent.mkdir(parents=True)
        path.write_text(json.dumps(values))
    homes = ("JUPYTER_CONFIG_DIR", "JUPYTER_DATA_DIR", "JUPYTER_RUNTIME_DIR", "IPYTHONDIR")
    places = dict.fromkeys(homes, str(folder / "home"))
    options = [
        "--no-browser", "--allow-root", "--ip=127.0.0.1", "--port=0", "--ServerApp.base_url=/user/me/",
        "--IdentityProvider.token=lab", "--LabApp.news_url=", "--LabApp.extension_manager=readonly",
        "--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate",
    ]  # fmt: skip
    command = [sys.executable, "-m", "jupyterlab", *options]
    with no_module_leaks():
        environment = os.environ | places | {"ELASTICBOARD_LOG": str(folder / "log")}
        listening = r"(http://127\.0\.0\.1:[1-9]\d*)/"
        with running(command, listening, folder / "lab.txt", env=environment, cwd=folder) as origin:
            yield Lab(folder, origin)


class Notebook:
    """A new notebook with these cells, open in the browser."""

    def __init__(self, lab, visit, name, cells):
        sources = [nbformat.v4.new_code_cell(source.strip()) for source in cells.values()]
        kernel = {"kernelspec": {"name": "python3", "display_name": "Python 3"}}
        self.path, self._names = lab.folder / f"{name}.ipynb", list(cells)
        nbformat.write(nbformat.v4.new_notebook(cells=sources, metadata=kernel), self.path)
        url = f"{lab.origin}/user/me/lab/workspaces/{name}/tree/{name}.ipynb?token=lab"
        # A saved output waits for Panel's scripts, and complains if it has been replaced when they come.
        self.page = visit(url, tolerated=["Error rendering Bokeh model: could not find"])
        self._wait_for_kernel()

    def _wait_for_kernel(self):
        expect(self.page.get_by_text("(ipykernel) | Idle")).to_be_visible()

    def _cell(self, name):
        return self.page.locator(".jp-CodeCell").nth(self._names.index(name))

    def output(self, name):
        return self._cell(name).locator(".jp-OutputArea")

    def run(self, name):
        """Starts a cell and gives its output area."""
        self._cell(name).locator(".cm-content").click()
        self.page.keyboard.press("Control+Enter")
        return self.output(name)

    def clear_outputs(self):
        self.page.get_by_role("menuitem", name="Edit", exact=True).click()
        self.page.locator("[data-command='editmenu:clear-all']").click()
        expect(self.page.locator(".board")).to_have_count(0)

    def restart_kernel(self):
        self.page.locator("[data-command='notebook:restart-kernel']").click()
        with self.page.expect_response(re.compile("/restart")):
            self.page.locator(".jp-Dialog .jp-mod-accept").click()
        self._wait_for_kernel()

    def save_and_reload(self):
        before = self.path.stat().st_mtime_ns
        self.page.keyboard.press("Control+s")
        wait_for(lambda: self.path.stat().st_mtime_ns != before, "the save")
        expect(self.page.locator(".lm-TabBar-tab.jp-mod-dirty")).to_have_count(0)
        self.page.reload()
        self._wait_for_kernel()


def test_an_inline_view_goes_live_in_a_slow_browser_after_a_reload_and_after_outputs_were_cleared(lab, visit):
    log = lab.folder / "stories"
    story = Story.recent(30).meet(2).pulse(10, 50)
    story.add(3600, "", story.records[0]).write(log)  # heard from in the future, so it never falls silent
    view = f"import elasticboard as eb\neb.open({str(log)!r}).views.header()"
    notebook, steps = Notebook(lab, visit, "views", {"first": view, "second": view}), itertools.count(60)

    def follows_the_job(output):
        for _ in range(2):  # the answer to "drawn", and then an update of the kernel's own
            step = next(steps)
            story.pulse(step / 3, step).write(log)
            expect(figure(output.locator(".board"), "Step")).to_have_text(str(step))
        expect(output.locator(".still")).to_have_count(0)
        expect(output.get_by_role("alert")).to_have_count(0)

    def note(frame, word):
        message = frame["response"]
        if message["opcode"] == BINARY and word.encode() in base64.b64decode(message["payloadData"]):
            traffic.append(word)

    traffic, throttle = [], notebook.page.context.new_cdp_session(notebook.page)
    throttle.on("Network.webSocketFrameSent", lambda frame: note(frame, "drawn"))
    throttle.on("Network.webSocketFrameSent", lambda frame: note(frame, ECHO))
    throttle.on("Network.webSocketFrameReceived", lambda frame: note(frame, UPDATE))
    throttle.send("Network.enable")
    throttle.send("Emulation.setCPUThrottlingRate", {"rate": SLOWDOWN})
    output = notebook.run("first")
    expect(output.locator(".board")).to_be_visible()
    throttle.send("Emulation.setCPUThrottlingRate", {"rate": 1})
    follows_the_job(output)
    assert list(dict.fromkeys(traffic)) == ["drawn", UPDATE]
    throttle.detach()

    # Panel's scripts go with the first cell's output. The page still has them, but not after a reload.
    notebook.clear_outputs()
    follows_the_job(notebook.run("second"))
    notebook.save_and_reload()
    expect(notebook.output("second").locator(".still")).to_contain_text(
        re.compile("run the cell again.*mnist")
    )
    follows_the_job(notebook.run("second"))

    notebook.save_and_reload()
    follows_the_job(notebook.output("second"))


def test_inline_charts_follow_the_job_also_after_a_reload(lab, visit):
    log = lab.folder / "healthy"
    story = Story.recent(0).meet(2).read_health(6, gpus=0).measure(6, [1, 2], loss=min)
    story.read_health(3600, gpus=0).write(log)
    views = f"import elasticboard as eb\nviews = eb.open({str(log)!r}).views\n"
    notebook = Notebook(lab, visit, "charts", {"view": views + "display(views.nodes(), views.training())"})

    def follows_the_job(readings):
        expect(notebook.output("view").locator(".history .bk-Figure").first).to_be_visible()
        story.measure(3600 + readings, [readings], loss=min).read_health(3600 + readings, gpus=0).write(log)
        wait_for_chart(notebook.page, "Host memory (GiB)", f"data.time.length === {readings}")
        wait_for_chart(
            notebook.page, "Loss", f"data.x.length === {readings} && plot.x_range.end > {readings}"
        )

    notebook.run("view")
    follows_the_job(3)
    story.measure(3603, [3], lr=min)  # a figure joins the others
    follows_the_job(4)
    wait_for_chart(notebook.page, "Learning rate", "data.x.length === 1")
    notebook.save_and_reload()
    follows_the_job(5)
    expect(notebook.output("view").locator(".history .bk-Figure")).to_have_count(3)


def test_the_board_in_jupyterlab(lab, visit):
    notebook = Notebook(lab, visit, "board", CELLS)
    page, run, log = notebook.page, notebook.run, lab.folder / "log"
    board = run("start").locator(".board")
    expect(board.locator(".state")).to_contain_text("running")
    job = eb.open(log)

    press(board, "Take stacks")
    expect(latest_result(board)).to_contain_text("done")
    open_tab(board, "Events")
    board.get_by_role("searchbox").press_sequentially("command_result add")  # "a" and "dd" are Lab's keys
    expect(board.get_by_role("searchbox")).to_have_value("command_result add")
    expect(page.locator(".jp-CodeCell")).to_have_count(len(CELLS))
    open_tab(board, "Overview")

    frame = run("page").locator("iframe")
    expect(frame).to_have_attribute("src", re.compile(r"^/user/me/proxy/\d+/"))
    full = frame.content_frame
    expect(full.locator(".state")).to_contain_text("running")

    # While the kernel is busy, the inline board goes on updating and the full page's buttons work.
    waiting = run("wait")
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

    views = run("views").locator(".board")
    expect(views).to_have_count(3)
    expect(views.nth(2)).to_contain_text("Rank map of version 2")
    views.nth(1).get_by_role("button", name="Memory").click()
    expect(views.nth(1).locator(".rank")).to_contain_text("MiB")

    # Running the first cell again replaces the cluster, and its dashboard goes with it.
    page.locator(".jp-CodeCell iframe").evaluate("frame => frame.remove()")
    board = run("start").locator(".board")
    wait_for(lambda: eb.open(log).id != job.id, "a new job")
    expect(board.locator(".title .id")).to_have_text(eb.open(log).id)
    assert job.state == "stopped"
    expect(views.nth(0)).to_contain_text("stopped")
    expect(run("threads")).to_contain_text("threads: ['elasticboard-views']")
