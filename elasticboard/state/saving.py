"""Whether the script saves just in time, and what became of each such save."""

from elasticboard import events as ev
from elasticboard.state.job import Job


def save_registration(job: Job, round: int | None = None) -> ev.SaveRegistered | None:
    """Returns the latest report on a round's save function, or None. The default is the latest round.

    With one, a planned stop saves first. With its `survivor_saves`, so does a fault.
    """
    number = job.round_number if round is None else round
    return next((event for event in reversed(job.all(ev.SaveRegistered)) if event.round == number), None)


def just_in_time_saves(job: Job, round: int | None = None) -> list[ev.JustInTimeSave]:
    """Returns the attempts to save just in time, oldest first, in one round or in all."""
    return [event for event in job.all(ev.JustInTimeSave) if round in (None, event.round)]


def save_for(job: Job, command: ev.Command) -> ev.JustInTimeSave | None:
    """Returns what became of an accepted `save`, or None while that is open.

    Where the round has ended first, its last save stands in.
    """
    saves = just_in_time_saves(job, command.round)
    own = next((save for save in saves if save.command == command.id), None)
    last = next((save for save in saves if save.reason in ("stop", "fault")), None)
    return own if own and (own.outcome == "saved" or not last) else last
