"""Lists a job's checkpoints and their status.

A checkpoint is the set of files that all ranks write for one step.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal, NamedTuple

from elasticboard.events.text import format_duration, plural
from elasticboard.state.checkpoint_files import Files, folder_of, pattern_of
from elasticboard.state.job import Job
from elasticboard.state.resuming import files_of, opening_loads, state_loads
from elasticboard.state.round_time import round_time
from elasticboard.state.rounds import Round
from elasticboard.state.steps import checkpoint_step, current_step, step_offsets

# unfinished: it is being written, or was when the job was last heard of.
# weights only: complete, but the job's other checkpoints have an optimizer's state or a step as well.
Status = Literal["good", "unfinished", "incomplete", "weights only", "overwritten", "deleted"]

COMPARED = 2  # earlier checkpoints; a file that both have is expected again
LOOKED_BACK = 8  # for those

_Order = tuple[float, str, int]


@dataclass(frozen=True)
class CheckpointSet:
    """One checkpoint: its files, the job's step in it, and whether it can be resumed from."""

    round: int
    step: int  # the job's
    status: Status
    files: Files

    @property
    def path(self) -> str:
        return self.files.path

    @property
    def inherited(self) -> bool:
        """Whether an earlier job has saved it. `files` are then this job's loads."""
        return not self.files.saves[0].is_save

    @property
    def began(self) -> float:
        return self.files.saves[0].began.time

    @property
    def finished(self) -> float | None:
        return self.files.finished


def _expected_names(files: Files, earlier: list[Files]) -> dict[int, set[str]] | None:
    """Returns the names that each rank has written for the checkpoints before.

    None if there were none like it.
    """
    own = set().union(*files.names_by_rank.values())
    alike = [
        other.names_by_rank for other in earlier if any(own & names for names in other.names_by_rank.values())
    ][:COMPARED]
    if not alike:
        return None
    return {rank: set.intersection(*(names.get(rank, set()) for names in alike)) for rank in alike[0]}


def _has_gone_on(round: Round, rank: int, files: Files) -> bool:
    """Whether a rank has continued past the saves of that step."""
    ended = round.exits.get(rank)
    finished = round.ending is not None and round.ending.reason == "finished"
    done = files.superseded or finished or (ended is not None and ended.code == 0)
    return done or (round.steps_of(rank) > files.counted and not files.in_background)


def _awaits_rename(files: Files, earlier: list[Files]) -> bool:
    """Whether a file is still under a name from which the script moves it, and so would not find it."""
    if not earlier:
        return files.has_temporary_name
    # A move that came only with a later save has put an old checkpoint aside, and is no part of saving.
    before = earlier[0]
    moves = ((save.began.path, save.moved) for save in before.saves if save.moved)
    renamed = {pattern_of(path) for path, move in moves if move.step == before.counted}
    return files.has_temporary_name or any(pattern_of(save.path) in renamed for save in files.unmoved)


def _lacks_files(round: Round, files: Files, earlier: list[Files], only_rank_0: bool) -> bool:
    """Whether some rank has yet to write a file that this checkpoint should have."""
    expected = _expected_names(files, earlier)
    if expected is not None:
        return any(
            not names <= files.names_by_rank.get(rank, set()) and not _has_gone_on(round, rank, files)
            for rank, names in expected.items()
        )
    # It is the first of its kind. A folder of its own suggests more files, and a shard more ranks.
    writers = {save.rank for save in files.saves}
    may_write_more: set[int] = set()
    if files.is_sharded and not only_rank_0:
        may_write_more |= set(range(round.world_size)) - writers
    whole = not files.unmoved or any(save.is_folder for save in files.saves)
    if files.own_folder and not whole and not files.in_background:
        may_write_more |= writers - round.raised.keys()
    return not all(_has_gone_on(round, rank, files) for rank in may_write_more)


def _was_resumed_from(job: Job, round: Round, files: Files) -> bool:
    """Whether a later round has loaded it and trained on."""
    later = (other for other in job.rounds if other.number > round.number and other.steps)
    return any(
        load.outcome == "ok" and load.path in files.paths for other in later for load in opening_loads(other)
    )


def _is_an_export(round: Round, files: Files, earlier: list[Files]) -> bool:
    """Whether it holds less than the job's real checkpoints. A finished job's last save needs no more."""
    final = round.ending is not None and round.ending.reason == "finished" and files.counted == round.steps
    return files.is_weights_only and not final and not all(other.is_weights_only for other in earlier)


