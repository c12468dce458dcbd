"""The importers: accuracy and time beside `torchfrtrace`, and memory on a large log.

python -m benchmarks.importing dumps [FOLDER=RANK,RANK ...]   needs `pip install tabulate` for torchfrtrace
python -m benchmarks.importing text [--gigabytes 1]
"""

import argparse
import json
import os
import pty
import re
import subprocess
import sys
import tempfile
import termios
import time
from collections import Counter
from pathlib import Path

from benchmarks.simulated_dumps import FAULTS, faulty_job, write

DIAGNOSE = (sys.executable, "-m", "elasticboard", "diagnose", "--json")
FR_TRACE = (sys.executable, "-m", "torch.distributed.flight_recorder.fr_trace")
SAMPLE = Path(__file__).parents[1] / "tests/importers/logs/exception.txt"


def timed(command):
    began = time.monotonic()
    done = subprocess.run([*map(str, command)], capture_output=True, text=True)
    return done, time.monotonic() - began


def ours(folder):
    done, seconds = timed([*DIAGNOSE, folder])
    return set(json.loads(done.stdout)["findings"][0]["culprits"]), seconds


def theirs(folder):
    """Every rank that it gives as missing or as a culprit; None if it fails."""
    prefix = min(re.sub(r"\d+$", "", path.name) for path in folder.iterdir() if path.name[-1].isdigit())
    done, seconds = timed([*FR_TRACE, folder, "--prefix", prefix])
    text = done.stdout + done.stderr
    lists = re.findall(r"missing ranks: \{([\d, ]+)\}", text) + re.findall(r"Culprit rank (\d+)", text)
    named = {int(rank) for ranks in lists for rank in ranks.split(",")}
    return None if done.returncode and not named else named, seconds


def compare(title, sets):
    for tool, judge in (("elasticboard", ours), ("torchfrtrace", theirs)):
        counts, times = Counter(exact=0, failed=0), []
        for folder, faulty in sets:
            named, seconds = judge(folder)
            times.append(seconds)
            counts.update(
                exact=named == faulty,
                found=len((named or set()) & faulty),
                innocent=len((named or set()) - faulty),
                failed=named is None,
            )
        print(
            f"{title:24} {tool}  exact {counts['exact']}/{len(sets)}  "
            f"faulty found {counts['found']}/{sum(len(faulty) for _, faulty in sets)}  "
            f"innocent named {counts['innocent']}  failed {counts['failed']}  "
            f"median {sorted(times)[len(times) // 2]:.2f} s",
            flush=True,
        )


def dumps(args, scratch):
    for given in args.sets:
        folder, _, ranks = given.rpartition("=")
        compare(Path(folder).name, [(Path(folder), set(map(int, ranks.split(","))))])
    for fault in FAULTS:
        jobs = [faulty_job(seed, fault) for seed in range(args.seeds)]
        compare(
            fault,
            [(write(job.dumps(), scratch / f"{fault}-{n}"), {rank}) for n, (job, rank) in enumerate(jobs)],
        )
    job, rank = faulty_job(0, "stops", tensor=8, stages=4, replicas=4, steps=32, microbatches=8)
    compare(f"{job.world} ranks, full buffers", [(write(job.dumps(), scratch / "large"), {rank})])


def text(args, scratch):
    """Its stderr is a terminal, so that the progress bar is drawn."""
    chatter = "".join(
        f"{step % 8}: 2026-03-02 11:20:00 step {step} loss 0.{step} lr 3e-4 \x1b[32mok\x1b[0m NCCL INFO "
        f"Channel 3\n"
        + "\r 41%|████      | 41/100 [00:09<00:13,  4.4it/s]" * 5 * (step % 10 == 0)
        + "Saving checkpoint to /data/last.pt\n" * (step % 1000 == 0)
        for step in range(10_000)
    ).encode()
    with (log := scratch / "train.log").open("wb") as file:
        while file.tell() < args.gigabytes * 1e9:
            file.write(chatter)
        file.write(SAMPLE.read_bytes())
    screen, terminal = pty.openpty()
    termios.tcsetwinsize(terminal, (24, 100))
    began = time.monotonic()
    process = subprocess.Popen([*DIAGNOSE, log], stdout=subprocess.PIPE, stderr=terminal)
    os.close(terminal)
    drawn = b""
    try:
        while True:
            drawn += os.read(screen, 1 << 16)
    except OSError:  # the process has closed the terminal
        culprits = json.load(process.stdout)["findings"][0]["culprits"]
    peak = os.wait4(process.pid, 0)[2].ru_maxrss * 1024 / 1e6
    bars = [bar for bar in drawn.decode().split("\r") if "%" in bar]
    print(
        f"{log.stat().st_size / 1e9:.2f} GB in {time.monotonic() - began:.1f} s, peak {peak:.0f} MB, "
        f"culprits {culprits}"
    )
    print(f"The bar was drawn {len(bars)} times: {bars[len(bars) // 2]}")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("what", choices=("dumps", "text"))
    parser.add_argument("sets", nargs="*", metavar="FOLDER=RANKS", help="real dumps, and the ranks at fault")
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--gigabytes", type=float, default=1.0)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        (dumps if args.what == "dumps" else text)(args, Path(scratch))


if __name__ == "__main__":
    main()
