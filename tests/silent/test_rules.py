"""The rules for silent faults, on lists of events."""

import pytest
from msgspec.structs import replace

from elasticboard import events as ev
from elasticboard.diagnosis.evidence.build import job_evidence, round_evidence
from elasticboard.diagnosis.evidence.fingerprints import team_series
from elasticboard.state.fingerprints import POSITIONS_KEPT_WIDE, WIDE_JOB
from tests.alerts.test_policy import Listener
from tests.stories import Story, line, lines_of

TEAM = 7
PARTS = ("body.weight", "body.bias", "head.weight")
STRIDE, STEP_TIME = 16, 0.1


class Training(Story):
    """A healthy DDP job, in which each call of `goes_on` gives every rank one more fingerprint."""

    def __init__(self, ranks=3, team=TEAM, **model):
        super().__init__(ranks)
        self.step = 0
        self.add(0, ev.ModelSeen(0, team, PARTS, **{"forward": line(20), "backward": line(22), **model}))
        self.goes_on()

    def goes_on(self, times=1, heard=None, pulse=None, **fields):
        """A field's value is that of all ranks, or a function of the rank."""
        for _ in range(times):
            self.step += STRIDE
            self.later(STRIDE * STEP_TIME)
            for rank in self.ranks if heard is None else heard:
                self.reports(rank, pulse or {}, fields)
        return self

    def reports(self, rank, pulse, fields):
        step = self.step
        healthy = ev.Fingerprint(
            (rank,), step, 0, step, step * STEP_TIME, TEAM, TEAM, weights=step / 1000, parts="abc"
        )
        own = {"rates": (0.01,), "batches": (1000 * step + rank,)}
        own |= {name: value(rank) if callable(value) else value for name, value in fields.items()}
        ranks = (ev.RankPulse(rank, step=step, issued=2 * step, step_time=STEP_TIME, **pulse),)
        return self.add(rank, ev.Pulse(ranks, fingerprints=(replace(healthy, **own),)))

    def logs_verdict(self):
        return self.add(0, ev.FindingRaised(self.verdict))

    def one_batch(self, rank):
        return (self.step,)


def on(ranks, value, otherwise):
    return lambda rank: value if rank in ranks else otherwise


def apart(rank):
    return rank / 100


def spoiled(story, **fields):
    return story.goes_on(**{"parts": "!!!", "finite_at": 16, "bad_loss_from": on([2], 20, 21), **fields})


def test_a_healthy_job_has_no_finding():
    assert Training().goes_on(20).findings == []


def test_a_nan_is_blamed_on_the_rank_that_had_it_first():
    story = Training().checkpoint(0, "save", "/c/10.pt", step=10).checkpoint(0, "save", "/c/20.pt", step=20)
    finding = spoiled(story).verdict
    assert (finding.kind, finding.culprits, lines_of(finding, 2)) == ("not_finite", [2], [22])
    assert "loss of rank 2 became NaN or infinite in step 20" in finding.summary
    assert finding.evidence[-2:] == [
        "The last checkpoint before that is /c/10.pt (step 10).",
        "Do not resume from the 1 checkpoint saved since.",
    ]


def test_a_fault_keeps_its_time_while_pulses_go_on_after_the_last_step():
    story = spoiled(Training())
    began = story.verdict.time
    story.later(6)
    for rank in story.ranks:
        story.reports(rank, {"idle": 6}, {"parts": "!!!", "finite_at": 16, "bad_loss_from": on([2], 20, 21)})
    assert story.verdict.time == pytest.approx(began, abs=0.01)


def test_a_nan_has_the_time_of_its_measurement_however_long_the_steps_since_were():
    story = Training().later(1).add(2, ev.NonFiniteValue(2, "loss", 20, "nan", ago=0.6))
    measured = story.now - 0.6
    assert spoiled(story.later(300)).verdict.time == pytest.approx(measured, abs=0.01)


