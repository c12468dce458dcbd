"""Classifies a worker's failure by whose fault it may be, for the nodes' joint decision."""

import re

from msgspec.structs import replace

from agent_plugin.membership import Failure
from agent_plugin.reporting.reporter import Reporter
from elasticboard.catalogue import KnownFailure, Weight, look_up
from elasticboard.diagnosis import is_effect
from elasticboard.events import Error, WorkerExited, user_frame
from elasticboard.log import Recorder
from elasticboard.state import Job, job_step

# Somebody sent these: a person, a scheduler or the kernel's out-of-memory killer.
_SENT_SIGNALS = ("SIGKILL", "SIGTERM", "SIGINT", "SIGHUP", "SIGQUIT", "SIGUSR1", "SIGUSR2", "SIGXCPU")
_GPU_LIBRARY = re.compile(r"\b(CUDA|HIP)( driver)? error|CUBLAS_STATUS|CUDNN_STATUS|NCCL error")
_SYSTEM_ERROR = re.compile(r"\[Errno (5|19|116)\]")  # EIO, ENODEV and ESTALE: no line of code causes them
_NUMBER = re.compile(r"0x[0-9a-f]+|\d+", re.I)


def _signature(error: Error) -> str:
    """Returns the error's type, line and words. Its numbers may be ranks, pids or addresses."""
    frame = user_frame(error.frames)
    place = f"{frame.file}:{frame.line}" if frame else ""
    return f"{error.type} {place} {_NUMBER.sub('#', error.gist)}"


def _may_be_the_node(error: Error, known: KnownFailure | None) -> bool:
    """Whether a faulty node can bring this error about, although it proves nothing."""
    from_gpu = bool(_GPU_LIBRARY.search(error.message))
    if not known:
        return from_gpu or bool(_SYSTEM_ERROR.search(error.message))
    if known.out_of_memory or known.weight <= Weight.EFFECT:
        return False
    return known.blames in ("node", "unknown") or (from_gpu and known.retry != "no")


def failure_by_error(error: Error, text: str) -> Failure | None:
    """Returns the failure behind an exception or a fatal message, or None if that is only an effect."""
    known, signature = look_up(error), _signature(error)
    if known and known.proves_hardware:
        return Failure("hardware", signature, text)
    if is_effect(error):
        return None
    suspicious = _may_be_the_node(error, known)
    if known.blames == "code" if known else not suspicious:
        return Failure("code", signature, text, suspicious)
    return Failure("other", signature, text, suspicious)


def failure_by_exit(end: WorkerExited, text: str, was_waiting: bool) -> Failure | None:
    """Returns the failure of a worker that has died without an exception, or None for an effect."""
    if end.printed:
        return failure_by_error(end.printed, f"{text}, after {end.printed.headline}")
    known = look_up(end.known_line.text) if end.known_line and end.known_line.is_own else None
    if known and known.proves_hardware:
        return Failure("hardware", known.name, f"{text}. {known.meaning.rstrip('.')}")
    if end.signal == "SIGABRT" and was_waiting:  # NCCL's watchdog ends the ranks that wait for another
        return None
    if end.code and end.exact and (frame := user_frame(end.frames)):  # the script has called sys.exit
        return Failure("code", f"exit code {end.code} {frame.file}:{frame.line}", text, suspicious=True)
    sent = end.signal in _SENT_SIGNALS and not end.own_signal
    return Failure("other", end.signal or f"exit code {end.code}", text, suspicious=not sent)


def with_job_step(failure: Failure, rank: int, recorder: Recorder, reporter: Reporter) -> Failure:
    """Returns the failure with the job's step at which this rank had it, if the log can be read."""
    moment = reporter.moment()
    if not moment or moment.job.round_number != recorder.round:
        return failure
    return placed_in(moment.job, failure, rank)


def placed_in(job: Job, failure: Failure, rank: int) -> Failure:
    """Returns a failure of the job's latest round with its step.

    A worker counts from 0 in each round. Only the job's record of saves and loads tells where it began.
    """
    if not (round := job.round) or not (event := round.raised.get(rank) or round.exits.get(rank)):
        return failure
    signature = failure.signature
    if not event.step and (snapshot := round.snapshots.get(rank)):
        # It may train without an optimizer. Its collectives then tell how far it got.
        signature += f" after {sum(snapshot.positions.values())} collectives"
    return replace(failure, signature=signature, step=job_step(job, round, event.step))
