"""Turns a job into pandas DataFrames. Each has the same columns and types whether it has rows or not."""

from collections.abc import Iterable, Sequence
from dataclasses import asdict

import msgspec
import pandas as pd

from elasticboard import state
from elasticboard.events import Event, Record
from elasticboard.listing import Summary
from elasticboard.log.output import Line
from elasticboard.reading.curves import Measured
from elasticboard.reading.feed import Moment
from elasticboard.reading.phases import PHASES, StepPhases
from elasticboard.views.health_values import health_values
from elasticboard.views.rank_status import rank_statuses
from elasticboard.views.rendezvous import cause
from elasticboard.views.scene import Focus, Scene

TIME, TEXT, COUNT, SECONDS = "time", "string", "Int64", "float64"


def _frame(rows: Iterable[Sequence[object]], /, **types: str) -> pd.DataFrame:
    """Returns the rows as a DataFrame whose columns have these names and types."""
    frame = pd.DataFrame(list(rows), columns=list(types), dtype=object)
    for name, kind in types.items():
        if kind == TIME:
            frame[name] = pd.to_datetime(frame[name].astype("float64"), unit="s", utc=True).dt.round("ms")
            frame[name] = frame[name].dt.as_unit("ms")
        else:
            frame[name] = frame[name].astype(pd.api.types.pandas_dtype(kind))
    return frame


def _own_fields(event: Event) -> dict[str, object]:
    """Returns an event's fields without those that every record has."""
    names = (name for name in event.__struct_fields__ if name not in Record.__struct_fields__)
    return {name: msgspec.to_builtins(getattr(event, name)) for name in names}


def jobs(summaries: Iterable[Summary]) -> pd.DataFrame:
    """Returns a row for each job."""
    types = {
        "job": TEXT, "name": TEXT, "state": TEXT, "step": COUNT, "goodput": "float64", "trouble": TEXT,
        "severity": TEXT, "kind": TEXT, "live": "bool", "started": TIME, "seconds": SECONDS, "round": COUNT,
        "world_size": COUNT, "restarts": COUNT, "source": TEXT,
    }  # fmt: skip
    return _frame(([getattr(item, name) for name in types] for item in summaries), **types)


def events(job: state.Job) -> pd.DataFrame:
    """Returns a row for each event."""
    rows = (
        (
            item.time,
            item.round,
            item.node,
            getattr(item, "rank", None),
            item.kind,
            item.describe(),
            _own_fields(item),
        )
        for item in job.events
    )
    return _frame(rows, time=TIME, round=COUNT, node=TEXT, rank=COUNT, kind=TEXT, text=TEXT, data="object")


def ranks(moment: Moment, rounds: Sequence[state.Round]) -> pd.DataFrame:
    """Returns a row for each rank of these rounds."""
    scene = Scene(moment, moment, Focus())
    rows = []
    for round in rounds:
        steps = state.rank_steps(moment.job, round)
        for status in rank_statuses(scene, round):
            worker, end, pulse = round.workers.get(status.rank), round.exits.get(status.rank), status.pulse
            place = (worker.host, worker.local_rank, worker.pid) if worker else (None,) * 3
            step = steps.get(status.rank)
            load = (pulse.step_time or None, pulse.cpu, pulse.memory) if pulse else (None,) * 3
            ended = (end.code, end.signal or None) if end else (None, None)
            rows.append((round.number, status.rank, status.node, *place, status.state, step, *load, *ended))
    return _frame(
        rows,
        round=COUNT, rank=COUNT, node=TEXT, host=TEXT, local_rank=COUNT, pid=COUNT, state=TEXT, step=COUNT,
        step_time=SECONDS, cpu="float64", memory=COUNT, exit_code=COUNT, signal=TEXT,
    )  # fmt: skip


def rounds(job: state.Job) -> pd.DataFrame:
    """Returns a row for each completed rendezvous."""
    offsets, rows = state.step_offsets(job), []
    for round, before in zip(job.rounds, [None, *job.rounds], strict=False):
        ended = (round.ending.time, round.ending.reason) if round.ending else (None, None)
        size = round.world_size, len(round.members), round.members
        steps = offsets[round.number], round.steps
        rows.append((round.number, round.started, round.duration, *size, cause(before), *steps, *ended))
    return _frame(
        rows,
        round=COUNT, started=TIME, duration=SECONDS, world_size=COUNT, nodes=COUNT, members="object",
        cause=TEXT, from_step=COUNT, steps=COUNT, ended=TIME, end_reason=TEXT,
    )  # fmt: skip


