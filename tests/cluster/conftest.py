from pathlib import Path

from tests.real.conftest import site, trains  # noqa: F401
from tests.waiting import wait_for

WORKER = Path(__file__).with_name("worker.py")


def runs(feed, world_size, after=0):
    """The first round later than `after` that has this size, once each rank of WORKER runs in its place."""

    def places():
        round = trains(feed, world_size, after, steps=0)
        lines = Path("running").read_text().splitlines() if Path("running").exists() else []
        noted = {int(pid): rest for pid, *rest in map(str.split, lines)}
        found = [noted.get(worker.pid) for _, worker in sorted(round.workers.items())]
        return len(found) == world_size and all(found) and (round, found)

    round, found = wait_for(places, f"{world_size} workers after version {after}")
    master = found[0][2:]
    assert found == [[str(rank), str(world_size), *master] for rank in range(world_size)]
    return round
