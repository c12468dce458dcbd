"""Joins the writers' attempts into the job's rounds, and works out which rank said what."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from elasticboard import catalogue
from elasticboard.importers.text.attempts import TRAINED_ON, Attempt, Exit, KnownLine, Raised, Writer
from elasticboard.importers.text.endings import MILD

WENT_ON = 200  # lines after which a log that shows no failure has survived an exception
SIGABRT, SIGTERM = -6, -15


@dataclass
class Part:
    """One writer's share of a round."""

    writer: Writer
    attempt: Attempt
    exits: dict[int, Exit] = field(default_factory=dict)  # by rank
    unranked: list[Exit] = field(default_factory=list)
    finished: list[int] = field(default_factory=list)

    @property
    def name(self) -> str:
        """The node's name: its host where the log shows one, else its label or file."""
        hosts = {item.host for attempt in self.writer.attempts for item in attempt.exits.values()} - {""}
        label = f"task-{self.writer.label}" if self.writer.label.isdigit() else self.writer.label
        return hosts.pop() if len(hosts) == 1 else label or self.writer.file


def _offset(part: Part) -> int | None:
    """Returns the writer's first rank, if it is one agent.

    With no rank map, the ranks of its other attempts count.
    """
    offsets = {placement.ranks[0] for placement in part.attempt.placements.values()}
    for attempt in [part.attempt] if offsets or part.attempt.exits else part.writer.attempts:
        offsets |= {rank - item.local_rank for rank, item in attempt.exits.items()}
    return offsets.pop() if len(offsets) == 1 and min(offsets) >= 0 else None


def _place_exits(part: Part) -> None:
    """Gives each exit its global rank, or lists it as unranked."""
    attempt, offset = part.attempt, _offset(part)
    part.exits = dict(attempt.exits)
    listed = {item.pid: item for item in attempt.exits.values()}
    for item in attempt.noticed.values():
        if item.pid in listed:
            listed[item.pid].first = True
        elif offset is None:
            part.unranked.append(item)
        else:
            part.exits.setdefault(offset + item.local_rank, item)


def _place_finished(part: Part) -> None:
    """Lists the ranks that had finished.

    Today's agent prints every worker that it stops, so those are the ranks that it never mentions.
    """
    attempt, offset = part.attempt, _offset(part)
    listed = {item.pid for item in attempt.exits.values()}
    noticed = list(attempt.noticed.values())
    if (
        listed
        and offset is not None
        and len(noticed) == 1
        and noticed[0].agent
        and listed >= attempt.stopped.keys()
    ):
        placed = (rank for placement in attempt.placements.values() for rank in placement.ranks)
        part.finished = sorted({*range(offset, max(attempt.exits)), *placed} - attempt.exits.keys())


def _place_errors(part: Part, own_rank: int | None) -> None:
    """Gives a rank to the exceptions that were printed without one, where it can be inferred."""
    attempt, offset = part.attempt, _offset(part)
    for raised in attempt.raised.values():
        if raised.rank is None:
            known = raised.local_rank is not None and offset is not None
            raised.rank = (offset or 0) + (raised.local_rank or 0) if known else own_rank
        if raised.rank is None and raised.local_rank is not None:  # several agents' lines are mixed
            alike = [rank for rank, item in part.exits.items() if item.local_rank == raised.local_rank]
            alike = [rank for rank in alike if _can_end(raised, part.exits[rank])]
            raised.rank = alike[0] if len(alike) == 1 and raised.uncaught and not part.unranked else None
    for line in attempt.known_lines.values():
        if line.rank is None:
            line.rank = own_rank if line.local_rank is None or offset is None else offset + line.local_rank
    # If all exceptions are alike and enough, each process that ended as they end one had one.
    explained = {raised.rank for raised in attempt.raised.values()}
    nameless = [item for item in attempt.raised.values() if item.rank is None and item.uncaught]
    if len(nameless) != 1 or part.unranked:
        return
    [first] = nameless
    failed = [rank for rank, item in part.exits.items() if _can_end(first, item) and rank not in explained]
    if first.count >= len(failed) >= first.together:
        first.rank = failed[0]
        attempt.raised |= {
            rank: Raised(first.origin, first.error, rank, uncaught=True) for rank in failed[1:]
        }


def _can_end(raised: Raised, ended: Exit) -> bool:
    """Whether an exception can account for an exit. A code that the script chose is no peer's doing."""
    if raised.aborts and (ended.code == SIGABRT or not raised.error.frames):
        return ended.code == SIGABRT
    known = catalogue.look_up(raised.error)
    return ended.code == 1 if known and known.weight is catalogue.Weight.EFFECT else ended.code > 0


