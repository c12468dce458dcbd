"""Verdicts for large simulated jobs, and opening a long one. Times are of the wall clock."""

import argparse
import gc
import multiprocessing
import random
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

from benchmarks.overhead import private
from benchmarks.simulated import RANKS, Simulation
from elasticboard.feed import Feed, Moment
from elasticboard.following import Follower
from elasticboard.log import open_log
from elasticboard.views.catalog import Catalog
from elasticboard.views.scene import Focus
from elasticboard.views.viewer import Viewer

SAMPLE = Path(__file__).parents[1] / "tests/samples/format-1"


def timed(call):
    began = time.perf_counter()
    return call(), time.perf_counter() - began


def megabytes(folder: Path) -> float:
    return sum(path.stat().st_size for path in folder.rglob("*")) / 1e6


def verdicts(folder: Path) -> None:
    for ranks in (2_048, 16_384, 131_072):
        job, culprit = Simulation(folder / "log", ranks // RANKS, time.time()), ranks * 5 // 9
        job.begin_round()
        job.train(1)
        job.hang(culprit)
        del job
        reading, judging = [], []
        for _ in range(3):  # a fresh reading each time, so that nothing is remembered
            gc.collect()
            moment, seconds = timed(Feed.open(folder / "log").refresh)
            reading.append(seconds)
            findings, seconds = timed(lambda moment=moment: moment.findings)
            judging.append(seconds)
            assert findings[0].culprits == [culprit]
            del moment
        print(
            f"{ranks:7,} ranks: verdict in {statistics.median(judging):.2f} s; reading its "
            f"{megabytes(folder):,.0f} MB took {statistics.median(reading):.1f} s",
            flush=True,
        )
        shutil.rmtree(folder / "log")


def month(folder: Path) -> None:
    if not any(folder.iterdir()):
        Simulation(folder, 64, time.time() - 30 * 86_400).weeks(30, restarts=500)
    print(f"{megabytes(folder):,.0f} MB, or {megabytes(folder) / 64 / 30:.1f} MB a node and day")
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


def memory(folder: Path) -> None:
    """Following 2 nodes that pause every 3 minutes, as the leading agent does and as the server does."""
    for name in ("agent", "server"):
        follower = multiprocessing.get_context("spawn").Process(target=follow, args=(folder / name,))
        follower.start()
        follower.join()


def follow(source: Path, days: int = 28) -> None:
    job, sizes = Simulation(source, 2, time.time() - days * 86_400), []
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


def commands(_: Path) -> None:
    for command in ("status", "diagnose"):
        words = [sys.executable, "-m", "elasticboard", command, SAMPLE]
        times = [timed(lambda words=words: subprocess.run(words, capture_output=True))[1] for _ in range(11)]
        print(f"{command}: {statistics.median(times):.2f} s")


def main() -> None:
    parts = {part.__name__: part for part in (verdicts, month, memory, commands)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=parts)
    parser.add_argument("--folder", type=Path, help="keep the month's log, of 10 GB, here for the next run")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        folder = args.folder if args.part == "month" and args.folder else Path(scratch)
        folder.mkdir(exist_ok=True)
        parts[args.part](folder)


if __name__ == "__main__":
    main()
