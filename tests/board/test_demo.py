"""Real jobs, started and steered from the page of a plain `panel serve`, in a real browser."""

import gzip
import re

import psutil
from playwright.sync_api import expect

import elasticboard as eb
from elasticboard.scenarios import SCENARIOS
from tests.board.driving import figure, latest_result, open_tab, panel_serve, press
from tests.waiting import wait_for


def line_of(scenario, text):
    lines = SCENARIOS[scenario].path.read_text().splitlines()
    return next(number for number, line in enumerate(lines, 1) if text in line)


def meets(page, job, nodes, after):
    """Waits for a later round of just these nodes, and gives its number. Its workers may be starting."""

    def met():
        last = job.rounds().tail(1)
        return len(last) and last["round"].item() > after and {*last.members.item()} == nodes

    wait_for(met, f"{nodes} to meet")
    expect(figure(page, "Rendezvous")).to_have_text(f"v{job.round}")
    return job.round


def trains(page, job):
    wait_for(lambda: job.rounds().steps.iloc[-1], "a step")
    expect(page.locator(".state")).to_contain_text("running")
    expect(page.locator(".rank small")).to_have_text(list(job.ranks().node))


def press_for(page, label, node, question=True):
    page.get_by_label("Node", exact=True).select_option(node)
    press(page, label, question and f"{label} {node}?")
    expect(latest_result(page)).to_contain_text(re.compile(f"done.*{label} {node}"))


def test_each_button_does_what_it_says(tmp_path, visit, no_leaks):
    with panel_serve(tmp_path) as url:
        page = visit(url)
        expect(page.locator(".welcome")).to_contain_text("elasticboard run")
        page.get_by_role("button", name="Start the demo").click()
        expect(page.locator(".top h1")).to_have_text("train")
        job = eb.open()
        round = meets(page, job, {"node-0", "node-1", "node-2"}, after=0)
        trains(page, job)
        expect(page.locator(".checkpoint")).to_contain_text("Step")

        page.get_by_label("Number of nodes").fill("2")
        press(page, "Scale", "Scale to 2 nodes?")
        round = meets(page, job, {"node-0", "node-1"}, round)

        wait_for(lambda: job.ranks().pid.notna().all(), "the workers")
        first = job.ranks().iloc[0]
        press_for(page, "Kill", first.node)
        [other] = {"node-0", "node-1"} - {first.node}
        round = meets(page, job, {other}, round)
        assert not psutil.pid_exists(first.pid) or psutil.Process(first.pid).status() == "zombie"
        expect(page.locator(f".lane[data-key={first.node}] .mark.is-fault").first).to_be_visible()
        expect(page.locator(".controls").get_by_role("button", name="Kill")).to_be_disabled()
        expect(page.locator(".incidents")).to_contain_text(f"{first.node} was lost")

        press_for(page, "Restart", first.node)
        round = meets(page, job, {"node-0", "node-1"}, round)
        press_for(page, "Drain", other)
        meets(page, job, {first.node}, round)
        trains(page, job)
        assert job.rounds().from_step.iloc[-1] >= 50

        press(page, "Profile", within=".profiles")
        with page.expect_download() as download:
            press(page, "Download", within=".profiles")
        assert b'"aten::' in gzip.decompress(download.value.path().read_bytes())

        press(page, "Take stacks")
        open_tab(page, "Ranks")
        expect(page.locator(".detail .frame.here")).to_contain_text("train.py:")
        expect(page.locator(".detail .tail")).to_contain_text("with world size 1")
        open_tab(page, "Rendezvous")
        expect(page.locator(".versions")).to_contain_text(f"− left {first.node}")
        open_tab(page, "Checkpoints")
        expect(page.locator(".saves")).to_contain_text("good")
        page.get_by_role("button", name="Every save and load").click()
        expect(page.locator(".events")).to_contain_text("Rank 0's load of")
        open_tab(page, "Overview")

        worker = psutil.Process(int(job.ranks().pid[0]))
        press_for(page, "Freeze", first.node)
        wait_for(lambda: worker.status() == psutil.STATUS_STOPPED, "the worker to freeze")
        step = job.step
        press_for(page, "Thaw", first.node, question=False)
        wait_for(lambda: job.step > step + 20, "training to go on")

        press(page, "Stop job", "Stop the job?")
        expect(page.locator(".verdict")).to_contain_text("The job was stopped.")
        expect(page.locator(".controls .reason")).to_contain_text("has ended")
        assert job.state == "stopped"


