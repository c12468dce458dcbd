"""The Training view on logs made of events, with no browser."""

import math

import pytest
from bokeh import models
from bokeh.document import Document
from bokeh.document.events import ColumnsPatchedEvent, ColumnsStreamedEvent

import elasticboard as eb
from elasticboard import events as ev
from elasticboard.api.still import with_still_charts
from elasticboard.log import LogError, open_log
from elasticboard.reading.curves import CurveReader
from elasticboard.views.catalog import Catalog
from elasticboard.views.picture_cache import PictureCache
from elasticboard.views.scene import Focus
from elasticboard.views.training.charts import MEAN_COLOUR, OTHER_COLOUR, RANK_COLOUR, spike
from elasticboard.views.training.figures import CurveFigures
from elasticboard.views.training.phase_bars import phase_bars
from elasticboard.views.training.table import Table
from elasticboard.views.viewer import Viewer
from tests.board.builder import NASTY, START, Story, recovered, resumed_badly
from tests.board.reading import scene_of, words


@pytest.fixture
def look(tmp_path, monkeypatch):
    """Writes a story's log, and gives a viewer of its Training view."""
    monkeypatch.setattr(PictureCache, "paced", False)

    def look(story, job="job-1", **focus):
        story.write(tmp_path, job)
        focus = Focus(**{"job": job, "view": "training"} | focus)
        return Viewer(Catalog(open_log(tmp_path)), focus, origin="page", home=focus.view)

    return look


def trained(steps, nodes=2, **values):
    """A job that makes ten steps a second, from its fifth second."""
    end = 5 + steps / 10
    return Story(nodes=nodes).meet(2).measure(end, range(1, steps + 1), **values).pulse(end, steps)


def steps_of(points):
    return [point.x for point in points]


def test_a_restart_shows_which_steps_were_redone_and_how_the_loss_changed(look):
    picture = look(resumed_badly()).draw()
    [loss] = picture.charts.curves
    assert (steps_of(loss.kept), steps_of(loss.discarded)) == ([*range(1, 151)], [*range(51, 81)])
    assert [(point.low, point.mean, point.high) for point in loss.kept[49:51]] == [(1, 2, 3), (3.5, 4, 4.5)]
    assert picture.charts.redone == ((50, 80),)
    marks = {mark.kind: mark for mark in picture.charts.marks}
    assert (marks["restart"].x, marks["save"].x) == (50, 50)
    assert marks["restart"].text == "Restart into v2, from step 50, 30 steps lost: node-0 was lost"
    assert "30 steps lost 2 steps 51–70 4 steps 51–70 +100%" in words(picture.html)


def test_on_the_axis_of_time_the_second_attempt_is_marked_as_redone(look):
    charts = look(resumed_badly(), axis="time").draw().charts
    [(start, end)] = charts.redone
    assert (start - START, end - START) == pytest.approx((20.1, 23))
    assert charts.curves[0].discarded[-1].x == START + 13


def test_a_job_that_starts_anew_has_its_first_losses_compared_with_its_last(look):
    story = (
        trained(100, loss=lambda step, rank: 8 if step <= 20 else 2).lose(15, "node-0").meet(17, ["node-1"])
    )
    picture = look(story.measure(23, range(1, 31), loss=lambda step, rank: 8).pulse(23, 30)).draw()
    assert "2 steps 81–100 8 steps 1–20 +300%" in words(picture.html)
    assert picture.charts.redone == ((0, 30),)


def test_a_change_that_rounds_to_nothing_has_no_sign(look):
    story = trained(30, loss=lambda step, rank: 1).lose(9, "node-0").meet(12, ["node-1"])
    story.measure(18, range(1, 31), loss=lambda step, rank: 0.999).pulse(18, 30)
    assert "0.999 steps 1–20 0%" in words(look(story).draw().html)


def test_a_replay_ends_at_its_time(look):
    [loss] = look(resumed_badly(), time=START + 14).draw().charts.curves
    assert (steps_of(loss.kept), loss.discarded) == ([*range(1, 81)], ())