def _progress(job: Job, round: Round, files: Files, earlier: list[Files]) -> Status:
    """Returns how far the writing has got, whatever became of the files later."""
    if files.outcomes & {"failed", "interrupted"}:
        return "incomplete"
    only_rank_0 = round.number in job.outlined or files.saves[0].began.time < job.whole_since
    in_place = files.outcomes == {"ok"} and not _awaits_rename(files, earlier)
    confirmed = any(save.began.attempt in round.attempts for save in files.saves)  # by the agents
    if in_place and (confirmed or not _lacks_files(round, files, earlier, only_rank_0)):
        return "weights only" if _is_an_export(round, files, earlier) else "good"
    if in_place and _was_resumed_from(job, round, files):
        return "good"
    writers_left = all(save.rank in round.exits for save in files.saves)
    return "incomplete" if round is not job.round or job.end or writers_left else "unfinished"


def _deleted(files: Files, removed: dict[str, _Order]) -> set[str]:
    """Returns those of its paths that have been deleted, alone or with a folder."""
    gone = set()
    for path, save in files.paths.items() if removed else ():
        above = path
        while above and not (above in removed and removed[above] > save.placed):
            above = folder_of(above)
        if above:
            gone.add(path)
    return gone


def _inherited(round: Round, saved: set[str]) -> Files | None:
    """Returns what the round has resumed from, if this job has not saved it."""
    loads = [load for load in state_loads(round) if load.path and load.path not in saved]
    failed = bool(round.raised) or any(end.failed for end in round.exits.values())
    if not loads or len(loads) < len(state_loads(round)) or (failed and not round.steps):
        return None
    return Files(0, tuple(sorted(loads, key=lambda load: load.began.order)))


def checkpoint_sets(job: Job) -> Iterator[CheckpointSet]:
    """Yields the job's checkpoints, newest first.

    One is good only while all its files are complete and untouched.
    """
    listed: list[tuple[Round, Files]] = []
    saved: set[str] = set()
    for round in job.rounds:
        if inherited := _inherited(round, saved):
            listed.append((round, inherited))
            saved.update(inherited.paths)
        for files in files_of(job, round):
            listed.append((round, files))
            saved.update(files.paths)
    removed = {event.path: event.order for round in job.rounds for event in round.lasting_removals()}
    written_later: set[str] = set()
    for index in reversed(range(len(listed))):
        round, files = listed[index]
        if files.saves[0].is_save:
            earlier = [
                other
                for its, other in reversed(listed[max(0, index - LOOKED_BACK) : index])
                if its.world_size == round.world_size and other.saves[0].is_save
                if other.outcomes == {"ok"} and (other.superseded or its.steps > other.counted)
            ]
            status = _progress(job, round, files, earlier)
            step = checkpoint_step(job, round, files)
        else:
            status, step = "good", step_offsets(job)[round.number]
        overwritten, left = written_later.intersection(files.paths), files
        lost = overwritten | _deleted(files, removed)
        if lost and status in ("good", "weights only"):
            if rest := files.without(lost):
                left = rest
            else:
                status = "overwritten" if overwritten else "deleted"
        yield CheckpointSet(round.number, step, status, left)
        if files.saves[0].is_save:
            written_later.update(files.paths)


def last_good_checkpoint(job: Job) -> tuple[CheckpointSet, int] | None:
    """Returns the newest checkpoint that can be resumed from, and the job's step in it."""
    if "last good" not in job.memo:
        job.memo["last good"] = next((item for item in checkpoint_sets(job) if item.status == "good"), None)
    good: CheckpointSet | None = job.memo["last good"]
    return (good, good.step) if good else None


class Risk(NamedTuple):
    """The training that has been done since the last good checkpoint."""

    steps: int
    seconds: float  # from the save, or from the first step, to the last step


def work_at_risk(job: Job) -> Risk:
    """Returns what a restart from the last good checkpoint would have to do again."""
    good = last_good_checkpoint(job)
    steps = max(0, current_step(job) - (good[1] if good else 0))
    round = next((round for round in reversed(job.rounds) if round.steps), None)
    if not steps or not round:
        return Risk(steps, 0.0)
    spent = round_time(round)
    saved = (good[0].finished or 0.0) if good else 0.0
    return Risk(steps, max(0.0, spent.last_step - max(saved, spent.began)))


def unsaved_work(job: Job) -> str | None:
    """Returns the work at risk in words, as in `17 steps, 40 s`, or None if there is none."""
    risk = work_at_risk(job)
    if not risk.steps:
        return None
    steps = plural(risk.steps, "step")
    return f"{steps}, {format_duration(risk.seconds)}" if risk.seconds >= 1 else steps
