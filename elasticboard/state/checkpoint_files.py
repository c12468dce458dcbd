"""Groups the files that a round has saved into checkpoints, and leaves out files that are no checkpoint."""

import re
from collections import Counter, defaultdict
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from typing import NamedTuple

from msgspec import structs

from elasticboard.state.checkpoints import Checkpoint
from elasticboard.state.rounds import Round

TRAINING_STATE = ("weights", "optimizer", "state", "folder")  # of `CheckpointBegan.content`
_CHECKPOINT_NAME = re.compile(r"ckpt|checkpoint", re.I)
_STATE_NAME = re.compile(r"(?<![a-z])(snapshot|last|latest|resume|weights|model|state)(?![a-z])", re.I)
_OTHER_NAME = re.compile(
    r"(?<![a-z])(bad|nan|debug|dump|pred\w*|batch|samples?|logits|outputs?|features?|cache|stats|rng|random)"
    r"(?![a-z])",
    re.I,
)
_DEBUG_NAME = re.compile(r"(?<![a-z])(bad|nan|debug)(?![a-z])", re.I)
_SIDE_NAME = re.compile(r"rng|random", re.I)  # no checkpoint alone, but a part of one
_TEMPORARY_NAME = re.compile(
    r"[._-](tmp\d*|temp|part|partial|incomplete)(\.\w+)?$|(^|/)\.?(tmp|temp)[._-][^/]*$"
)
_SHARD_NAME = re.compile(r"(?:rank|shard)[-_]?(\d{1,9})", re.I)


def name_of(path: str) -> str:
    return path.rpartition("/")[2]


def folder_of(path: str) -> str:
    return path.rpartition("/")[0]


@lru_cache(maxsize=4096)
def pattern_of(path: str) -> str:
    """Returns the path with `#` for each number, which is equal for one file of successive checkpoints."""
    return re.sub(r"\d+", "#", path)


class Habits(NamedTuple):
    """How a job keeps its state. A script may resume from anything, such as a bare number."""

    saves_models: bool  # it has saved or loaded a model or an optimizer
    loads: frozenset[str]  # if it has not: the patterns of the paths that it loads when it starts


def _holds_state(save: Checkpoint, habits: Habits) -> bool:
    """Whether a save holds training state, by its content, its name, or because the job has resumed from a
    similar path.
    """
    name, content = name_of(save.path), save.began.content
    if save.is_folder or (save.began.step and pattern_of(save.path) in habits.loads):
        return True
    if content in TRAINING_STATE:
        return not _DEBUG_NAME.search(name)
    if _OTHER_NAME.search(name):
        return False
    if not content or _CHECKPOINT_NAME.search(name):  # a log may not tell the content
        return True
    return not habits.saves_models and bool(_STATE_NAME.search(name))


@dataclass(frozen=True)
class Files:
    """The saves of all ranks that make up one checkpoint."""

    counted: int  # the steps that the workers had made in their round
    saves: tuple[Checkpoint, ...]  # in the order in which they began
    superseded: bool = False  # a later checkpoint has the same count, as where steps cannot be counted

    @cached_property
    def outcomes(self) -> set[str]:
        return {save.outcome for save in self.saves}

    @cached_property
    def names_by_rank(self) -> dict[int, set[str]]:
        """The file names that each rank has written, with numbers masked and repeats of a name counted."""
        names: dict[int, set[str]] = defaultdict(set)
        seen: Counter[tuple[int, str]] = Counter()
        for save in self.saves:
            name = pattern_of(name_of(save.path))
            if "best" not in name:  # it comes at no fixed step
                seen[save.rank, name] += 1
                names[save.rank].add(f"{name} {seen[save.rank, name]}")
        return dict(names)

    @cached_property
    def in_background(self) -> bool:
        return any(save.began.background for save in self.saves)

    @cached_property
    def is_weights_only(self) -> bool:
        """Whether it has a model's weights with neither an optimizer's state nor a step."""
        contents = {save.began.content for save in self.saves} - {"other"}
        stepless = all(save.began.own_step is None and not save.is_folder for save in self.saves)
        return contents == {"weights"} and stepless

    def without(self, lost: set[str]) -> "Files | None":
        """Returns the files that remain once the `lost` paths are overwritten or deleted, or None if they are
        not enough to resume from.

        It is enough where the step was saved twice, as to `last.pt` and `step-40.pt`.
        """
        left = tuple(save for save in self.saves if save.path not in lost)
        held = [save for save in left if save.began.content in TRAINING_STATE]

        def is_spare(save: Checkpoint) -> bool:
            if save.began.content == "other":
                return bool(held) and not self.own_folder
            return any(
                other.rank == save.rank
                and other.began.content in (save.began.content, "state")
                and pattern_of(other.path) != pattern_of(save.path)
                for other in held
            )

        enough = all(is_spare(save) for save in self.saves if save.path in lost)
        return Files(self.counted, left, self.superseded) if enough else None

    @cached_property
    def paths(self) -> dict[str, Checkpoint]:
        return {save.path: save for save in self.saves}

    @cached_property
    def is_sharded(self) -> bool:
        """Whether every rank has a part in it, as far as the saves that have begun tell."""
        for save in self.saves:
            shard = _SHARD_NAME.search(save.path[-80:])
            if save.began.content == "folder" or (shard and int(shard[1]) == save.rank):
                return True
        return False

    @cached_property
    def unmoved(self) -> list[Checkpoint]:
        return [save for save in self.saves if not save.moved]

    @cached_property
    def has_temporary_name(self) -> bool:
        return any(_TEMPORARY_NAME.search(path) for path in self.paths)

    @cached_property
    def own_folder(self) -> str:
        """The folder that holds this checkpoint and no other, if it has one."""
        if whole := next((save for save in self.saves if save.is_folder), None):
            folders = {save.path for save in self.saves if save.is_folder}
            parent = folder_of(whole.path)
            return parent if len(folders) > 1 and is_numbered(parent) else whole.path
        folders = {folder_of(path) for path in self.paths}
        if len(folders) == 1 and is_numbered(folder := folders.pop()):
            return folder
        return ""

    @cached_property
    def path(self) -> str:
        """Its folder, or else a file that is not complete, or the largest file of its first rank."""
        if self.own_folder and (len(self.paths) > 1 or self.saves[0].is_folder):
            return self.own_folder
        return max(
            self.paths.values(), key=lambda save: (save.outcome != "ok", -save.rank, save.size or 0)
        ).path

    @cached_property
    def size(self) -> int | None:
        """Its bytes, or None if no save has reported any."""
        # Each rank reports its own part of a distributed checkpoint.
        parts = {
            (save.path, save.rank if save.is_folder else 0): save.size
            for save in self.saves
            if save.began.content != "folder" and save.size is not None
        }
        listed = [save.size for save in self.saves if save.began.content == "folder" and save.size]
        return max([sum(parts.values()), *listed]) if parts or listed else None

    @cached_property
    def duration(self) -> float:
        """Seconds from the first save's start to the last one's end. A held-back save is logged late."""
        longest = max((save.ended.duration for save in self.saves if save.ended), default=0.0)
        return max(longest, (self.finished or 0.0) - self.saves[0].began.time)

    @cached_property
    def finished(self) -> float | None:
        ends = [save.ended.time for save in self.saves if save.ended]
        return max(ends) if len(ends) == len(self.saves) else None


