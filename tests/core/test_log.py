import json
import random
import shutil
import threading

import pytest

from elasticboard import events as ev
from elasticboard.events.codec import encode
from elasticboard.log import LogError, Recorder, lines, open_log, recent, recorder
from elasticboard.reading.feed import Feed
from elasticboard.state import Job
from tests.stories import Story
from tests.waiting import wait_for


def a_story():
    story = Story(3).trains().checkpoint(0, "save", "/data/grün 模型.pt", step=40)
    story.raises([1], "OSError", 'a "quoted"\nmessage', at=7).lose_connection([0, 2]).ends(action="restart")
    return story.new_round(3).trains().blocked([0, 2], "all_reduce", 53).blocked([1], "barrier", 53)


def write(folder, records, job="job"):
    log = open_log(folder)
    for writer in {record.writer for record in records}:
        log.writer(job, writer).append([record for record in records if record.writer == writer])
    return log


def read(folder):
    return Feed.open(folder).refresh().job


def test_a_writer_killed_at_any_byte_loses_only_the_torn_line(tmp_path):
    events = [
        record for record in a_story().records if record.node == "node-1" and isinstance(record, ev.Event)
    ]
    write("log", events)
    path = tmp_path / "log/job/node-1.a.events.jsonl"
    whole = path.read_bytes()
    for size in range(len(whole) + 1):
        path.write_bytes(whole[:size])
        job = read("log")
        assert (job.events, job.damaged) == (events[: whole[: size + 1].count(b"\n")], 0)


@pytest.mark.parametrize("seed", range(20))
def test_following_interleaved_writers_equals_reading_afterwards(tmp_path, seed):
    chance = random.Random(seed)
    write("whole", a_story().records)
    unwritten = {path.name: path.read_bytes() for path in (tmp_path / "whole/job").glob("*.*.jsonl")}
    open_log("live").writer("job", "none").append([])
    feed = Feed.open("live")
    while unwritten:
        name, size = chance.choice(sorted(unwritten)), chance.randint(1, 400)
        with (tmp_path / "live/job" / name).open("ab") as file:
            file.write(unwritten[name][:size])
        unwritten[name] = unwritten[name][size:]
        if not unwritten[name]:
            del unwritten[name]
        feed.refresh()
    assert feed.refresh().job == read("whole")


@pytest.mark.parametrize("seed", range(10))
def test_replay_equals_what_was_seen_live(seed):
    records = a_story().records
    count = random.Random(seed).randint(1, len(records))
    assert Job("job").extended(records).until(records[count - 1].time) == Job("job").extended(records[:count])


@pytest.mark.parametrize("seed", range(60))
def test_random_damage_is_never_fatal(tmp_path, seed):
    chance = random.Random(seed)
    records = a_story().records
    write("log", records)
    path = chance.choice(sorted((tmp_path / "log/job").glob("*.*.jsonl")))
    data = bytearray(path.read_bytes())
    for _ in range(3):
        data[chance.randrange(len(data))] = chance.choice([chance.randrange(256), ord("7"), ord("-")])
    path.write_bytes(data)
    moment = Feed.open("log").refresh()
    assert len(moment.job.events) >= sum(isinstance(record, ev.Event) for record in records) - 6
    assert moment.state in ("lost", "starting", "restarting", "running", "stalled", "hung")


@pytest.mark.parametrize(
    "damage",
    [
        b"not json",
        b"\x00" * 100,
        b"[]",
        b'{"kind":"worker_started","rank":"x"}',
        b"[" * 100_000,
        b"\xff\xfd",
        b"x" * 300_000,
    ],
    ids=range(7),
)
def test_a_damaged_line_is_skipped_and_counted(tmp_path, monkeypatch, damage):
    monkeypatch.setattr(lines, "MAX_LINE", 200_000)
    records = a_story().records
    write("log", records)
    path = tmp_path / "log/job/node-0.a.events.jsonl"
    first, rest = path.read_bytes().split(b"\n", 1)
    path.write_bytes(b"\n".join((first, damage, rest)))
    job = read("log")
    assert (job.events, job.damaged) == (Job("job").extended(records).events, 1)


def test_unknown_kinds_and_fields_of_a_later_version_are_skipped(tmp_path):
    write("log", [ev.TrainingBegan(writer="w", seq=1)])
    with (tmp_path / "log/job/w.events.jsonl").open("a") as file:
        file.write('{"kind":"teleported"}\n{"kind":"training_began","writer":"w","seq":2,"colour":"red"}\n')
    job = read("log")
    assert ([event.seq for event in job.events], job.damaged) == ([1, 2], 0)


