"""The page in a real browser, on logs made of events."""

import csv
import re
import subprocess
import sys
from urllib.parse import parse_qs, urlsplit

import pytest
from playwright.sync_api import expect

from elasticboard.log import open_log
from elasticboard.server.process import Dashboard
from elasticboard.views.board import TABS
from tests.board.builder import (
    NASTY,
    START,
    Story,
    bad_gpu,
    nasty_story,
    recovered,
    restarting,
    resumed_badly,
)
from tests.board.conftest import no_module_leaks
from tests.board.driving import figure, latest_result, open_tab, press, running, wait_for_chart
from tests.output.crashed import crashed_and_restarted
from tests.output.stored import Printer

PHONE = 320  # pixels
SCROLLS_SIDEWAYS = "element => element.scrollWidth > element.clientWidth"


@pytest.fixture(scope="module")
def log(tmp_path_factory):
    folder = tmp_path_factory.mktemp("log")
    recovered().write(folder, "recovered")
    nasty_story().write(folder, "nasty")
    restarting(30).write(folder, "restarting")
    crashed_and_restarted(folder, "crashed")
    return folder


@pytest.fixture(scope="module")
def url(log, browser):
    with no_module_leaks(), Dashboard(str(log), port=0) as dashboard:
        yield dashboard.url


def live_story(log, job):
    """Its launcher is heard from in the future, so the job does not fall silent however slow the test is."""
    story = Story.recent(30).meet(2).pulse(10, 50).save(10, 50).deadlock(12, 1)
    return story.add(3600, "", story.records[0]).write(log, job)


def query(page):
    return {name: values[0] for name, values in parse_qs(urlsplit(page.url).query).items()}


def test_without_the_token_the_page_says_so_and_the_server_refuses(url, log, visit):
    live_story(log, "locked")
    page = visit(url.partition("?")[0] + "?job=locked&token=wrong")
    expect(page.locator(".controls .reason")).to_contain_text("need the token")
    stacks = page.locator(".controls").get_by_role("button", name="Take stacks")
    expect(stacks).to_be_disabled()
    stacks.evaluate("button => { button.removeAttribute('aria-disabled'); button.click() }")
    expect(latest_result(page)).to_contain_text(re.compile("refused.*View only"))
    assert open_log(log).commands("locked").poll() == []


def test_the_token_leaves_the_address_bar_and_outlasts_a_reload(url, log, visit):
    live_story(log, "open")
    page = visit(f"{url}&job=open")
    expect(page).to_have_url(re.compile(r"/\?job=open$"))
    page.reload()
    page.clock.set_fixed_time(0)  # a browser's clock has no say in when a command expires
    page.locator(".controls").get_by_role("button", name="Stop job").click()
    page.locator("dialog").get_by_role("button", name="Cancel").click()
    page.get_by_label("Node", exact=True).select_option("node-2")
    press(page, "Kill", "Kill node-2?")
    expect(latest_result(page)).to_contain_text(re.compile("pending.*Kill node-2"))
    [command] = open_log(log).commands("open").poll()
    assert (command.verb, command.node, command.round) == ("kill", "node-2", 1)
    assert command.expires > open_log(log).jobs()[0].created


def test_the_url_carries_job_view_rank_and_time(url, visit):
    page = visit(f"{url}&job=recovered&view=ranks&rank=2&time={START + 12}")
    expect(page.locator(".detail")).to_contain_text(re.compile("Rank 2.*node-2"))
    expect(figure(page, "Rendezvous")).to_have_text("v1")
    page.locator(".rank[data-rank='1']").click()
    expect(page).to_have_url(re.compile("rank=1"))
    assert query(page) == {"job": "recovered", "view": "ranks", "rank": "1", "time": f"{START + 12}.0"}
    page.get_by_role("button", name="Back to the present").click()
    expect(figure(page, "Rendezvous")).to_have_text("v2")
    assert "time" not in query(page)


def test_dragging_the_slider_takes_every_view_back(url, visit):
    page = visit(f"{url}&job=recovered")
    expect(page.locator(".incidents")).to_contain_text("node-0 was lost")
    box = page.get_by_role("slider").bounding_box()
    page.mouse.move(box["x"] + box["width"] - 8, box["y"] + box["height"] / 2)
    page.mouse.down()
    page.mouse.move(box["x"] + 0.39 * box["width"], box["y"] + box["height"] / 2, steps=10)
    page.mouse.up()
    expect(figure(page, "Step")).to_have_text("50")
    expect(page.locator(".state")).to_contain_text("running")
    expect(page.locator(".rank")).to_have_count(3)
    expect(page.locator(".incidents")).to_have_count(0)
    expect(page.locator(".controls .reason")).to_contain_text("replay")


