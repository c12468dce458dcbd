"""Reads text logs as a stream, and keeps only what their recognised lines say."""

import re
import time
from collections import OrderedDict
from collections.abc import Callable, Iterable
from dataclasses import replace
from itertools import islice

from elasticboard import catalogue
from elasticboard.events.text import format_bytes
from elasticboard.importers.files import File
from elasticboard.importers.limits import MAX_KEPT, Unreadable
from elasticboard.importers.text import backends, elastic, endings, errors, known_lines, surroundings
from elasticboard.importers.text.attempts import TRAINED_ON, Attempt, Note, Origin, Raised, Writer
from elasticboard.importers.text.clues import Clues
from elasticboard.importers.text.lines import blocks
from elasticboard.importers.text.prefixes import Line, lines, time_in
from elasticboard.importers.text.tracebacks import HEADER, Tracebacks

ATTENTION = 100  # lines after a message or a frame that are read in full, since they may continue it
STALE = 5_000  # lines after which a traceback that broke off is forgotten
CUT_WITHIN = 4  # first lines, in which a frame shows that the log begins inside a traceback
MOST_STREAMS = 1024  # tracebacks that are being read at once
TAIL = 8_000  # characters that are kept of a block, in case the last one is short
WEIGH_EVERY = 5_000  # recognised lines
_MESSAGES = [*elastic.MESSAGES, *backends.MESSAGES, *errors.MESSAGES, *surroundings.MESSAGES]
_CLUES = Clues(
    {"Traceback", ", line ", "Exception i", "Logging error"}
    | {item.clue for item in _MESSAGES if not item.follows}
    | catalogue.LINE_CLUES
)
_TRACEBACK_PART = re.compile(rf"{re.escape(HEADER)}|Exception i|Logging error|Error in atexit")
_FRAME_LINE = re.compile(r'\s*File "[^"]{1,1000}", line \d{1,9}, in ')
_ATTEMPT_FOLDER = re.compile(r"(?:^|/)attempt_(\d{1,4})/(\d{1,4})/")  # torchrun --log-dir


def _memory_bytes(attempt: Attempt, counted: set[int]) -> int:
    """Returns about how many bytes an attempt takes in memory."""
    weight = 1500 + 400 * sum(map(len, attempt.tables()))
    weight += sum(40 * len(placement.ranks) for placement in attempt.placements.values())
    weight += sum(300 * len(watchdog.frames) for watchdog in attempt.watchdogs.values())
    weight += sum(
        150 + 120 * len(names) for stall in attempt.stalls.values() for names in stall.report.missing.values()
    )
    for error in (link for item in attempt.raised.values() for link in (item.error, *item.error.causes)):
        weight += 200 + len(error.message)
        if id(error.frames) not in counted:
            counted.add(id(error.frames))
            weight += sum(250 + len(frame.file) + len(frame.source) for frame in error.frames)
    return weight


