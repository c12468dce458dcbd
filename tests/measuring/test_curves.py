"""From a node's values through thinning and the log to the readers."""

import math
import random
import time
from pathlib import Path

import pytest

import elasticboard as eb
from agent_plugin.monitor.measuring.node_curves import NodeCurves
from agent_plugin.monitor.measuring.samples import Name, Sample
from benchmarks.simulated import Simulation
from benchmarks.simulated_curves import SimulatedCurves
from elasticboard import events as ev
from elasticboard.events.codec import decode, encode
from elasticboard.log import open_log
from elasticboard.log.export import export
from elasticboard.reading import curves as reading
from elasticboard.reading.feed import Feed
from elasticboard.state import Job, recent_values
from elasticboard.state.curves import POINTS
from tests.core.test_cli import SAMPLES
from tests.core.test_log import write
from tests.stories import Story

LOSS = Name("loss", "curve")
STEP = 0.01  # seconds


def train(story, rank, values, name=LOSS, world_size=2, ends=True):
    """Adds the records of a node whose one rank measures these values, and returns its curves."""
    curves = NodeCurves([rank], world_size)
    for first in range(0, len(values), 500):
        part = values[first : first + 500]
        story.later(len(part) * STEP)
        curves.add(rank, name, [Sample(n, n * STEP, value) for n, value in enumerate(part, first + 1)])
        if ends and first + 500 >= len(values):
            curves.end(rank)
        for record in curves.take((first + len(part)) * STEP):
            story.add(rank, record)
    story.pulse([rank], step=len(values))
    return curves


def opened(story):
    write("log", story.records)
    return eb.open("log")


def noise(count):
    chance = random.Random(0)
    return [chance.gauss(2.0, 0.1) for _ in range(count)]


def test_a_short_job_keeps_every_value_exactly():
    story, values = Story(2), [*noise(1_000), math.inf, -math.inf, math.nan, 1e300, 0.0]
    train(story, 0, values)
    train(story, 1, [1.0])
    job = opened(story)
    frame = job.metrics("loss", rank=0)
    assert list(frame.columns) == ["time", "round", "rank", "step", "name", "value"]
    assert list(frame.step) == list(range(1, len(values) + 1))
    assert list(map(repr, frame.value)) == list(map(repr, values))
    assert (len(job.metrics()), len(job.metrics("los"))) == (len(values) + 1, 0)


def test_a_logged_job_has_the_losses_that_its_ranks_printed_in_each_round():
    """Rank 1 was killed at step 20, and the job resumed from step 15."""
    job = eb.open(SAMPLES / "format-1-measured")
    printed = {(line.round, line.rank, line.text) for line in job.logs(grep="^step ").itertuples()}
    rows = job.metrics("loss").itertuples()
    assert {(row.round, row.rank, f"step {row.step} loss {row.value}") for row in rows} == printed
    assert len(printed) == 2 * (20 + 15)
    assert list(job.metrics("perplexity", rank=1).step) == [10, 20, 20, 30]


def test_a_job_without_measurements_has_the_same_columns():
    frame = eb.open(SAMPLES / "format-1").metrics()
    assert (len(frame), len(frame.columns)) == (0, 6)


@pytest.mark.parametrize("most_bytes", [reading.CHART_BYTES, 20_000])
def test_thinning_keeps_spikes_nans_and_both_ends(monkeypatch, most_bytes):
    monkeypatch.setattr(reading, "CHART_BYTES", most_bytes)
    story, values = Story(2), noise(30_000)
    odd = {777: 9.0, 12_345: 50.0, 20_001: -3.0, 25_003: math.nan}
    for step, value in odd.items():
        values[step - 1] = value
    train(story, 0, values, world_size=64)
    kept = opened(story).metrics().set_index("step").value
    assert len(kept) < 4_000
    assert kept.index.is_unique
    assert {*range(1, 1_001), *range(29_970, 30_001)} <= set(kept.index)
    assert list(kept) == pytest.approx([values[step - 1] for step in kept.index], rel=1e-5, nan_ok=True)
    assert odd.keys() <= set(kept.index)

    curves = Feed.open("log").refresh().curves()
    [curve] = curves.by_name["loss"]
    assert (len(curve.points) <= POINTS, curves.sampled) == (True, most_bytes == 20_000)
    peaks = {point.peak_step: point.high for point in curve.points if point.high > 3}
    assert peaks == {777: 9.0, 12_345: 50.0}
    assert [point.low for point in curve.points if point.low < 1] == [-3.0]
    [broken] = (point for point in curve.points if point.not_finite is not None)
    assert 0 <= 25_003 - broken.step < curve.stride


def test_parts_of_a_step_are_thinned_to_means():
    story = Story(2)
    train(story, 0, [1.0 if step % 16 == 5 else 0.0 for step in range(20_000)], Name("phase/gc", "curve"), 64)
    late = opened(story).metrics().query("17_000 < step < 19_900")
    assert set(late.value) == {1 / 16}


def test_steps_are_the_jobs_own_and_redone_ones_are_in_both_rounds():
    story = Story(2)
    train(story, 0, [1.0] * 10)
    story.new_round(2).add(0, ev.StepNumbered(0, 0, 7, "transformers"))
    train(story, 0, [2.0] * 5)
    train(story, 0, [0.5] * 2, Name("accuracy", "script_step"))
    job = opened(story)
    assert list(job.metrics("loss").query("round == 2").step) == [8, 9, 10, 11, 12]
    assert list(job.metrics("accuracy").step) == [1, 2]
    first, second = Feed.open("log").refresh().curves().by_name["loss"]
    assert (first.points[-1].step, second.round, second.points[0].step) == (10, 2, 8)


