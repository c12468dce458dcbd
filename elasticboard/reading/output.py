"""Reads what a job's workers have printed: in full from a folder, or else the tails in its records."""

import heapq
import re
import threading
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from elasticboard.log.output import Line, OutputFolder, Part, text_of, without_codes
from elasticboard.state import Job, Round

GAP = "[elasticboard] Output is missing here: it was deleted to keep the log within its size."
REMEMBERED = 300_000  # searched parts and their matching lines, together
_NEEDS_OWN_LINE = re.compile(r"\^|\\[AZz]|\(\?[<!]")  # such a pattern means something else in a whole file

Position = tuple[int, int]
Records = list[tuple[int, str]]  # each with its index in its part


@dataclass(frozen=True)
class Words:
    """A search for a piece of text, in upper or lower case. No input can make it slow."""

    lower: str

    def may_be_in(self, part: str) -> bool:
        return self.lower in part.lower()

    is_in = may_be_in


class Pattern:
    """A search for a regular expression."""

    def __init__(self, pattern: str | re.Pattern[str]) -> None:
        """Compiles the expression. Raises ValueError if it is not valid."""
        try:
            self._pattern = re.compile(pattern)
        except (re.error, OverflowError, RecursionError) as error:
            raise ValueError(f"{pattern!r} is not a regular expression: {error}.") from None
        self._anywhere = None
        if not _NEEDS_OWN_LINE.search(self._pattern.pattern):
            self._anywhere = re.compile(self._pattern.pattern, self._pattern.flags | re.MULTILINE)

    def may_be_in(self, part: str) -> bool:
        return not self._anywhere or bool(self._anywhere.search(part))

    def is_in(self, line: str) -> bool:
        return bool(self._pattern.search(line))


Search = Words | Pattern | None


def _records(text: str, search: Search) -> Records:
    if search and not search.may_be_in(text):
        return []
    records = enumerate(text.split("\n")[:-1])
    return [item for item in records if search.is_in(text_of(item[1]))] if search else list(records)


def _gap(part: Part, when: float) -> Line:
    return Line(when, part.round, part.rank, "", GAP, (part.number, 0))


def tails(round: Round) -> dict[int, tuple[float, str]]:
    """Returns the time and the text of each rank's tail. An etcd log and older logs have only these."""
    pulsed = {
        rank.rank: (pulse.time, rank.output)
        for pulse in round.pulses.values()
        for rank in pulse.ranks
        if rank.output
    }
    return pulsed | {rank: (end.time, end.output) for rank, end in round.exits.items() if end.output}


def tail_lines(round: int, rank: int, tail: tuple[float, str], search: Search = None) -> list[Line]:
    """Returns a tail as lines, each as a progress bar has left it. All have the time of the tail."""
    *finished, rest = without_codes(tail[1]).split("\n")
    texts = [text.rstrip("\r").rpartition("\r")[2] for text in [*finished, *filter(None, [rest])]]
    lines = (
        Line(tail[0], round, rank, "both", text, (0, index), index == len(finished))
        for index, text in enumerate(texts)
    )
    return [line for line in lines if not search or search.is_in(line.text)]


@dataclass
class _Place:
    """How far a rank's output has been read."""

    part: int = 0
    offset: int = 0  # bytes
    tail: list[str] = field(default_factory=list)  # the lines of its last tail, where it has no parts


def _new_in_tail(known: list[str], lines: list[Line]) -> list[Line]:
    """Returns the lines that follow the longest end of the last tail with which this one begins."""
    texts = [line.text for line in lines]
    overlaps = (size for size in range(min(len(known), len(texts)), 0, -1) if known[-size:] == texts[:size])
    return lines[next(overlaps, 0) :]


