"""A job whose rank 1 crashed in the first round, with its stored output."""

from unittest import mock

from elasticboard import events as ev
from tests.board.builder import START, Story
from tests.output.stored import Printer

TRACEBACK = """Traceback (most recent call last):
    step(batch)  # only in the output
ValueError: <b>bad</b> batch
"""


def crashed_and_restarted(log, job):
    """Writes the job, and returns its folder."""
    story = Story(nodes=2, nproc=1).meet(2).pulse(5, 10)
    story.add(8, "node-1", ev.WorkerRaised(1, ev.Error("ValueError", "<b>bad</b> batch")))
    story.add(8.1, "node-1", ev.WorkerExited(1, 101, 1))
    for node in ("node-0", "node-1"):
        story.add(9, node, ev.RoundEnded("worker_failed", "restart", "rank 1 on node-1 raised ValueError"))
    story.meet(10).pulse(15, 10).write(log, job)
    with mock.patch("agent_plugin.output.transcript.time") as clock:
        for round, seconds in ((1, 2.5), (2, 11)):
            clock.time.return_value = START + seconds
            ranks = [Printer(log / job, round, rank).write(f"hello from {rank}\n") for rank in (0, 1)]
            if round == 1:
                clock.time.return_value = START + 8
                ranks[1].count(0, 1_000).write(TRACEBACK, b"e")
    return log / job
