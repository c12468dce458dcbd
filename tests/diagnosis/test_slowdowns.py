"""Losses of a tenth of the step time are named with their phase and line, and their look-alikes are not."""

import re

import pytest

from agent_plugin.monitor.timing import cpu_waits
from elasticboard import events as ev
from tests.diagnosis.timed_job import TimedJob
from tests.stories import Story

ONSET, WITHIN = 8.0, 30.0  # seconds


def slow(phase, on=lambda work: True, share=0.1, since=ONSET, line=99):
    def change(work):
        if work.time >= since and on(work):
            work.add(phase, share, line)

    return change


def rank_1(work):
    return work.rank == 1


def in_turn(work):
    return work.step % 3 == work.rank


def gain(finding):
    return int(re.search(r"about (\d+)% of the job's time", finding.evidence[0])[1])


def lines(finding):
    return [place.line for place in finding.locations]


@pytest.mark.parametrize(
    ("phase", "words", "options"),
    [
        ("data", "loading data", {}),
        ("forward", "the forward pass", {"clock": "gpu", "running": 1.0}),
        ("backward", "the backward pass", {"running": 0.5}),
        ("gc", "garbage collection", {"running": 1.0}),
        ("other", "work outside the passes", {"step": 0.02}),
        ("optimizer", "the optimizer", {"step": 1.0}),
    ],
)
@pytest.mark.parametrize(
    ("on", "kind", "culprits", "says"),
    [
        (rank_1, "straggler", [1], "Rank 1 is slow in"),
        (lambda work: True, "slowdown", [], "Steps have got slower in"),
        (in_turn, "slowdown", [], "The ranks take turns at being slow in"),
    ],
)
def test_a_tenth_is_named_with_its_phase_line_and_cost(phase, words, options, on, kind, culprits, says):
    job = TimedJob(slow(phase, on), **options)
    finding = job.run(ONSET + WITHIN)
    assert (finding.kind, finding.culprits, lines(finding)) == (kind, culprits, [99])
    assert finding.summary.startswith(f"{says} {words} (train.py:99)")
    assert job.time > ONSET and 7 <= gain(finding) <= 11


def test_of_two_lines_the_one_that_has_grown_is_named_and_not_the_longer():
    def change(work):
        work.add("other", 1.0, line=51)
        slow("other", share=0.25, line=50)(work)

    assert lines(TimedJob(change).run(ONSET + WITHIN)) == [50]


def test_steps_that_get_slower_and_slower_are_told_as_such():
    job = TimedJob(lambda work: work.add("other", max(0, work.step - 45) * 0.04), step=0.05, running=1.0)
    finding = job.run(15)
    assert finding.summary.startswith("Steps get slower and slower in work outside the passes (train.py:99)")
    assert 44 <= int(re.search(r"near step (\d+)", str(finding))[1]) <= 56
    assert "grows with every step" in finding.advice


def test_a_steady_loss_on_a_machine_that_gets_busier_is_not_said_to_grow():
    def change(work):
        if work.time > ONSET:
            work.delay = (work.time - ONSET) / 2
            work.add("other", 3 + work.delay)

    assert TimedJob(change, running=1.0).run(ONSET + WITHIN).summary.startswith("Steps have got slower")


def test_a_creep_over_minutes_is_found_in_bounded_memory():
    job = TimedJob(lambda work: work.add("other", work.time / 2000), ranks=1, step=1.0)
    assert lines(job.run(300)) == [99]
    assert job.time > 130 and job.looks <= 4
    assert len(job._watches[0]._history.stretches) <= 96


@pytest.mark.parametrize(
    ("change", "culprits", "says"),
    [
        (slow("data", rank_1, since=0), [1], "Rank 1 is slow in loading data (train.py:99)"),
        (slow("gc", in_turn, since=0), [], "take turns at being slow in garbage collection (train.py:99)"),
        (slow("gc", since=0), [], "Every rank loses time in garbage collection (train.py:99)"),
        (slow("data", in_turn, since=0), [], "take turns at being slow in"),
        (slow("data", share=0.6, since=0), [], "Every rank loses time in loading data (train.py:99)"),
    ],
)
def test_a_loss_from_the_very_start_is_found_without_a_past(change, culprits, says):
    finding = TimedJob(change).run(WITHIN)
    assert finding.culprits == culprits and says in finding.summary