def test_updates_leave_zoom_typing_selection_folds_and_scroll_alone(url, log, visit):
    story = live_story(log, "moving")
    page, steps = visit(f"{url}&job=moving"), iter(range(60, 999))

    def update():
        step = next(steps)
        story.pulse(step / 3, step).save(step / 3, step).write(log, "moving")
        expect(figure(page, "Step")).to_have_text(str(step))

    box = page.locator(".lane[data-key=node-1] .track").bounding_box()
    page.mouse.move(box["x"] + 2, box["y"] + 5)
    page.mouse.down()
    page.mouse.move(box["x"] + 100, box["y"] + 5)
    page.mouse.up()
    expect(page.get_by_role("button", name="Reset zoom")).to_be_visible()
    zoomed = page.locator(".plot").get_attribute("data-end")
    page.get_by_label("Number of nodes").fill("2")
    page.get_by_label("Node", exact=True).select_option("node-1")
    update()
    expect(page.locator(".plot")).to_have_attribute("data-end", zoomed)
    expect(page.get_by_label("Number of nodes")).to_have_value("2")
    expect(page.get_by_label("Node", exact=True)).to_have_value("node-1")

    open_tab(page, "Hang")
    page.locator(".library summary").first.click()
    page.locator(".frame.here code").first.select_text()
    selected = page.evaluate("getSelection().toString()")
    update()
    expect(page.locator(".library").first).to_have_attribute("open", "")
    assert page.evaluate("getSelection().toString()") == selected == "dist.barrier()"

    open_tab(page, "Events")
    page.get_by_role("searchbox").press_sequentially("no")
    update()
    page.keyboard.type("de")
    expect(page.get_by_role("searchbox")).to_have_value("node")
    page.set_viewport_size({"width": 1366, "height": 400})
    row = page.locator("tbody tr", has_text="Agent started").first
    row.scroll_into_view_if_needed()
    place = row.bounding_box()["y"]
    update()
    assert row.bounding_box()["y"] == pytest.approx(place, abs=2)


def test_charts_keep_their_zoom_while_data_and_new_charts_arrive(url, log, visit):
    story = Story.recent(0).meet(2).read_health(6, gpus=0).read_health(30, gpus=0).write(log, "charted")
    page, memory = visit(f"{url}&job=charted&view=nodes"), "Host memory (GiB)"
    whole = wait_for_chart(page, memory)
    chart = page.locator(".history .bk-Figure").first
    chart.hover(position={"x": 150, "y": 80})
    page.mouse.down()
    chart.hover(position={"x": 200, "y": 80})
    chart.hover(position={"x": 250, "y": 80})
    page.mouse.up()
    zoomed = wait_for_chart(page, memory, f"plot.x_range.start > {whole[0]}")

    story.read_health(40, gpus=2).write(log, "charted")
    assert wait_for_chart(page, memory, "data.time.length === 3") == zoomed
    assert wait_for_chart(page, "GPU use (%)") == zoomed
    expect(page.locator(".history .bk-Figure")).to_have_count(8)
    page.locator(".history .bk-Figure").first.dblclick()
    wait_for_chart(page, memory, "plot.x_range.start < data.time[0] && plot.x_range.end > data.time[2]")


