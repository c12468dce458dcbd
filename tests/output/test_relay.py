"""The relay between workers and their terminal, pipes or files."""

import contextlib
import fcntl
import os
import select
import signal
import struct
import subprocess
import sys
import termios
from types import SimpleNamespace

import psutil
import pytest

from agent_plugin.monitor import file_waits, known_lines, native_errors
from agent_plugin.monitor.pace import Pace
from agent_plugin.monitor.pulses import rank_pulse
from agent_plugin.monitor.worker import Worker
from agent_plugin.output import client
from agent_plugin.output.relay import STARTED_AGAIN
from elasticboard import events as ev
from tests.waiting import wait_for

EVERY_WAY = r"""
    import ctypes
    print([os.isatty(1) and tuple(os.get_terminal_size(1)), os.isatty(2), os.path.sameopenfile(1, 2)])
    for number in range(600):
        print("line", number, file=sys.stderr if number % 3 else sys.stdout)
    os.write(2, b"\r 10%\r\x1b[32m100%\x1b[0m\r\n")
    sys.stdout.buffer.write(b"\xff" + b"x" * 8_191 + b"\n")
    libc = ctypes.CDLL(None)
    libc.puts(b"from C"), libc.fflush(None)
    os.system("echo from a child >&2")
    os.write(2, b"last words")
    os.kill(os.getpid(), 9)
"""
STORED = [
    *(f"line {n}" for n in range(600)),
    "100%",
    "\ufffd" + "x" * 8_191,
    "from C",
    "from a child",
    "last words",
]


def terminal(columns=132, rows=43):
    outlet, inlet = os.openpty()
    resize(outlet, columns, rows)
    return outlet, inlet


def resize(descriptor, columns, rows):
    fcntl.ioctl(descriptor, termios.TIOCSWINSZ, struct.pack("4H", rows, columns, 0, 0))


def read_until(descriptor, end=None):
    """What comes up to these bytes, or else until no writer is left."""
    data = b""
    with contextlib.suppress(OSError):  # a terminal's end of file
        while not (end and end in data) and (more := os.read(descriptor, 1 << 16)):
            data += more
    return data


def received(node, tmp_path, kinds, relayed):
    """The exit code, and the bytes at each destination."""
    path = tmp_path / f"file-{relayed}"
    path.touch()
    makers = {
        "pipe": os.pipe,
        "terminal": terminal,
        "file": lambda: (os.open(path, os.O_RDONLY), os.open(path, os.O_WRONLY)),
    }
    ends = [makers[kind]() for kind in kinds]
    worker = node.start(EVERY_WAY, ends[0][1], ends[-1][1], relayed=relayed)
    for _, inlet in ends:
        os.close(inlet)
    data = [
        b"" if kind == "file" else read_until(outlet) for kind, (outlet, _) in zip(kinds, ends, strict=True)
    ]
    worker.wait()
    node.relay.catch_up()
    for outlet, _ in ends:
        os.close(outlet)
    return worker.returncode, data, path.read_bytes()


@pytest.mark.parametrize("kinds", ["terminal", "pipe", "file", "pipe pipe", "file pipe", "terminal file"])
def test_the_destinations_get_the_same_bytes_and_the_log_every_line(node, tmp_path, kinds):
    direct, relayed = (received(node, tmp_path, kinds.split(), relayed) for relayed in (False, True))
    assert relayed == direct
    assert direct[0] == -signal.SIGKILL
    lines = [line for line in node.lines() if not line.text.startswith("[")]
    order = sorted if kinds == "terminal file" else list  # a terminal does not announce its writes
    assert order(line.text for line in lines) == order(STORED)
    streams = {line.text: line.stream for line in lines}
    assert [streams["line 0"], streams["line 1"]] == (["stdout", "stderr"] if " " in kinds else ["both"] * 2)


def test_ranks_that_take_turns_keep_their_order_even_if_the_relay_is_late(node, tmp_path):
    source = r"""
        for _ in range(50):
            os.read(0, 1), os.write(1, b"{}\n"), os.write(os.open("{}", os.O_WRONLY), b"!")
    """
    turns = [tmp_path / "turn-0", tmp_path / "turn-1"]
    with contextlib.ExitStack() as stack:
        out = stack.enter_context(open(tmp_path / "out", "wb")).fileno()
        for turn in turns:
            os.mkfifo(turn)
        pipes = [stack.enter_context(open(turn, "r+b", buffering=0)) for turn in turns]
        workers = [node.start(source.format(n, turns[1 - n]), out, out, pipes[n], rank=n) for n in (0, 1)]
        psutil.Process(node.relay.pid).suspend()
        pipes[0].write(b"!")
        codes = [worker.wait(60) for worker in workers]
        psutil.Process(node.relay.pid).resume()
    assert (codes, node.texts(1)) == ([0, 0], ["1"] * 50)
    assert (tmp_path / "out").read_text() == "0\n1\n" * 50


