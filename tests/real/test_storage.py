"""Jobs of two nodes whose storage hangs or fills up still get their verdicts."""

import contextlib
from pathlib import Path

import pytest

from benchmarks.nodes import ELASTICBOARD, free_port
from elasticboard import events as ev
from elasticboard.log import LogError
from elasticboard.reading.feed import Feed
from tests.real.mounts import Mounts
from tests.waiting import wait_for

SCRIPT = Path(__file__).with_name("scripts") / "stored.py"


@pytest.fixture
def mounts(site):
    with contextlib.closing(Mounts()) as mounts:
        yield mounts


def start_two_nodes(site, *args, within=(), rendezvous=None):
    rendezvous = rendezvous or ("--rdzv-backend=c10d", f"--rdzv-endpoint=127.0.0.1:{free_port()}")
    for _ in range(2):
        site.start("--nnodes=2", "--rdzv-id=job", *rendezvous, *args, launcher=(*within, *ELASTICBOARD))


def training(source):
    def opened():
        with contextlib.suppress(LogError):
            feed = Feed.open(str(source), detail="all")
            round = feed.refresh().job.round
            pulses = list(round.pulses.values()) if round else []
            return sum(rank.completed > 5 for pulse in pulses for rank in pulse.ranks) == 2 and feed

    return wait_for(opened, "both ranks to train")


def test_a_deadlock_is_restarted_while_the_log_hangs_and_the_log_is_whole_afterwards(site, mounts):
    log = site.folder / "log"
    flags = (f"--board-log={log}", "--on-hang=restart", "--max-restarts=1")
    start_two_nodes(site, *flags, SCRIPT, within=mounts.within)
    feed = training(log)
    mounts.hang(log)
    wait_for(lambda: site.told("has not answered for") == 2, "both nodes to tell of the outage")
    Path("go").touch()
    wait_for(lambda: site.told("Restarting the workers (restart 1 of 1)"), "the restart")
    assert site.told("ERROR Deadlock") == site.told("The log's storage itself is hung") == 1
    assert site.told("rank 1 is in barrier (stored.py:20)") == 1
    mounts.heal(log)
    wait_for(lambda: site.told("The log's storage is back") == 2, "both nodes to have the log again")
    Path("end").touch()
    assert site.exit_codes() == [0, 0]
    assert site.told("Cannot write") == 2

    moment = feed.refresh()
    job = moment.job
    assert (moment.state, len(job.rounds), job.dropped, job.damaged) == ("succeeded", 2, 0, 0)
    assert len(job.all(ev.LogRestored)) == 2
    assert [item.kind for item in moment.findings if item.severity == "error"] == ["collective_mismatch"]


def test_a_rank_on_a_hung_mount_is_named_and_fails_the_job_while_the_log_is_full(site, mounts):
    (log := site.folder / "log").mkdir()
    mounts.small(log)
    with pytest.raises(OSError, match="No space left"):
        mounts.from_outside(log / ".filler").write_bytes(bytes(4 << 20))
    (data := site.folder / "data").mkdir()
    mounts.hang(data)
    Path("link").symlink_to("data/shards")
    Path("go").touch()
    flags = (f"--board-log={log}", "--on-hang=fail", "--hang-timeout=8")
    start_two_nodes(site, *flags, SCRIPT, site.folder / "link/7", within=mounts.within)
    assert site.exit_codes() == [1, 1]
    assert site.told(f"ERROR Rank 1 waits for the file system at {data} (stored.py:18)") == 1
    assert site.told(f"`open` of {site.folder}/link/7, on the fuse.dead mount filer:/vol")
    assert site.told("The log's storage itself is full")
    assert site.told("Cannot write") == site.told("never reached the log") == 2


def test_a_deadlock_is_told_and_ends_the_job_while_etcd_holds_log_and_rendezvous_and_is_down(
    site, start_etcd
):
    etcd = start_etcd()
    log = f"etcd://{etcd.endpoints}/jobs"
    rendezvous = ("--rdzv-backend=etcd3", f"--rdzv-endpoint={etcd.endpoints}")
    start_two_nodes(site, f"--board-log={log}", "--on-hang=fail", SCRIPT, rendezvous=rendezvous)
    training(log)
    etcd.kill()
    wait_for(lambda: site.told("Cannot write") == 2, "both nodes to tell of the outage")
    Path("go").touch()
    assert site.exit_codes() == [1, 1]
    assert site.told("rank 1 is in barrier (stored.py:20)") >= 1
