"""`elasticboard compare`, on jobs that are told as events."""

import json
import random
import subprocess
import sys
from pathlib import Path

import pytest

import elasticboard as eb
from elasticboard import events as ev
from elasticboard.cli import main
from elasticboard.comparison import Observed, compare_jobs
from elasticboard.state.curves import CurveFolder
from tests.stories import Story, line, write

SAMPLE = Path(__file__).parents[1] / "samples" / "format-1"


def trained(step_time=0.1, ranks=4, jitter=0.01, pulses=40, saves=0.0, seed=0, story=None, **config):
    """Returns a job with a pulse every 50 steps. `saves` are the seconds of those between two pulses."""
    story, noise, training = story or Story(ranks, **config), random.Random(seed), 0.0
    story.later(step_time).add(0, ev.TrainingBegan())
    for count in range(1, pulses + 1):
        seconds = 50 * step_time * (1 + noise.uniform(-jitter, jitter)) * (5 if count == 1 else 1)
        training += seconds
        spent = ev.TimeSpent(50 * count, training, saves * count)
        story.later(seconds + saves).add(0, ev.Pulse((ev.RankPulse(0, 50 * count),), kept=True, spent=spent))
    return story


def with_phases(story, **seconds_by_rank):
    steps = tuple(range(20, 2_001, 20))
    values = {
        f"phase/{name}": tuple(value for value in by_rank for _ in steps)
        for name, by_rank in seconds_by_rank.items()
    }
    table = ev.Table(tuple(story.ranks), steps, (1.0,) * len(steps), values, "means")
    folder = CurveFolder()
    folder.add(ev.Measurements((table,), time=story.now, round=1))
    return Observed(story.job, story.findings, folder.curves(story.job))


def compared(first, second):
    return compare_jobs(*(Observed(story.job, story.findings) for story in (first, second)))


@pytest.mark.parametrize(
    ("second", "verdict", "words"),
    [
        ({"step_time": 0.12}, "slower", "20% longer"),
        ({"step_time": 0.3}, "slower", "3.0 times"),
        ({"step_time": 0.08}, "faster", "20% less time"),
        ({"step_time": 0.101, "seed": 1}, "same", "as long as"),
        ({"step_time": 0.11, "jitter": 0.9, "pulses": 11}, "unclear", "vary by as much"),
        ({"step_time": 0.2, "pulses": 2}, "unclear", "too few steps"),
        ({"pulses": 0}, "unknown", "too few steps of B"),
    ],
)
def test_the_verdict_claims_no_more_than_the_noise_allows(second, verdict, words):
    comparison = compared(trained(), trained(**second))
    assert (comparison.verdict, comparison.reasons) == (verdict, [])
    assert words in comparison.summary
    assert comparison.first.step_time.seconds == pytest.approx(0.1, rel=0.01)  # without the warm-up


def test_the_phase_that_has_grown_is_the_reason():
    first = with_phases(trained(0.1), data=[0.01] * 4, forward=[0.09] * 4)
    second = with_phases(trained(0.15), data=[0.06] * 4, forward=[0.09] * 4)
    [reason] = compare_jobs(first, second).reasons
    assert reason.text == "Getting data takes 50.0 ms more in each step: 60.0 ms against 10.0 ms."


def test_a_slow_rank_is_named_with_its_node_unless_it_always_was():
    first = with_phases(
        trained(0.1), forward=[0.09] * 4, other=[0.01, 0, 0, 0], waiting=[0, 0.01, 0.01, 0.01]
    )
    second = with_phases(
        trained(0.14), forward=[0.09, 0.09, 0.14, 0.09], other=[0.01, 0, 0, 0], waiting=[0.04, 0.05, 0, 0.05]
    )
    reasons = compare_jobs(first, second).reasons
    assert [reason.part for reason in reasons] == ["slow ranks", "phase/waiting", "phase/forward"]
    assert "wait for rank 2 on node-2, whose forward phase takes 50.0 ms longer" in reasons[0].text
    assert "In A, the others wait for rank 2" in compare_jobs(second, first).reasons[0].text


