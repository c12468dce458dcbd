"""Verdicts for large simulated jobs, and opening a long one. Verdicts and views are timed by CPU used."""

import argparse
import json
import multiprocessing
import os
import random
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

import psutil

from benchmarks.overhead import MEASURED, private
from benchmarks.simulated import RANKS, Simulation
from elasticboard.log import open_log
from elasticboard.reading.feed import Feed, Moment
from elasticboard.reading.following import Follower
from elasticboard.views.board import CHARTS, VIEWS
from elasticboard.views.catalog import Catalog
from elasticboard.views.scene import Focus, Scene
from elasticboard.views.viewer import Viewer

PROJECT = Path(__file__).resolve().parents[1]
SAMPLE = PROJECT / "tests/samples/format-1"
# The ranks of each hang, and whether their hosts have run ahead, with work queued in several groups.
HANGS = ((2_048, False), (16_384, False), (16_384, True), (131_072, False))


def timed(call):
    began = time.perf_counter()
    return call(), time.perf_counter() - began


def megabytes(folder: Path) -> float:
    return sum(path.stat().st_size for path in folder.rglob("*")) / 1e6


@dataclass(frozen=True)
class Timing:
    """What timed_verdict.py prints. Times are seconds of CPU."""

    package: str
    reading: float
    judging: float
    culprits: list[int]


def time_verdict(checkout: Path, log: Path) -> Timing:
    """Reads and judges a log with a checkout's code, in a new process so that nothing is remembered."""
    command = [sys.executable, "-P", Path(__file__).with_name("timed_verdict.py"), log]
    env = {**os.environ, "PYTHONPATH": str(checkout)}
    timing = Timing(**json.loads(subprocess.check_output(command, env=env)))
    assert Path(timing.package).parents[1] == checkout, f"{timing.package} is not of {checkout}"
    return timing


