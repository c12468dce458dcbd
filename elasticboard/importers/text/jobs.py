"""Tells the logs of different jobs apart, so that they are not read as one."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from elasticboard.importers.files import File
from elasticboard.importers.text.attempts import Attempt, Writer

OTHER_JOB_AFTER = 3 * 3600  # seconds after a job's end; its nodes' time-outs are shorter
MOST_NAMED = 3  # files, in the note
_SLURM_FILE = re.compile(
    r"(?:^|/)(?:slurm[-_](\d+)[-_.]|[A-Za-z_.-]{0,100}(\d{5,})\.(?:out|err)$)|^(\d{5,})/"
)
_SLURM_LINE = re.compile(r"\*\*\* (?:JOB|STEP) (\d{1,12})")


@dataclass
class _Identity:
    """What some files show of the job that wrote them."""

    names: set[str] = field(default_factory=set)  # see `_pattern`
    facts: dict[object, object] = field(default_factory=dict)  # on which the files of one job agree
    began: float = 0.0  # the first time that they show; 0 if none
    ended: float = 0.0  # the last, if they show the job's end
    closed: float = 0.0  # when they were last written, if they show the end of any process

    def contradicts(self, other: "_Identity") -> bool:
        if any(self.facts.get(key, value) != value for key, value in other.facts.items()):
            return True
        if self.closed and other.closed and abs(self.closed - other.closed) > OTHER_JOB_AFTER:
            return True
        pairs = ((self, other), (other, self))
        return any(one.ended and two.began > one.ended + OTHER_JOB_AFTER for one, two in pairs)

    def is_related_to(self, other: "_Identity") -> bool:
        shares_id = any(key in self.facts for key in other.facts if key in ("named", "printed"))
        return shares_id or not self.names.isdisjoint(other.names)

    def add(self, other: "_Identity") -> None:
        self.names |= other.names
        self.facts |= other.facts
        self.began = min(filter(None, (self.began, other.began)), default=0.0)
        self.ended = max(self.ended, other.ended)
        self.closed = max(self.closed, other.closed)


def _pattern(name: str) -> str:
    """Returns what the names of one job's files have in common: their folder, or all but their numbers."""
    folder, slash, _ = name.partition("/")
    return folder + slash if slash else re.sub(r"\d{1,4}(?!\d)", "#", name.partition(".")[0], count=1)


def _shows_an_end(attempt: Attempt) -> bool:
    ended = attempt.ending or attempt.noticed or attempt.tasks or "finished" in attempt.remarks
    return bool(ended) or any(item.uncaught for item in attempt.raised.values())


def _identity(file: File, writers: Sequence[Writer]) -> _Identity:
    identity = _Identity({_pattern(file.name)})
    if any(_shows_an_end(writer.current) for writer in writers):
        identity.closed = file.modified
    if named := _SLURM_FILE.search(file.name):
        identity.facts["named"] = named[named.lastindex or 0]
    times = []
    for writer in writers:
        last = writer.current
        if writer.script:
            identity.facts["script"] = writer.script
        for item in last.known_lines.values():
            if printed := _SLURM_LINE.search(item.text):
                identity.facts["printed"] = printed[1]
        if not last.version and len(writer.attempts) == 1:  # ranks may be assigned differently in each round
            identity.facts |= {("pid", rank): item.pid for rank, item in last.exits.items()}
            raised = (item for item in last.raised.values() if item.rank is not None and item.uncaught)
            identity.facts |= {("raised", item.rank): item.error.type for item in raised if item.error.frames}
        for attempt in writer.attempts:
            times += [fact.origin.time for table in attempt.tables() for fact in table.values()]
    identity.began = min(filter(None, times), default=0.0)
    if any(writer.current.ending.keys() & {"fail", "succeed"} for writer in writers):
        identity.ended = max(times, default=0.0)
    return identity


def of_other_jobs(files: Sequence[File], writers: Sequence[Writer], notes: list[str]) -> set[str]:
    """Returns the files that are not of the newest job.

    Files count as one job until two contradict each other. Then only those that are related stay together.
    """
    by_file: dict[str, list[Writer]] = {}
    for writer in writers:
        by_file.setdefault(writer.file, []).append(writer)
    telling = [file for file in files if file.name in by_file or _SLURM_FILE.search(file.name)]
    newest_first = sorted(telling, key=lambda file: (file.name in by_file, file.modified))[::-1]
    identities = {file.name: _identity(file, by_file.get(file.name, [])) for file in newest_first}
    if len(_same_job_files(identities, only_related=False)) == len(identities):
        return set()
    kept = _same_job_files(identities, only_related=True)
    others = sorted(identities.keys() - set(kept))
    notes.append(
        f"These logs are of several jobs, so only the newest was read: {_listed(kept)}. "
        f"For another, pass its files alone. Left out: {_listed(others)}."
    )
    return set(others)


def _same_job_files(identities: Mapping[str, _Identity], only_related: bool) -> list[str]:
    """Returns the first file, and those that fit it."""
    job, kept = _Identity(), []
    for name, identity in identities.items():
        unrelated = only_related and bool(job.names) and not job.is_related_to(identity)
        if not unrelated and not job.contradicts(identity):
            job.add(identity)
            kept.append(name)
    return kept


def _listed(names: Sequence[str]) -> str:
    more = f" and {len(names) - MOST_NAMED:,} more" if len(names) > MOST_NAMED else ""
    return ", ".join(names[:MOST_NAMED]) + more
