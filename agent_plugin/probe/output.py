"""The probe's part in keeping a rank's output. Under `run`, the agent has usually done the main part."""

import contextlib
import errno
import functools
import json
import os
import socket
import sys
from collections.abc import Callable, Mapping, Sequence
from os import fstat
from stat import S_ISFIFO
from typing import Any

from . import contract
from .wrapping import like_builtin

PATIENCE = 5.0  # seconds for the relay's answer


def ask_relay(
    connection: socket.socket, request: Mapping[str, object], patience: float, descriptors: Sequence[int]
) -> tuple[bytes, list[int]]:
    """Sends a request with descriptors, and returns the answer with those that it has."""
    # `socket.send_fds` and `recv_fds` import a module when they are called, which the probe must not do.
    text = json.dumps(request).encode()
    rights = b"".join(number.to_bytes(4, sys.byteorder) for number in descriptors)
    connection.settimeout(patience)
    attached = [(socket.SOL_SOCKET, socket.SCM_RIGHTS, rights)] if rights else []
    connection.sendmsg([text[:1]], attached, socket.MSG_NOSIGNAL)
    connection.sendall(text[1:], socket.MSG_NOSIGNAL)
    connection.shutdown(socket.SHUT_WR)
    answer, received, _, _ = connection.recvmsg(1, socket.CMSG_SPACE(8), socket.MSG_CMSG_CLOEXEC)
    while more := connection.recv(1 << 16):
        answer += more
    return answer, [number for _, _, data in received for number in memoryview(data).cast("i")]


def relayed_environment(worker: str, answer: bytes) -> dict[str, str]:
    """Returns the variables for a worker whose request to open the relay has got this answer."""
    files = " ".join(map(str, json.loads(answer)))
    return {contract.RELAYED_VARIABLE: worker, contract.RELAYED_FILES_VARIABLE: files}


class Output:
    """Sends stdout and stderr through the node's relay, and hides where that differs from a file."""

    def __init__(self, folder: str) -> None:
        self._socket = f"{folder}/{contract.OUTPUT_SOCKET}"
        self._enabled = self._syncs_wrapped = False
        self._diverted = ""  # the worker's token, if this process has done it

    def enable(self) -> None:
        self._enabled = True
        self._act_like_files()

    def divert(self) -> None:
        """Puts the relay between this process and its stdout and stderr, unless it is there already."""
        worker = os.environ.get(contract.WORKER_VARIABLE)
        if self._enabled and worker and os.environ.get(contract.RELAYED_VARIABLE) != worker:
            with contextlib.suppress(OSError):  # there is no relay, or a stream is closed
                if os.get_inheritable(1) and os.get_inheritable(2):
                    self._divert(worker)
        if self._enabled:
            self._act_like_files()

    def _divert(self, worker: str) -> None:
        answer, inlets = self._ask({"type": "open", "worker": worker}, [1, 2])
        for number, inlet in enumerate(inlets, start=1):
            os.dup2(inlet, number)
            os.close(inlet)
        if inlets:
            self._diverted = worker
            os.environ.update(relayed_environment(worker, answer))

    def _ask(self, request: Mapping[str, object], descriptors: list[int]) -> tuple[bytes, list[int]]:
        with socket.socket(socket.AF_UNIX) as connection:
            connection.settimeout(PATIENCE)
            connection.connect(self._socket)
            return ask_relay(connection, request, PATIENCE, descriptors)

    def catch_up(self) -> None:
        """Waits until the output has arrived: a foreign launcher may read it as soon as this process ends."""
        if self._diverted:
            for stream in (sys.stdout, sys.stderr):
                with contextlib.suppress(Exception):  # Python tries again at its end, and reports it
                    stream.flush()
            request = {
                "type": "catch_up",
                "worker": self._diverted,
                "patience": PATIENCE,
                "store_patience": 0,
            }
            with contextlib.suppress(OSError):
                self._ask(request, [])

    def _act_like_files(self) -> None:
        for stream in (sys.__stdout__, sys.__stderr__):
            with contextlib.suppress(OSError, ValueError, AttributeError):
                raw: Any = getattr(stream and stream.buffer, "raw", stream and stream.buffer)
                # Python has seen a file at its start, and asks for the position when the encoding is changed.
                if raw.seekable() and S_ISFIFO(fstat(raw.fileno()).st_mode):
                    raw.tell = int
        if os.environ.get(contract.RELAYED_FILES_VARIABLE) and not self._syncs_wrapped:
            self._syncs_wrapped = True
            for name in ("fsync", "fdatasync"):
                setattr(os, name, _forgiving(getattr(os, name)))


def _forgiving(sync: Callable[[Any], None]) -> Any:
    """Returns `fsync` such that it accepts the pipe that stands in for a file. On a pipe it would raise."""

    @functools.wraps(sync)
    def wrapper(fd: Any) -> None:
        try:
            sync(fd)
        except BaseException as error:
            if isinstance(error, OSError) and error.errno == errno.EINVAL:
                inode = fstat(fd if isinstance(fd, int) else fd.fileno()).st_ino
                if str(inode) in os.environ.get(contract.RELAYED_FILES_VARIABLE, "").split():
                    return
            BaseException.with_traceback(error, error.__traceback__ and error.__traceback__.tb_next)
            raise

    return like_builtin(sync, wrapper)