def checkpoints(job: state.Job) -> pd.DataFrame:
    """Returns a row for each save and load."""
    belongs_to = {
        save.began.order: (item.path, item.status)
        for item in state.checkpoint_sets(job)
        for save in item.files.saves
    }
    rows = []
    for round in job.rounds:
        for item in sorted(round.checkpoints.values(), key=lambda item: item.began.order):
            began, ended = item.began, item.ended
            what = began.op, item.path, state.job_step(job, round, began.step, began.time), item.size
            result = ended.duration if ended else None, item.outcome, began.api, ended.error if ended else ""
            whole = belongs_to.get(began.order, (None, None))
            rows.append((began.time, round.number, item.rank, began.node, *what, *result, *whole))
    return _frame(
        rows,
        time=TIME, round=COUNT, rank=COUNT, node=TEXT, op=TEXT, path=TEXT, step=COUNT, size=COUNT,
        duration=SECONDS, outcome=TEXT, api=TEXT, error=TEXT, checkpoint=TEXT, status=TEXT,
    )  # fmt: skip


def time_split(job: state.Job) -> pd.DataFrame:
    split = state.time_split(job)
    rows = ((name, seconds, seconds / split.total) for name, seconds in asdict(split).items() if split.total)
    return _frame(rows, part=TEXT, seconds=SECONDS, share="float64")


def incidents(job: state.Job) -> pd.DataFrame:
    types = {
        "time": TIME, "round": COUNT, "reason": TEXT, "detail": TEXT, "spent": "bool", "to_detect": SECONDS,
        "to_rendezvous": SECONDS, "to_first_step": SECONDS, "downtime": SECONDS, "steps_lost": COUNT,
    }  # fmt: skip
    return _frame(([getattr(item, name) for name in types] for item in state.incidents(job)), **types)


def pulses(job: state.Job) -> pd.DataFrame:
    """Returns a row for each rank in each pulse of the history."""
    numbered, rows = {round.number: round for round in job.rounds}, []
    for pulse in sorted(
        (item for kept in job.history.values() for item in kept), key=lambda item: item.order
    ):
        round = numbered.get(pulse.round)
        for rank in pulse.ranks:
            step = state.job_step(job, round, rank.step, pulse.time) if round else rank.step
            load = rank.step_time or None, rank.collectives, rank.cpu, rank.memory
            rows.append((pulse.time, pulse.round, pulse.node, rank.rank, step, *load))
    return _frame(
        rows,
        time=TIME, round=COUNT, node=TEXT, rank=COUNT, step=COUNT, step_time=SECONDS, collectives=COUNT,
        cpu="float64", memory=COUNT,
    )  # fmt: skip


def metrics(values: Iterable[Measured]) -> pd.DataFrame:
    """Returns a row for each measured value."""
    rows = sorted(values, key=lambda item: (item.round, item.step, item.rank, item.name, item.time))
    return _frame(rows, time=TIME, round=COUNT, rank=COUNT, step=COUNT, name=TEXT, value="float64")


def logs(lines: Iterable[Line]) -> pd.DataFrame:
    """Returns a row for each line of output."""
    rows = ((line.time or None, line.round, line.rank, line.stream, line.text) for line in lines)
    return _frame(rows, time=TIME, round=COUNT, rank=COUNT, stream=TEXT, text=TEXT)


def phases(rows: Iterable[StepPhases]) -> pd.DataFrame:
    """Returns a row for each rank and step, with a column for each phase."""
    return _frame(
        ((*row[:-1], *row.seconds, sum(row.seconds)) for row in rows),
        time=TIME, round=COUNT, rank=COUNT, step=COUNT, steps=COUNT,
        **dict.fromkeys((*PHASES, "step_time"), "float64"),
    )  # fmt: skip


def health(job: state.Job) -> pd.DataFrame:
    """Returns a row for each number in each health reading of the history, and in the latest."""
    readings = [reading for node in job.nodes for reading in state.health_history(job, node)]
    rows = (
        (reading.time, reading.round, reading.node, *value)
        for reading in sorted(readings, key=lambda reading: reading.time)
        for value in health_values(reading.health, state.gpu_devices(job, reading.node))
    )
    return _frame(
        rows, time=TIME, round=COUNT, node=TEXT, device=TEXT, rank=COUNT, name=TEXT, value="float64"
    )