def verdicts(folder: Path, against: Path | None = None, sizes: list[int] | None = None) -> None:
    for ranks, hosts_ahead in HANGS:
        if sizes and ranks not in sizes:
            continue
        log, culprit = folder / "log", ranks * 5 // 9
        job = Simulation(log, ranks // RANKS, time.time(), measured=True)
        job.begin_round()
        job.train(6)  # so that each pulse has all its fingerprints
        job.hang(culprit, hosts_ahead=hosts_ahead)
        del job
        ours, theirs = [], []
        for _ in range(5 if against else 3):  # in turns, so that both meet the same load
            ours.append(time_verdict(PROJECT, log))
            if against:
                theirs.append(time_verdict(against, log))
        assert ours[0].culprits == [culprit], ours[0].culprits
        judging = statistics.median(timing.judging for timing in ours)
        reading = statistics.median(timing.reading for timing in ours)
        print(
            f"{ranks:7,} ranks{', hosts ahead' if hosts_ahead else ''}: verdict in {judging:.2f} s; "
            f"reading its {megabytes(folder):,.0f} MB took {reading:.1f} s",
            flush=True,
        )
        if theirs:
            other = statistics.median(timing.judging for timing in theirs)
            remark = "" if theirs[0].culprits == [culprit] else ", and its verdict is wrong"
            print(f"        {judging / other:.2f} times the {other:.2f} s of {against}{remark}", flush=True)
        shutil.rmtree(log)


def measured_megabytes(folder: Path) -> float:
    return sum(path.stat().st_size for path in folder.rglob("*") if path.name.endswith(MEASURED)) / 1e6


def curves(folder: Path) -> None:
    """Prints what the measurements add to the log. They are thinned as a job grows older."""
    for count in (2, 64):
        job = Simulation(folder / str(count), count, time.time() - 2 * 86_400, measured=True)
        job.begin_round()
        sizes = []
        for _ in range(2):
            job.train(86_400)
            sizes.append(measured_megabytes(folder / str(count)) / count)
        print(f"{count * RANKS} ranks: {sizes[0]:.2f} MB a node on day 1, {sizes[1] - sizes[0]:.2f} on day 2")


def month(folder: Path) -> None:
    if not any(folder.iterdir()):
        Simulation(folder, 64, time.time() - 30 * 86_400, measured=True).weeks(30, restarts=500)
    print(f"{megabytes(folder):,.0f} MB, or {megabytes(folder) / 64 / 30:.1f} MB a node and day")
    print(f"{measured_megabytes(folder):,.0f} MB of that are measurements")
    opening = []
    for _ in range(3):
        catalog = Catalog(open_log(folder))
        viewer = Viewer(catalog, Focus(), "page")
        opening.append(timed(viewer.draw)[1])
    job, chance, seeking = catalog.feed(viewer.focus.job).refresh().job, random.Random(0), []
    for _ in range(20):
        viewer.handle({"type": "look", "changes": {"time": chance.uniform(job.started, job.heard)}})
        seeking.append(timed(viewer.draw)[1])
    print(
        f"{len(job.rounds)} rounds: first picture after {statistics.median(opening):.2f} s; a seek and its "
        f"picture take {statistics.median(seeking):.2f} s, at worst {max(seeking):.2f} s"
    )
    moment = Feed.open(folder).refresh()
    curves, seconds = timed(moment.curves)
    hour = timed(lambda: moment.curves(between=(job.heard - 7_200, job.heard - 3_600)))[1]
    print(f"{len(curves.by_name)} curves of the whole job in {seconds:.2f} s, and of an hour in {hour:.2f} s")


def memory(folder: Path) -> None:
    """Following 2 nodes that pause every 3 minutes, as the leading agent does and as the server does."""
    for name in ("agent", "server"):
        follower = multiprocessing.get_context("spawn").Process(target=follow, args=(folder / name,))
        follower.start()
        follower.join()


def follow(source: Path, days: int = 28) -> None:
    job, sizes = Simulation(source, 2, time.time() - days * 86_400, measured=True), []
    job.begin_round()
    job.train(600)
    follower = Follower(open_log(source), job.job, "overview", replays=source.name == "server")
    follower.advance()
    before = private(psutil.Process())
    for _ in range(days * 24):
        for _ in range(20):
            job.pause(0)
            job.train(168)
        follower.advance()
        sizes.append(private(psutil.Process()) - before)
    looks = []
    for _ in range(9):
        job.publish_all()
        looks.append(timed(lambda: Moment(follower.advance(), job.now).findings)[1])
    peaks = ", ".join(f"{max(sizes[:hours]):.0f}" for hours in (24, *range(168, len(sizes) + 1, 168)))
    look = statistics.median(looks) * 1e3
    print(
        f"{source.name}: at most {peaks} MB more after a day and each week; a look then takes {look:.0f} ms"
    )


def nodes(folder: Path) -> None:
    """Drawing the Nodes view of 2,048 nodes, and of 2 nodes with a week of readings."""
    for count, seconds in ((2_048, 150), (2, 7 * 86_400)):
        job = Simulation(folder / str(count), count, time.time() - seconds)
        job.begin_round()
        job.train(seconds)
        job.publish_all()
        feed, times = Feed.open(folder / str(count)), []
        for _ in range(5):
            moment = feed.refresh()
            scene = Scene(moment, moment, Focus(view="nodes", node="node-1"))
            began = time.process_time()
            html, _ = VIEWS["nodes"](scene), CHARTS["nodes"](scene)
            times.append(time.process_time() - began)
        print(
            f"{count:,} nodes: {statistics.median(times):.2f} s of CPU for {len(html) / 1e3:.0f} kB of HTML"
        )


def commands(_: Path) -> None:
    for command in ("status", "diagnose"):
        words = [sys.executable, "-m", "elasticboard", command, SAMPLE]
        times = [timed(lambda words=words: subprocess.run(words, capture_output=True))[1] for _ in range(11)]
        print(f"{command}: {statistics.median(times):.2f} s")


def main() -> None:
    parts = {part.__name__: part for part in (verdicts, month, curves, memory, nodes, commands)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=parts)
    parser.add_argument("--folder", type=Path, help="keep the month's log, of 15 GB, here for the next run")
    parser.add_argument("--against", type=Path, metavar="PATH", help="verdicts: also time this checkout")
    sizes = sorted({ranks for ranks, _ in HANGS})
    parser.add_argument("--ranks", type=int, nargs="+", choices=sizes, help="verdicts: only these sizes")
    args = parser.parse_args()
    if args.against and not (args.against / "elasticboard/reading/feed.py").is_file():
        parser.error(f"{args.against} is no checkout of elasticboard")
    with tempfile.TemporaryDirectory() as scratch:
        folder = args.folder if args.part == "month" and args.folder else Path(scratch)
        folder.mkdir(exist_ok=True)
        if args.part == "verdicts":
            verdicts(folder, args.against and args.against.resolve(), args.ranks)
        else:
            parts[args.part](folder)


if __name__ == "__main__":
    main()
