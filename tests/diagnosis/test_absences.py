import pytest

from elasticboard import events as ev
from tests.stories import Story, library, line, lines_of


def two_wait(idle=3.0, **config):
    return Story(3, **config).blocked([0, 2], "all_reduce", 9, idle=idle)


@pytest.mark.parametrize(
    ("frames", "fields", "says"),
    [
        ([library("/env/site-packages/torch/utils/data/dataloader.py"), line(7)], {}, "DataLoader"),
        ([line(7, "with cache_lock:")], {}, "lock"),
        ([library("/usr/lib/python3.11/threading.py", "wait"), line(7, "done.wait()")], {}, "lock"),
        ([line(7, "data = file.read()")], {}, "I/O"),
        ([library("/usr/lib/python3.11/subprocess.py"), line(7)], {}, "child process"),
        ([library("/usr/lib/python3.11/pdb.py"), line(7)], {}, "debugger"),
        ([line(7, "answer = input('?')")], {}, "keyboard"),
        ([line(7)], {"silent": 2.0, "via": "signal"}, "holds the GIL"),
        ([line(7)], {"silent": 2.0, "via": "py-spy", "process": "stopped"}, "is stopped"),
        ([line(7)], {"process": "disk-sleep"}, "D state"),
        ([line(7)], {"error": ev.Error("KeyError", "'x'", (line(7),))}, "KeyError"),
        ([line(7)], {"cpu": 1.0}, "is computing"),
    ],
)
def test_says_what_the_missing_rank_does_instead(frames, fields, says):
    story = two_wait().snapshot([1], frames, **fields)
    finding = story.verdict
    assert (finding.severity, finding.culprits, finding.waiting, story.state) == (
        "warning",
        [1],
        [0, 2],
        "stalled",
    )
    assert (lines_of(finding, 1)[0], says in str(finding)) == (7, True)


def test_waits_are_followed_back_through_groups():
    story = Story(3, groups={"1": [1, 2]}).blocked([0], "barrier", 4).blocked([1], "all_reduce", 2, "1")
    finding = story.snapshot([2], [line(7)]).verdict
    assert (finding.culprits, finding.waiting) == ([2], [0, 1])


def test_a_rank_with_no_evidence_is_never_named():
    assert two_wait().is_quiet
    finding = two_wait(idle=40).verdict
    assert (finding.culprits, "no evidence from rank 1" in str(finding)) == ([], True)


def test_a_rank_that_has_exited_is_a_proven_error():
    finding = two_wait().add(1, ev.WorkerExited(1, 1, code=0, frames=(line(28),))).verdict
    assert (finding.kind, finding.severity, finding.culprits, lines_of(finding, 1)) == (
        "rank_exited",
        "error",
        [1],
        [28],
    )


def test_when_all_have_arrived_the_transport_is_blamed():
    finding = Story(3).blocked([0, 1, 2], "all_reduce", 9, idle=6).verdict
    assert (finding.kind, finding.severity, finding.culprits) == ("transport_stall", "warning", [])


def test_a_save_is_an_expected_wait_and_exempt_from_the_time_out():
    story = two_wait(idle=60, hang_timeout=20).checkpoint(1, "save", "/c.pt", outcome=None)
    assert [item.severity for item in story.snapshot([1], [line(40)], idle=60, still=1).findings] == ["info"]
    assert story.snapshot([1], [line(40)], idle=60).verdict.severity == "warning"


@pytest.mark.parametrize(
    ("frames", "still", "kind"),
    [
        ([line(7)], 30, "hang_timeout"),
        ([line(7)], 2, "missing_rank"),
        ([library("/lib/pdb.py"), line(7)], 30, "missing_rank"),
    ],
)
def test_the_time_out_needs_a_rank_without_any_sign_of_life(frames, still, kind):
    finding = two_wait(idle=30, hang_timeout=20).snapshot([1], frames, idle=30, still=still).verdict
    assert (finding.kind, finding.severity == "error", "by policy" in str(finding)) == (
        kind,
        *[kind == "hang_timeout"] * 2,
    )


def test_retrying_a_load_is_no_expected_wait():
    story = two_wait().checkpoint(1, "load", "/c.pt", "failed").snapshot([1], [line(7, "time.sleep(1)")])
    assert (story.verdict.severity, story.verdict.culprits) == ("warning", [1])


def test_a_long_evaluation_on_every_rank_is_nothing():
    assert Story(2).snapshot([0, 1], [line(7)], idle=900, still=0.5).findings == []


def test_ranks_that_all_stand_still_are_shown_without_a_culprit():
    finding = Story(2).snapshot([0, 1], [line(7, "lock.acquire()")], idle=40).verdict
    assert (finding.kind, finding.severity, finding.culprits) == ("no_progress", "warning", [])


def test_a_recurring_harmless_wait_is_one_resolved_finding():
    story = Story(3)
    for step in range(60, 65):
        story.blocked([0, 2], "barrier", step).snapshot([1], [line(step)])
        [finding] = [item for item in story.findings if item.active]
        story.add(0, ev.FindingRaised(finding)).trains(step).add(0, ev.FindingCleared(finding.key, 4.0))
    assert (story.verdict.count, story.verdict.active, story.state) == (5, False, "running")


def test_the_straggler_is_the_rank_that_never_waits():
    story = Story(3).pulse([0, 1], step=60, step_time=0.5, waiting=0.9)
    finding = story.pulse([2], step=60, step_time=0.5, waiting=0.0, busy_at=line(12)).verdict
    assert (finding.kind, finding.culprits, lines_of(finding, 2)) == ("straggler", [2], [12])
    assert "450 ms of each 500 ms" in finding.summary


def test_ranks_that_all_wait_a_lot_have_no_straggler():
    assert Story(3).pulse([0, 1, 2], step=60, step_time=0.5, waiting=0.8).is_quiet


def test_steps_without_collectives_are_only_a_warning():
    finding = Story(2).pulse([0, 1], step=90, issued=130, unsynced=50, step_time=0.1).verdict
    assert (finding.kind, finding.severity, finding.culprits) == ("no_gradient_sync", "warning", [])