class OutputCursor:
    """Reads a job's output forwards. Each call of `read` gives what is new."""

    def __init__(
        self, folder: OutputFolder | None, rank: int | None, round: int | None, search: Search
    ) -> None:
        self._folder = folder
        self._rank, self._round, self._search = rank, round, search
        self._places: dict[tuple[int, int], _Place] = {}  # by round and rank
        self._first_round = 0  # earlier ones are over, and have been read to their end
        self.found_output = False  # for this rank and round, whether or not it has matched

    def read(self, job: Job, is_last: bool = True) -> Iterator[Line]:
        """Yields the lines round by round, and in a round by their time. Only the last call has open ones."""
        rounds = {round.number: round for round in job.rounds}
        numbers = sorted({*rounds, *(self._folder.rounds() if self._folder else ())})
        for number in numbers:
            if self._round in (None, number) and number >= self._first_round:
                is_over = is_last or number < numbers[-1] - 1
                yield from self._read_round(number, rounds.get(number), is_over)
        self._first_round = max(self._first_round, numbers[-1] - 1 if numbers else 0)

    def skip_to_last(self, count: int) -> None:
        """Passes over the files that cannot hold any of the last so many lines."""
        if not (folder := self._folder):
            return
        total = 0
        for number in reversed([item for item in folder.rounds() if self._round in (None, item)]):
            stored = folder.parts(number, self._rank)
            for rank in self._last_to_print(stored, count):
                parts, own = stored[rank], 0
                for part in reversed(parts):
                    own += len(_records(part.read()[0], self._search))
                    if own >= count:
                        self._places[number, rank] = _Place(part.number)
                        break
                total += own
            if total >= count:
                self._first_round = number
                return

    def _last_to_print(self, stored: dict[int, list[Part]], count: int) -> list[int]:
        """Returns the `count` ranks whose last lines are the latest, and passes over the other ranks."""
        if len(stored) <= count:
            return list(stored)
        ends = {rank: self._end_of(parts) for rank, parts in stored.items()}
        latest = heapq.nlargest(count, ends, key=lambda rank: (ends[rank][0], rank))
        for rank in ends.keys() - latest:
            self._places[stored[rank][0].round, rank] = ends[rank][1]
        return latest

    def _end_of(self, parts: list[Part]) -> tuple[float, _Place]:
        """Returns the time of a rank's last finished line that matches, and the place after all of them."""
        end = None
        for part in reversed(parts):
            text, offset = part.read()
            end = end or _Place(part.number, offset)
            for index, record in reversed(_records(text, self._search)):
                if not (line := part.line(index, record)).is_open:
                    return line.time, end
        return 0.0, end or _Place()

    def _read_round(self, number: int, round: Round | None, is_over: bool) -> Iterator[Line]:
        stored = self._folder.parts(number, self._rank) if self._folder else {}
        ranks = [self._read_parts(parts, is_over) for parts in stored.values()]
        for rank, tail in sorted(tails(round).items()) if round else ():
            # A rank's files may be a moment behind its exit, so its tail would come twice.
            may_get_parts = not is_over and self._folder is not None and bool(self._folder.rounds())
            if rank not in stored and self._rank in (None, rank) and not may_get_parts:
                ranks.append(self._read_tail(number, rank, tail, is_over))
        self.found_output = self.found_output or bool(ranks)
        return heapq.merge(*ranks, key=lambda line: line.time)

    def _read_parts(self, parts: list[Part], with_open: bool) -> Iterator[Line]:
        place = self._places.setdefault((parts[0].round, parts[0].rank), _Place(part=-1))
        for part in parts:
            if part.number < place.part or (part.number == place.part and part.version()[0] <= place.offset):
                continue
            follows_gap = part.number > place.part + 1 and not self._search
            text, place.offset = part.read(place.offset if part.number == place.part else 0)
            place.part = part.number
            for index, record in _records(text, self._search):
                line = part.line(index, record)
                if follows_gap:
                    follows_gap = False
                    yield _gap(part, line.time)
                if with_open or not line.is_open:
                    yield line

    def _read_tail(self, round: int, rank: int, tail: tuple[float, str], with_open: bool) -> Iterator[Line]:
        place = self._places.setdefault((round, rank), _Place(part=-1))
        lines = [line for line in tail_lines(round, rank, tail) if with_open or not line.is_open]
        new, place.tail = _new_in_tail(place.tail, lines), [line.text for line in lines]
        return (line for line in new if not self._search or self._search.is_in(line.text))


@dataclass
class Budget:
    """The time that one picture may spend on parts that have not been searched yet."""

    seconds: float
    ran_out: bool = False


class OutputPages:
    """Reads a job's output backwards, a page at a time, and remembers what searches have found.

    It is safe to share between threads.
    """

    def __init__(self, folder: OutputFolder | None) -> None:
        self.folder = folder
        self._found: dict[tuple[str, Words], tuple[tuple[int, int], Records]] = {}
        self._size = 0
        self._lock = threading.Lock()

    def _matching(self, part: Part, search: Words | None, budget: Budget) -> Records:
        if not search:
            return _records(part.read()[0], None)
        version, known = part.version(), self._found.get((part.path, search))
        if known and known[0] == version:
            return known[1]
        if budget.seconds <= 0:
            budget.ran_out = True
            return []
        began = time.monotonic()
        records = _records(part.read()[0], search)
        budget.seconds -= time.monotonic() - began
        with self._lock:
            if self._size > REMEMBERED:
                self._found, self._size = {}, 0
            self._found[part.path, search] = version, records
            self._size += 1 + len(records) - (1 + len(known[1]) if known else 0)
        return records

    def before(
        self, parts: Sequence[Part], end: Position | None, search: Words | None, budget: Budget
    ) -> Iterator[Line]:
        """Yields a rank's lines before a position, the last first, until the budget runs out."""
        later: Part | None = None
        when = 0.0
        for part in reversed(parts):
            if end and (part.number, 0) >= end:
                continue
            if later and later.number > part.number + 1 and not search:
                yield _gap(later, when)
            later = part
            records = self._matching(part, search, budget)
            if budget.ran_out:
                return
            for index, record in reversed(records):
                if not end or (part.number, index) < end:
                    line = part.line(index, record)
                    when = line.time
                    yield line

    def after(
        self, parts: Sequence[Part], start: Position, search: Words | None, budget: Budget
    ) -> Iterator[Position]:
        """Yields the positions of a rank's lines from a position on."""
        for part in parts:
            if part.number >= start[0]:
                positions = ((part.number, index) for index, _ in self._matching(part, search, budget))
                yield from (position for position in positions if position >= start)


def check_choice(job: Job, rank: int | None, round: int | None) -> None:
    """Raises ValueError if the job has had no such round, or no such rank in it."""
    rounds = [item for item in job.rounds if round in (None, item.number)]
    if round is not None and not rounds:
        raise ValueError(f"There is no round {round}. The job has had {job.round_number}, counted from 1.")
    size = max((item.world_size for item in rounds), default=0)
    if rank is not None and (rank < 0 or (rounds and rank >= size)):
        where = "The job's largest world size" if round is None else f"The world size of round {round}"
        raise ValueError(f"There is no rank {rank}. {where} is {size:,}, and ranks are counted from 0.")
