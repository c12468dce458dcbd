from elasticboard import events as ev
from elasticboard.state.timeline import lanes, markers, step_rates, world_sizes
from tests.board.builder import START, Story, recovered


def spans(segments):
    return [(item.phase, item.start - START, item.end - START) for item in segments]


def lane(story, at, node, findings=()):
    moment = story.moment(at)
    return lanes(moment.job, moment.now, [node], findings)[0]


def test_a_survivor_goes_through_every_phase_again():
    assert spans(lane(recovered(), 30, "node-1").segments) == [
        ("rendezvous", 0, 2),
        ("startup", 2, 5),
        ("training", 5, 14),
        ("down", 14, 15),
        ("rendezvous", 15, 17),
        ("startup", 17, 20),
        ("training", 20, 30),
    ]


def test_a_killed_node_is_down_until_it_is_started_again():
    story = recovered().boot(30, "node-0").pulse(32, 120)
    found = lane(story, 32, "node-0")
    assert spans(found.segments)[2:] == [("training", 5, 13), ("down", 13, 30), ("rendezvous", 30, 32)]
    assert spans(found.overlays) == [("save", 10, 10.5)]


def test_a_stall_lasts_from_the_first_wait_until_it_ends():
    story = Story().meet(2).pulse(10, 50).deadlock(12, culprit=1).pulse(20, 50)
    assert spans(lane(story, 20, "node-2").overlays) == [("stall", 10, 20)]
    story.add(21, "node-0", ev.StallEnded("0", "all_reduce", 53, 11)).pulse(25, 90)
    assert spans(lane(story, 25, "node-2").overlays) == [("stall", 10, 21)]


def test_a_wait_with_no_pending_collective_is_a_stall_too():
    finding = ev.Finding(kind="x", severity="error", summary="", round=1, time=START + 8, blocking=True)
    assert spans(lane(Story().meet(2).pulse(12, 5), 12, "node-0", [finding]).overlays) == [("stall", 8, 12)]


def test_the_axis_ends_where_a_silent_job_was_last_heard():
    assert spans(lane(Story().meet(2).pulse(10, 50), 9000, "node-0").segments)[-1] == ("training", 5, 10)


def test_faults_and_commands_are_marked():
    story = recovered().add(30, "", ev.CommandResult(ev.Command("c", "scale", 0, 2, count=3), True))
    found = [(item.kind, item.time - START, item.node) for item in markers(story.moment(30).job)]
    assert found == [("fault", 13, "node-0"), ("command", 30, "")]


def test_world_size_and_step_rate_have_a_gap_between_rounds():
    job = recovered().moment(30).job
    sizes = [(item.start - START, item.end - START, item.value) for item in world_sizes(job, START + 30)]
    assert sizes == [(2, 14, 3), (17, 30, 2)]
    rates = [(item.start - START, round(item.value)) for item in step_rates(job, START, START + 30)]
    assert rates == [(5, 10), (10, 10), (20, 10), (25, 10)]


def test_a_long_history_is_thinned_to_what_can_be_drawn():
    story = Story(nodes=1).meet(2)
    for second in range(6, 5000):
        story.pulse(second, 7 * (second - 5) + 1)
    levels = step_rates(story.moment(5000).job, START, START + 5000, most=100)
    assert 90 < len(levels) <= 100
    assert {item.value for item in levels} == {7}
