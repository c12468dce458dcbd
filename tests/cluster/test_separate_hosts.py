"""Three hosts and a three-member etcd, which holds both the rendezvous and the log."""

import itertools
import subprocess
import sys
import time
from pathlib import Path

import pytest

from benchmarks.nodes import ELASTICBOARD, rendezvous_store
from elasticboard import events as ev
from elasticboard.reading.feed import Feed
from elasticboard.scenarios import SCENARIOS
from tests.cluster.conftest import WORKER, runs
from tests.cluster.hosts import Network, need_root
from tests.real.conftest import finds, trains
from tests.real.test_incidents import c10d
from tests.waiting import wait_for

OUTAGE = 18  # seconds; longer than any default that could expel a node, of which the longest is 15

# An agent on a host whose clock is wrong, for the log and for torch's rendezvous.
SKEWED = """
import datetime, sys, time
from torch.distributed.elastic.rendezvous import dynamic_rendezvous
skew, real = float(sys.argv[1]), time.time
time.time = lambda: real() + skew
class Skewed(datetime.datetime):
    now = staticmethod(lambda zone: datetime.datetime.fromtimestamp(time.time(), zone))
dynamic_rendezvous.datetime = Skewed
from elasticboard.cli import main
main(["run", *sys.argv[2:]])
"""


@pytest.fixture
def network(no_leaks):
    need_root("nft")
    network = Network()
    yield network
    network.close()


class Exported:
    """Reads, from outside the namespaces, a log that only they can reach."""

    def __init__(self, host, source):
        self._command = [*host.within, sys.executable, "-m", "elasticboard", "export", source, "-o"]
        self._folders = (f"exports/{number}" for number in itertools.count())

    def refresh(self):
        def exported():
            time.sleep(0.5)
            folder = next(self._folders)
            return not subprocess.run([*self._command, folder], capture_output=True).returncode and folder

        return Feed.open(wait_for(exported, "an export")).refresh()


def saves_on_disk():
    return len(list(Path().glob("step-*.pt")))


def logs_further_saves(feed):
    """The job, once its log has the saves of some seconds from now."""
    wanted = saves_on_disk() + 6
    wait_for(lambda: saves_on_disk() >= wanted, "further saves")

    def caught_up():
        job = feed.refresh().job
        return len(job.all(ev.CheckpointBegan)) >= wanted and job

    return wait_for(caught_up, f"{wanted} saves in the log")


@pytest.mark.timeout(400)
def test_a_dead_member_an_outage_and_a_partition(network, start_etcd, site):
    cluster = start_etcd(3, host=network.address, within=network.switch.within)
    source = f"etcd://{cluster.endpoints}/jobs"
    flags = "--nnodes=2:3", "--rdzv-backend=etcd3", f"--rdzv-endpoint={cluster.endpoints}"
    for host in map(network.add, ("ann", "bob", "cat")):
        site.start(
            *(*flags, "--rdzv-conf=last_call_timeout=30", f"--local-addr={host.address}", WORKER, "reduce"),
            launcher=(*host.within, *ELASTICBOARD),
            env={"GLOO_SOCKET_IFNAME": "eth0", "ELASTICBOARD_LOG": source},
        )
    feed = Exported(network.switch, source)
    first = runs(feed, 3)
    assert sorted(first.members) == ["ann", "bob", "cat"]

    cluster.kill(0)  # the one that all are talking to
    logs_further_saves(feed)
    cluster.kill()
    before = saves_on_disk()
    time.sleep(OUTAGE)
    after = saves_on_disk()
    cluster.start()
    assert after > before + 2
    job = logs_further_saves(feed)
    saves = [Path(save.path).name for save in job.all(ev.CheckpointBegan)]
    assert saves == [f"step-{10 * count}.pt" for count in range(1, len(saves) + 1)]
    assert (job.round_number, job.dropped) == (first.number, 0)

    network.cut_off(victim := network.hosts[0])
    second = runs(feed, 2, first.number)
    assert (finds(feed, "node_lost").nodes, victim.name in second.members) == ([victim.name], False)
    network.heal()
    runs(feed, 3, second.number)
    (site.folder / "stop").touch()
    assert site.exit_codes() == [0, 0, 0]
    moment = feed.refresh()
    errors = [(item.kind, item.nodes) for item in moment.findings if item.severity == "error"]
    assert (moment.state, moment.job.restarts, errors) == ("succeeded", 0, [("node_lost", [victim.name])])


def test_clocks_five_minutes_apart_change_no_verdict_and_no_order(site):
    store = rendezvous_store()
    flags = c10d(store.port, "2:3", "is_host=0")
    for name, skew in (("slow", -300), ("right", 0), ("fast", 300)):
        script = SCENARIOS["nan_skip"].path
        site.start(*flags, f"--board-node={name}", script, launcher=(sys.executable, "-c", SKEWED, str(skew)))
    trains(site.feed, 3)
    assert finds(site.feed, "collective_mismatch").culprits == [1]
    moment = site.moment
    assert (moment.state, set(moment.job.node_states(moment.now).values())) == ("hung", {"active"})
    verdict, *rest = (item for item in moment.findings if item.active)
    assert (verdict.kind, [item.kind for item in rest]) == ("collective_mismatch", ["clock_skew"])
    assert "10 min" in rest[0].summary
    kinds = (ev.NodeStarted, ev.TrainingBegan, ev.RoundEnded)
    site.feed.run("stop", origin="test")
    assert site.exit_codes() == [1, 1, 1]
    last = site.moment.job.round_number
    printed = [
        type(event) for event in site.moment.job.events if type(event) in kinds and event.round in (0, last)
    ]
    assert printed == [kind for kind in kinds for _ in range(3)]
