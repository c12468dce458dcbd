"""What has become of the `profile` commands."""

from elasticboard.events import Command, ProfileProgress
from elasticboard.events.profiling import MOST_PROFILED_RANKS, MOST_PROFILED_STEPS
from elasticboard.events.text import plural
from elasticboard.state.job import Job

STORED_WITHIN = 12.0  # seconds after a rank's end in which its node may still store the trace


def profile_refusal(job: Job, command: Command) -> str | None:
    """Returns what is wrong with a `profile` command's ranks or steps, or None."""
    if not 1 <= command.steps <= MOST_PROFILED_STEPS:
        return f"A profile has 1 to {MOST_PROFILED_STEPS} steps, not {command.steps:,}."
    if not 1 <= len(command.ranks) <= MOST_PROFILED_RANKS:
        return f"A profile has 1 to {MOST_PROFILED_RANKS} ranks, not {len(command.ranks):,}."
    if not job.round or job.round.ending:
        return "No workers are running."
    for rank in command.ranks:
        if not 0 <= rank < job.world_size:
            return f"There is no rank {rank}. The job has {plural(job.world_size, 'rank')}, counted from 0."
    return None


def profile_progress(job: Job, command: Command, now: float) -> dict[int, ProfileProgress | None]:
    """Returns each chosen rank's latest stage, or None before its first. One that has ended has failed."""
    logged = {item.rank: item for item in job.all(ProfileProgress) if item.command == command.id}
    round = next((item for item in job.rounds if item.number == command.round), None)
    progress = {rank: logged.get(rank) for rank in command.ranks}
    for rank, latest in progress.items():
        if not round or (latest and latest.is_final):
            continue
        exited, is_writing = round.exits.get(rank), latest is not None and latest.stage == "writing"
        end = exited or round.ending
        if end and (now - end.time > STORED_WITHIN or (exited and not is_writing)):
            progress[rank] = ProfileProgress(
                command.id, rank, "failed", detail="it ended first", time=end.time
            )
    return progress


def saved_profiles(job: Job) -> list[ProfileProgress]:
    """Returns the traces that the job's ranks have saved, oldest first."""
    return [item for item in job.all(ProfileProgress) if item.stage == "saved"]
