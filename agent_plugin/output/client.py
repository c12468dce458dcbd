"""Starts a node's output relay, and asks it for things. Nothing here raises or waits without a limit."""

import contextlib
import json
import os
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from agent_plugin.output.held_channels import Held, HeldChannels
from agent_plugin.output.store import Place
from agent_plugin.probe import contract
from agent_plugin.probe.output import ask_relay, relayed_environment
from elasticboard.log import DirectoryLog, Recorder, safe_name
from elasticboard.system.stderr import warn

RELAY_NAME = "elasticboard-output"  # in its command line
NODE_LIMIT = 256 << 20  # bytes of output that a node keeps, over all its ranks and rounds
JOB_LIMIT = 8 << 30  # bytes that the nodes of a larger job share, besides rank 0's node
OPEN_PATIENCE = 20.0  # seconds; the relay may still be starting on a crowded host
ANSWER_PATIENCE = 0.5  # seconds for an answer from its memory
EXIT_PATIENCE = 0.5  # seconds for a dead worker's last words to be passed on
ROUND_PATIENCE = 5.0  # the same for all workers of a round; only a reader that has paused takes so long
STORE_PATIENCE = 1.0  # seconds that the node's exit waits for the log's storage
SLOW_READER_PATIENCE = 20.0  # seconds that the node's exit waits for a reader that is still taking output
START_GAP = 1.0  # seconds between attempts to replace a relay
_START = "import sys; sys.path.append(sys.argv[2]); from agent_plugin.output.relay import main; main()"


