import textwrap

import pytest

from benchmarks.nodes import ELASTICBOARD, Node
from elasticboard.log import LogError
from elasticboard.reading.feed import Feed
from elasticboard.reading.output import OutputCursor
from tests.waiting import wait_for


class Site:
    """Agents that a test starts, and the log that they write."""

    def __init__(self, folder):
        self.folder = folder
        self.nodes = []
        self._feed = None

    def script(self, text, name="script.py"):
        (self.folder / name).write_text(textwrap.dedent(text), encoding="utf-8")
        return name

    def start(self, *args, launcher=ELASTICBOARD, **options):
        self.nodes.append(Node([*launcher, *args], self.folder / f"node-{len(self.nodes)}.out", **options))
        return self.nodes[-1]

    @property
    def feed(self):
        def opened():
            try:
                return Feed.open()
            except LogError:
                return None

        self._feed = self._feed or wait_for(opened, "a job in the log")
        return self._feed

    @property
    def moment(self):
        return self.feed.refresh()

    def stored(self, rank=None, round=None):
        """The lines that the log has of the workers' output."""
        moment = self.moment
        return list(OutputCursor(moment.output.folder, rank, round, None).read(moment.job))

    def exit_codes(self, *nodes):
        return [node.agent.wait(120) for node in nodes or self.nodes]

    def told(self, text):
        """How often the agents printed this, all together."""
        return sum(node.output.count(text) for node in self.nodes)


@pytest.fixture
def site(tmp_path, no_leaks, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    site = Site(tmp_path)
    yield site
    for node in site.nodes:
        print(node.output[-4000:])  # pytest shows it if the test has failed
        node.kill()


def trains(feed, world_size, after=0, steps=1):
    """The first round later than `after` that has this size and has made so many steps."""

    def found():
        round = feed.refresh().job.round
        return (
            round
            and round.number > after
            and round.world_size == world_size
            and round.steps >= steps
            and round
        )

    return wait_for(found, f"training with world size {world_size} after version {after}")


def finds(feed, kind):
    def found():
        return next(
            (item for item in feed.refresh().findings if item.kind == kind and item.severity != "info"), None
        )

    return wait_for(found, f"a finding of kind {kind}")