class Reader:
    """Reads files one after another, and collects what they show by writer."""

    def __init__(self) -> None:
        self.writers: dict[tuple[str, str], Writer] = {}
        self.lengths: dict[str, int] = {}  # of the files, in lines
        self.times: dict[str, float] = {}  # the first that each file shows, else when it was last written
        self.signs_of_life: dict[str, Note] = {}  # of the files that end with a job at work
        self._streams: OrderedDict[object, Tracebacks] = OrderedDict()
        self._recognised = 0
        self._has_known_lines = False  # the block that is being read may have some
        self._ended_at = 0  # the line of this file at which a scheduler last ended the job

    def _writer(self, file: str, label: str) -> Writer:
        if (file, label) not in self.writers:
            writer = self.writers[file, label] = Writer(file, label)
            if folder := _ATTEMPT_FOLDER.search(file):
                writer.current.version = int(folder[1]) + 1
        return self.writers[file, label]

    def _raised(self, raised: Raised, line: Line, origin: Origin) -> None:
        """Works out whose exception a finished traceback is, and notes it."""
        writer = self._writer(origin.file, line.label)
        if elastic.note_if_launchers(writer, raised.error, origin):
            if raised.error.type == "SignalException":
                errors.forget(writer, raised)
            return
        if (
            self._ended_at
            and origin.line - self._ended_at < STALE
            and errors.may_follow_a_signal(raised.error)
        ):
            errors.interrupted(writer, raised.error, line, origin)
            return
        earliest = (raised.error, *raised.error.causes)[-1]
        if errors.is_interruption(earliest) and (earliest is raised.error or earliest.type == "RuntimeError"):
            errors.interrupted(writer, earliest, line, origin)
            return
        raised.rank, raised.local_rank, raised.uncaught = line.rank, line.local_rank, line.rank is not None
        if writer.spawned is None and (line.agent or errors.is_housekeeping(raised.error)):
            raised.logged, raised.uncaught = True, False
            if errors.is_lost_batch(raised.error) and (found := catalogue.match_line(line.text)):
                known_lines.note(writer, found, line, origin, lost_batch=True)
                return
        elif line.rank is None and writer.spawned is not None:
            raised.local_rank, raised.uncaught, writer.spawned = writer.spawned, True, None
        elif line.rank is None and (entry := writer.listing) and entry.pid and line.text[0].isspace():
            # @record puts it in the summary.
            raised.rank, raised.uncaught, writer.listing = entry.rank, True, None
            if entry.rank is not None:
                writer.current.raised[entry.rank] = raised
                return
        errors.note(writer, raised)

    def _traceback(self, line: Line, origin: Origin) -> tuple[bool, Raised | None]:
        """Returns whether the line is part of a traceback, and the exception that it completes."""
        key = line.label, line.rank, line.local_rank
        stream = self._streams.get(key)
        if stream and origin.line - stream.last_line > (STALE if stream.open else ATTENTION):
            del self._streams[key]
            stream = None
        if not stream:
            is_cut = origin.line <= CUT_WITHIN and bool(_FRAME_LINE.match(line.text))
            if not is_cut and not _TRACEBACK_PART.search(line.text):
                return False, None
            stream = self._streams[key] = Tracebacks(last_line=origin.line, open=int(is_cut))
            if len(self._streams) > MOST_STREAMS:
                self._streams.popitem(last=False)
        raised = stream.feed(line.text, origin)
        return stream.last_line == origin.line, raised

    def _outside_traceback(self, line: Line, origin: Origin) -> bool:
        """Applies a line that is part of no traceback, and returns whether the catalogue knows it."""
        if writer := self.writers.get((origin.file, line.label)):
            errors.continue_bare(writer, line, origin)
        found = catalogue.match_line(line.text) if self._has_known_lines else None
        if found:
            known_lines.note(self._writer(origin.file, line.label), found, line, origin)
            if found.known in catalogue.ENDED_FROM_OUTSIDE and not found.known.general:
                self._ended_at = origin.line
        return bool(found)

    def _line(self, line: Line, origin: Origin) -> bool:
        """Applies a line, and returns whether more of the same message may follow."""
        in_traceback, raised = self._traceback(line, origin)
        going_on = in_traceback
        if raised:
            self._raised(raised, line, origin)
        elif not going_on:
            going_on = self._outside_traceback(line, origin)
        for message in _MESSAGES:
            if message.clue in line.text and (found := message.pattern.search(line.text)):
                if in_traceback and message in errors.MESSAGES:  # a traceback has shown it already
                    continue
                message.apply(self._writer(origin.file, line.label), found, line, origin)
                going_on = going_on or not message.routine
                self._recognised += 1
        if line.rank is not None and (writer := self.writers.get((origin.file, line.label))):
            writer.has_other_ranks |= str(line.rank) != line.label
        if going_on:
            self._recognised += 1
        return going_on

    def _check_memory(self, file: File) -> None:
        """Raises Unreadable if what has been kept takes too much memory."""
        counted: set[int] = set()
        attempts = [attempt for writer in self.writers.values() for attempt in writer.attempts]
        weight = sum(_memory_bytes(attempt, counted) for attempt in attempts)
        if weight > MAX_KEPT:
            raise Unreadable(
                f"The logs up to {file.name} tell of more failures than fit in {format_bytes(MAX_KEPT)}. "
                "Pass those of one job, or of its last attempt."
            )
        self._recognised = -weight // 2000  # weighing takes longer the more there is

    def _read_end(self, tail: str, end: Origin, writers: Iterable[Writer]) -> None:
        """Notes whether the file's script trained on after its known lines, and whether it finished."""
        known = [line for writer in writers for line in writer.current.known_lines.values()]
        if known and (since := endings.lines_since_training(tail, TRAINED_ON)) is not None:
            for line in known:
                if line.latest < end.line - since:
                    line.steps_after += TRAINED_ON
        if last := endings.finishing_line(tail):
            self._writer(end.file, "").remark(
                "finished", replace(end, line=end.line - last.following), last.text
            )
        elif last := endings.last_sign_of_life(tail):
            self.signs_of_life[end.file] = Note(replace(end, line=end.line - last.following), last.text)

    def uneventful_writers(self) -> list[Writer]:
        """Returns a writer for each file that ends with a job at work, with that as its only message."""
        writers = [Writer(file, "") for file in self.signs_of_life]
        for writer, note in zip(writers, self.signs_of_life.values(), strict=True):
            writer.remark("at_work", note.origin, note.text)
        return writers

    def read(self, file: File, notes: list[str], moved: Callable[[int], None]) -> None:
        """Reads one file. Only lines with a clue, and those shortly after a message, are parsed."""
        number, attentive_until, now, tail = 1, 0, 0.0, ""
        year = time.localtime(file.modified).tm_year
        self._streams.clear()
        self._ended_at, earlier_writers = 0, len(self.writers)
        for block in map(backends.unwrapped, blocks(file, notes, moved)):
            clues = _CLUES.in_block(block)
            self._has_known_lines = not catalogue.LINE_CLUES.isdisjoint(clues)
            for offset, raw in enumerate(block.split("\n")) if clues or number <= attentive_until else ():
                if number + offset <= attentive_until or any(map(raw.__contains__, clues)):
                    if stamp := time_in(raw, year):
                        now = stamp
                        self.times.setdefault(file.name, stamp)
                    origin = Origin(file.name, number + offset, now)
                    for line in lines(raw):
                        if self._line(line, origin):
                            attentive_until = origin.line + ATTENTION
                    if self._recognised > WEIGH_EVERY:
                        self._check_memory(file)
            number += block.count("\n")
            tail = tail[-TAIL:] + block
        self._read_end(
            tail, Origin(file.name, number - 1, now), islice(self.writers.values(), earlier_writers, None)
        )
        self.lengths[file.name] = number
        self.times.setdefault(file.name, file.modified)
