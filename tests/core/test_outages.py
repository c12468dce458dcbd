"""What a node knows of its job while the log's storage fails, and what the log has afterwards."""

import contextlib
import errno
import os
import socket
import subprocess
import threading
from pathlib import Path
from types import SimpleNamespace

import pytest

from agent_plugin.fallback import outages, peers
from agent_plugin.fallback.job_view import JobView
from agent_plugin.fallback.relay import Relay, fetch
from agent_plugin.monitor import safety, slow_files
from agent_plugin.monitor.file_waits import file_wait, with_mount
from agent_plugin.reporting import reporter
from agent_plugin.supervision import stuck_workers as stuck
from elasticboard import events as ev
from elasticboard.log import LogError, Recorder, lines, mounts, open_log, recorder
from elasticboard.log.failure import CallTracker, Failure
from elasticboard.log.recent import RecentRecords
from tests.core.test_log import read, write
from tests.stories import Story
from tests.waiting import wait_for


class HangingLog:
    """A log on which no call returns until `back` is set."""

    source = "log"

    def __init__(self):
        self.back = threading.Event()

    def __getattr__(self, name):
        self.back.wait()
        return getattr(open_log("log"), name)


@pytest.fixture
def start_node():
    """Gives nodes that share one hanging log, each with its relay's contact."""
    log, nodes = HangingLog(), []

    def start(name, rank):
        nodes.append(node := Recorder(log, name))
        node.attach("job")
        node.round = 1
        node.emit(ev.RoundStarted(rank, 2, 2, (rank,)), ev.WorkerStarted(rank, 0, 100 + rank, name))
        relay = Relay(node)
        relay.listen("127.0.0.1")
        return node, relay.contact

    yield start
    log.back.set()
    for node in nodes:
        node.close(30)


def view_of_both(own, contact):
    view = JobView(own)
    view.peers.begin_round(1, {"b": contact})
    wait_for(lambda: len(view.moment().job.nodes) == 2, "the other node's records")
    return view


def test_a_node_sees_the_whole_job_without_the_log_and_each_record_once_with_it(start_node):
    (own, _), (other, contact) = start_node("a", 0), start_node("b", 1)
    view = view_of_both(own, contact)
    assert view.moment().job.round.workers.keys() == {0, 1}
    (failed,) = wait_for(lambda: view.moment().job.all(ev.LogFailed), "the outage to be noticed")
    assert (failed.problem, failed.node) == ("hung", "a")
    own.log.back.set()
    wait_for(lambda: view.moment().job.all(ev.LogRestored), "the log to be back")
    assert own.flush(30) and other.flush(30)
    assert view.moment().job.all(ev.WorkerStarted) == read("log").all(ev.WorkerStarted)
    assert len(read("log").all(ev.WorkerStarted)) == 2


def test_a_peer_that_never_learned_the_jobs_clock_is_put_on_ours(start_node, monkeypatch):
    monkeypatch.setattr(peers, "LATE_AFTER", 0.0)
    (own, _), (other, contact) = start_node("a", 0), start_node("b", 1)
    other.clock.offset = 3_600.0
    workers = view_of_both(own, contact).moment().job.round.workers
    assert abs(workers[1].time - workers[0].time) < 600


def test_a_relay_answers_only_with_its_secret_and_only_what_is_new(start_node):
    _, contact = start_node("a", 0)
    assert fetch(contact._replace(secret="another"), 0, 0.0) is None
    assert fetch(contact._replace(secret="long" * 100), 0, 0.0) is None
    answer = wait_for(lambda: fetch(contact, 1, 0.0), "an answer")
    assert [type(record) for record in answer.records] == [ev.WorkerStarted]


@pytest.mark.parametrize(
    "sent", [b"", b"{", b"GET / HTTP/1.1\r\n\r\n", b"\x80\x04N.", b"[" * 9999, b'{"secret":"\\ud800"}\n']
)
def test_a_relay_hangs_up_on_a_stranger_and_goes_on(sent, start_node):
    _, contact = start_node("a", 0)
    with socket.create_connection((contact.host, contact.port), 60) as stranger:
        stranger.sendall(sent)
        with contextlib.suppress(ConnectionResetError):
            assert stranger.recv(1) == b""
    assert wait_for(lambda: fetch(contact, 0, 0.0), "an answer").records


