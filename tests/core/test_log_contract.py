"""What every kind of log must do."""

import secrets
import time

import pytest
from msgspec.structs import replace

from benchmarks.simulated import Simulation
from elasticboard import events as ev
from elasticboard.cli import main
from elasticboard.log import LogError, Recorder, open_log
from elasticboard.log.export import export
from elasticboard.reading import following
from elasticboard.reading.feed import Feed
from elasticboard.state import Job
from tests.core.test_log import a_story, read, write
from tests.stories import Story
from tests.waiting import wait_for


@pytest.fixture(params=["directory", pytest.param("etcd", marks=pytest.mark.slow)])
def source(request):
    if request.param == "directory":
        return "log"
    return f"etcd://{request.getfixturevalue('shared_etcd').endpoints}/{secrets.token_hex(4)}"


def step(seq, writer="w"):
    return ev.TrainingBegan(writer=writer, seq=seq, time=float(seq))


def test_what_is_written_is_read(source):
    records = a_story().records
    write(source, records)
    assert read(source) == Job("job").extended(records)


def test_measurements_reach_their_readers_and_an_export_but_no_job(source):
    story, table = Story(1), ev.Table((0,), (1, 2), (0.0, 0.0), {"loss": (0.5, "inf")})
    spike = ev.Table((0,), (3,), (0.0,), {"loss": (9.0,)}, "spikes")
    story.add(0, ev.Measurements((table,))).add(0, ev.Measurements((spike,))).later(1).pulse([0], step=3)
    export(write(source, story.records), "job", "copy")
    for moment in (Feed.open(source).refresh(), Feed.open("copy").refresh()):
        assert [(item.step, item.value) for item in moment.measured()] == [
            (1, 0.5),
            (2, float("inf")),
            (3, 9),
        ]
        assert [point.high for point in moment.curves().by_name["loss"][0].points][::2] == [0.5, 9.0]
        assert [event.kind for event in moment.job.events] == [
            "node_started",
            "round_started",
            "worker_started",
        ]


def test_each_poll_has_all_that_is_new_and_nothing_else(source):
    log = open_log(source)
    writers = [log.writer("job", name) for name in "ab"]
    writers[0].append([])
    reader = log.reader("job")
    for seq in range(1, 30):
        assert reader.poll().records == []
        writers[seq % 2].append([step(seq, "ab"[seq % 2])])
        assert reader.poll().records == [step(seq, "ab"[seq % 2])]


def test_only_the_latest_pulse_is_kept(source):
    log = open_log(source)
    writer, reader = log.writer("job", "w"), log.reader("job")
    for seq in (1, 4):
        for number in range(seq, seq + 3):
            writer.publish(ev.Pulse(writer="w", seq=number))
        assert [pulse.seq for pulse in reader.poll().records] == [seq + 2]
    assert [pulse.seq for pulse in log.reader("job").poll().records] == [6]


def test_records_of_megabytes_and_batches_of_thousands_arrive(source):
    large = ev.JobEnded("failed", secrets.token_hex(3_000_000), writer="w", seq=1, time=1.0)
    records = [large, *map(step, range(2, 5000))]
    write(source, records)
    assert read(source).events == records


def test_jobs_are_listed_newest_first_and_kept_apart(source):
    log = open_log(source)
    assert log.jobs() == []
    for seq, job in enumerate(("job", "job-2", "grün 模型"), 1):
        write(source, [step(seq)], job)
    assert [entry.id for entry in log.jobs()] == ["grün 模型", "job-2", "job"]
    assert log.reader("job").poll().records == [step(1)]
    log.remove("job")
    assert log.reader("job-2").poll().records == [step(2)]
    with pytest.raises(LogError, match=r"no job|does not exist"):
        log.reader("job").poll()
    with pytest.raises(LogError, match="not a job id"):
        log.reader("../job-2")


def test_commands_arrive_once_and_in_order(source):
    log = write(source, [step(1)])
    commands, reader = [ev.Command(str(number), "stop", 1.0, 1) for number in range(9)], log.commands("job")
    for batch in (commands[:6], [], commands[6:]):
        for command in batch:
            log.send("job", command)
        assert reader.poll() == batch


