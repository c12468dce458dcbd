"""What the board says about nodes' health, exclusions and spares."""

import json

import pytest
from bokeh import models
from prometheus_client.parser import text_string_to_metric_families

from elasticboard import events as ev
from elasticboard.cli import main
from elasticboard.log import open_log
from elasticboard.reading import following, past_health
from elasticboard.reading.feed import Feed
from elasticboard.server.metrics import NODES, metrics
from elasticboard.state.timeline import lanes
from elasticboard.views.catalog import Catalog
from elasticboard.views.charts import POINTS, Chart, Charts, Line, thinned
from elasticboard.views.controls import why_not
from elasticboard.views.figures import Figures
from elasticboard.views.node_charts import node_charts
from elasticboard.views.report import report
from elasticboard.views.still_charts import still_charts
from tests.board.builder import Story, bad_gpu, recovered
from tests.board.reading import markup, scene_of, text, words


def charts_of(moment, **focus):
    return {chart.title: chart for chart in node_charts(scene_of(moment, **focus)).charts}


def test_the_overview_says_why_a_node_is_out_and_who_stands_by():
    shown = text(bad_gpu().moment(30), "overview")
    assert "node-1 is excluded: GPU 1 fell off the bus (Xid 79)." in shown
    assert "Readmit node-1" in shown
    assert "1 spare waiting to step in: node-4" in shown
    assert "spare" not in text(recovered().moment(30), "overview")


def test_the_faulty_node_comes_first_and_is_shown_in_detail():
    shown = text(bad_gpu().moment(30), "nodes")
    assert "3 active, 1 spare, 1 excluded" in shown
    assert (
        shown.index("node-1 excluded") < shown.index("node-0 active") < shown.index("node-4 spare, waiting")
    )
    assert "fell off the bus (Xid 79)" in shown.partition("Errors")[2].partition("InfiniBand")[0]
    assert "node-1 over time" in shown
    assert "node-2 over time" in text(bad_gpu().moment(30), "nodes", node="node-2")
    assert "no node of this name" in text(bad_gpu().moment(30), "nodes", node="node-9")


def test_a_node_can_be_excluded_or_readmitted_but_not_both():
    moment = bad_gpu().moment(30)
    shown = markup(moment, "nodes")
    assert 'data-verb="readmit" data-node="node-1"' in shown
    assert 'data-verb="exclude" data-node="node-1"' not in shown
    assert 'data-verb="exclude" data-node="node-0"' in shown
    assert why_not(scene_of(moment), "readmit", "node-1") is None
    assert why_not(scene_of(moment), "readmit", "node-0") == "node-0 is not excluded."


def test_readmission_clears_a_node_and_its_fault_stays_on_record():
    story = bad_gpu().add(31, "node-1", ev.NodeReadmitted("node-1"))
    moment = story.add(31, "node-1", ev.RendezvousWaiting("vacancy")).moment(31)
    table, _, record = text(moment, "nodes", node="node-1").partition("Faults and exclusions")
    assert "node-1 spare" in table
    assert "Xid" not in table
    assert "node-1 is readmitted" in record
    assert "Xid 79" in record


def test_the_timeline_tells_spares_and_excluded_nodes_from_nodes_that_are_down():
    moment = bad_gpu().moment(30)
    excluded, spare = lanes(moment.job, moment.now, ["node-1", "node-4"])
    assert (excluded.segments[-1].phase, spare.segments[-1].phase) == ("excluded", "spare")


def test_a_rank_names_its_gpu_and_a_gpu_its_rank():
    moment = bad_gpu().moment(30)
    assert "Node node-2 GPU 1 Host" in text(moment, "ranks", rank=3)
    assert "Node node-1 GPU 1 Host" in text(moment, "ranks", rank=3, round=1)
    assert "GPU 1 rank 3 90%" in text(moment, "nodes", node="node-2")


def test_the_node_of_a_culprit_comes_first():
    shown = text(Story().meet(2).pulse(10, 50).deadlock(12, 2).moment(12), "nodes")
    assert shown.index("node-2 active") < shown.index("Deadlock") < shown.index("node-0 active")