@pytest.mark.parametrize(
    ("encoding", "newline"), [("utf-8-sig", "\n"), ("utf-8", "\r\n"), ("utf-8", "\r"), ("utf-16", "\r\n")]
)
def test_a_log_that_an_editor_saved_again_reads_the_same(tmp_path, encoding, newline):
    write("log", a_story().records)
    clean = read("log")
    for path in (tmp_path / "log/job").iterdir():
        path.write_bytes(
            path.read_text(encoding="utf-8").rstrip("\n").replace("\n", newline).encode(encoding)
        )
    assert read("log") == clean


def test_a_newer_major_version_is_refused_clearly(tmp_path):
    write("log", a_story().records)
    (tmp_path / "log/job/job.json").write_text(json.dumps({"format": "elasticboard", "version": 2}))
    with pytest.raises(LogError, match=r"log format 2.*Upgrade"):
        Feed.open("log")


def test_what_is_no_log_is_refused_clearly(tmp_path):
    (tmp_path / "photos").mkdir()
    with pytest.raises(LogError, match="no job in"):
        Feed.open("photos")
    (tmp_path / "photos/cat.png").touch()
    with pytest.raises(LogError, match="not an elasticboard log"):
        Feed.open("photos")
    with pytest.raises(LogError, match="is empty"):
        Feed.open("photos/cat.png")


def test_a_job_is_found_by_id_prefix_folder_or_age():
    for job in ("old-1", "new-1"):
        write("log", a_story().records, job)
    assert [Feed.open(*args).job_id for args in (["log"], ["log", "old"], ["log/old-1"])] == [
        "new-1",
        "old-1",
        "old-1",
    ]
    with pytest.raises(LogError, match="names no jobs"):
        Feed.open("log", "../elsewhere")


def test_a_path_that_is_not_utf8_is_still_logged():
    assert b"/data/?.pt" in encode(ev.CheckpointMoved(0, 1, "/data/\udcff.pt"))


def test_records_wait_out_a_broken_log_and_the_excess_is_counted(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(recorder, "QUEUE_LIMIT", 10)
    monkeypatch.setattr(recorder, "RETRY_AFTER", 0.01)
    (tmp_path / "log").touch()
    writer = Recorder(open_log("log"), "node")
    writer.attach("job")
    for number in range(13 + recent.RECENT_EVENTS):
        writer.emit(ev.FindingCleared(str(number)))
    wait_for(lambda: "Cannot write" in capsys.readouterr().err, "the warning")
    (tmp_path / "log").unlink()
    assert writer.flush(30)
    writer.pulse(ev.Pulse())
    writer.close(30)
    first_and_last = [*range(10), *range(13, 13 + recent.RECENT_EVENTS)]
    assert [int(event.key) for event in read("log").events] == first_and_last
    assert (read("log").dropped, capsys.readouterr().err) == (3, "")


def test_a_log_that_blocks_does_not_block_its_user():
    log, release = open_log("log"), threading.Event()
    open_writer = log.writer
    log.writer = lambda *args: release.wait() and open_writer(*args)
    writer = Recorder(log, "node")
    writer.attach("job")
    writer.emit(ev.TrainingBegan())
    assert not writer.flush(0.05)
    release.set()
    writer.close(30)
    assert len(read("log").events) == 1


def test_a_deleted_log_comes_back():
    writer = Recorder(open_log("log"), "node")
    writer.attach("job")
    writer.emit(ev.TrainingBegan())
    writer.flush(30)
    shutil.rmtree("log")
    writer.emit(ev.JobEnded("succeeded"))
    writer.close(30)
    assert read("log").end.outcome == "succeeded"


def test_removing_a_job_leaves_other_peoples_files(tmp_path):
    log = write("log", a_story().records)
    (tmp_path / "log/job/notes.txt").write_text("mine")
    log.remove("job")
    assert [path.name for path in (tmp_path / "log/job").iterdir()] == ["notes.txt"]


def test_what_cannot_be_written_by_the_end_is_set_aside(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(recorder.tempfile, "tempdir", str(tmp_path))
    (tmp_path / "log").touch()
    writer = Recorder(open_log("log"), "node")
    writer.attach("job")
    writer.emit(ev.JobEnded("failed", "why"))
    writer.close(0.1)
    (folder,) = tmp_path.glob("elasticboard-unwritten-*")
    assert (read(folder).end.cause, f"They are in {folder}" in capsys.readouterr().err) == ("why", True)