def test_a_stream_moves_to_the_job_that_the_rendezvous_names(source):
    log = open_log(source)
    writer = Recorder(log, "node")
    writer.emit(ev.TrainingBegan())
    for job, final in (("guess", False), ("real", True), ("too-late", True)):
        writer.attach(job, final)
        writer.flush(30)
    writer.close()
    assert ([job.id for job in log.jobs()], len(read(source).events)) == (["real"], 1)


def test_waiting_nodes_share_a_claim_until_it_is_released(source):
    log = open_log(source)
    assert [log.claim("launch", "a"), log.claim("launch", "b"), log.claim("other", "c")] == ["a", "a", "c"]
    log.release("launch")
    assert (log.claim("launch", "d"), log.jobs()) == ("d", [])


def test_writers_and_readers_with_other_clocks_use_the_jobs(source, monkeypatch):
    def skewed(seconds, make):
        with monkeypatch.context() as patch:
            patch.setattr(time, "time", lambda real=time.time: real() + seconds)
            return make()

    log, offsets = open_log(source), {"a": 0, "b": 300, "c": -300}
    writers = [skewed(offset, lambda n=name: Recorder(log, n)) for name, offset in offsets.items()]
    for writer in writers:
        writer.attach("job")
        writer.emit(ev.NodeStarted("train", "host", 1, backend="c10d", max_nodes=3))
        writer.flush(30)
    for writer in reversed(writers):
        time.sleep(0.5)  # further apart than the offsets' error
        writer.emit(ev.TrainingBegan())
        writer.flush(30)
    feed = skewed(3600, lambda: Feed(log, "job"))
    moment = wait_for(lambda: (seen := feed.refresh()).state == "starting" and seen, "the reader to catch on")
    assert [event.node for event in moment.job.all(ev.TrainingBegan)] == ["c", "b", "a"]
    assert set(moment.job.node_states(moment.now).values()) == {"waiting"}
    (finding,) = moment.findings
    assert (finding.kind, finding.nodes, finding.culprits) == ("clock_skew", ["b", "c"], [])
    assert {event.node: round(event.ahead) for event in moment.job.all(ev.ClockSkewed)} == {
        "b": 300,
        "c": -300,
    }
    for writer in writers:
        writer.close()


def test_export_copies_a_job_and_overwrites_nothing(source, capsys):
    log = write(
        source, [replace(item, kept=True) if item.kind == "pulse" else item for item in a_story().records]
    )
    assert main(["export", source, "-o", "copies"]) == 0
    assert (read("copies"), open_log("copies").jobs()) == (read(source), log.jobs())
    assert main(["export", source, "-o", "copies"]) == 2
    assert "exists already" in capsys.readouterr().err


def test_prune_deletes_only_old_finished_jobs(source, capsys):
    for job, age, ended in (("old", 3, True), ("new", 1, True), ("silent", 3, False), ("live", 0, False)):
        shift = time.time() - age * 86_400 - Story().now
        story = Story().add(0, ev.JobEnded("succeeded")) if ended else Story()
        log = write(source, [replace(record, time=record.time + shift) for record in story.records], job)

    def left(*flags):
        assert main(["prune", source, *flags]) == 0
        return {entry.id for entry in log.jobs()}

    assert left("--older-than=2d", "--dry-run") == {"old", "new", "silent", "live"}
    assert "Would delete old (succeeded" in capsys.readouterr().out
    assert left("--older-than=2d") == {"new", "silent", "live"}
    assert left("--older-than=0s", "--lost") == {"live"}
    with pytest.raises(SystemExit):
        main(["prune", source])


def test_a_replay_fetches_the_evidence_that_was_dropped_from_memory(source, monkeypatch):
    monkeypatch.setattr(following, "OLD_EVIDENCE_MOST", 10)
    job = Simulation(source, 2, 1_700_000_000.0)
    job.begin_round()
    job.train(60)
    job.hang(3, idle=20)
    stalled = job.now + 1
    job.train(60)
    job.pause(5)
    job.train(60)
    present = Feed.open(source).refresh()
    assert len(present.job.all(ev.Snapshot)) == 16
    assert (present.at(stalled).state, present.at(stalled).findings[0].culprits) == ("stalled", [3])