def test_a_checkpoint_that_a_spoiled_one_has_replaced_is_not_offered():
    story = (
        Training().checkpoint(0, "save", "/c/last.pt", step=10).checkpoint(0, "save", "/c/last.pt", step=25)
    )
    assert (
        "No checkpoint from before that is left: /c/last.pt is overwritten."
        in spoiled(story).verdict.evidence
    )


def test_a_nan_is_not_blamed_before_every_node_has_been_heard():
    story = spoiled(Training(), heard=[0, 1])
    assert story.findings == []
    assert spoiled(story).verdict.culprits == [2]


@pytest.mark.parametrize(
    "fields",
    [
        {"bad_loss_from": 20},  # all at once
        {"bad_loss_from": on([2], 20, 0)},  # the last stage of a pipeline has the only loss
        {"loss_exploded": True},
        {"bad_loss_from": on([2], 5, 21)},  # the weights were finite long after rank 2's
        {"bad_loss_from": 0},
    ],
)
def test_nobody_is_blamed_for_a_nan_without_evidence(fields):
    finding = spoiled(Training(), **fields).verdict
    assert (finding.kind, finding.culprits) == ("not_finite", [])


def test_a_nan_that_is_skipped_or_rolled_back_and_an_infinity_by_design_are_healthy():
    assert Training().goes_on(bad_loss_from=on([2], 30, 0), pulse={"skipped_in_a_row": 2}).findings == []
    assert spoiled(Training(), bad_loss_from=32).findings == []
    assert Training().goes_on(3, parts="a!c").findings == []


def test_a_loss_that_stays_nan_is_told_although_the_weights_are_finite():
    finding = Training().goes_on(2, bad_loss_from=on([1], 20, 0)).verdict
    assert (finding.kind, finding.culprits) == ("not_finite", [1])


def test_steps_that_the_scaler_skips_for_good_are_one_finding_with_the_rank():
    still = {"still_steps": 60, "still_seconds": 6.0, "has_changed": False}
    story = Training().goes_on(4, bad_gradient_from=on([1], 21, 0), pulse={"skipped_in_a_row": 60}, **still)
    assert (story.verdict.kind, story.verdict.culprits) == ("steps_skipped", [1])


def test_drift_needs_two_comparisons_and_names_the_odd_rank_and_its_parameters():
    odd = {"weights": on([1], 0.5, 0.4), "parts": on([1], "xyc", "abc")}
    story = Training().goes_on(**odd)
    assert story.findings == []
    finding = story.goes_on(**odd).verdict
    assert (finding.kind, finding.culprits) == ("replicas_drift", [1])
    assert finding.evidence == [
        "They differ at every comparison from step 32 on, and were equal after step 16.",
        "These parameters differ: body.weight, body.bias. No difference shows in the others.",
    ]


@pytest.mark.parametrize(
    "fields",
    [
        {"weights": lambda rank: 0.5 + rank * 1e-8},  # the last bits
        {"weights": apart, "replicas": 0},  # shards
        {"weights": apart, "team": 0, "replicas": 0},  # Join
        {"weights": on([0, 1], 0.1, 0.2), "team": on([0, 1], 1, 2), "replicas": on([0, 1], 1, 2)},
        {"weights": apart, "averaged": True},
        {"weights": apart, "reductions": lambda rank: 100 + rank},  # not at equal positions
    ],
)
def test_weights_may_rightly_differ(fields):
    assert Training(4).goes_on(4, **fields).findings == []


def unsynced(story, sync, times, **fields):
    began = story.step
    for _ in range(times):
        steps = story.step + STRIDE - began
        own = {"reductions": began, "local_steps": steps, "weights": apart, **fields}
        story.goes_on(sync=sync, pulse={"unsynced": steps}, **own)
    return story


def test_fingerprints_replace_the_guess_at_steps_without_a_sync():
    finding = unsynced(Training(), "bypassed", 2).verdict
    assert (finding.kind, finding.culprits) == ("no_gradient_sync", [])
    assert "from step 17 on, and the replicas have drifted apart" in finding.summary
    assert unsynced(Training(), "bypassed", 4, weights=0.5).findings == []