def test_a_prompt_shows_at_once_and_the_window_can_be_resized(node):
    outlet, inlet = terminal()
    source = """
        import pdb, time
        name = input("Name? ")
        while os.get_terminal_size().columns != 90:
            time.sleep(0.01)
        pdb.set_trace()
        print("bye")
    """
    worker = node.start(source, inlet, inlet, stdin=inlet)
    os.close(inlet)
    assert read_until(outlet, b"Name? ").endswith(b"Name? ")
    assert [(line.text, line.is_open) for line in node.lines()] == [("Name? ", True)]
    resize(outlet, 90, 30)
    os.write(outlet, b"Ada\n")
    read_until(outlet, b"(Pdb) ")
    os.write(outlet, b"p name * 2\nc\n")
    assert b"'AdaAda'\r\n" in read_until(outlet)
    assert (worker.wait(60), node.texts()[-1].endswith("bye")) == (0, True)
    os.close(outlet)


def test_a_reader_that_leaves_breaks_the_pipe_as_it_would_have(node, tmp_path):
    outlet, inlet = os.pipe()
    with open(tmp_path / "err", "wb") as err:
        worker = node.start("while True: print('y')", inlet, err.fileno())
    os.close(inlet)
    read_until(outlet, b"y\n")
    os.close(outlet)
    assert worker.wait(60) == 1
    assert "BrokenPipeError: [Errno 32] Broken pipe" in node.texts()
    assert "BrokenPipeError" in (tmp_path / "err").read_text()


def test_a_child_that_outlives_rank_and_agent_still_prints(node, null):
    (outlet, inlet), (waits, go) = os.pipe(), os.pipe()
    worker = node.start("if not os.fork(): os.read(0, 1); print('late')", inlet, null, stdin=waits)
    os.close(inlet)
    relay = psutil.Process(node.relay.pid)
    assert worker.wait(60) == 0
    relay.terminate()  # as a scheduler does to every process
    node.relay.close()
    os.write(go, b"!")
    assert read_until(outlet) == b"late\n"
    relay.wait(60)
    assert node.texts() == ["late"]
    for descriptor in (outlet, waits, go):
        os.close(descriptor)


def test_storage_that_hangs_holds_up_nobody_and_the_gap_is_told(node, null):
    blocked = node.job / "output/1/0.0.node.log"
    blocked.parent.mkdir(parents=True)
    os.mkfifo(blocked)  # with nobody at its other end, opening it blocks like a stalled mount
    source = "print('first'); input(); [print('x' * 9_999) for _ in range(3_000)]; print('last')"
    worker = node.start(source, null, null, stdin=subprocess.PIPE)
    wait_for(lambda: node.relay.tail("1-0", 100), "the first line")
    node.relay.catch_up(store_patience=0.1)
    worker.communicate(b"\n", timeout=60)
    node.relay.catch_up()
    assert (worker.returncode, node.relay.tail("1-0", 100)) == (0, "last\n")
    with open(os.open(blocked, os.O_RDONLY | os.O_NONBLOCK)):
        blocked.unlink()
    wait_for(lambda: node.texts()[-1:] == ["last"], "the storage to catch up")
    [note] = [text for text in node.texts() if "lines are missing" in text]
    assert int(note.split()[1].replace(",", "")) + len(node.texts()) - 1 == 3_002


def test_a_full_disk_under_stdout_loses_only_that_output(node):
    with open("/dev/full", "wb") as full:
        worker = node.start("print('one'); print('two')", full.fileno(), full.fileno())
    assert (worker.wait(60), node.texts()) == (0, ["one", "two"])


