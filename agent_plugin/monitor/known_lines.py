"""Finds a line of the catalogue of known failures in what a worker printed before it failed or stalled."""

import socket
import time
from collections.abc import Iterator

from agent_plugin.monitor.output_files import TAIL, tail
from agent_plugin.monitor.worker import Worker
from elasticboard import catalogue
from elasticboard.events import OutputLine
from elasticboard.importers.text.attempts import TRAINED_ON
from elasticboard.importers.text.backends import reporting_rank
from elasticboard.importers.text.endings import MILD, PROGRESS
from elasticboard.importers.text.known_lines import NCCL_WRITER, excerpt
from elasticboard.importers.text.prefixes import Line, lines

LAST_LINES = 1_000  # of a file; a traceback and native frames follow the line that gives the reason
CLOCK_SLACK = 30.0  # seconds by which a file may seem older than the last progress: a file server dates it


def _is_own(line: Line, worker: Worker) -> bool | None:
    """Whether the worker wrote a line of a shared file, or None if the line does not tell."""
    if nccl := NCCL_WRITER.search(line.text):
        host = socket.gethostname().partition(".")[0]
        return (nccl["host"].partition(".")[0], int(nccl["pid"])) == (host, worker.rank_pid)
    rank = reporting_rank(line)[0]
    return None if rank is None else rank == worker.rank


def _is_quoted(text: str) -> bool:
    """Whether it is one of our own verdicts, or a traceback's source line."""
    return "[elasticboard]" in text or (text[0].isspace() and "what():" not in text)


def _lines_since_training(output: str) -> Iterator[Line]:
    """Yields the lines after which the output shows no more training, the last first."""
    steps = 0
    for raw in reversed(output.split("\n")[-LAST_LINES:]):
        for line in reversed(list(lines(raw))):
            yield line
            steps += bool(PROGRESS.search(line.text))
            if steps >= TRAINED_ON:
                return


def _known(output: str) -> Iterator[tuple[catalogue.KnownFailure, Line]]:
    """Yields the lines that can explain a failure, the last first."""
    if not any(clue in output for clue in catalogue.LINE_CLUES):
        return
    for line in _lines_since_training(output):
        found = catalogue.match_line(line.text)
        if not found or _is_quoted(line.text) or MILD.search(line.text):
            continue
        if catalogue.explains(found.known, None):
            yield found.known, line


def _outputs(worker: Worker, since: float) -> Iterator[tuple[str, bool]]:
    """Yields the end of each output that has grown since a time, and whether all of it is the worker's."""
    if (relayed := worker.relayed(TAIL, since)) is not None:
        yield relayed, True
    files = dict.fromkeys(worker.outputs if relayed is None else (), 0)
    for path, start in filter(None, (worker.stderr_file, worker.stdout_file)):  # a wrapper's, perhaps
        files.setdefault(path, start)
    for path, start in files.items():
        yield tail(path, start, since), path in worker.outputs


def latest(worker: Worker, now: float) -> OutputLine | None:
    """Returns the known line that best explains a failure, of those since the worker's last progress.

    Lines that are certainly the worker's come before those whose writer is unknown.
    """
    since = time.time() - (now - worker.pace.moved) - CLOCK_SLACK
    found = []
    for output, is_all_own in _outputs(worker, since):
        for known, line in _known(output):
            is_own = is_all_own or _is_own(line, worker)
            if is_own is not False:
                found.append(((not is_own, catalogue.precedence(known)), line.text, bool(is_own)))
    if not found:
        return None
    _, text, is_own = min(reversed(found), key=lambda item: item[0])
    return OutputLine(excerpt(text), is_own)