def test_the_figures_of_a_dead_node_do_not_pass_for_present_ones():
    moment = (
        Story().meet(2).read_health(8, gpus=0).lose(13, "node-0").read_health(14, 0, ["node-1"]).moment(14)
    )
    table = text(moment, "nodes").partition("Read at")[0]
    assert "2.0 GiB" not in table.partition("node-1 active")[0]
    assert "3.5 GiB" in table


def test_status_names_excluded_nodes_and_spares(tmp_path, capsys):
    story = bad_gpu(Story.recent(0, nodes=5, nproc=2, launcher=False))
    story.read_health(3600).write(tmp_path)  # heard from in the future, so that no node falls silent
    main(["status", str(tmp_path)])
    printed = capsys.readouterr().out
    assert "Excluded: node-1\nWaiting as spares: node-4\n" in printed
    assert "node-1 is excluded: GPU 1 fell off the bus (Xid 79)." in printed
    main(["status", str(tmp_path), "--json"])
    [excluded] = json.loads(capsys.readouterr().out)["excluded"]
    assert (excluded["node"], excluded["grounds"]) == ("node-1", "hardware")


def test_a_machine_without_gpus_has_no_gpu_panels():
    moment = Story().meet(2).read_health(6, gpus=0).read_health(8, gpus=0).moment(8)
    shown = text(moment, "nodes")
    assert "Host memory 2.0 GiB of 64.0 GiB" in shown
    assert not any(word in shown for word in ("GPU", "Port", "InfiniBand"))
    assert list(charts_of(moment)) == ["Host memory", "CPU throttling and pressure", "Free on /dev/shm"]


def test_a_log_without_health_says_so_and_has_no_charts():
    moment = recovered().moment(30)
    assert "no health readings" in text(moment, "nodes")
    assert not charts_of(moment)


def test_charts_have_a_line_for_each_gpu_and_a_mark_for_each_event():
    moment = bad_gpu().moment(30)
    assert [(line.label, line.values) for line in charts_of(moment)["GPU temperature"].lines] == [
        ("GPU 0", (60, 60, 60, 60)),
        ("GPU 1", (60, 60, 60, None)),
    ]
    assert [mark.kind for mark in node_charts(scene_of(moment)).marks] == ["fault", "exclusion", "restart"]


def test_a_replay_shows_the_node_as_it_was():
    story = bad_gpu()
    past = story.moment(30).at(story.start + 11)
    assert "Xid" not in text(past, "nodes", node="node-1")
    assert charts_of(past, node="node-1")["GPU use"].times == (story.start + 6, story.start + 10)


def test_a_long_chart_keeps_its_peaks_and_its_latest_points():
    values = tuple(99.0 if row == 1234 else 1.0 for row in range(5000))
    chart = thinned(Chart("", "", tuple(map(float, range(5000))), (Line("", values),)))
    assert len(chart.times) <= POINTS + 1
    assert max(chart.lines[0].values) == 99
    assert chart.times[-50:] == tuple(range(4950, 5000))


def test_an_update_keeps_the_figures_and_sends_only_what_has_changed():
    def charts(latest):
        steady = Chart("Steady", "", (1.0, 2.0), (Line("a", (1, 1)),))
        return Charts("node-0", (steady, Chart("Moving", "", (1.0, 2.0), (Line("b", (1, latest)),))))

    figures, changed = Figures(models.Column()), []
    figures.update(charts(2))
    plots = list(figures.layout.children)
    for source in figures.layout.select({"type": models.ColumnDataSource}):
        source.on_change("data", lambda attr, old, new: changed.append(list(new["y0"])))
    figures.update(charts(3))
    assert (figures.layout.children, changed) == (plots, [[1, 3]])


def test_a_still_chart_has_a_gap_for_a_missing_value():
    chart = Chart("", "", (0.0, 1.0, 2.0, 4.0), (Line("a", (0, 2, None, 1)),))
    assert 'd="M0,500 250,0h0M1000,250h0"' in still_charts(Charts("", (chart,)), 4.0)


def test_one_faulty_node_of_2048_leads_a_view_that_stays_small():
    story = Story(nodes=2048, launcher=False).meet(2).read_health(6).lose_gpu(7, "node-1500")
    story.add(7, "node-900", ev.HealthNotice("throttling", "GPU 1", "GPU 1 is slowed down by heat"))
    shown = markup(story.moment(8), "nodes")
    assert len(shown) < 30_000
    assert shown.index("node-1500") < shown.index("node-900") < shown.index("node-0")