def test_collections_in_turn_are_found_from_the_start_though_few_steps_are_timed():
    def change(work):
        work.delay = 0.01
        slow("gc", in_turn, since=0)(work)

    finding = TimedJob(change, running=0.1, sampled=True).run(WITHIN)
    assert "take turns at being slow in garbage collection" in finding.summary


def test_turns_from_the_start_are_not_blamed_on_a_steady_line_that_takes_as_long():
    finding = TimedJob(slow("data", in_turn, since=0), running=0.1, sampled=True).run(WITHIN)
    assert "take turns" in finding.summary and lines(finding) in ([], [99])


def test_rare_collections_add_up_in_a_large_job():
    job = TimedJob(
        slow("gc", lambda work: work.chance.random() < 0.02, share=0.5, since=0), ranks=32, step=0.2
    )
    assert "take turns at being slow in garbage collection" in job.run(WITHIN).summary


def test_short_collections_in_every_step_do_not_add_up_in_a_large_job():
    def change(work):
        work.add("gc", 0.005)
        work.scale(work.chance.gauss(1, 0.08))

    assert TimedJob(change, ranks=20, step=0.5).run(15) is None


def test_a_slow_gpu_is_named_without_a_line():
    finding = TimedJob(lambda work: work.scale(1.15 if work.rank == 2 else 1), clock="gpu").run(WITHIN)
    assert (finding.culprits, finding.locations) == ([2], [])
    assert "the forward and backward passes" in finding.summary


def test_a_slower_network_is_blamed_on_no_rank():
    def change(work):
        work.network += 0.15 * (work.time > ONSET)

    finding = TimedJob(change, clock="gpu").run(ONSET + WITHIN)
    assert (finding.culprits, finding.summary[:38]) == ([], "Steps have got slower in communication")


def test_larger_batches_are_only_info():
    def change(work):
        if work.time > ONSET:
            work.size *= 2
            work.scale(2)

    job = TimedJob(change, clock="gpu")
    assert job.run(ONSET + 15) is None
    assert "with larger batches" in job.findings[0].summary


def lengths_vary(work):
    length = work.chance.uniform(0.2, 1.8)
    work.size = round(work.size * length)
    work.scale(length, ("data", "forward", "backward"))


def test_a_tenth_between_the_passes_is_found_though_lengths_vary_by_far_more():
    def change(work):
        lengths_vary(work)
        slow("other", share=0.13)(work)

    finding = TimedJob(change, sampled=True).run(ONSET + WITHIN)
    assert (finding.kind, lines(finding)) == ("slowdown", [99]) and 7 <= gain(finding) <= 11


def machine_gets_busy(work):
    if work.time > ONSET:
        work.delay = work.chance.uniform(0, 2) * (work.rank + 1) / 2
        work.scale(1.4, ("data", "forward", "backward", "optimizer", "other"))
        work.add(work.chance.choice(["other", "other", "forward"]), work.delay, 50)


def loaders_get_no_cpu(work):
    if work.time > ONSET:
        work.helper_delay = 1.0
        work.add("data", 0.9, 10)


def cpus_get_slower(work):
    work.scale(1.3 if work.time > ONSET else 1, ("data", "forward", "backward", "optimizer", "other"))


def lengths_vary_and_cpus_get_slower(work):
    lengths_vary(work)
    cpus_get_slower(work)


def compiles_again_and_again(work):
    if work.time > ONSET and work.step % 3 == 0:
        work.disturbed = True
        work.add("forward", 5)


def accumulates_more(work):
    if work.time > ONSET:
        work.passes = 2
        work.scale(2, ("data", "forward", "backward"))


def all_log_in_the_same_step(work):
    work.add("other", 3 * (work.step % 20 == 0))


def all_log_and_passes_vary(work):
    all_log_in_the_same_step(work)
    work.scale(work.chance.gauss(1, 0.1))


def all_log_and_rank_0_saves(work):
    all_log_in_the_same_step(work)
    work.add("save", 3 * (work.rank == 0 and work.step % 20 == 7))