def _mark_last_lines(parts: Sequence[Part], lengths: Mapping[str, int]) -> None:
    """Decides whether the job recovered from each known line, and drops cancellations that are effects."""
    attempts = [part.attempt for part in parts]
    exits = [item for one in attempts for table in (one.noticed, one.tasks) for item in table.values()]
    first_exit: dict[str, int] = {}
    for item in sorted(exits, key=lambda item: -item.origin.line):
        if item.code != SIGTERM:
            first_exit[item.origin.file] = item.origin.line
    troubled = bool(exits) or any(
        one.watchdogs
        or one.remarks.keys() - {"saving", "finished"}
        or any(item.uncaught for item in one.raised.values())
        for one in attempts
    )
    finished = any("succeed" in one.ending or "finished" in one.remarks for one in attempts)
    for attempt in attempts:
        for key, line in list(attempt.known_lines.items()):
            known, file = line.known, line.origin.file
            if (
                known.general
                and known.blames == "scheduler"
                and first_exit.get(file, line.latest) < line.latest
            ):
                del attempt.known_lines[key]  # srun cancels the other tasks when one has failed
            else:
                line.last_words = _is_last(line, troubled, finished, lengths[file])


def _is_last(line: KnownLine, troubled: bool, finished: bool, length: int) -> bool:
    """Whether the job never recovered from a known line. With `troubled`, the logs show a failure too."""
    if line.lost_batch and not finished:
        return troubled or length - line.latest < WENT_ON
    trained_on = line.steps_after >= TRAINED_ON
    if line.known in catalogue.ENDED_FROM_OUTSIDE:  # a few steps may be output that was still buffered
        return not (trained_on and (finished or length - line.latest >= WENT_ON))
    if trained_on or troubled:
        return not trained_on
    is_near_end = length - line.latest < WENT_ON and not MILD.search(line.text)
    return not finished and (is_near_end or line.known.proves_hardware)


def _mark_fatal(part: Part, length: int, ends_well: bool) -> None:
    """Decides for each exception whether it ended its process.

    `length` is the file's, in lines. `ends_well`: the script's last lines in this attempt say so.
    """
    attempt = part.attempt
    ends = [
        item.origin.line
        for table in (attempt.noticed, attempt.exits, attempt.tasks)
        for item in table.values()
    ]
    end = max([*ends, *(item.origin.line for item in attempt.raised.values() if item.uncaught)], default=0)
    for raised in attempt.raised.values():
        line = raised.origin.line
        crashed = (
            any(item.code > 0 for item in (*part.exits.values(), *part.unranked))
            and end - line < 10 * WENT_ON
        )
        survived = "succeed" in attempt.ending or raised.logged
        finished = ends_well and raised.steps_after > 0 and not raised.uncaught
        survived |= (finished or raised.steps_after >= TRAINED_ON) and not (ends or "fail" in attempt.ending)
        raised.uncaught = not survived and (raised.uncaught or crashed or length - line < WENT_ON)


def _numbers(writers: Sequence[Writer], attempts: Sequence[list[Attempt]], notes: list[str]) -> list[int]:
    """Returns the rounds' numbers: the rendezvous versions where the logs have them, else counted."""
    versions = sorted({attempt.version for own in attempts for attempt in own} - {0})
    if versions and all(all(item.version for item in own) or len(own) == 1 for own in attempts):
        return versions
    for attempt in (attempt for own in attempts for attempt in own):
        attempt.version = 0
    most = max(map(len, attempts))
    if len({len(own) for writer, own in zip(writers, attempts, strict=True) if writer.is_agent}) > 1:
        notes.append(
            "The agents' logs show different numbers of rounds. Their last rounds are taken to be one."
        )
    skipped = max(writer.dropped for writer in writers)
    return list(range(skipped + 1, skipped + most + 1))


def rounds(writers: Sequence[Writer], lengths: Mapping[str, int], notes: list[str]) -> dict[int, list[Part]]:
    """Returns each writer's part in each round, by the round's number."""
    attempts = [[attempt for attempt in writer.attempts if attempt.has_substance] for writer in writers]
    if not any(sum(map(len, attempt.tables())) for own in attempts for attempt in own):
        return {}
    numbers, found = _numbers(writers, attempts, notes), defaultdict(list)
    ending_well = {writer.file for writer in writers if "finished" in writer.current.remarks}
    # Under srun without an agent, a task is a rank.
    tasks_are_ranks = not any(
        writer.is_agent or (writer.label.isdigit() and writer.has_other_ranks) for writer in writers
    )
    for writer, own in zip(writers, attempts, strict=True):
        for attempt, number in zip(reversed(own), reversed(numbers * len(own)), strict=False):
            part = Part(writer, attempt)
            _place_exits(part)
            _place_finished(part)
            if tasks_are_ranks:
                part.exits |= attempt.tasks
            _mark_fatal(part, lengths[writer.file], attempt is own[-1] and writer.file in ending_well)
            _place_errors(part, int(writer.label) if tasks_are_ranks and writer.label.isdigit() else None)
            found[attempt.version or number].append(part)
    for parts in found.values():
        _mark_last_lines(parts, lengths)
    if any(writer.dropped for writer in writers):
        notes.append("Only the last rounds of a long log are kept.")
    return dict(sorted(found.items()))
