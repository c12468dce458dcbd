"""From a job's evidence to findings. No I/O and no clock: `now` is an argument."""

from elasticboard.diagnosis.stacks import StackGroup, group_stacks
from elasticboard.diagnosis.status import JobState, job_state
from elasticboard.events import Finding, Location
from elasticboard.state import Job

__all__ = ["Finding", "JobState", "Location", "StackGroup", "diagnose", "group_stacks", "job_state"]


def diagnose(job: Job, now: float) -> list[Finding]:
    return []


from elasticboard.diagnosis.effects import is_effect


def current_stall(job):
    return None