def test_curves_keep_their_zoom_while_they_grow_and_fit_their_height_to_it(url, log, visit):
    story = resumed_badly().measure(31, [101], **{NASTY: lambda step, rank: 1}).pulse(31, 101)
    story.write(log, "curves")
    page = visit(f"{url}&job=curves&view=training")
    whole = wait_for_chart(page, "Loss", "plot.y_range.start < 1 && plot.y_range.end > 4.5")
    chart = page.locator(".curves .bk-Figure").first
    width = chart.bounding_box()["width"]
    chart.hover(position={"x": 0.45 * width, "y": 150})
    expect(page.locator(".bk-tooltip-content").filter(visible=True)).to_contain_text(
        re.compile(r"v2\s+4, from 3.5 \(rank 0\) to 4.5 \(rank 1\)\s+Before the restart: 2,")
    )
    chart.hover(position={"x": 0.7 * width, "y": 150})
    page.mouse.down()
    for share in (0.8, 0.9):
        chart.hover(position={"x": share * width, "y": 150})
    page.mouse.up()
    zoomed = wait_for_chart(page, "Loss", "plot.x_range.start > 90 && plot.y_range.start > 3")
    expect(page.get_by_role("button", name="Reset zoom")).to_be_visible()

    story.measure(32, range(101, 111), loss=lambda step, rank: 9).pulse(32, 110).write(log, "curves")
    assert wait_for_chart(page, "Loss", "data.x.at(-1) === 160") == zoomed
    chart.dblclick()
    assert wait_for_chart(page, "Loss", "plot.y_range.end > 9")[1] > whole[1]
    page.get_by_role("button", name="v2 from step 50").click()
    assert wait_for_chart(page, "Loss", "plot.x_range.end < 150") == [0, 130]
    expect(page.locator("img")).to_have_count(0)


def test_a_node_is_readmitted_from_its_row(url, log, visit):
    story = bad_gpu(Story.recent(0, nodes=5, nproc=2, launcher=False))
    story.read_health(3600).write(log, "bad-gpu")
    page = visit(f"{url}&job=bad-gpu&view=nodes")
    press(page, "Readmit", "Readmit node-1?", within=".nodes")
    expect(latest_result(page)).to_contain_text(re.compile("pending.*Readmit node-1"))
    [command] = open_log(log).commands("bad-gpu").poll()
    assert (command.verb, command.node) == ("readmit", "node-1")


def test_events_are_searched_and_exported_and_back_retraces_each_step(url, visit):
    page = visit(f"{url}&job=recovered")
    open_tab(page, "Events")
    page.get_by_role("button", name="Workers").click()
    expect(page).to_have_url(re.compile("topic=workers"))
    for typed, rows in (("node-1", 4), ("node-1 first", 2)):
        page.get_by_role("searchbox").fill(typed)
        expect(page.locator("tbody tr")).to_have_count(rows)
    expect(page).to_have_url(re.compile(r"\?job=recovered&view=events&search=node-1\+first&topic=workers$"))

    page.go_back()  # all the typing is one step
    expect(page.locator("tbody tr")).to_have_count(10)
    expect(page.get_by_role("searchbox")).to_have_value("")
    page.go_back()
    page.go_back()
    expect(page.get_by_role("tab", name="Overview")).to_have_attribute("aria-selected", "true")
    assert query(page) == {"job": "recovered"}
    for _ in range(3):
        page.go_forward()
    page.reload()
    expect(page.get_by_role("searchbox")).to_have_value("node-1 first")
    expect(page.locator("tbody tr")).to_have_count(2)
    with page.expect_download() as download:
        page.get_by_role("button", name="Export CSV").click()
    assert download.value.suggested_filename == "recovered-events.csv"
    rows = list(csv.DictReader(download.value.path().read_text().splitlines()))
    assert [(row["round"], row["text"]) for row in rows] == [("1", "First step"), ("2", "First step")]


def test_older_incidents_can_be_reached_and_steps_lost_is_in_view_at_any_width(url, visit):
    page = visit(f"{url}&job=restarting")
    page.get_by_role("button", name="Next incidents").click()
    expect(page.locator(".incidents tbody tr").first).to_contain_text("Failure 18.")
    for width in (PHONE, 560, 830, 900, 1010, 1150):
        page.set_viewport_size({"width": width, "height": 768})
        assert not page.locator(".incidents .scroll").evaluate(SCROLLS_SIDEWAYS), width


def test_on_a_phone_no_tab_scrolls_sideways_and_users_text_stays_text(url, visit):
    page = visit(f"{url}&job=nasty")
    page.set_viewport_size({"width": PHONE, "height": 640})
    page.locator("h1").hover()
    expect(page.get_by_role("tooltip")).to_have_text(NASTY)
    for name in TABS:
        open_tab(page, name.capitalize())
        expect(page.locator("main")).to_contain_text(NASTY)
        expect(page.locator(".board img, .board script")).to_have_count(0)
        if name == "training":
            expect(page.locator(".curves .bk-Toolbar").first).to_be_attached()
        assert not page.locator("html").evaluate(SCROLLS_SIDEWAYS), name
    open_tab(page, "Nodes")
    wait_for_chart(page, "Port errors")
    page.locator(".history .bk-Figure").hover(position={"x": 70, "y": 80})  # over its short line
    expect(page.locator(".bk-tooltip-row-label").last).to_contain_text(NASTY)
    expect(page.locator("img")).to_have_count(0)
    open_tab(page, "Jobs")
    page.get_by_role("row").filter(has_text="recovered").get_by_role("button").click()
    expect(page.locator(".title .id")).to_have_text("recovered")