@pytest.mark.parametrize("make", [terminal, os.pipe])
def test_fatal_lines_of_nccl_are_found_on_terminals_and_pipes(node, make):
    outlet, inlet = make()
    source = """
        print("host:77:99 [0] NCCL WARN NET/IB : Got completion from peer 10.0.0.2<4> with error 12")
        print("Watchdog caught collective operation timeout: WorkNCCL(SeqNum=5)", file=sys.stderr)
    """
    assert node.start(source, inlet, inlet).wait(60) == 0
    node.relay.catch_up("1-0")
    worker = Worker("1-0", 1, 0, Pace(0.0), relay=node.relay)
    assert native_errors.printed_by(worker).type == "a timeout in NCCL's watchdog"
    line = known_lines.latest(worker, 1.0)
    assert ("error 12" in line.text, line.is_own) == (True, True)
    os.close(outlet)
    os.close(inlet)


@pytest.mark.parametrize("make", [terminal, os.pipe])
def test_a_relay_that_is_killed_is_replaced_and_breaks_no_pipe(node, make):
    outlet, inlet = make()
    source = "print('before'); input(); [print(number) for number in range(600)]"
    worker = node.start(source, inlet, inlet, stdin=subprocess.PIPE)
    os.close(inlet)
    read_until(outlet, b"\n")
    assert node.texts() == ["before"]
    killed = os.pidfd_open(node.relay.pid)
    signal.pidfd_send_signal(killed, signal.SIGKILL)
    select.select([killed], [], [])
    worker.stdin.write(b"\n")
    worker.stdin.close()
    numbers = list(map(str, range(600)))
    assert (read_until(outlet).decode().split(), worker.wait(60)) == (numbers, 0)
    wait_for(lambda: node.texts()[-1] == "599", "the new relay to store")
    assert node.texts() == ["before", STARTED_AGAIN.decode().strip(), *numbers]
    os.close(outlet)
    os.close(killed)


def test_the_exit_waits_for_a_slow_reader(node, null, tmp_path, monkeypatch):
    monkeypatch.setattr(client, "ROUND_PATIENCE", 2.0)
    outlet, inlet = os.pipe()
    fcntl.fcntl(inlet, fcntl.F_SETPIPE_SZ, 4_096)
    assert node.start("for _ in range(40): os.write(1, b'x' * 4_000)", inlet, null).wait(60) == 0
    os.close(inlet)
    slowly = "import os, time\nwhile data := os.read(0, 4_096): os.write(1, data), time.sleep(0.09)"
    command, taken = [sys.executable, "-I", "-S", "-c", slowly], tmp_path / "taken"
    with open(taken, "wb") as file, subprocess.Popen(command, stdin=outlet, stdout=file):
        wait_for(lambda: taken.stat().st_size, "the reader to begin")
        node.relay.close()
        node.relay._process.kill()  # as at the end of a container
    assert taken.stat().st_size == 160_000
    os.close(outlet)


def test_without_its_relay_a_worker_starts_with_the_real_streams(node, tmp_path, capsys):
    os.kill(node.relay.pid, signal.SIGKILL)
    wait_for(lambda: not node.relay.stores, "the relay's end")
    with open(tmp_path / "out", "wb") as out:
        assert node.start("print('hello')", out.fileno(), out.fileno()).wait(60) == 0
    assert ((tmp_path / "out").read_text(), node.relay.tail("1-0", 100)) == ("hello\n", None)
    assert capsys.readouterr().err.count("Cannot keep a worker's output") == 1


@pytest.mark.parametrize(("rank", "size", "has_tail"), [(5, 64, True), (5, 65, False), (0, 2_048, True)])
def test_pulses_that_must_carry_tails_do_so_for_few_ranks(rank, size, has_tail):
    relay = SimpleNamespace(stores=False, is_wanted=True, tail=lambda *_: "last words")
    worker = Worker("token", 1, rank, Pace(0.0), relay=relay, joining=SimpleNamespace(world_size=size))
    assert bool(rank_pulse(worker, 0.0).output) == has_tail


def test_a_rank_that_waits_for_the_relay_waits_for_the_relays_file(node, null, monkeypatch):
    outlet, inlet = os.pipe()  # nobody reads it, which stands in for a mount that hangs
    worker = node.start("while True: print('x' * 999)", inlet, null)
    hung = ev.FileWait("write", "/mnt/train.out")
    monkeypatch.setattr(file_waits, "file_wait", lambda *ids: hung if ids == (node.relay.pid,) * 2 else None)
    wait_for(lambda: file_waits.relayed_wait(worker.pid, worker.pid, node.relay.pid) == hung, "a full pipe")
    assert file_waits.relayed_wait(os.getpid(), os.getpid(), node.relay.pid) is None
    os.close(outlet)
    os.close(inlet)
