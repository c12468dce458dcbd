"""The hang view and the report show the evidence that the verdict rests on."""

import re
from pathlib import Path

import pytest

from benchmarks.simulated_dumps import FAULTS, faulty_job, write
from elasticboard import events as ev
from elasticboard.events.text import format_ranks
from elasticboard.reading.feed import Feed
from elasticboard.views.alignment import alignments
from elasticboard.views.report import report
from tests.board.builder import Story, frame
from tests.board.reading import markup, text, words
from tests.importers.reading import SHARED


def aligned(story):
    job = story.moment(9).job
    return alignments(job, job.round)[0]


def cited_rows(shown):
    """The group, and the words of each row that is marked as the verdict's."""
    tables = re.findall(r"<h3>([^<]*)<small>.*?(<table.*?</table>)", shown)
    rows = (
        (name, row) for name, table in tables for row in re.findall(r'<tr class="differs">.*?</tr>', table)
    )
    return [(name, words(row)) for name, row in rows if "in the verdict" in row]


def signed_as_culprits(shown):
    return [words(who) for who in re.findall(r'class="place fault".*?<b>(.*?)</b>', shown)]


def test_the_first_difference_is_where_operations_part():
    found = aligned(Story().meet(2).deadlock(9, culprit=1))
    assert (found.difference, [side.ranks for side in found.sides]) == (53, [[1], [0, 2]])


@pytest.mark.parametrize(("reason", "difference"), [("stall", 8), ("request", None)])
def test_a_rank_that_is_behind_differs_only_when_the_job_stands_still(reason, difference):
    story = Story(nodes=2).meet(2).snapshot(9, 0, frame(3, ""), [(7, "all_reduce")], reason)
    story.snapshot(9, 1, frame(3, ""), [(7, "all_reduce"), (8, "all_reduce")], reason)
    assert aligned(story).difference == difference


@pytest.mark.parametrize(
    ("op", "odd_size", "differs"),
    [
        ("all_reduce", (5,), True),
        ("all_gather", (5,), True),
        ("_all_gather_base", (5,), True),
        ("_reduce_scatter_base", (5,), True),
        ("all_reduce", (2, 2), False),
        ("all_to_all", (5,), False),
        ("gather", (5,), False),
    ],
)
def test_sizes_are_marked_where_diagnosis_takes_them_for_a_mismatch(op, odd_size, differs):
    story = Story().meet(2)
    for rank, size in enumerate([(4,), odd_size, (4,)]):
        call = ev.Collective("gloo", "0", 1, op, (size,), ("Float",), True)
        story.add(9, f"node-{rank}", ev.Snapshot(rank, "stall", collectives=(call,)))
    found = aligned(story)
    expected = (1, [[1], [0, 2]]) if differs else (None, [[0, 1, 2]])
    assert (found.difference, [side.ranks for side in found.sides]) == expected


def test_with_two_ranks_the_hang_view_shows_both_sides():
    story = Story(nodes=2).meet(2).pulse(8, 50).deadlock(12, culprit=1)
    shown = text(story.moment(12), "hang")
    assert re.search(r"rank 0 node-0 at train.py:21 waits .*?rank 1 node-1 at train.py:26", shown)
    assert re.search(r"rank 1 node-1 at train.py:26 waits .*?rank 0 node-0 at train.py:21", shown)


def test_a_crashed_ranks_stack_is_where_it_raised():
    story = Story(nodes=1).meet(2).add(9, "node-0", ev.Snapshot(0, "crash"))
    story.add(9, "node-0", ev.WorkerRaised(0, ev.Error("KeyError", frames=(frame(4, "row[name]"),))))
    assert "train.py:4 4 row[name]" in text(story.moment(9), "hang")


@pytest.fixture
def cured():
    """A deadlock and a restart, after which the workers were slow enough to leave their stacks."""
    story = Story().meet(2).pulse(8, 50).deadlock(12, culprit=1)
    for node in story.members:
        story.add(14, node, ev.RoundEnded("hang", "restart"))
    story.meet(15)
    for rank in range(3):
        stacks = (ev.Stack((frame(1, "import torch"),)),)
        story.add(17, f"node-{rank}", ev.Snapshot(rank, "stall", stacks=stacks))
    return story.pulse(25, 30)


def test_after_a_recovery_the_deadlock_is_shown_and_not_the_start_up(cured):
    moment = cured.moment(25)
    for shown in (markup(moment, "hang"), report(moment)):
        assert [row[:2] for _, row in cited_rows(shown)] == ["53"]
        assert signed_as_culprits(shown.partition('data-key="stacks"')[2]) == ["rank 1"]
        assert "import torch" not in shown
    assert "import torch" in text(moment, "hang", round=2)


def test_requested_stacks_come_before_a_past_deadlock_and_the_report_has_both(cured):
    moment = cured.snapshot(26, 0, frame(30, "evaluate()"), [(9, "all_reduce")], "request").moment(26)
    assert "evaluate()" in text(moment, "hang")
    assert re.search(r"This is evidence from version 1.*evaluate\(\)", report(moment))


def test_a_new_deadlock_comes_before_a_past_one(cured):
    assert signed_as_culprits(markup(cured.deadlock(27, culprit=2).moment(27), "hang")) == ["rank 2"]


def check_dumps(folder, culprits):
    """Gives the rows that are marked."""
    moment = Feed.open(folder).refresh()
    shown, cited = markup(moment, "hang"), moment.findings[0].groups
    rows = cited_rows(shown)
    assert [row.split()[0] for _, row in rows] == [str(position) for position in cited.values()]
    assert signed_as_culprits(shown) == [format_ranks(culprits)]
    assert format_ranks(culprits[:1]) in words(shown.partition('data-key="collectives"')[0]).replace(
        "ranks", "rank"
    )
    groups = {item.group for item in alignments(moment.job, moment.job.round)}
    assert set(re.findall(r'<option value="(\w+)"', shown)) == groups
    for group in groups - {"0"}:
        assert re.findall("<h3>([^<]*)<small>", markup(moment, "hang", group=group)) == [f"Group {group}"]
    return rows


@pytest.mark.parametrize("fault", FAULTS)
def test_on_simulated_dumps_the_cited_collective_and_only_the_culprit_are_marked(fault):
    job, rank = faulty_job(1, fault)
    assert check_dumps(write(job.dumps(), Path("dumps")), [rank])


@pytest.mark.skipif(not (SHARED / "nccl-dumps").is_dir(), reason="the real dumps are not here")
@pytest.mark.parametrize(
    ("name", "culprits", "groups", "row"),
    [
        ("gpu_error_1st", [12, 14], ["Group 41", "Group 42"], "42806 .* _all_gather_base .*pending finished"),
        ("lock_gil_1st", [9, 14], ["Group 72"], "45265 .* not reached all_to_all .*pending"),
    ],
)
def test_on_real_dumps_too(name, culprits, groups, row):
    rows = check_dumps(SHARED / "nccl-dumps" / name, culprits)
    assert [group for group, _ in rows] == groups
    assert all(re.fullmatch(row, shown) for _, shown in rows)
