"""Tells whether a job has been written to, without reading it."""

import os
import time
from dataclasses import dataclass

from elasticboard.log import DirectoryLog, Log
from elasticboard.log.clock import FARTHEST, posted_time

# Seconds without a write after which a job is not live, unless its clock is that far behind.
IDLE_AFTER = 600.0


@dataclass(frozen=True)
class Activity:
    """The signs of a job's activity that can be seen without reading its records."""

    stamp: str  # changes with every write; empty where the log offers nothing of the kind
    is_idle: bool  # False proves nothing


def activity(log: Log, job: str) -> Activity:
    """Returns the signs from a folder's file times, or from the job's clock in etcd. Raises LogError."""
    if isinstance(log, DirectoryLog):
        size, written = log.size_and_time(job)
        return Activity(f"{size} {written}", time.time() - written > IDLE_AFTER)
    tick = log.read_clock(job)
    posted = posted_time(tick)
    # The job's clock may be hours off ours.
    return Activity(os.fsdecode(tick or b""), posted is not None and time.time() - posted > FARTHEST)