def test_memory_keeps_what_explains_the_latest_rounds_however_much_follows():
    story, recent = Story(1).new_round(1).new_round(1), RecentRecords(limit=3)
    for number in range(10):
        story.add(0, ev.FindingCleared(str(number))).pulse([0], step=number)
    for record in story.records:
        recent.add(record)
    kept = recent.after(0)
    assert [item.round for item in kept if type(item) is ev.RoundStarted] == [2, 3]
    assert [item.key for item in kept if type(item) is ev.FindingCleared] == ["7", "8", "9"]
    assert (type(kept[0]), [item.ranks[0].step for item in kept if type(item) is ev.Pulse]) == (
        ev.NodeStarted,
        [9],
    )


@pytest.mark.parametrize(
    ("script", "logged", "told"),
    [
        ([(1, "hung"), (9, "")], [], 0),  # a busy server
        ([(3, "hung"), (9, "")], [ev.LogFailed, ev.LogRestored], 0),
        ([(8, "hung"), (1, ""), (8, "hung"), (9, "")], [ev.LogFailed, ev.LogRestored], 2),
        ([(8, "hung"), (9, "")] * 2, [ev.LogFailed, ev.LogRestored] * 2, 2),
    ],
)
def test_an_outage_is_logged_once_and_only_the_first_long_one_is_told(
    script, logged, told, monkeypatch, capsys
):
    clock = SimpleNamespace(now=0.0)
    monkeypatch.setattr(outages, "time", SimpleNamespace(monotonic=lambda: clock.now))
    node = Recorder(open_log("log"), "a")
    watcher = outages.Outages(node)
    for seconds, problem in script:
        failure = Failure(problem, "", clock.now) if problem else None
        for _ in range(4 * seconds):
            clock.now += 0.25
            watcher.check(failure)
    node.close()
    assert [type(record) for record in node.recent()] == logged
    assert len(capsys.readouterr().err.splitlines()) == told


@pytest.mark.parametrize(
    ("error", "problem"),
    [
        (OSError(errno.ENOSPC, "No space left on device"), "full"),
        (OSError(errno.EDQUOT, "Disk quota exceeded"), "full"),
        (OSError(errno.EROFS, "Read-only file system"), "unwritable"),
        (LogError("Cannot reach etcd."), "unwritable"),
    ],
)
def test_a_full_log_is_told_from_a_broken_one(error, problem):
    calls = CallTracker("unwritable")
    calls.begin()
    assert calls.failure.problem == "hung"
    calls.fail(error)
    assert calls.failure.problem == problem
    calls.succeed()
    assert calls.failure is None


def test_a_read_that_fails_midway_loses_nothing(monkeypatch):
    story = Story(2)
    reader, whole = write("log", story.records).reader("job"), lines.LineFollower.read

    def fails_at_the_second_node(self):
        if "node-1.a.events" in self._path:
            raise OSError(errno.EIO, "Input/output error")
        return whole(self)

    with monkeypatch.context() as patch, pytest.raises(LogError, match="Input/output error"):
        patch.setattr(lines.LineFollower, "read", fails_at_the_second_node)
        reader.poll()
    assert sorted(reader.poll().records, key=ev.order) == story.records