def test_one_rank_of_16384_can_be_seen_and_opened(tmp_path, visit, no_leaks):
    story = Story(nodes=2048, nproc=8).meet(2).pulse(10, 50).deadlock(12, 9001).pulse(13, 50, idle=5)
    story.write(tmp_path)
    with Dashboard(str(tmp_path), port=0) as dashboard:
        page = visit(f"{dashboard.url}&time={START + 13}")
        expect(page.locator(".ranks .legend")).to_contain_text("16,383 waiting")
        page.get_by_role("button", name="Rank 9001", exact=True).first.click()
        expect(page.locator(".detail")).to_contain_text(re.compile(r"Rank 9001.*node-1125.*dist\.barrier"))
        grid = page.locator(".bitmap img")
        columns, box = int(grid.get_attribute("data-columns")), grid.bounding_box()
        cell = box["width"] / columns
        grid.click(position={"x": 20.5 * cell, "y": 10.5 * cell})
        expect(page.locator(".detail h2")).to_contain_text(f"Rank {10 * columns + 20} ")


def test_the_theme_follows_the_system_until_it_is_switched(url, visit):
    page = visit(f"{url}&job=recovered", color_scheme="dark")
    expect(page.locator(".board")).to_have_css("background-color", "rgb(15, 19, 25)")
    page.get_by_label("Switch between light and dark").click()
    page.reload()
    expect(page.locator(".board")).to_have_css("background-color", "rgb(243, 245, 248)")


def test_under_a_prefix_the_page_works_and_tells_when_its_server_is_gone(log, tmp_path, visit, no_leaks):
    command = [sys.executable, "-m", "elasticboard", "serve", str(log), "--port", "0", "--prefix", "/a/b"]
    with running([*command, "--job", "recov"], r"is at (\S+)\n", tmp_path / "out.txt") as url:
        page = visit(url, tolerated=["WebSocket", "Failed to connect"])
        expect(page.locator(".notices")).to_contain_text("Stale: nothing has reached the log")
        expect(page).to_have_url(re.compile(r"/a/b/\?job=recovered$"))
    page.clock.fast_forward("10:00")
    expect(page.get_by_role("alert")).to_contain_text("Disconnected")


def test_the_report_is_one_file_that_needs_nothing(log, tmp_path, visit):
    command = [sys.executable, "-m", "elasticboard", "report", str(log), "--job", "recovered", "-o"]
    subprocess.run([*command, "report.html"], check=True)
    page = visit((tmp_path / "report.html").as_uri(), offline=True, java_script_enabled=False)
    for part in ("node-0 was lost", "Rank map of version 1", "Rank map of version 2", "/ckpt/model.pt"):
        expect(page.locator("main")).to_contain_text(part)
    expect(page.locator(".lane[data-key=node-0] [data-phase=down]")).to_be_visible()
    expect(page.locator("button[data-verb], script, link")).to_have_count(0)
    failed = subprocess.run([*command, "missing/report.html"], capture_output=True, text=True)
    assert (failed.returncode, "Cannot write missing/report.html" in failed.stderr) == (2, True)


def test_a_past_crash_leads_to_its_traceback_and_output_is_followed_and_searched(url, log, visit):
    page = visit(f"{url}&job=crashed")
    page.get_by_role("button", name="Traceback of rank 1").click()
    lines = page.locator(".output .lines > div")
    expect(lines.last).to_contain_text("ValueError: <b>bad</b> batch")
    expect(lines.last).to_be_in_viewport()
    page.get_by_label("Rendezvous version").select_option("2")
    Printer(log / "crashed", 2, 1).write("\x1b[31m<img src=x> comes later\n")
    expect(lines.last).to_contain_text("<img src=x> comes later")
    expect(lines.last).to_be_in_viewport()
    page.get_by_role("button", name="All ranks").click()
    page.get_by_label("Search").fill("HELLO from")
    expect(lines.locator("span")).to_have_text(["hello from 0", "hello from 1"])