def is_numbered(folder: str) -> bool:
    """Whether it is named like `checkpoint-60`, `step_60` or `60`."""
    return bool(
        re.search(r"(^|ckpt|checkpoint|step|epoch|iter[a-z]*)[-_=]?\d+(\.tmp)?$", name_of(folder), re.I)
    )


def _with_folder_moves(saves: list[Checkpoint]) -> list[Checkpoint]:
    """Returns the saves with each rename of a folder applied to all files in it.

    One rank may rename the folder that holds every rank's file.
    """
    moves = {}
    for save in saves:
        old, new = save.began.path, save.path
        if save.moved and save.is_folder:
            moves[old] = new, save.moved
        elif save.moved and name_of(old) == name_of(new):
            moves[folder_of(old)] = folder_of(new), save.moved
    if not moves:
        return saves
    moved = []
    for save in saves:
        path = save.began.path
        old = path if path in moves else folder_of(path)
        if save.moved or old not in moves:
            moved.append(save)
        else:
            new, event = moves[old]
            moved.append(replace(save, moved=structs.replace(event, path=new + path[len(old) :])))
    return moved


def _split_into_checkpoints(saves: list[Checkpoint]) -> list[list[Checkpoint]]:
    """Splits saves into successive checkpoints where no step count sets them apart.

    A rank has begun its next checkpoint when it writes a similar name again, or into the next folder.
    """
    turns: dict[int, list[Checkpoint]] = defaultdict(list)
    turn_of: Counter[int] = Counter()
    written: dict[int, list[str]] = defaultdict(list)  # by each rank in its turn
    for save in saves:
        paths, folder = written[save.rank], folder_of(save.path)
        again = pattern_of(save.path) in map(pattern_of, paths)
        next_folder = is_numbered(folder) and not any(folder in (path, folder_of(path)) for path in paths)
        if again or (paths and next_folder):
            turn_of[save.rank] += 1
            paths.clear()
        paths.append(save.path)
        turns[turn_of[save.rank]].append(save)
    return list(turns.values())


def _members(saves: list[Checkpoint], habits: Habits) -> list[Checkpoint]:
    """Returns the saves with training state, and those beside them that a resume may need.

    A retry replaces the earlier attempt.
    """
    last_to = {(save.rank, save.began.path): save for save in saves}
    latest = [save for save in saves if save.moved or last_to[save.rank, save.began.path] is save]
    folders = {
        save.path if save.is_folder else folder_of(save.path) for save in latest if _holds_state(save, habits)
    }

    def belongs(save: Checkpoint) -> bool:
        name = name_of(save.path)
        beside = folder_of(save.path) in folders and (_SIDE_NAME.search(name) or not _OTHER_NAME.search(name))
        return bool(beside) or _holds_state(save, habits)

    return [save for save in latest if belongs(save)] if folders else []


def _group(round: Round, habits: Habits) -> list[Files]:
    """Groups a round's saves into checkpoints, by step."""
    removed = {(event.step, event.path): event.order for event in round.lasting_removals()}
    by_step: dict[int, list[Checkpoint]] = defaultdict(list)
    for save in sorted(round.saves(), key=lambda save: save.began.order):
        step = save.began.step
        # What is deleted before the next step was a temporary file.
        gone = (removed.get((step, path)) for path in (save.path, folder_of(save.path)))
        if save.path and not (step and any(order and order > save.placed for order in gone)):
            by_step[step].append(save)
    found = []
    for step, saves in sorted(by_step.items()):
        saves = _with_folder_moves(saves)
        turns = [saves] if step else _split_into_checkpoints(saves)
        groups = [members for turn in turns if (members := _members(turn, habits))]
        found += [Files(step, tuple(members), members is not groups[-1]) for members in groups]
    return found


def saved_files(round: Round, habits: Habits) -> list[Files]:
    """Returns a round's checkpoints, oldest first."""
    memo = round.checkpoint_memo
    if memo.get("habits") != habits:
        memo["files"], memo["habits"] = _group(round, habits), habits
    files: list[Files] = memo["files"]
    return files
