"""Reads a job's output from stdin, for `python train.py 2>&1 | elasticboard diagnose`."""

import array
import contextlib
import fcntl
import os
import select
import stat
import sys
import tempfile
import termios
import time
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO, Literal, NamedTuple

from elasticboard.cli.printing import complain
from elasticboard.log import LogError, open_log

CHUNK = 1 << 16  # bytes
BRIEF_WAIT = 0.2  # seconds for a first byte from an unknown writer, if there is a log to read instead
LONG_WAIT = 5.0  # seconds for any of its bytes, if there is none
QUIET_END = 2.0  # seconds of silence that end the input of an unknown writer, which may never close it
SHOW_AFTER = 1.0  # seconds; output that lasts longer is a running job's, which its user wants to see


class Piped(NamedTuple):
    path: Path  # of a copy
    in_pipeline: bool  # its writer was seen, so it is not just something that a script has left on our stdin


def _descriptor() -> int | None:
    try:
        return sys.stdin.fileno()
    except (AttributeError, OSError, ValueError):  # it is closed, or no file at all
        return None


def _is_open_in(pid: int, descriptor: int, file: os.stat_result) -> bool:
    try:
        return os.path.samestat(os.stat(f"/proc/{pid}/fd/{descriptor}"), file)
    except OSError:
        return False


def _is_wrapper(command: list[str]) -> bool:
    """Whether a process is there only to run us. Its command then ends as ours does."""
    return " ".join(command).endswith(" ".join(sys.argv[1:]))


def _origin(stdin: os.stat_result) -> Literal["pipeline", "inherited", "unknown"]:
    """Finds out where our stdin comes from, looking through wrappers such as `uv run` and `time`.

    In a shell's pipeline, another child of our caller writes to it. One that our caller reads too is that
    script's own input, or the script itself. Under ssh, a server holds it open and may never write.
    """
    if stat.S_ISREG(stdin.st_mode):  # dash opens `< file` as its own stdin, so its holder tells nothing
        return "unknown"
    import psutil

    with contextlib.suppress(psutil.Error):
        for caller in psutil.Process().parents():
            if not _is_open_in(caller.pid, 0, stdin):
                writers = caller.children() if stat.S_ISFIFO(stdin.st_mode) else []
                if any(_is_open_in(writer.pid, 1, stdin) for writer in writers):
                    return "pipeline"
                break
            if not _is_wrapper(caller.cmdline()):
                return "inherited"
    return "unknown"


def _has_input(stdin: int, patience: float) -> bool:
    """Whether stdin is a file or a pipe that may be meant for us. It may still turn out to be empty."""
    status = os.fstat(stdin)
    if stat.S_ISREG(status.st_mode):
        return os.lseek(stdin, 0, os.SEEK_CUR) == 0  # further on, a shell is reading its script from it
    if not stat.S_ISFIFO(status.st_mode) and not stat.S_ISSOCK(status.st_mode):
        return False
    return bool(select.select([stdin], [], [], patience)[0])


def _is_waiting(stdin: int) -> bool:
    """Whether stdin has bytes that nobody has read yet. It takes none of them."""
    count = array.array("i", [0])
    with contextlib.suppress(OSError):
        fcntl.ioctl(stdin, termios.FIONREAD, count)
    return count[0] > 0


def _copy(stdin: int, kept: BinaryIO, patience: float | None) -> None:
    """Copies stdin to its end, to Ctrl-C or to a silence of `patience` seconds.

    A running job's output is shown on the terminal meanwhile.
    """
    began, shown = time.monotonic(), 0
    with contextlib.suppress(KeyboardInterrupt):
        while select.select([stdin], [], [], patience)[0]:
            if not (chunk := os.read(stdin, CHUNK)):
                return
            kept.write(chunk)
            is_drained = not select.select([stdin], [], [], 0)[0]
            if sys.stderr.isatty() and time.monotonic() - began > SHOW_AFTER and is_drained:
                kept.seek(max(shown, kept.tell() - CHUNK))
                sys.stderr.buffer.write(kept.read())
                sys.stderr.buffer.flush()
                shown = kept.tell()
        complain("stdin has gone quiet, and is read no further. `-` reads it to its end.")


@contextlib.contextmanager
def piped_output(has_log: bool) -> Iterator[Piped | None]:
    """Yields all that was piped in, or None if nothing was meant to be."""
    stdin = _descriptor()
    if stdin is None or os.isatty(stdin):
        yield None
        return
    origin = _origin(os.fstat(stdin))
    in_pipeline = origin == "pipeline"
    if origin == "inherited" and _is_waiting(stdin):
        complain("stdin is also the calling program's, so it is not read. `-` reads it.")
    if origin == "inherited" or not (in_pipeline or _has_input(stdin, BRIEF_WAIT if has_log else LONG_WAIT)):
        yield None
        return
    with contextlib.ExitStack() as stack:
        try:
            path = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="elasticboard-")), "stdin")
            with path.open("w+b") as kept:
                _copy(stdin, kept, None if in_pipeline else QUIET_END if has_log else LONG_WAIT)
            if stat.S_ISREG(os.fstat(stdin).st_mode):
                os.lseek(stdin, 0, os.SEEK_SET)  # a calling script may be about to read it too
        except OSError as error:
            raise LogError(f"Cannot keep what is piped in: {error}. `-` reads it without a copy.") from None
        yield Piped(path, in_pipeline) if in_pipeline or path.stat().st_size else None


def has_new_job() -> bool:
    """Whether a job began in the default log while we read the pipe, and so is the one that wrote to it."""
    import psutil

    with contextlib.suppress(LogError):
        return any(entry.created >= psutil.Process().create_time() for entry in open_log().jobs())
    return False


def explain_no_verdict(reads_log: bool) -> None:
    """Says that the piped output shows no failure and no end, and what may be missing from it."""
    instead = ", so the log is read instead" if reads_log else ""
    complain(f"What was piped in shows neither a failure nor an end{instead}. Pipe stderr too: `2>&1 |`.")
