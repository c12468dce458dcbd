"""Defines the findings of diagnosis, and the events that record when one was reported or cleared."""

from html import escape
from typing import Literal, get_args

from msgspec import Struct
from msgspec.structs import force_setattr

from elasticboard.events.base import Event
from elasticboard.events.kinds import Blame, Retry, traits_of
from elasticboard.events.text import format_duration, format_ranks, printable

Severity = Literal["error", "warning", "info"]
SEVERITIES: tuple[Severity, ...] = get_args(Severity)  # the gravest first

_FAULTS = {
    "code": "The code's",
    "node": "The node's",
    "network": "The network's",
    "storage": "The storage's",
    "scheduler": "The scheduler's",
}
RETRY_WORDS = {
    "yes": "Can help",
    "elsewhere": "Can help, on another node",
    "no": "Will fail again until the cause is removed",
    "maybe": "May help",
}


class Location(Struct, frozen=True):
    ranks: list[int]
    file: str
    line: int
    function: str
    source: str = ""
    note: str = ""  # the part that this place plays, such as "waits here"

    @property
    def place(self) -> str:
        return f"{self.file.rpartition('/')[2]}:{self.line}"


class Finding(Struct, frozen=True, kw_only=True):
    kind: str
    severity: Severity
    active: bool = True
    culprits: list[int] = []
    waiting: list[int] = []
    locations: list[Location] = []  # the culprits' first
    summary: str
    evidence: list[str] = []
    advice: str = ""
    round: int = 0
    nodes: list[str] = []  # of the culprits, or at fault themselves
    time: float = 0.0  # about when it began
    count: int = 1  # how often it has happened
    blocking: bool = False  # training stands still because of it
    groups: dict[str, int] = {}  # the process groups that it is about -> the collective's position, or 0
    blames: Blame | Literal[""] = ""  # whose fault it is; if left out, that comes from the kind's traits
    retry: Retry | Literal[""] = (
        ""  # whether running it again can help, where the catalogue knows the failure
    )
    held_to_end: bool = False  # it is inactive only because the job has succeeded

    def __post_init__(self) -> None:
        if not self.blames:
            force_setattr(self, "blames", traits_of(self.kind).blames)

    @property
    def stands(self) -> bool:
        """Whether it is true now, or was when the job succeeded. Otherwise it is resolved."""
        return self.active or self.held_to_end

    @property
    def fault(self) -> str:
        """Whose fault it is, in words, or nothing where that is unknown."""
        return _FAULTS.get(self.blames, "")

    @property
    def label(self) -> str:
        """Its heading in a terminal, such as `WARNING (resolved)`."""
        note = "" if self.active else " (held to the end)" if self.held_to_end else " (resolved)"
        return self.severity.upper() + note

    @property
    def key(self) -> str:
        """A value that is equal for the same problem at another time."""
        traits = traits_of(self.kind)
        if traits.tied_to_node:
            return " ".join(filter(None, (self.kind, *(self.nodes[:1] or [format_ranks(self.culprits)]))))
        place = self.locations[-1].place if self.locations and self.blocking else ""
        in_turns = traits.takes_turns and self.severity != "error"
        return " ".join(filter(None, (self.kind, "" if in_turns else format_ranks(self.culprits), place)))

    def __str__(self) -> str:
        lines = [self.summary]
        labels = [
            f"{format_ranks(at.ranks)}, " * bool(at.ranks) + f"{at.file}:{at.line}" for at in self.locations
        ]
        for index, (label, at) in enumerate(zip(labels, self.locations, strict=True)):
            lines.append(f"  {'' if index else 'Where':<5} {label}" + (f" ({at.note})" if at.note else ""))
            if at.source:
                lines.append(f"            {at.source}")
        lines += [f"  {'' if index else 'Why':<5} {fact}" for index, fact in enumerate(self.evidence)]
        if self.fault and self.blames != "code":  # the source lines above say as much
            lines.append(f"  Fault {self.fault}")
        if self.retry:
            lines.append(f"  Retry {RETRY_WORDS[self.retry]}")
        if self.advice:
            lines.append(f"  Next  {self.advice}")
        return printable("\n".join(lines))

    def _repr_html_(self) -> str:
        return f'<pre style="white-space:pre-wrap"><b>{self.label.lower()}</b> {escape(str(self))}</pre>'


class FindingRaised(Event, frozen=True):
    """A node has reported this finding. That keeps a passing problem known once its evidence is gone."""

    finding: Finding

    def describe(self) -> str:
        return f"{self.finding.severity.capitalize()}: {self.finding.summary}"


class FindingCleared(Event, frozen=True):
    """Training went on, and the finding no longer holds."""

    key: str
    lasted: float = 0.0  # seconds

    def describe(self) -> str:
        return f"Cleared after {format_duration(self.lasted)}: {self.key}"
