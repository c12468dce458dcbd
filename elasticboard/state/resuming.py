"""What a round's workers loaded before their first step."""

import re

from elasticboard.state.checkpoint_files import TRAINING_STATE, Files, pattern_of, saved_files
from elasticboard.state.checkpoints import Checkpoint
from elasticboard.state.job import Job
from elasticboard.state.rounds import Round

_RESUME_NAME = re.compile(r"ckpt|checkpoint|snapshot|last|latest|resume|epoch|step", re.I)
_DOWNLOADED = ("/.cache/", "/hub/")  # folders of pretrained weights


def opening_loads(round: Round) -> list[Checkpoint]:
    """The loads that came before a rank's first step."""
    if "opening" not in round.checkpoint_memo:
        round.checkpoint_memo["opening"] = [
            load for load in round.loads() if load.path and not load.began.step
        ]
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
    named = bool(_RESUME_NAME.search("/".join(load.path.split("/")[-2:])))
    if load.ended.content == "weights":
        return named or load.ended.own_step is not None
    return named and not load.ended.content  # a log that does not tell


def _loaded_patterns(round: Round) -> frozenset[str]:
    if "patterns" not in round.checkpoint_memo:
        loads = opening_loads(round)
        paths = set() if any(map(_holds_state, loads)) else {load.path for load in loads}
        round.checkpoint_memo["patterns"] = frozenset(map(pattern_of, paths))
    patterns: frozenset[str] = round.checkpoint_memo["patterns"]
    return patterns


def files_of(job: Job, round: Round) -> list[Files]:
    """The checkpoints that a round has saved, oldest first.

    A script may resume from anything, such as a bare number. What it loads when it loads no model or
    optimizer is therefore a checkpoint too.
    """
    if "loaded" not in job.memo:
        job.memo["loaded"] = frozenset().union(*map(_loaded_patterns, job.rounds))
    return saved_files(round, job.memo["loaded"])
