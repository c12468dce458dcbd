"""Finds why native code has ended a worker. NCCL's watchdog and CUDA say that only on stderr."""

import re
import threading
from collections.abc import Iterable, Sequence

from agent_plugin.monitor.output_files import TAIL, tail
from agent_plugin.monitor.worker import Worker
from elasticboard import catalogue
from elasticboard.events import Error
from elasticboard.events.imports import CPP_EXCEPTION
from elasticboard.importers.text.backends import reporting_rank
from elasticboard.importers.text.prefixes import lines

MAX_MESSAGE = 1_000  # characters
PATIENCE = 0.5  # seconds for reading; the file may be on a mount that hangs
_CLUE = re.compile(r"atchdog|what\(\)|async exception")
NEARBY = 200  # lines before and after a fatal error that may give its reason
# What ends a process, and the type of its `Error`. A CUDA error that the script has printed is not here.
_FATAL = (
    (re.compile(r"Watchdog caught collective operation timeout.*"), "a timeout in NCCL's watchdog"),
    (re.compile(r"watchdog got stuck for \d+ ?seconds"), "an error in NCCL's watchdog"),
    (
        re.compile(r"terminated with exception: (?:\[[^\]]{1,80}\] )?(?P<error>(?:CUDA|HIP|NCCL) error.*)"),
        "an error in NCCL's watchdog",
    ),
    (re.compile(r"following async exception: (?P<error>NCCL error.*)"), "an error in NCCL's watchdog"),
    (re.compile(r"what\(\): +(?P<error>[^\[ ].*)"), CPP_EXCEPTION),  # gloo's begin with a bracket
)


def _fatal_error(text: str) -> Error | None:
    for pattern, kind in _FATAL:
        if found := pattern.search(text):
            message = found.groupdict().get("error") or f"NCCL: {found[0]}"
            return Error(kind, message[:MAX_MESSAGE])
    thrown = text.partition("what():")[2].strip()
    return Error(CPP_EXCEPTION, thrown[:MAX_MESSAGE]) if catalogue.look_up(thrown) else None


def _with_reason(error: Error, nearby: Iterable[str]) -> Error:
    """Adds to a general error the line that says more, such as a kernel's assertion or NCCL's last error."""
    own = catalogue.look_up(error)
    if not own or not own.general:
        return error
    matches = (catalogue.match_line(raw[:MAX_MESSAGE]) for raw in nearby)
    fitting = [found for found in matches if found and catalogue.explains(found.known, own)]
    if not fitting:
        return error
    best = min(fitting, key=lambda found: catalogue.precedence(found.known))
    return Error(error.type, f"{error.message}\n{best.line.strip()}")


def first_error(output: Sequence[str], rank: int | None) -> Error | None:
    """Returns the first fatal error in these lines. With `rank`, only lines that name it count."""
    for index, raw in enumerate(output):
        for line in lines(raw) if _CLUE.search(raw) else ():
            if (rank is None or reporting_rank(line)[0] == rank) and (error := _fatal_error(line.text)):
                nearby = output[max(0, index - NEARBY) : index + NEARBY]
                return _with_reason(error, nearby if rank is None else ())  # a shared file has others' too
    return None


def _read(worker: Worker) -> Error | None:
    if worker.error:
        return None
    relayed = worker.relayed(TAIL)
    for output in (tail(path, 0) for path in worker.outputs) if relayed is None else [relayed]:
        if error := first_error(output.split("\n"), None):
            return error
    if worker.stderr_file:  # other ranks and earlier rounds may write to it too
        return first_error(tail(*worker.stderr_file).split("\n"), worker.rank)
    return None


def printed_by(worker: Worker) -> Error | None:
    """Returns the error in a dead worker's output, or None if that adds nothing or is too slow to read."""
    found: list[Error | None] = []
    reader = threading.Thread(
        target=lambda: found.append(_read(worker)), name="elasticboard-stderr", daemon=True
    )
    reader.start()
    reader.join(PATIENCE)
    return found[0] if found else None