def test_a_real_hang_is_explained_on_the_first_screen(tmp_path, visit, no_leaks):
    barrier, backward = line_of("nan_skip", "dist.barrier()"), line_of("nan_skip", "loss.backward()")
    with panel_serve(tmp_path) as url:
        page = visit(url)
        page.get_by_label("Scenario").select_option("nan_skip")
        page.get_by_role("button", name="Start the demo").click()
        expect(page.locator(".state")).to_contain_text("hung")
        job = eb.open()
        expect(page).to_have_title("nan_skip: hung")
        expect(page.locator(".verdict h2")).to_contain_text("rank 1")
        culprit, waiting = page.locator(".verdict .side").first, page.locator(".verdict .side").last
        expect(culprit).to_contain_text(re.compile(rf"rank 1.*nan_skip.py:{barrier}.*dist\.barrier\(\)"))
        expect(waiting).to_contain_text(
            re.compile(rf"ranks 0, 2.*nan_skip.py:{backward}.*loss\.backward\(\)")
        )
        restart = page.locator(".verdict").get_by_role("button", name="Restart workers")
        for part in (culprit, waiting, page.locator(".verdict .why"), restart, page.locator(".rank.fault")):
            expect(part).to_be_in_viewport(ratio=1)
        expect(page.locator(".lane[data-key=node-0] [data-phase=stall]").last).to_be_visible()

        page.locator(".rank.fault").click()
        expect(page.locator(".detail .frame.here")).to_contain_text("dist.barrier()")
        expect(page.locator(".detail tbody tr").last).to_contain_text(re.compile("barrier.*pending"))
        expect(page.locator(".detail .facts")).to_contain_text("MiB")
        open_tab(page, "Hang")
        expect(page.locator(".wait-for")).to_contain_text(re.compile("ranks 0, 2.*wait.*rank 1"))
        expect(page.locator("tr.differs")).to_contain_text(
            re.compile("first difference.*barrier.*all_reduce")
        )
        expect(page.locator(".stacks .place.wait .library").first).not_to_have_attribute("open", "")
        open_tab(page, "Output")
        page.get_by_role("button", name="All ranks").click()  # rank 1 is chosen, and prints nothing
        expect(page.locator(".output .lines")).to_contain_text("step 48 loss")
        open_tab(page, "Events")
        expect(page.locator(".events")).to_contain_text("Evidence from rank 1")
        with page.expect_download() as download:
            page.get_by_role("button", name="Export CSV").click()
        assert "Deadlock: rank 1 is in barrier" in download.value.path().read_text()
        open_tab(page, "Jobs")
        expect(page.locator(".jobs tbody tr")).to_contain_text(re.compile("nan_skip.*hung.*rank 1"))
        assert "dist.barrier()" in job.report("hang.html").read_text()

        open_tab(page, "Overview")
        press(page, "Restart workers", "Restart all workers?", within=".verdict")
        expect(figure(page, "Rendezvous")).to_have_text("v2")
        expect(page.locator(".incidents")).to_be_visible()

        hung = job.events().query("kind == 'round_ended'").time.iloc[0].timestamp() - 0.5
        replay = visit(f"{url}&job={job.id}&time={hung}")
        expect(replay.locator(".state")).to_contain_text("hung")
        expect(figure(replay, "Rendezvous")).to_have_text("v1")

        page.get_by_label("Scenario").select_option("train")
        press(page, "Start", "Start train?")
        expect(page.locator(".top h1")).to_have_text("train")
        assert job.state == "stopped"
