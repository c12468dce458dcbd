"""The finding of memory that grows, and the others that it becomes a part of."""

from msgspec.structs import replace

from elasticboard import events as ev
from tests.stories import Story, line, lines_of

MIB = 2**20
LEAK = ev.MemoryGrowing(
    0,
    "rank",
    3 * MIB,
    50 * MIB,
    300 * MIB,
    100,
    6.0,
    free=30_000 * MIB,
    limit=2**36,
    holder="kept",
    where=line(28),
)


def leaks(story, *ranks, **fields):
    for rank in ranks:
        story.add(rank, replace(LEAK, rank=rank, **fields))
    return story


def trains_on(story):
    return story.later(3).pulse(story.ranks, step=90)


def test_the_finding_has_the_rank_the_rate_the_line_and_the_time_left():
    story = leaks(Story(3).trains(), 1)
    assert story.is_quiet  # the other nodes may be about to find theirs
    finding = trains_on(story).verdict
    assert (finding.kind, finding.culprits, finding.blames) == ("memory_growing", [1], "code")
    assert finding.summary == (
        "The memory of rank 1 grows by 3.0 MiB a step (train.py:28), "
        "and at this rate runs out in about 10 min."
    )
    assert "about 5 min" in story.later(300).pulse(story.ranks, step=900).verdict.summary


def test_nobody_is_singled_out_where_all_leak():
    finding = leaks(Story(3).trains(), 0, 1, 2, keeps_graphs=True).verdict
    assert (finding.culprits, lines_of(finding, 2)) == ([], [28])
    assert "every rank" in finding.summary and ".detach()" in finding.advice


def test_the_ranks_of_a_node_use_its_memory_up_together():
    story = Story(1).trains().add(0, LEAK).add(0, replace(LEAK, rank=1))
    assert "about 5 min" in story.verdict.summary


def test_growth_that_has_stopped_is_resolved():
    finding = leaks(trains_on(leaks(Story(3).trains(), 1)), 1, over=True).verdict
    assert not finding.active and "levelled off" in finding.summary


def test_the_nodes_own_warning_gets_the_rank_and_the_line():
    story = trains_on(leaks(Story(3).trains(), 1))
    finding = story.add(1, ev.HealthNotice("memory", "", "memory is at 60 GiB", urgent=True)).verdict
    assert (finding.kind, finding.culprits, lines_of(finding, 1)) == ("memory_running_out", [1], [28])
    assert finding.evidence[0] == "On node-1, memory is at 60 GiB."


def test_the_kill_that_follows_is_the_same_finding():
    story = trains_on(leaks(Story(3).trains(), 1))
    story.add(1, ev.HealthNotice("memory", "", "memory is at 60 GiB", urgent=True))
    story.add(1, ev.WorkerExited(1, 1, signal="SIGKILL", oom_kills=1)).lose_connection([0, 2]).ends()
    assert (story.verdict.kind, lines_of(story.verdict, 1)) == ("out_of_memory", [28])
    assert "grows by 3.0 MiB a step" in story.verdict.evidence[0]


def test_a_kill_on_another_node_is_another_matter():
    story = trains_on(leaks(Story(3).trains(), 1))
    story.add(2, ev.WorkerExited(2, 1, signal="SIGKILL")).lose_connection([0, 1]).ends()
    assert [finding.kind for finding in story.findings] == ["worker_killed", "memory_growing"]