def test_local_sgd_gets_time_to_average_and_is_then_trusted():
    assert unsynced(Training(), "paused", 7).findings == []
    assert unsynced(Training(), "paused", 8).verdict.kind == "no_gradient_sync"
    assert unsynced(Training(), "paused", 20, averaged=True).findings == []


def test_local_sgd_without_a_wrapper_gets_that_time_too():
    own = {"team": 0, "replicas": 0}
    assert unsynced(Training(team=0), "own", 7, **own).findings == []
    assert unsynced(Training(team=0), "own", 8, **own).verdict.kind == "no_gradient_sync"


def test_learning_rates_that_differ_are_the_one_finding_of_their_drift():
    story = Training(plateau=line(32)).goes_on(2, rates=on([1], (0.01, 0.5), (0.01, 1.0)), weights=apart)
    finding = story.verdict
    assert (finding.kind, finding.culprits, lines_of(finding, 1)) == ("learning_rates_differ", [1], [32])
    assert "rank 1 has 0.5; ranks 0, 2 have 1" in finding.summary
    assert "parameter group 1" in finding.evidence[0]
    assert story.logs_verdict().goes_on(20, weights=apart).verdict == finding


def test_of_two_ranks_with_different_rates_neither_is_blamed():
    assert Training(2).goes_on(2, rates=on([1], (0.1,), (0.2,))).verdict.culprits == []


def test_separate_trials_may_have_their_own_rates():
    own = {"team": 0, "sync": "own", "rates": lambda rank: (rank / 10,), "pulse": {"unsynced": 10}}
    assert Training().goes_on(3, **own).findings == []


def test_a_logged_finding_keeps_its_first_step_until_the_replicas_agree_again():
    story = Training().goes_on(2, weights=apart).logs_verdict().goes_on(20, weights=apart)
    assert "from step 32 on" in story.verdict.evidence[0]
    assert story.verdict.active
    assert not story.goes_on().verdict.active


def test_a_reader_without_fingerprints_has_the_logged_finding():
    story = Training().goes_on(2, weights=apart).logs_verdict()
    story.records = [item.for_history() if isinstance(item, ev.Pulse) else item for item in story.records]
    assert (story.verdict.kind, story.verdict.active) == ("replicas_drift", True)
    story.add(0, ev.FindingCleared(story.verdict.key))
    assert not story.verdict.active


def test_the_same_batches_are_told_once_they_have_lasted():
    story = Training()
    assert story.goes_on(3, batches=story.one_batch).findings == []
    finding = story.goes_on(batches=story.one_batch).verdict
    assert (finding.kind, finding.culprits, lines_of(finding, 0)) == ("same_batches", [], [20])