def test_the_command_that_an_exit_prints_makes_the_log_whole(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(recorder.tempfile, "tempdir", str(tmp_path))
    node = Recorder(open_log("my log"), "node")
    node.attach("job")
    node.emit(ev.TrainingBegan())
    assert node.flush(30)

    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    node.clock.tend = full
    node.emit(ev.JobEnded("failed", "why"))
    node.close(0.1)
    command = capsys.readouterr().err.partition("on this host: ")[2].splitlines()[0]
    subprocess.run(command, shell=True, check=True)
    assert [type(event) for event in read("my log").events] == [ev.TrainingBegan, ev.JobEnded]


def reported(story, round, failed):
    """Returns what a leading node prints of a story, up to the end of its job."""
    said = []
    node = Recorder(write("log", story.records), "reporter")
    node.attach("job")
    node.clock.now = lambda: story.now
    speaker = reporter.Reporter(node, SimpleNamespace(troubled=True), "report", said.append)
    speaker.begin_round(round, lambda cause: None)
    wait_for(lambda: said, "a finding")
    speaker.end_job(speak=failed, failed=failed)
    node.close()
    return said


def test_a_bug_in_tracking_stalls_costs_no_verdict(monkeypatch, capsys):
    def bug(_):
        raise RuntimeError("a bug")

    monkeypatch.setattr(reporter, "current_stall", bug)
    monkeypatch.setattr(safety, "_told", set())
    story = Story(2).trains().blocked([0], "all_reduce", 9).blocked([1], "barrier", 9)
    said = reported(story, round=1, failed=False)
    assert said[0].startswith("ERROR Deadlock")
    assert capsys.readouterr().err.count("Cannot log a stall: RuntimeError: a bug") == 1


@pytest.mark.parametrize("began_in", [1, 2])
def test_a_bad_node_that_stays_is_told_of_once_with_what_is_needed(began_in):
    story = Story(2, min_nodes=2).trains()
    kept = ev.NodeKept("node-1", "hardware", "its GPU 0 fell off the bus", round=began_in)
    story.new_round(2).trains().add(1, kept)
    [warning] = reported(story, round=2, failed=True)
    assert "node-1 stays in the job" in warning and "Start one more agent" in warning


@pytest.fixture
def mount(tmp_path, monkeypatch):
    """Adds a line to a made-up table of mounts."""
    table = tmp_path / "mountinfo"
    monkeypatch.setattr(mounts, "MOUNT_TABLE", str(table))

    def add(point, kind, source):
        escaped = str(point).replace(" ", r"\040")
        with table.open("a") as file:
            print(f"1 1 0:1 / {escaped} rw shared:1 - {kind} {source} rw", file=file)

    add("/", "ext4", "/dev/sda1")
    return add


@pytest.mark.parametrize(
    ("kind", "source", "named"),
    [
        ("fuse", "mountpoint-s3", "mountpoint-s3"),
        ("fuse.gcsfuse", "my-bucket", "gcsfuse"),
        ("fuse.sshfs", "s3fs-host:/", None),
        ("nfs4", "filer:/vol", None),
    ],
)
def test_a_log_in_a_mounted_bucket_is_warned_of(kind, source, named, mount, tmp_path, capsys):
    mount(tmp_path / "my bucket", kind, source)
    node = Recorder(open_log("my bucket/logs"), "node")
    node.attach("job")
    node.emit(ev.TrainingBegan())
    node.close(30)
    said = capsys.readouterr().err
    assert f"object-store mount ({named})" in said if named else not said


def test_a_files_mount_is_found_through_links(mount, tmp_path):
    mount(tmp_path / "data", "nfs4", "filer:/vol")
    Path("link").symlink_to("data/shards")
    wait = with_mount(ev.FileWait("open", f"{tmp_path}/link/0"))
    assert (wait.mount, wait.type, wait.source) == (f"{tmp_path}/data", "nfs4", "filer:/vol")
    assert with_mount(ev.FileWait("open", f"{tmp_path}/database")).mount == "/"


@pytest.mark.parametrize(
    ("wait", "shared"),
    [
        (ev.FileWait("read", "/filer/shard"), True),
        (ev.FileWait(), True),  # a fault on a mapped file
        (ev.FileWait("read", "/scratch/shard"), False),
        (None, False),  # in a driver
    ],
)
def test_a_worker_that_a_file_server_holds_is_not_its_nodes_fault(wait, shared, mount, monkeypatch):
    mount("/filer", "nfs4", "filer:/vol")
    monkeypatch.setattr(stuck, "file_wait", lambda pid, thread_id: wait)
    assert stuck.is_held_by_shared_storage([os.getpid()]) == shared


def test_a_hung_mount_holds_up_one_call_and_no_other_mount(mount, monkeypatch):
    mount("/hung", "nfs4", "filer:/vol")
    back, late = threading.Event(), threading.Event()
    with monkeypatch.context() as patch:
        patch.setattr(slow_files, "PATIENCE", 0.01)
        assert slow_files.without_hanging("/hung/a", back.wait, "default") == "default"
    monkeypatch.setattr(slow_files, "PATIENCE", 60)
    assert slow_files.without_hanging("/hung/b", lambda: "read", "default", late.set) == "default"
    assert slow_files.without_hanging("/well/c", lambda: "read", "default") == "read"
    back.set()
    assert late.wait(60)
    assert slow_files.without_hanging("/hung/b", lambda: "read", "default") == "read"


def test_a_wait_for_a_named_pipe_is_none_for_storage():
    os.mkfifo("pipe")
    with subprocess.Popen(["cat", "pipe"], stdout=subprocess.PIPE) as reader, open("pipe", "wb", 0) as pipe:
        pipe.write(b"\n")
        reader.stdout.readline()
        wait_for(lambda: ") S " in Path(f"/proc/{reader.pid}/stat").read_text(), "it to read on")
        assert file_wait(reader.pid, reader.pid) is None