def test_a_band_names_its_ranks_and_follows_the_log():
    story = Story(2)
    train(story, 0, [1.0, 4.0])
    write("log", story.records)
    feed, written = Feed.open("log"), len(story.records)
    assert [point.mean for point in feed.refresh().curves().by_name["loss"][0].points] == [1.0, 4.0]
    train(story, 1, [3.0, 2.0])
    for _ in range(2):  # as when a writer tries again
        write("log", story.records[written:])
    moment = feed.refresh()
    points = moment.curves().by_name["loss"][0].points
    assert [(point.mean, point.low_rank, point.high_rank) for point in points] == [(2.0, 0, 1), (3.0, 1, 0)]
    assert [point.high for point in moment.curves([1]).by_name["loss"][0].points] == [3.0, 2.0]
    assert len(list(moment.measured())) == 4


def test_a_replay_and_a_zoom_have_only_their_own_time():
    story = Story(2)
    began = story.now
    train(story, 0, noise(100))
    then = story.now
    train(story.new_round(2).later(1), 0, noise(100))
    assert set(opened(story).at(then + 0.5).metrics()["round"]) == {1}
    moment = Feed.open("log").refresh()
    assert [curve.round for curve in moment.at(then + 0.5).curves().by_name["loss"]] == [1]
    [zoomed] = moment.curves(between=(began + 0.205, began + 0.305)).by_name["loss"]
    assert [point.step for point in zoomed.points] == list(range(21, 31))


def test_the_last_losses_of_a_node_that_died_come_from_its_pulse():
    story = Story(2)
    curves = train(story, 0, [1.0] * 100, ends=False)
    curves.add(0, LOSS, [Sample(step, step * STEP, 2.0) for step in range(101, 111)])
    story.later(0.1).add(0, ev.Pulse((ev.RankPulse(0),), kept=True, measured=curves.recent(1.1)))
    assert list(opened(story).metrics().step) == list(range(1, 111))
    assert Feed.open("log").refresh().curves().by_name["loss"][0].points[-1].step == 110


def test_a_pulse_has_the_recent_losses_of_a_node_in_detail_and_the_last_of_another():
    story = Story(2)
    for rank in (0, 1):
        curves = NodeCurves([rank], 2_048)
        curves.add(rank, LOSS, [Sample(step, 0.0, math.nan) for step in range(1, 201)])
        story.add(rank, decode(encode(ev.Pulse((ev.RankPulse(rank),), measured=curves.recent(10.0))))[0])
    round = Job("job").extended(story.records).round
    losses = recent_values(round, "loss")
    assert [step for step, _ in losses[0]] == list(range(169, 201))
    assert [(step, str(value)) for step, value in losses[1]] == [(200, "nan")]


@pytest.mark.parametrize("values", ["1,2,3", '1,"high"', f"1,{10**400}", "1,", "1,null"], ids=range(5))
def test_a_damaged_line_costs_only_its_own_values(values, capfd):
    story = Story(1)
    for step in (1, 2):
        story.add(0, ev.Measurements((ev.Table((0, 1), (step,), (0.0,), {"loss": (step, 7)}),)))
    job = opened(story.later(1).pulse([0]))
    [path] = Path("log/job").glob("*.measurements.jsonl")
    path.write_text(path.read_text().replace("[1,7]", f"[{values}]"))
    assert list(job.metrics().value) == [2, 7]
    assert "1 damaged lines" in capfd.readouterr().err


def test_an_export_has_the_measurements_and_removing_leaves_none():
    story, values = Story(2), noise(5_000)
    values[4_001] = 99.0
    train(story, 0, values, world_size=64)
    frame = opened(story).metrics()
    export(open_log("log"), "job", "copy")
    assert eb.open("copy").metrics().equals(frame)
    open_log("log").remove("job")
    assert not any(Path("log").iterdir())


def test_a_large_job_is_drawn_from_some_nodes_and_the_spikes_of_all(tmp_path):
    job = Simulation(tmp_path, 40, time.time() - 100, measured=True)
    job.begin_round()
    job.train(10)
    spike = ev.Table((9,), (3,), (0.0,), {"loss": (77.0,)}, "spikes")
    job.add(1, ev.Measurements((spike,)), ev.NonFiniteValue(9, "loss", 4, "nan"))
    job.publish_all()
    moment = Feed.open(tmp_path).refresh()
    curves = moment.curves()
    assert (len(curves.ranks), {0, 319} <= curves.ranks, 9 in curves.ranks) == (128, True, False)
    points = curves.by_name["loss"][0].points
    assert [(point.step, point.high_rank) for point in points if point.high > 3] == [(3, 9)]
    assert [point.step for point in points if point.not_finite] == [4]
    assert moment.curves([9]).ranks == {9}


def test_measurements_add_little_to_a_day_of_16384_ranks():
    """A node of such a job logs 7 MB a day without them. The day is the second, with 16 restarts."""
    curves, now, sizes = SimulatedCurves(2_048, 8, 2.0), 1.0, []
    model = curves.models[False]
    for _ in range(32):
        model.begin_round(now)
        records = [item for part in range(1, 10) for item in model.records(now + 600 * part, part == 9)]
        sizes.append(sum(len(encode(item)) + 100 for item in records))  # with the fields of every record
        now += 5_400
    assert 0 < sum(sizes[16:]) < 0.05 * 7e6
