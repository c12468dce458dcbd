"""Slurm behind the protocol for starting and ending nodes."""

import contextlib
import os
import signal
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from elasticboard.events import EndCause
from elasticboard.launcher.scheduler import NodeStatus, Scheduler
from elasticboard.launcher.slurm.commands import BatchJob, Slurm
from elasticboard.launcher.slurm.job import SUPERVISOR, SlurmJob
from elasticboard.launcher.slurm.scripts import (
    KILL_SIGNAL,
    LEAVE_SIGNAL,
    PREEMPTED_EXIT_CODE,
    TIME_LIMIT_EXIT_CODE,
)

OUTPUT_LINES = 3  # of a failed node, which is enough for a shell's or Python's last word
OUTPUT_BYTES = 600  # in which those lines are looked for
_QUEUED = (
    "PENDING",
    "CONFIGURING",
    "REQUEUED",
    "REQUEUE_FED",
    "REQUEUE_HOLD",
    "RESV_DEL_HOLD",
    "SPECIAL_EXIT",
)
# A job in any other state, COMPLETING included, still holds its machine.
_ENDED: dict[str, EndCause] = {
    "COMPLETED": "exited",
    "FAILED": "exited",
    "CANCELLED": "cancelled",
    "TIMEOUT": "time_limit",
    "PREEMPTED": "preempted",
    "NODE_FAIL": "node_failure",
    "BOOT_FAIL": "node_failure",
    "OUT_OF_MEMORY": "out_of_memory",
    "DEADLINE": "cannot_start",
    "REVOKED": "vanished",
}
_REASONS = {
    "None": "",
    "Resources": "Resources (it waits for machines to come free)",
    "Priority": "Priority (other jobs are ahead of it)",
}
_BY_SIGNAL = 128  # a shell adds the signal's number to this


def has_ended(job: BatchJob) -> bool:
    return job.state in _ENDED


def status_of(job: BatchJob) -> NodeStatus:
    """Returns what a line of squeue says of a node."""
    if job.state in _QUEUED:
        reason = _REASONS.get(job.reason, job.reason) or ("" if job.state == "PENDING" else job.state)
        return NodeStatus(job.node, job.id, "queued", reason)
    if not has_ended(job):
        return NodeStatus(job.node, job.id, "running", host=job.host)
    ended = NodeStatus(job.node, job.id, "ended", job.state, job.host, _ENDED[job.state])
    # A node that has saved and left in time is COMPLETED or FAILED to Slurm, whatever made it leave.
    code, number = job.wait_status >> 8 & 0xFF, job.wait_status & 0x7F
    if job.preempted or (ended.cause == "exited" and code == PREEMPTED_EXIT_CODE):
        return replace(ended, cause="preempted", reason="")
    if ended.cause != "exited":
        return ended
    if code == TIME_LIMIT_EXIT_CODE:
        return replace(ended, cause="time_limit", reason="")
    if job.reason == "JobLaunchFailure" and (number or code - _BY_SIGNAL) != signal.SIGKILL:
        return replace(ended, cause="cannot_start", reason=job.reason)
    if number or code > _BY_SIGNAL:
        return replace(ended, cause="killed", reason=f"signal {number or code - _BY_SIGNAL}")
    return replace(ended, reason="", exit_code=code)


def last_lines(path: Path) -> str:
    """Returns the end of an output file, or nothing if it cannot be read."""
    with contextlib.suppress(OSError), path.open("rb") as file:
        file.seek(max(0, file.seek(0, os.SEEK_END) - OUTPUT_BYTES))
        return "\n".join(file.read().decode(errors="replace").strip().splitlines()[-OUTPUT_LINES:])
    return ""


class SlurmScheduler(Scheduler):
    """Submits each node as a batch job, whose number is the node's id."""

    name = "slurm"
    poll_every = (2.0, 30.0)  # one controller serves all of a site's users

    def __init__(self, job: SlurmJob, own_id: str = "") -> None:
        """`own_id` is the batch job in which this supervisor runs, if it does."""
        self._job = job
        self._own_id = own_id
        self._slurm = Slurm(job)
        self._frozen: set[str] = set()

    def start(self, node: str, avoid: Mapping[str, str]) -> str:
        hosts = [*self._job.options.excluded_hosts(), *sorted(set(avoid.values()))]
        return self._slurm.submit(node, *([f"--exclude={','.join(hosts)}"] if avoid else []))

    def stop(self, ids: Sequence[str]) -> None:
        # In this order, a job that starts between the two calls is not missed.
        self._slurm.cancel(ids, "--state=PENDING")
        self._slurm.cancel(ids, "--state=RUNNING", "--batch", f"--signal={LEAVE_SIGNAL}")

    def kill(self, ids: Sequence[str]) -> None:
        for id in self._frozen.intersection(ids):
            self.thaw(id)
        self._slurm.cancel(ids, "--state=RUNNING", "--batch", f"--signal={KILL_SIGNAL}")
        self._slurm.cancel(ids)  # for those that are queued, or still in their set-up lines

    def poll(self) -> list[NodeStatus]:
        statuses = [status_of(job) for job in self._slurm.queue() if job.node != SUPERVISOR]
        return [self._with_output(status) for status in statuses]

    def _with_output(self, status: NodeStatus) -> NodeStatus:
        if status.cause != "cannot_start" and not status.exit_code:
            return status
        path = self._job.output_file(status.node, status.id)
        return replace(
            status, output=last_lines(path) or f"nothing. Can {status.host} write to {path.parent}?"
        )

    def close(self) -> None:
        """Cancels every batch job of this job but the supervisor's own, and so also its queued successor."""
        jobs = self._slurm.queue()
        self._slurm.cancel([job.id for job in jobs if not has_ended(job) and job.id != self._own_id])

    def freeze(self, id: str) -> None:
        self._slurm.cancel([id], "--state=RUNNING", "--full", "--signal=STOP")
        self._frozen.add(id)

    def thaw(self, id: str) -> None:
        self._slurm.cancel([id], "--full", "--signal=CONT")
        self._frozen.discard(id)

    def is_frozen(self, id: str) -> bool:
        return id in self._frozen
