"""Stores a scenario's records in one file, and judges today's diagnosis by playing them back.

A recording is one stream of the log format, in xz. It has every pulse that a live reader saw, not only
those of the thinned history, so a replay goes through the moments that the live job went through.
"""

import lzma
from collections.abc import Iterable, Iterator
from pathlib import Path

from benchmarks.answers import Answer, false_alarm, verdict
from benchmarks.truth import Case, Observed
from elasticboard import events as ev
from elasticboard.events.codec import decode, encode
from elasticboard.reading.feed import Moment
from elasticboard.state import Job

RECORDINGS = Path(__file__).parents[1] / "tests/scenarios/recordings"
SUFFIX = ".jsonl.xz"
ONE_WRITE = 0.01  # seconds within which a writer's records reach a reader together


def path_of(name: str) -> Path:
    return RECORDINGS / f"{name}{SUFFIX}"


def in_order(records: Iterable[ev.Record]) -> list[ev.Record]:
    """Sorts them, each once. Of a pulse's two copies, the one that has the workers' output stays."""
    ordered = sorted(records, key=lambda record: (record.order, len(encode(record))))
    return list({record.order: record for record in ordered}.values())


def as_text(records: list[ev.Record]) -> str:
    return "".join(encode(record).decode() + "\n" for record in records)


def save(path: Path, records: list[ev.Record]) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_suffix(".part")
    partial.write_bytes(lzma.compress(as_text(records).encode()))
    partial.replace(path)


def load(path: Path) -> list[ev.Record]:
    return decode(lzma.decompress(path.read_bytes()))


def _writes(records: list[ev.Record]) -> Iterator[list[ev.Record]]:
    write: list[ev.Record] = []
    for record in records:
        if write and (record.writer != write[0].writer or record.time - write[0].time > ONE_WRITE):
            yield write
            write = []
        write.append(record)
    if write:
        yield write


def moments(records: list[ev.Record]) -> Iterator[Moment]:
    """Gives the job after each write to its log."""
    job = Job("recording")
    for write in _writes(records):
        job = job.extended(write)
        yield Moment(job, write[-1].time)


def last_moment(records: list[ev.Record]) -> Moment:
    return Moment(Job("recording").extended(records), records[-1].time)


def evidence(records: list[ev.Record]) -> list[ev.Record]:
    """Leaves out what the recorded version concluded, which diagnosis would otherwise repeat."""
    return [record for record in records if not isinstance(record, ev.FindingRaised | ev.FindingCleared)]


def _first_hang(answer: Answer, records: list[ev.Record]) -> ev.Finding | None:
    """Finds the first verdict on a standstill that the leading node would print."""
    for moment in moments(evidence(records)):
        round = moment.job.round
        if not round or round.ending:
            continue
        for finding in moment.findings:
            if finding.active and answer.is_judged(finding):
                return finding
    return None


def _last_verdict(records: list[ev.Record]) -> ev.Finding | None:
    """Finds the last verdict that the evidence gave. That of a straggler is gone when the job has ended."""
    latest_first = reversed(list(moments(evidence(records))))
    return next(filter(None, (verdict(moment.findings) for moment in latest_first)), None)


def _ever(records: list[ev.Record]) -> Iterator[ev.Finding]:
    """Yields the findings of every moment, both live and as the board's replay shows it afterwards."""
    end = last_moment(records)
    for live in moments(records):
        for moment in (live, end.at(live.now)):
            yield from moment.findings


def complaint(answer: Answer, records: list[ev.Record]) -> str:
    """Says what today's diagnosis gets wrong about a recorded job, or nothing."""
    if answer.family == "hang":
        return answer.complaint(_first_hang(answer, records))
    end = last_moment(records)
    if end.state != answer.state:
        return f"the job is {end.state}"
    if answer.family == "healthy":
        return false_alarm(_ever(records), end.findings, answer.worst)
    return answer.complaint(verdict(end.findings)) or answer.complaint(_last_verdict(records))


def _first_announced(records: list[ev.Record]) -> tuple[ev.Finding, float] | None:
    """Returns the first finding that the leading node would log while the round goes on, and when."""
    for moment in moments(evidence(records)):
        round = moment.job.round
        if not round or round.ending:
            continue
        active = [finding for finding in moment.findings if finding.active]
        crashing = round.raised or any(ended.failed for ended in round.exits.values())
        if crashing and not any(finding.blocking for finding in active):
            continue  # a crash is told once all its evidence is in
        if finding := verdict(active):
            return finding, moment.now
    return None


def case_complaint(case: Case, records: list[ev.Record]) -> str:
    """Says what today's diagnosis gets wrong about the recording of a truth.json's case, or nothing."""
    end = last_moment(evidence(records))
    first, found_at = _first_announced(records) or (verdict(end.findings), end.now)
    seen = Observed(
        first=first,
        latency=case.latency(first, found_at, records) if first else None,
        ever=list(_ever(records)) if case.family == "healthy" else [],
        at_end=end.findings,
        succeeded=end.state == "succeeded",
    )
    return case.complaint(seen)
