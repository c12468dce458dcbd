"""Finds what a round's workers loaded before their first step."""

import re

from elasticboard.state.checkpoint_files import (
    TRAINING_STATE,
    Files,
    Habits,
    folder_of,
    is_numbered,
    name_of,
    pattern_of,
    saved_files,
)
from elasticboard.state.checkpoints import Checkpoint
from elasticboard.state.job import Job
from elasticboard.state.rounds import Round

_RESUME_NAME = re.compile(r"ckpt|checkpoint|snapshot|last|latest|resume|epoch|step", re.I)
_DOWNLOADED = ("/.cache/", "/hub/")  # folders of pretrained weights


def opening_loads(round: Round) -> list[Checkpoint]:
    """Returns the loads that came before a rank's first step."""
    if "opening" not in round.checkpoint_memo:
        round.checkpoint_memo["opening"] = [load for load in round.loads() if not load.began.step]
    loads: list[Checkpoint] = round.checkpoint_memo["opening"]
    return loads


def _holds_state(load: Checkpoint) -> bool:
    return load.is_folder or bool(load.ended and load.ended.content in TRAINING_STATE)


def state_loads(round: Round) -> list[Checkpoint]:
    """Returns the opening loads that resume training, unlike those of a dataset's files and pretrained
    weights.
    """
    if "resumes" not in round.checkpoint_memo:
        round.checkpoint_memo["resumes"] = [load for load in opening_loads(round) if _resumes(load)]
    loads: list[Checkpoint] = round.checkpoint_memo["resumes"]
    return loads


def _resumes(load: Checkpoint) -> bool:
    """Whether a load restores training state, by its content or else by its name."""
    if not load.ended or load.outcome != "ok" or any(part in load.path for part in _DOWNLOADED):
        return False
    if load.is_folder or load.ended.content in ("optimizer", "state"):
        return True
    named = bool(_RESUME_NAME.search(name_of(load.path))) or is_numbered(folder_of(load.path))
    if load.ended.content == "weights":
        return named or load.ended.own_step is not None
    return named and not load.ended.content  # a log that does not tell


def _habits(round: Round) -> Habits:
    if "own habits" not in round.checkpoint_memo:
        loads = opening_loads(round)
        saves = any(save.is_folder or save.began.content in TRAINING_STATE for save in round.saves())
        patterns = frozenset(map(pattern_of, {load.path for load in loads}))
        round.checkpoint_memo["own habits"] = Habits(saves or any(map(_holds_state, loads)), patterns)
    habits: Habits = round.checkpoint_memo["own habits"]
    return habits


def files_of(job: Job, round: Round) -> list[Files]:
    """Returns the checkpoints that a round has saved, oldest first."""
    if "habits" not in job.memo:
        rounds = [_habits(each) for each in job.rounds]
        saves_models = any(each.saves_models for each in rounds)
        loads = frozenset().union(*(each.loads for each in rounds if not saves_models))
        job.memo["habits"] = Habits(saves_models, loads)
    return saved_files(round, job.memo["habits"])
