"""Runs in a small process beside the agent, and tells peers the workers' state if the agent hangs.

    responder.py LISTENER_FD

Each line of its input is a round's number and the process ids of that round's workers. It answers each
connection with that number and one word, reads nothing from it, and ends with the agent. It imports
only the standard library, to start in milliseconds.
"""

import contextlib
import os
import select
import socket
import sys

RUNNING = "running"  # some worker runs, and none is stopped or has failed
SUCCEEDED = "succeeded"
STOPPED = "stopped"
FAILED = "failed"

_EXIT_CODE = 49  # its place in /proc/PID/stat, counted from the state; see proc(5)


def _state(pid: int) -> str:
    try:
        with open(f"/proc/{pid}/stat", "rb") as file:
            fields = file.read().rpartition(b")")[2].split()
    except OSError:
        return FAILED
    if fields[0] == b"Z":  # a stopped agent collects no exit code, so the kernel still has it
        return SUCCEEDED if fields[_EXIT_CODE : _EXIT_CODE + 1] == [b"0"] else FAILED
    return STOPPED if fields[0] == b"T" else RUNNING


def condition(pids: list[int]) -> str:
    """Returns the worst state among these workers."""
    states = set(map(_state, pids))
    return next((state for state in (FAILED, STOPPED, RUNNING) if state in states), SUCCEEDED)


def serve(listener: socket.socket, orders: int) -> None:
    """Answers connections until the agent closes `orders`, the descriptor on which it lists its workers."""
    round, pids, unread = 0, list[int](), b""
    while True:
        if orders in select.select([orders, listener.fileno()], [], [])[0]:
            if not (data := os.read(orders, 1 << 16)):
                return
            *lines, unread = (unread + data).split(b"\n")
            for line in lines:
                round, *pids = map(int, line.split())
        else:
            with contextlib.suppress(OSError), listener.accept()[0] as caller:
                caller.send(f"{round} {condition(pids)}".encode())


if __name__ == "__main__":
    inherited = socket.socket(fileno=int(sys.argv[1]))
    inherited.setblocking(False)
    # A high descriptor would be out of select's range.
    serve(inherited.dup(), sys.stdin.fileno())
