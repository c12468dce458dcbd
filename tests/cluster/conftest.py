from pathlib import Path

import psutil

from tests.real.conftest import site, trains  # noqa: F401
from tests.waiting import wait_for

WORKER = Path(__file__).with_name("worker.py")


def live_places(world_size):
    """By pid, what the live workers of this world size have noted: rank, size and the master's address."""
    lines = Path("running").read_text().splitlines() if Path("running").exists() else []
    places = {int(pid): place for pid, *place in map(str.split, lines)}
    return {
        pid: place for pid, place in places.items() if place[1] == str(world_size) and psutil.pid_exists(pid)
    }


def runs(feed, world_size, after=0):
    """The first round later than `after` that has this size, once each rank of WORKER runs in its place."""

    def all_in_place():
        places = live_places(world_size)
        if len(places) < world_size:  # the log is asked last, since reading it may start a process
            return None
        round = trains(feed, world_size, after, steps=0)
        found = [places.get(worker.pid) for _, worker in sorted(round.workers.items())]
        return len(found) == world_size and all(found) and (round, found)

    round, found = wait_for(all_in_place, f"{world_size} workers after version {after}")
    master = found[0][2:]
    assert found == [[str(rank), str(world_size), *master] for rank in range(world_size)]
    return round
