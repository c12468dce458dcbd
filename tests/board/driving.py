"""Servers as users start them, and the board as users press it."""

import re
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

from playwright.sync_api import expect

import elasticboard
from tests.waiting import wait_for

PACKAGE = Path(elasticboard.__file__).parent


@contextmanager
def running(command, pattern, output, **options):
    """Gives the first match of `pattern` in what the command prints."""
    with output.open("wb") as file:
        process = subprocess.Popen(command, stdout=file, stderr=subprocess.STDOUT, **options)
    try:
        wait_for(lambda: re.search(pattern, output.read_text()) or process.poll() is not None, "the server")
        found = re.search(pattern, output.read_text())
        assert found, output.read_text()
        yield found[1]
    finally:
        process.terminate()
        process.wait()


@contextmanager
def panel_serve(folder, *options, source=None):
    """Plain `panel serve elasticboard`, in `folder`. Gives the URL that it prints."""
    port = () if "--unix-socket" in options else ("--port", "0")
    arguments = ("--args", str(source)) if source else ()
    command = [sys.executable, "-m", "panel", "serve", str(PACKAGE), *port, *options, *arguments]
    with running(command, r"The board is at (\S+)\n", folder / "server.txt", cwd=folder) as url:
        yield url
    printed = (folder / "server.txt").read_text()
    bare_handshakes = printed.count("ProtocolError: Subprotocol header")  # the access tests make those
    assert printed.count("Traceback") == bare_handshakes, printed


def open_tab(board, name):
    tab = board.get_by_role("tab", name=name)
    tab.click()
    expect(tab).to_have_attribute("aria-selected", "true")


def press(board, label, question=None, within=".controls"):
    """Click a button, and say yes to its question."""
    board.locator(within).get_by_role("button", name=label, exact=True).click()
    if question:
        expect(board.locator("dialog[open]")).to_contain_text(question)
        board.locator("dialog[open]").get_by_role("button", name=label, exact=True).click()


def figure(board, name):
    return board.locator(".figures > div", has_text=re.compile(f"^{name}(?! rate)")).locator("dd")


def latest_result(board):
    return board.locator(".results li").first


# Bokeh draws on a canvas, so a test reads its models. Figures that were replaced linger before the others.
_CHARTS = "Bokeh.documents.flatMap((item) => [...item.all_models]).filter((item) => item.x_range)"


def wait_for_chart(page, title, condition="true"):
    """Waits until the chart of this title meets a condition on `plot` and its `data`, and gives its span."""
    check = f"""(title) => {{
      const plot = {_CHARTS}.findLast((item) => item.title?.text === title)
      const line = plot?.renderers.find((item) => item.name === "kept") ?? plot?.renderers[0]
      const data = line?.data_source.data
      return plot?.x_range.end > 0 && ({condition}) && [plot.x_range.start, plot.x_range.end]
    }}"""
    return page.wait_for_function(check, arg=title).json_value()