@pytest.mark.parametrize(("group_sizes", "kinds"), [((), ["same_batches"]), ((2,), [])])
def test_ranks_of_a_further_group_may_share_their_batches(group_sizes, kinds):
    story = Training(4, group_sizes=group_sizes)
    story.goes_on(6, batches=lambda rank: (10 * story.step + rank // 2,))
    assert [finding.kind for finding in story.findings] == kinds


def test_a_constant_input_is_healthy_and_noise_from_one_seed_is_only_info():
    assert Training().goes_on(6, batches=(5,)).findings == []
    story = Training()
    [finding] = story.goes_on(20, batches=story.one_batch, noise=True).findings
    assert (finding.kind, finding.severity) == ("same_batches", "info")


@pytest.mark.parametrize(
    ("fields", "says"),
    [
        ({"no_gradients": True}, "has a gradient"),
        ({"rates": (0.0,)}, "rate is 0."),
        ({"has_changed": False}, "rate is 0.01."),
        ({"zero_gradients": True}, "all zero"),
        ({}, None),  # converged
        ({"rates": (0.0,), "has_changed": False}, None),  # a warm-up may yet begin
        ({"rates": (0.02,), "has_changed": False}, None),  # it is under way
        ({"no_gradients": True, "still_steps": on([0], 60, 0)}, None),  # a frozen stage
    ],
)
def test_weights_that_stand_still(fields, says):
    findings = Training().goes_on(4, **{"still_steps": 60, "still_seconds": 6.0, **fields}).findings
    assert [finding.kind for finding in findings] == (["weights_unchanged"] if says else [])
    assert all(says in finding.evidence[1] for finding in findings)


def resumed(after, ranks=2, path="/c/last.pt", spread=0.02):
    before = ev.LossLevel(20, 2.0, 2.0 + 3 * spread, spread)
    story = Story(2).trains().checkpoint(0, "save", "/c/last.pt", step=50, loss=before, content="weights")
    story.ends("node_joined", "restart").later(1).new_round(ranks)
    for rank in story.ranks:
        story.checkpoint(rank, "load", path, at=12, content="weights")
    return story.trains().add(0, ev.LossAfterLoad(0, 0, ev.LossLevel(9, after, after, spread)))


def test_a_loss_that_jumps_after_a_resume():
    finding = resumed(3.0).verdict
    assert (finding.kind, lines_of(finding, 0)) == ("loss_jumped", [12])
    assert finding.summary == "The loss jumped from 2 to 3 after the resume from /c/last.pt."
    assert "The checkpoint has weights, but no optimizer state." in finding.evidence


@pytest.mark.parametrize(
    "options",
    [
        {"after": 2.2},
        {"after": 3.0, "spread": 0.3},
        {"after": 4.0, "ranks": 1},
        {"after": 9, "path": "/other.pt"},
    ],
)
def test_a_rise_that_is_noise_or_has_another_reason_is_no_jump(options):
    assert resumed(**options).is_quiet


@pytest.mark.parametrize(
    ("content", "first_step", "severity"),
    [("state", 51, "warning"), ("state", 1, "info"), ("weights", None, "info")],
)
def test_a_jump_after_an_earlier_jobs_save_is_a_warning_unless_it_may_be_fine_tuning(
    content, first_step, severity
):
    story = Story(2).checkpoint(0, "load", "/c/last.pt", content=content).trains()
    if first_step:
        story.add(0, ev.StepNumbered(0, 1, first_step, "optimizer"))
    story.add(0, ev.EarlierSave("/c/last.pt", "monday", 50, 2, ev.LossLevel(20, 2.0, 2.1, 0.02)))
    story.add(0, ev.LossAfterLoad(0, 0, ev.LossLevel(9, 3.0, 3.0, 0.02)))
    [finding] = [item for item in story.findings if item.kind == "loss_jumped"]
    assert finding.severity == severity
    assert "Job monday saved it." in finding.evidence


def test_a_silent_fault_holds_nothing_up_and_is_one_alert():
    story = spoiled(Training())
    assert (story.state, story.verdict.severity, story.verdict.blocking) == ("running", "warning", False)
    listener = Listener(story)
    heard = [occasion for _ in range(8) for occasion in spoiled(story.later(60)) and listener.hears()]
    assert heard == ["incident"]


def test_a_hang_comes_before_a_silent_fault():
    story = Training().goes_on(2, weights=apart)
    story.blocked([0, 2], "all_reduce", 53).blocked([1], "barrier", 53, at=26)
    assert [finding.kind for finding in story.findings] == ["collective_mismatch", "replicas_drift"]


def test_earlier_fingerprints_are_compared_only_while_something_is_out_of_order():
    def compared(story):
        evidence = round_evidence(job_evidence(story.job, story.now), story.job.round)
        return [len(series) for series in team_series(evidence)]

    story = Training().goes_on(5)
    assert compared(story) == [1]
    assert compared(story.goes_on(weights=apart)) == [7]


def test_a_wide_job_keeps_fewer_fingerprints_and_still_enough_for_the_longest_rule():
    story = Training(WIDE_JOB + 1)
    story.goes_on(POSITIONS_KEPT_WIDE, batches=story.one_batch)
    assert len(story.job.round.fingerprints["node-0"]) == POSITIONS_KEPT_WIDE
    assert story.verdict.kind == "same_batches"
