"""What a round's workers loaded before their first step."""

import re

from elasticboard.state.checkpoint_files import (
    TRAINING_STATE,
    Files,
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
    """The loads that came before a rank's first step."""
    if "opening" not in round.checkpoint_memo:
        round.checkpoint_memo["opening"] = [load for load in round.loads() if not load.began.step]
    loads: list[Checkpoint] = round.checkpoint_memo["opening"]
    return loads


def _holds_state(load: Checkpoint) -> bool:
    return load.is_folder or bool(load.ended and load.ended.content in TRAINING_STATE)


def state_loads(round: Round) -> list[Checkpoint]:
    """Those of them that resume training, unlike a dataset's files and pretrained weights."""
    if "resumes" not in round.checkpoint_memo:
        round.checkpoint_memo["resumes"] = [load for load in opening_loads(round) if _resumes(load)]
    loads: list[Checkpoint] = round.checkpoint_memo["resumes"]
    return loads


def _resumes(load: Checkpoint) -> bool:
    if not load.ended or load.outcome != "ok" or any(part in load.path for part in _DOWNLOADED):
        return False
    if load.is_folder or load.ended.content in ("optimizer", "state"):
        return True
    named = bool(_RESUME_NAME.search(name_of(load.path))) or is_numbered(folder_of(load.path))
    if load.ended.content == "weights":
        return named or load.ended.own_step is not None
    return named and not load.ended.content  # a log that does not tell


def _patterns(round: Round) -> tuple[bool, frozenset[str]]:
    """Whether the round has saved or loaded training state, and the patterns of the paths that it loaded."""
    if "patterns" not in round.checkpoint_memo:
        loads = opening_loads(round)
        saves_state = any(save.is_folder or save.began.content in TRAINING_STATE for save in round.saves())
        loaded = frozenset(pattern_of(path) for path in {load.path for load in loads})
        round.checkpoint_memo["patterns"] = saves_state or any(map(_holds_state, loads)), loaded
    patterns: tuple[bool, frozenset[str]] = round.checkpoint_memo["patterns"]
    return patterns


def files_of(job: Job, round: Round) -> list[Files]:
    """The checkpoints that a round has saved, oldest first.

    A script may resume from anything, such as a bare number. If it never saves or loads a model or an
    optimizer, what it loads at its start is therefore a checkpoint too.
    """
    if "loaded" not in job.memo:
        found = [_patterns(round) for round in job.rounds]
        has_state = any(state for state, _ in found)
        job.memo["loaded"] = frozenset().union(*(loaded for _, loaded in found if not has_state))
    return saved_files(round, job.memo["loaded"])
