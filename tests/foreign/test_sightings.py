"""Verdicts from stacks alone."""

from elasticboard import events as ev
from elasticboard.events.evidence import GPU_WAIT
from tests.stories import C10D, Story, library, line, lines_of


class Attached(Story):
    def __init__(self, ranks=3):
        super().__init__(ranks, mode="attach")

    def inside(self, ranks, op, at=20, guard="", idle=3.0, **call):
        frames = [library(C10D, op), line(at, guard=guard)]
        return self.snapshot(ranks, frames, step=0, idle=idle, via="py-spy", inside=ev.Call(op, **call))

    def at(self, ranks, *frames, idle=3.0, **fields):
        return self.snapshot(ranks, frames, step=0, idle=idle, via="py-spy", **fields)


def test_the_rank_that_is_in_no_communication_is_named_but_nothing_is_proven():
    verdict = Attached().inside([0, 2], "barrier").at([1], line(7, "time.sleep(9)")).verdict
    assert (verdict.severity, verdict.culprits, verdict.waiting, lines_of(verdict, 1)) == (
        "warning",
        [1],
        [0, 2],
        [7],
    )
    assert "stacks only" in verdict.evidence[-1]


def test_a_short_wait_a_save_and_a_job_in_which_nobody_waits_are_no_trouble():
    assert Attached().inside([0, 2], "barrier", idle=1.5).at([1], line(7)).is_quiet
    saving = library("/env/site-packages/torch/serialization.py", "save")
    assert Attached().inside([0, 2], "barrier", idle=400).at([1], saving, line(7), idle=400, still=0).is_quiet
    assert Attached().at([0, 1, 2], line(7), idle=400, still=0).is_quiet


def test_the_outvoted_side_is_named_without_counts_that_nobody_took():
    backward = [library("/env/site-packages/torch/_tensor.py", "backward"), line(20)]
    story = Attached().at([0, 2], *backward, inside=ev.Call("backward")).inside([1], "barrier", at=26)
    assert (story.verdict.kind, story.verdict.culprits) == ("collective_mismatch", [1])
    assert "passes" not in str(story.verdict)


def test_a_tie_or_a_third_side_is_decided_only_by_a_branch_on_the_rank():
    assert Attached(2).inside([0], "all_reduce").inside([1], "barrier", at=26).verdict.culprits == []
    for guard, culprits in (("", []), ("rank == 3", [3])):
        story = Attached(4).inside([0, 1], "barrier").inside([2], "backward", at=9)
        assert story.inside([3], "broadcast", at=12, guard=guard).verdict.culprits == culprits


def test_nobody_is_named_for_equal_stacks_a_transfer_a_wait_for_the_gpu_or_one_barrier_from_two_lines():
    assert (Attached().inside([0, 1, 2], "all_reduce").verdict.culprits) == []
    for op in ("recv", GPU_WAIT, "barrier"):
        assert Attached().inside([0, 1], "barrier").inside([2], op, at=9).verdict.culprits == []


def test_a_send_that_has_its_receive_is_no_cycle():
    assert Attached(2).inside([0], "send", peer=1).inside([1], "send", peer=0).verdict.kind == "wait_cycle"
    assert Attached(2).inside([0], "send", peer=1).inside([1], "recv", peer=0).verdict.kind != "wait_cycle"


def test_one_hosts_part_names_nobody_and_asks_for_the_other_hosts():
    verdict = Attached(8).inside([0, 1], "barrier", idle=400).inside([2], "backward", at=9, idle=400).verdict
    assert (verdict.severity, verdict.culprits) == ("warning", [])
    assert "no stacks from ranks 3-7" in str(verdict) and "on the other hosts" in verdict.advice


def test_a_rank_whose_process_is_gone_is_named():
    story = Attached(2).inside([0], "all_reduce").add(0, ev.RoundStarted(0, 1, 2, (0, 1)))
    assert (story.verdict.culprits, "has no process" in story.verdict.summary) == ([1], True)


def test_the_time_out_is_an_error_by_policy_but_never_at_a_prompt():
    waiting = Attached().inside([0, 2], "barrier", idle=400)
    assert waiting.at([1], line(7), idle=400).verdict.kind == "hang_timeout"
    assert (
        waiting.at([1], library("/usr/lib/python3.11/pdb.py"), line(7), idle=400).verdict.severity
        == "warning"
    )


def test_detaching_keeps_the_verdict_and_does_not_call_the_job_stopped():
    story = Attached(2).inside([0], "barrier").at([1], line(7))
    story.add(0, ev.NodeExited("left")).later(500).add(1, ev.NodeExited("left"))
    assert (story.state, story.verdict.culprits, story.verdict.active) == ("stalled", [1], True)
