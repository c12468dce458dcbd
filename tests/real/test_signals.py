"""SIGSTOP and SIGTERM to agents must cost no more than they do under torchrun."""

import signal
import sys
import time

import psutil
import pytest

from agent_plugin.supervision.stopping import BLOCKED_GRACE
from benchmarks.nodes import free_port
from elasticboard import events as ev
from tests.real.test_incidents import IDLER, QUICK, SILENCE, c10d, static
from tests.waiting import wait_for

SPARED = "but its workers go on"


def start_pair(site, backend, *args):
    """Starts a job of fixed size. Gives the node that hosts the rendezvous, and the other."""
    port = free_port()
    for rank, name in enumerate(("host", "guest")):
        if backend == "static":
            flags = *static(port, rank), f"--rdzv-conf={QUICK}"
        else:
            flags = c10d(port, 2, f"is_host={int(rank == 0)},{QUICK}")
        site.start(*flags, f"--board-node={name}", *args)
    return site.nodes


def workers_of(site, number=1):
    """The workers of that round by node, once both run."""

    def found():
        round = site.moment.job.round
        return round and round.number == number and len(round.workers) == 2 and round.workers

    return {worker.node: worker for worker in wait_for(found, f"the workers of version {number}").values()}


@pytest.mark.parametrize("backend", ["static", "c10d"])
def test_a_job_outlasts_its_suspension_and_a_stop_of_either_agent(site, backend):
    host, guest = start_pair(site, backend, IDLER)  # it makes no collective, like a very slow step
    workers = workers_of(site)

    for node in (host, guest):
        node.send_all(signal.SIGSTOP)
    time.sleep(SILENCE + 1)  # the suspension itself
    for node in (guest, host):
        node.send_all(signal.SIGCONT)

    guest.agent.send_signal(signal.SIGSTOP)
    wait_for(lambda: SPARED in host.output, "the host to spare the guest")
    guest.agent.send_signal(signal.SIGCONT)

    host.agent.send_signal(signal.SIGSTOP)
    (site.folder / "stop").touch()
    wait_for(lambda: SPARED in guest.output, "the guest to spare the host")
    assert psutil.Process(workers["host"].pid).status() == psutil.STATUS_ZOMBIE
    host.agent.send_signal(signal.SIGCONT)

    assert site.exit_codes() == [0, 0]
    moment = site.moment
    assert (moment.state, moment.job.round_number, moment.job.all(ev.NodeLost)) == ("succeeded", 1, [])


def test_a_worker_that_fails_while_an_agent_is_stopped_is_the_cause(site):
    host, guest = start_pair(site, "static", "--max-restarts=2", IDLER)
    workers_of(site)
    guest.agent.send_signal(signal.SIGSTOP)
    wait_for(lambda: SPARED in host.output, "the host to spare the guest")
    (site.folder / "fail-0").touch()
    wait_for(lambda: site.moment.job.round.ending, "the first round to end")
    guest.agent.send_signal(signal.SIGCONT)

    workers_of(site, 2)
    host.agent.send_signal(signal.SIGSTOP)  # also the round's leader, which answers commands
    assert site.feed.run("stacks", origin="test").node == "guest"
    wait_for(lambda: SPARED in guest.output, "the guest to spare the host")
    (site.folder / "fail-1").touch()
    wait_for(lambda: site.moment.job.round.ending, "the second round to end")
    host.agent.send_signal(signal.SIGCONT)

    workers_of(site, 3)
    host.agent.send_signal(signal.SIGSTOP)
    (site.folder / "fail-1").touch()
    assert site.exit_codes(guest) == [1]  # with the budget spent
    host.agent.send_signal(signal.SIGCONT)
    assert site.exit_codes(host) == [1]

    endings = [(round.ending.reason, *round.ending.gone) for round in site.moment.job.rounds]
    assert endings == [("worker_failed", "guest"), ("worker_failed", "host"), ("worker_failed", "host")]
    assert {item.kind for item in site.moment.findings} == {"worker_exception"}


SAVES_ON_SIGTERM = """
    import os, signal, sys, time
    rank, signals = os.environ["RANK"], []
    def ask_for_a_save(*_):
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        signals.append(1)
    signal.signal(signal.SIGTERM, ask_for_a_save)
    open(f"ready-{rank}", "w").close()
    while not signals:
        assert not os.path.exists(f"fail-{rank}")
        time.sleep(0.02)
    open(f"saving-{rank}", "w").close()
    while not os.path.exists("go"):
        time.sleep(0.02)
    time.sleep(float(sys.argv[1]))
    open(f"saved-{rank}", "w").close()
"""


def count(site, stage):
    return len(list(site.folder.glob(f"{stage}-*")))


def test_no_worker_gets_a_second_sigterm(site):
    wrapper = "--no-python", "sh", "-c", f"{sys.executable} {site.script(SAVES_ON_SIGTERM)} 1; exit $?"
    host, guest = start_pair(site, "c10d", *wrapper)
    wait_for(lambda: count(site, "ready") == 2, "both workers")
    guest.agent.terminate()
    wait_for(lambda: count(site, "saving") == 2, "both workers to save")
    host.agent.terminate()  # its first, while it is stopping its worker already
    guest.agent.terminate()  # its second
    (site.folder / "go").touch()
    assert (site.exit_codes(), count(site, "saved")) == ([1, 1], 2)


def test_a_save_on_sigterm_has_its_time_after_a_fault_too(site):
    site.start("--nproc-per-node=2", site.script(SAVES_ON_SIGTERM), BLOCKED_GRACE + 1)
    wait_for(lambda: count(site, "ready") == 2, "both workers")
    for name in ("go", "fail-1"):
        (site.folder / name).touch()
    assert (site.exit_codes(), count(site, "saved")) == ([1], 1)