def test_a_long_curve_keeps_its_spike_and_its_nan_and_a_zoom_shows_every_step(look):
    odd = {(4321, 1): 50, (7001, 0): math.nan}
    viewer = look(trained(9000, loss=lambda step, rank: odd.get((step, rank), 1)))
    [loss] = viewer.draw().charts.curves
    assert len(loss.kept) <= 1000
    assert [(point.high, point.high_rank) for point in loss.kept if point.high > 1] == [(50, 1)]
    assert {spike(loss.kept, index) for index in range(len(loss.kept))} == {None, 50}
    assert len(loss.not_finite_spans()) == 1

    viewer.handle({"type": "look", "changes": {"span": [4300, 4400], "dragged": True}})
    [loss] = viewer.draw().charts.curves
    assert [x for x in steps_of(loss.kept) if 4300 <= x <= 4400] == [*range(4300, 4401)]
    assert [point.x for point in loss.kept if point.high > 1] == [4321]
    assert steps_of(loss.kept) == sorted(set(steps_of(loss.kept)))
    assert loss.kept[-1].x > 8980  # what is out of view is still there to pan to

    viewer.handle({"type": "look", "changes": {"axis": "time"}})
    assert viewer.draw().charts.zoom is None


def test_one_rank_is_drawn_alone_also_where_the_band_is_of_other_ranks(look):
    story = trained(3, nodes=40, loss=lambda step, rank: rank)
    picture = look(story, rank=1).draw()
    assert [point.mean for point in picture.charts.curves[0].rank] == [1, 1, 1]
    assert "mean and range of 16 of 40 ranks" in words(picture.html)
    assert "rank 40 has no values" in words(look(story, rank=40).draw().html)


def test_one_rank_is_also_drawn_in_the_steps_that_led_to_a_restart(look):
    picture = look(resumed_badly(), rank=2).draw()
    [loss] = picture.charts.curves
    assert [(point.x, point.mean) for point in loss.rank_discarded] == [(step, 3) for step in range(51, 81)]
    assert "rank 2, lost" in words(picture.html)


def test_a_value_that_is_logged_once_is_a_dot_for_the_chosen_rank_and_the_other_job_too(look, tmp_path):
    trained(10).measure(6, [10], accuracy=lambda step, rank: 7).write(tmp_path, "yesterday")
    story = trained(10).measure(6, [10], accuracy=lambda step, rank: rank)
    figures = CurveFigures(models.Column())
    figures.update(look(story, rank=1, versus="yesterday").draw().charts)
    dots = figures.layout.select_one({"name": "dots"}).data_source.data
    assert (dots["y"], dots["colour"]) == ([7, 0.5, 1], [OTHER_COLOUR, MEAN_COLOUR, RANK_COLOUR])


def test_a_scripts_own_steps_are_used_unless_they_count_something_else(look):
    story = trained(100, loss=lambda step, rank: 1)
    story.measure(15, [49, 99], seconds=5, own_steps=True, accuracy=lambda step, rank: 0.5)
    story.measure(15, [50_000, 100_000], seconds=5, own_steps=True, by_tokens=lambda step, rank: 0.5)
    _, accuracy, by_tokens = look(story).draw().charts.curves
    assert steps_of(accuracy.kept) == [49, 99]
    assert [(round(point.x), point.step) for point in by_tokens.kept] == [(50, 50_000), (100, 100_000)]


def test_many_curves_have_pages_and_a_search(look):
    story = trained(2, **{name: lambda step, rank: 1 for name in ("lr/1", "lr", *"abcdefghijk", "loss")})

    def titles(**focus):
        return [curve.title for curve in look(story, **focus).draw().charts.curves]

    assert titles() == ["Loss", "Learning rate", *"abcdefgh"]
    assert titles(offset=10) == [*"ijk", "Learning rate 2"]
    assert titles(curves="RATE") == ["Learning rate", "Learning rate 2"]
    assert "No curve has “zz” in its name" in words(look(story, curves="zz").draw().html)


def test_another_job_is_laid_over_the_curves_and_begins_at_the_same_time(look, tmp_path):
    earlier = Story(start=START - 1000).meet(2).measure(6, range(1, 11), loss=lambda step, rank: 7)
    earlier.pulse(6, 10).write(tmp_path, "yesterday")
    story = trained(10, loss=lambda step, rank: 1)
    [loss] = look(story, versus="yesterday", axis="time").draw().charts.curves
    assert {point.mean for point in loss.other} == {7}
    assert steps_of(loss.other) == pytest.approx(steps_of(loss.kept), abs=0.001)

    said = words(look(story, versus="yesterday").draw().html)
    assert f"A: yesterday B: this job {eb.compare('yesterday', 'job-1', tmp_path).summary}" in said

    picture = look(story, versus="../gone").draw()
    assert "The other job cannot be shown" in words(picture.html)
    assert picture.charts.curves[0].kept
    job = eb.open(tmp_path, "job-1")
    assert job.views.training(versus="yest") == job.views.training(versus=eb.open(tmp_path, "yesterday"))
    with pytest.raises(LogError, match="names no jobs"):
        job.views.training(versus="gone")


