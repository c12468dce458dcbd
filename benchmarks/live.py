"""The dashboard on a simulated job that is being written: its load, and how soon a browser shows an event."""

import argparse
import multiprocessing
import random
import shutil
import statistics
import tempfile
import time

import psutil
from playwright.sync_api import sync_playwright

from benchmarks.simulated import RANKS, Simulation
from elasticboard import events as ev
from elasticboard.events.pulses import KEPT_AT_LEAST_EVERY
from elasticboard.log import open_log
from elasticboard.server.process import Dashboard

# Notes when each new text first appears among the results of commands.
WATCH = """root => {
    window.seen = {}
    const look = () => {
        for (const [text] of root.textContent.matchAll(/mark-\\d+/g)) window.seen[text] ??= Date.now() / 1000
    }
    const all = {subtree: true, childList: true, characterData: true}
    new MutationObserver(look).observe(root.getRootNode(), all)
}"""


def _pulse_for_ever(folder: str, nodes: int, ready) -> None:
    job = Simulation(folder, nodes, time.time() - 82, measured=True)
    job.begin_round()
    job.train(60)
    job.publish_all()
    ready.set()
    began = time.time()
    for second in range(10**9):
        job.measure()
        for node in range(nodes):
            time.sleep(max(0.0, began + second + node / nodes - time.time()) * (node % 32 == 0))
            job.now = time.time()
            job.publish(node, kept=(second + node) % KEPT_AT_LEAST_EVERY == 0)


def _load(server: psutil.Process, page, seconds: float) -> float:
    used, began = sum(server.cpu_times()[:2]), time.monotonic()
    page.wait_for_timeout(1000 * seconds)
    return (sum(server.cpu_times()[:2]) - used) / (time.monotonic() - began)


def _delays(folder: str, page, count: int) -> list[float]:
    page.locator(".controls").evaluate(WATCH)
    writer, written, chance = open_log(folder).writer("simulated", "operator"), {}, random.Random(0)
    for number in range(count):
        page.wait_for_timeout(chance.uniform(1000, 2000))
        written[text := f"mark-{number}"] = now = time.time()
        command = ev.Command(text, "stacks", now, 1)
        writer.append([ev.CommandResult(command, True, text, time=now, writer="operator", seq=number)])
    page.wait_for_function(f"window.seen['{text}']")
    seen = page.evaluate("window.seen")
    return [seen[text] - when for text, when in written.items()]


def _speed(args, folder, server, visit) -> None:
    page = visit()
    _load(server, page, 15)
    one, delays = _load(server, page, args.seconds), _delays(folder, page, args.events)
    others = [visit() for _ in range(9)]
    ten = _load(server, others[0], args.seconds)
    print(
        f"{args.ranks:,} ranks: one viewer {one:.2f} cores, ten {ten:.2f} ({ten / one:.2f}×), "
        f"{server.memory_info().rss / 1e6:.0f} MB; state: {page.locator('.state').inner_text()}\n"
        f"event to browser: median {statistics.median(delays):.2f} s, "
        f"p95 {statistics.quantiles(delays, n=20)[-1]:.2f} s"
    )


def _memory(args, _, server, visit) -> None:
    """One tab stays open. Each minute another viewer comes, looks at three views and goes."""
    page, began = visit(), time.monotonic()
    tools = page.context.new_cdp_session(page)
    for minute in range(args.minutes + 1):
        page.wait_for_timeout(1000 * max(0.0, began + 60 * minute - time.monotonic()))
        tools.send("HeapProfiler.collectGarbage")
        heap, nodes = (
            tools.send("Runtime.getHeapUsage")["usedSize"],
            tools.send("Memory.getDOMCounters")["nodes"],
        )
        resident = server.memory_info().rss
        print(
            f"{minute:3} min  server {resident / 1e6:.1f} MB  tab {heap / 1e6:.1f} MB, {nodes} nodes",
            flush=True,
        )
        visitor = visit()
        for name in ("Ranks", "Events", "Rendezvous"):
            visitor.get_by_role("tab", name=name).click()
            visitor.wait_for_timeout(1000)
        visitor.context.close()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, default=16_384)
    parser.add_argument("--seconds", type=float, default=30, help="for each measurement of load")
    parser.add_argument("--events", type=int, default=40)
    parser.add_argument("--minutes", type=int, help="sample memory for so long instead")
    args = parser.parse_args()
    context = multiprocessing.get_context("spawn")
    with tempfile.TemporaryDirectory() as folder:
        ready = context.Event()
        nodes = context.Process(target=_pulse_for_ever, args=(folder, args.ranks // RANKS, ready))
        nodes.start()
        try:
            ready.wait()
            with Dashboard(folder, port=0) as board, sync_playwright() as playwright:
                browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))

                def visit():
                    page = browser.new_context(viewport={"width": 1366, "height": 768}).new_page()
                    page.goto(board.url)
                    page.locator(".controls").wait_for(timeout=120_000)
                    return page

                (_memory if args.minutes else _speed)(args, folder, psutil.Process(board.pid), visit)
        finally:
            nodes.kill()
            nodes.join()


if __name__ == "__main__":
    main()
