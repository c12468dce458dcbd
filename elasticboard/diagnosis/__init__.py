"""From a job's evidence to findings. No I/O and no clock: `now` is an argument."""

from elasticboard.diagnosis.effects import is_effect
from elasticboard.diagnosis.stacks import StackGroup, group_stacks
from elasticboard.diagnosis.status import JobState, job_state
from elasticboard.diagnosis.verdict import current_stall, diagnose
from elasticboard.events import Finding, Location

__all__ = [
    "Finding",
    "JobState",
    "Location",
    "StackGroup",
    "current_stall",
    "diagnose",
    "group_stacks",
    "is_effect",
    "job_state",
]