@pytest.mark.parametrize(
    ("story", "reason"),
    [
        (recovered(), "--no-metrics"),
        (Story.recent(-3600).meet(2), "Curves begin with the first optimizer step"),
        (Story().meet(2).add(9, "", ev.JobEnded("failed")), "made no optimizer step"),
    ],
)
def test_a_view_without_curves_says_why(look, story, reason):
    assert reason in words(look(story).draw().html)


def test_other_views_read_no_curves(look, monkeypatch):
    asked = []
    monkeypatch.setattr(CurveReader, "curves", lambda *arguments: asked.append(arguments))
    assert "mnist" in look(resumed_badly(), view="header").draw().html
    assert "Timeline" in look(resumed_badly(), "job-2", view="overview").draw().html
    assert not asked


def test_the_report_and_a_saved_notebook_have_the_curves_as_pictures(look, tmp_path):
    story = resumed_badly().measure(31, [101, 102], **dict.fromkeys(("loss", NASTY), lambda *_: math.inf))
    still = with_still_charts(look(story.pulse(31, 102), scale="log").draw())
    report = eb.open(tmp_path).report(tmp_path / "report.html").read_text()
    for page in (still, report):
        assert 'aria-label="Loss"' in page
        for title in ("Steps that were redone", "NaN or infinite", "Save at step 50 (good)"):
            assert f"<title>{title}</title>" in page
        assert "<script" not in page


def test_the_phases_are_those_of_the_zoom_or_else_of_the_latest_steps(look):
    phases = {
        "phase/data": lambda step, rank: 0.09 if rank == 1 and step <= 50 else 0.01,
        "phase/waiting": lambda step, rank: 0.08 if rank == 0 and step <= 50 else 0,
    }
    story = trained(100, loss=lambda step, rank: 1, **phases)
    assert "Rank 0 10.0 ms 10.0 ms Rank 1 10.0 ms 10.0 ms" in words(look(story).draw().html)
    slow = "Rank 0 10.0 ms 80.0 ms 90.0 ms Rank 1 90.0 ms 90.0 ms"
    assert slow in words(look(story, span=(10, 40)).draw().html)
    assert [curve.name for curve in look(story, curves="phase/").draw().charts.curves] == list(phases)


def test_one_straggler_among_16384_ranks_has_a_row_and_a_column():
    splits = {rank: {"forward": 0.1, "waiting": 0.2} for rank in range(16_384)} | {9001: {"forward": 0.3}}
    bars = phase_bars(scene_of(recovered().moment(30)), splits)
    assert "Rank 9001 busiest 300 ms" in words(bars)
    assert "Rank 9001 works for 300 ms, the longest of ranks 8960-9215" in bars
    assert len(bars) < 20_000


def changes_of(model):
    document, changes = Document(), []
    document.add_root(model)
    document.on_change(changes.append)
    return changes


def test_a_new_step_sends_a_few_rows_and_no_figure(look, tmp_path):
    story = trained(1500, loss=lambda step, rank: step, lr=lambda step, rank: 1)
    viewer, figures = look(story), CurveFigures(models.Column())
    figures.update(viewer.draw().charts)
    changes = changes_of(figures.layout)
    figures.update(viewer.draw().charts)
    assert not changes

    story.measure(156, range(1501, 1511), loss=lambda step, rank: step).pulse(156, 1510).write(tmp_path)
    figures.update(viewer.draw().charts)
    extent, patched, streamed, other_extent = changes
    assert extent.model.data["end"] == other_extent.model.data["end"] > [1510]
    assert (type(patched), type(streamed)) == (ColumnsPatchedEvent, ColumnsStreamedEvent)
    assert streamed.data["x"] == [1502, 1504, 1506, 1508, 1510]


def test_a_level_curve_has_a_wide_axis_until_it_moves(look):
    story, figures = trained(10, lr=lambda step, rank: 0.003), CurveFigures(models.Column())
    figures.update(look(story).draw().charts)
    state = figures.layout.select_one({"name": "state"}).data_source
    assert state.data["least_span"] == [1]
    figures.update(look(story.measure(7, [11], lr=lambda step, rank: 0.0029).pulse(7, 11)).draw().charts)
    assert state.data["least_span"] == [0.001]


def test_a_table_has_the_rows_that_it_was_last_given():
    table = Table("x")
    for values in ([1, 2, 3], [1, 2, 4, 5], [1, 2], [7, 2, 3], [], [1]):
        table.show([(value,) for value in values])
        assert table.source.data == {"x": values}