def test_a_large_job_has_the_history_of_any_node(tmp_path, monkeypatch):
    monkeypatch.setattr(following, "HISTORY_MOST", 10)
    story = Story(nodes=2).meet(2)
    for minute in range(1, 1000):
        story.read_health(60 * minute, gpus=0)
    story.write(tmp_path, "job-1")
    writer = story.records[-1].writer
    open_log(tmp_path).writer("job-1", writer).append(
        [item for item in story.records if item.writer == writer]
    )
    moment = Feed.open(tmp_path).refresh()
    assert "node-1" not in moment.job.history
    minutes = [round((item.time - story.start) / 60) for item in moment.health_history("node-1")]
    assert minutes[0] == 1
    assert minutes[-60:] == list(range(940, 1000))
    assert 150 < len(minutes) < 450
    assert moment.at(story.start + 60 * 500).health_history("node-1")[-1].time == story.start + 60 * 500


def test_the_readings_that_are_kept_in_memory_are_bounded_and_span_the_job(monkeypatch):
    monkeypatch.setattr(past_health, "MAX_KEPT", 40)
    story, kept = Story(nodes=2).meet(2), past_health.KeptHealth()
    for minute in range(1, 200):
        before = len(story.records)
        kept.add(story.read_health(60 * minute, gpus=0).records[before:])
    times = [pulse.time - story.start for pulse in kept.pulses(story.moment(60 * 200).job, "node-1")]
    assert len(times) <= 20
    assert (times[0] < 60 * 40, times[-1]) == (True, 60 * 199)


def test_the_report_has_the_faulty_node_and_no_buttons():
    page = report(bad_gpu().moment(30))
    assert "Excluded: GPU 1 fell off the bus (Xid 79)" in words(page)
    assert "NVIDIA H100" in page
    assert 'aria-label="GPU temperature (°C)"' in page
    assert 'data-verb="' not in page


@pytest.mark.parametrize(
    ("blames", "expected"),
    [("code", "Fault The code's"), ("node", "Fault The node's: node-2"), ("unknown", None)],
)
def test_the_verdict_says_whose_fault_it_is(blames, expected):
    moment = recovered().moment(30)
    finding = ev.Finding(kind="x", severity="error", summary="", round=2, nodes=["node-2"], blames=blames)
    moment.__dict__["findings"] = [finding]
    shown = text(moment, "verdict").replace(" :", ":")
    assert expected in shown if expected else "Fault" not in shown
    assert ("Exclude node-2" in shown) == (blames == "node")


def scraped(story, folder):
    story.add(3600, "", ev.LauncherStarted("mnist", "host", 1, 1, 1, 1)).write(folder)
    families = text_string_to_metric_families(metrics(Catalog(open_log(folder))).decode())
    return {
        (sample.name.removeprefix("elasticboard_"), *own.values()): sample.value
        for family in families
        for sample in family.samples
        for own in [{key: value for key, value in sample.labels.items() if key not in ("job_id", "name")}]
    }


def test_metrics_have_health_exclusions_and_spares(tmp_path):
    values = scraped(bad_gpu(Story.recent(0, nodes=5, nproc=2, launcher=False)), tmp_path)
    assert (values["nodes", "spare"], values["nodes", "excluded"], values["excluded_nodes",]) == (1, 1, 1)
    assert (values["hardware_faults_total", "xid"], values["exclusions_total", "hardware"]) == (1, 1)
    assert (values["gpu_lost", "GPU 1", "node-1"], values["gpu_lost", "GPU 1", "node-0"]) == (1, 0)
    assert ("gpu_throttled", "GPU 1", "node-1") not in values
    assert values["gpu_utilization_ratio", "GPU 0", "node-0"] == 0.9


def test_metrics_of_a_large_job_name_a_bounded_number_of_nodes_and_the_faulty_one(tmp_path):
    story = Story.recent(0, nodes=NODES + 10, launcher=False).meet(2).read_health(6).lose_gpu(7, "node-40")
    nodes = {key[-1] for key in scraped(story, tmp_path) if key[0] == "gpu_power_watts"}
    assert (len(nodes), "node-40" in nodes) == (NODES, True)