def test_without_phases_a_straggler_is_the_reason():
    story = trained(0.5).pulse([0, 2, 3], step=2_000, step_time=0.5, waiting=0.8, samples=60)
    story.pulse([1], step=2_000, step_time=0.5, waiting=0.0, samples=60, busy_at=line(30))
    assert (
        compared(trained(), story).reasons[0].text
        == "In B, the others wait for rank 1 on node-1 (train.py:30)."
    )


def test_saves_count_for_each_step_whatever_the_jobs_lengths():
    assert compared(trained(saves=1.0), trained(saves=1.0, pulses=80)).reasons == []
    comparison = compared(trained(saves=1.0), trained(saves=3.0, pulses=80))
    assert (comparison.verdict, [(item.part, item.seconds) for item in comparison.reasons]) == (
        "same",
        [("saves", pytest.approx(0.04))],
    )
    assert "B spends 40.0 ms more for each step" in comparison.summary


def test_a_restart_is_a_reason_and_a_slow_exit_is_none():
    story = trained().raises([1], "OSError", "gone", at=3).ends(action="restart").later(60).new_round(4)
    [reason] = compared(trained(), trained(story=story).later(90).ends("finished", "succeed")).reasons
    assert reason.part == "restarts" and "1 restart against 0" in reason.text


def test_other_world_sizes_are_no_like_for_like():
    [note, *_] = compared(trained(0.1, ranks=2), trained(0.125, ranks=4)).notes
    assert "B has 4 ranks and A has 2" in note and "1.60 times as many samples" in note


def test_what_differs_is_listed_and_what_was_not_recorded_is_not():
    def job(torch, nccl, gpu, **setup):
        story = trained(ranks=3, torch=torch, env={"SLURM_JOB_ID": torch}, flags={"--gpu-timing": "False"})
        for rank in story.ranks:
            story.add(rank, ev.GpusFound((ev.GpuDevice(0, name=gpu if rank == 2 else "H100"),)))
            story.add(rank, ev.NodeSetup({"NCCL": nccl}, **setup))
        return story

    first, second = job("2.9", "2.27", "H100"), job("2.10", "2.28", "A100", env={"NCCL_IB_DISABLE": "1"})
    assert [(item.name, item.first, item.second) for item in compared(first, second).differences] == [
        ("torch", "2.9", "2.10"),
        ("NCCL", "2.27", "2.28"),
        ("NCCL_IB_DISABLE", "not set", "1"),
        ("GPU", "H100", "H100 (2 nodes), A100 (node-2)"),
    ]
    old = compared(trained(ranks=3, torch="2.10"), second)
    assert old.differences == [] and "were not recorded in A" in old.notes[-1]


@pytest.fixture
def log(tmp_path):
    write(trained().ends("finished", "succeed"), tmp_path, "monday")
    write(trained(0.2, script="a\x1b[2J\n<b>").ends("finished", "succeed"), tmp_path, "tuesday")
    return str(tmp_path)


def test_the_command_and_the_function_agree(log, capsys):
    assert main(["compare", "mon", "tue", "--source", log, "--json"]) == 0
    printed = json.loads(capsys.readouterr().out)
    comparison = eb.compare(eb.open(log, "monday"), f"{log}/tuesday")
    assert (printed["summary"], printed["ratio"]) == (comparison.summary, pytest.approx(2, rel=0.02))
    assert main(["compare", "mon", "friday", "--source", log]) == 2
    assert "'friday' names no jobs" in capsys.readouterr().err


def test_a_log_of_the_first_release_is_compared_without_heavy_imports(log):
    code = (
        "import sys; from elasticboard.cli import main; main(sys.argv[1:]); "
        "assert not {'torch', 'pandas', 'panel'} & sys.modules.keys()"
    )
    words = [sys.executable, "-c", code, "compare", str(SAMPLE), "tuesday", "--source", log]
    printed = subprocess.run(words, capture_output=True, text=True, check=True).stdout
    assert "0 restarts against 2" in printed and "a\\x1b[2J <b>" in printed