HEALTHY = {
    "steady": (lambda work: None, {}),
    "warm-up": (lambda work: work.add("forward", 3 / work.step), {}),
    "lengths vary": (lengths_vary, {}),
    "lengths vary in slow steps": (lengths_vary, {"step": 1.0, "clock": "gpu", "ranks": 8}),
    "busy machine": (machine_gets_busy, {"running": 1.0}),
    "starved loaders": (loaders_get_no_cpu, {}),
    "slower CPUs": (cpus_get_slower, {"running": 1.0}),
    "slower CPUs while lengths vary": (
        lengths_vary_and_cpus_get_slower,
        {"running": 1.0, "ranks": 2, "sampled": True, "seed": 2},
    ),
    "compilations": (compiles_again_and_again, {}),
    "more accumulation": (accumulates_more, {}),
    "rank 0 saves": (slow("save", lambda work: work.rank == 0 and work.step % 10 == 0, share=5), {}),
    "logging every 20 steps": (slow("other", lambda work: work.step % 20 == 0, share=4, since=0), {}),
    "logging while passes vary": (all_log_and_passes_vary, {}),
    "logging while rank 0 saves": (all_log_and_rank_0_saves, {}),
    "a short spell": (slow("data", lambda work: work.time < ONSET + 2.5, share=2), {}),
    "rare long steps": (slow("data", lambda work: work.step % 15 == 5 * work.rank, share=40), {}),
    "a pipeline's first stage": (slow("data", rank_1, share=0.15, since=0), {"pipeline": True}),
    "a progress bar": (slow("other", rank_1, share=0.15, since=0), {"step": 0.02}),
    "host times of an accelerator": (slow("other", rank_1, share=3), {"clock": "launch"}),
}


@pytest.mark.parametrize("name", HEALTHY)
def test_what_only_resembles_a_slow_down_gets_no_warning(name):
    change, options = HEALTHY[name]
    assert TimedJob(change, **options).run(45) is None


def test_the_warning_ends_with_the_trouble():
    job = TimedJob(slow("data", lambda work: work.time < 25))
    assert job.run(25)
    while job.run(job.time + 1):
        assert job.time < 32


def test_a_straggler_that_both_rules_see_is_one_finding_with_the_line_that_has_grown():
    job = TimedJob(slow("data", rank_1, share=3))
    job.run(ONSET + WITHIN)
    busy_at = ev.Frame("/project/train.py", 30, "main", user=True)
    story = job.story(waiting=[0.75, 0.0, 0.75], step_time=[0.4] * 3, busy_at=[None, busy_at, None])
    assert (story.verdict.culprits, lines(story.verdict)) == ([1], [99])


@pytest.mark.parametrize(
    ("change", "culprits"), [(slow("data", in_turn), []), (slow("data", rank_1, since=0), [1])]
)
def test_a_light_load_that_has_always_been_there_hides_nothing(change, culprits):
    def with_load(work):
        work.delay, work.network_delay = 0.03, 0.1
        work.add("backward", work.delay, 30)
        change(work)

    finding = TimedJob(with_load, running=0.02).run(WITHIN)
    assert (finding.culprits, lines(finding)) == (culprits, [99])


@pytest.mark.parametrize("slow_ranks", [[], [5], [4, 5]])
def test_a_node_of_a_very_large_job_tells_of_one_rank_while_its_ranks_are_alike(slow_ranks):
    job = TimedJob(slow("data", lambda work: work.rank in slow_ranks, share=0.2, since=0), ranks=6)
    while job.time < 25:
        job.run(job.time + 1)
    story, told = Story(6), 0
    for ranks in ([0], [1], [2, 3], [4, 5]):
        timings = job.timings(ranks, briefly=ranks != [0])
        pulses = (ev.RankPulse(rank, step=job.count, timing=timings.get(rank)) for rank in ranks)
        story.add(ranks[0], ev.Pulse(tuple(pulses), kept=True))
        told += len(timings)
    assert told == (5 if slow_ranks == [5] else 4)
    found = [(finding.culprits, lines(finding)) for finding in story.findings]
    assert found == ([(slow_ranks, [99])] if slow_ranks else [])


def test_only_helpers_that_a_step_may_wait_for_excuse_its_slowness(monkeypatch):
    gloo, sampler, loader = "/proc/1/task/2", "/proc/1/task/3", "/proc/4"
    readings = iter([{gloo: (0, 0)}, {gloo: (0.1, 3.0), sampler: (0.1, 0.6), loader: (0.1, 0.2)}])
    monkeypatch.setattr(cpu_waits, "_helpers", lambda *_: next(readings))
    monkeypatch.setattr(cpu_waits, "_seconds", lambda _: (1.0, 0.0))
    monkeypatch.setattr(cpu_waits, "_read", lambda path: [b"gloo_tcp_loop" if gloo in path else b"python"])
    meter = cpu_waits.CpuMeter()
    meter.read(1, 1, now=10.0)
    use = meter.read(1, 1, now=20.0)
    assert (use.helper_delayed, use.network_delayed) == pytest.approx((0.02, 0.3))