def node_limit(local_ranks: int, world_size: int, has_rank_0: bool) -> int:
    """Returns the bytes that a node may store. Rank 0 prints the most, so its node always gets the full."""
    return NODE_LIMIT if has_rank_0 else min(NODE_LIMIT, JOB_LIMIT * local_ranks // max(world_size, 1))


@dataclass(frozen=True)
class Streams:
    """What a worker is to be started with."""

    stdout: int | None  # None: the agent's own
    stderr: int | None
    env: dict[str, str]


class OutputRelay:
    """A node's handle on its relay. Until `start`, or if that fails, workers print as they would without."""

    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._process: subprocess.Popen[bytes] | None = None
        self._line: socket.socket | None = None
        self._places: dict[str, Place] = {}  # of the latest round's workers
        self._starting, self._closed = threading.Lock(), threading.Event()
        self._started_again = -START_GAP
        self._told = False
        self.is_wanted = True  # False under --no-output: then the log gets no tails either

    @property
    def is_running(self) -> bool:
        return self._line is not None and self._process is not None and self._process.poll() is None

    @property
    def pid(self) -> int | None:
        return self._process.pid if self._process else None

    @property
    def stores(self) -> bool:
        """Whether whole output reaches the log, so that pulses need not carry its tail."""
        return self.is_running and isinstance(self._recorder.log, DirectoryLog)

    def start(self, folder: str) -> None:
        """Starts the relay. Probes find it in the monitor's `folder`."""
        if sys.platform != "linux":
            return
        listener = socket.socket(socket.AF_UNIX)
        try:
            listener.bind(f"{folder}/{contract.OUTPUT_SOCKET}")
            listener.listen(socket.SOMAXCONN)
            line = self._launch(listener, [])
        except OSError as error:
            listener.close()
            warn(f"Cannot keep the workers' output: {error}. Training goes on.")
        else:
            threading.Thread(
                target=self._keep_alive, args=(line, listener), name=RELAY_NAME, daemon=True
            ).start()

    def _launch(self, listener: socket.socket, channels: list[Held]) -> socket.socket:
        """Starts the process, and returns the line to it. Raises OSError."""
        ours, theirs = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        with theirs, contextlib.ExitStack() as on_error:
            on_error.enter_context(ours)
            sockets = [theirs.fileno(), listener.fileno()]
            words = [RELAY_NAME, str(Path(__file__).parents[2]), *map(str, sockets), json.dumps(channels)]
            self._process = subprocess.Popen(
                [sys.executable, "-I", "-S", "-c", _START, *words],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                pass_fds=[*sockets, *(descriptor for channel in channels for descriptor in channel[:2])],
                start_new_session=True,  # like the workers, it is out of reach of Ctrl-Z
            )
            on_error.pop_all()
        ours.setblocking(False)
        self._line = ours
        return ours

    def _keep_alive(self, line: socket.socket, listener: socket.socket) -> None:
        """Holds the relay's channels open, and gives them to a new one whenever it is killed."""
        held = HeldChannels()
        with listener:
            while True:
                with line:
                    held.follow(line)
                # One that has ended before its first worker may be unable to run here.
                if not (held.were_used and (successor := self._start_again(listener, held))):
                    break
                line = successor
        held.release_all()

    def _start_again(self, listener: socket.socket, held: HeldChannels) -> socket.socket | None:
        """Returns the line to a new relay, or None once this handle is closed."""
        while True:
            with self._starting, contextlib.suppress(OSError):  # such as for want of memory
                if self._closed.is_set():
                    return None
                if time.monotonic() - self._started_again >= START_GAP:
                    self._started_again = time.monotonic()
                    line = self._launch(listener, list(held.by_path.values()))
                    break
            self._closed.wait(START_GAP)
        for worker, place in self._places.copy().items():
            self._ask({"type": "place", "worker": worker, "place": place}, ANSWER_PATIENCE)
        warn("The process that keeps the workers' output was killed, and has been started again.")
        return line

    def _ask(
        self, request: Mapping[str, object], patience: float, descriptors: Sequence[int] = ()
    ) -> tuple[bytes, list[int]]:
        """Returns the answer and its descriptors. Both are empty if none has come in time."""
        if line := self._line:
            with contextlib.suppress(OSError):
                ours, theirs = socket.socketpair()
                with ours:
                    with theirs:
                        socket.send_fds(line, [b"!"], [theirs.fileno()])
                    return ask_relay(ours, request, patience, descriptors)
        return b"", []

    @contextlib.contextmanager
    def streams(self, worker: str, stdout: int | None, stderr: int | None) -> Iterator[Streams]:
        """Gives the descriptors through which a new worker's output reaches these. None is the agent's."""
        wanted = [1 if stdout is None else stdout, 2 if stderr is None else stderr]
        answer, inlets = b"", list[int]()
        with contextlib.suppress(OSError):
            # Where the agent was started with one of them closed, the number is one of its own files by now.
            if all(os.get_inheritable(number) for number in wanted if number <= 2):
                answer, inlets = self._ask({"type": "open", "worker": worker}, OPEN_PATIENCE, wanted)
        try:
            if len(inlets) == 2:
                yield Streams(inlets[0], inlets[1], relayed_environment(worker, answer))
            else:
                if self._line and not self._told:
                    self._told = True
                    warn("Cannot keep a worker's output: a stream is closed, or the relay does not answer.")
                yield Streams(stdout, stderr, {})
        finally:
            for inlet in inlets:
                os.close(inlet)

    def store(self, worker: str, round: int, rank: int, local_ranks: Sequence[int], world_size: int) -> None:
        """Has a worker's output stored as that of a rank, from its first line on."""
        log, job = self._recorder.log, self._recorder.job
        if job and isinstance(log, DirectoryLog):
            limit = node_limit(len(local_ranks), world_size, 0 in local_ranks)
            node, offset = safe_name(self._recorder.node), self._recorder.clock.offset
            place = Place(os.path.join(log.source, job), node, round, rank, len(local_ranks), limit, offset)
            same_round = {other: known for other, known in self._places.items() if known.round == round}
            self._places = same_round | {worker: place}
            self._ask({"type": "place", "worker": worker, "place": place}, ANSWER_PATIENCE)

    def tail(self, worker: str, size: int, written_since: float = 0.0) -> str | None:
        """Returns the last bytes that a worker has printed, or nothing if they are older than asked.

        None means that its output does not pass through here.
        """
        request = {"type": "tail", "worker": worker, "size": size, "since": written_since}
        answer, _ = self._ask(request, ANSWER_PATIENCE)
        return answer[1:].decode(errors="replace") if answer else None

    def note(self, worker: str, text: str) -> dict[str, str]:
        """Adds text to a worker's stored output. Returns where its pipes and terminals lead, by path."""
        answer, _ = self._ask({"type": "note", "worker": worker, "text": text}, ANSWER_PATIENCE)
        return json.loads(answer) if answer else {}

    def catch_up(self, worker: str = "", store_patience: float = 0.0) -> bool:
        """Waits until what one worker, or every worker, has printed so far has reached its destination.

        Returns True if the time has run out while a slow reader was still taking it.
        """
        patience = EXIT_PATIENCE if worker else ROUND_PATIENCE
        request = {
            "type": "catch_up",
            "worker": worker,
            "patience": patience,
            "store_patience": store_patience,
        }
        return self._ask(request, patience + store_patience + ANSWER_PATIENCE)[0] == b"slow"

    def close(self) -> None:
        """Lets the relay end. It stays for as long as a child of a worker can still print."""
        # A container or a Slurm step ends with the agent, and takes the relay with it.
        deadline = time.monotonic() + SLOW_READER_PATIENCE
        while self.catch_up(store_patience=STORE_PATIENCE) and time.monotonic() < deadline:
            pass
        with self._starting:
            self._closed.set()
            line, self._line = self._line, None
        if line and self._process:
            with contextlib.suppress(OSError):  # the relay has ended
                line.shutdown(socket.SHUT_RDWR)
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._process.wait(ANSWER_PATIENCE)
