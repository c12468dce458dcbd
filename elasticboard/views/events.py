"""Shows the log's events, and filters, searches, pages and exports them."""

import csv
import datetime
import io

from elasticboard import events as ev
from elasticboard.events.text import plural, printable
from elasticboard.state import Job
from elasticboard.views.markup import Html, tag
from elasticboard.views.parts import card, choice, date_and_clock, empty, goes_to, sign, table, when
from elasticboard.views.scene import Focus, Scene, Topic
from elasticboard.views.search import search

ROWS = 100
REPORTED = 2_000  # rows in a report, which cannot page
_ABRIDGED = (
    "This job is large: before {}, most events of single ranks are left out. "
    "Replay a moment to see its own, or run `elasticboard events` for all."
)
_TOPICS: dict[Topic, tuple[type[ev.Event], ...]] = {
    "rendezvous": (
        ev.LauncherStarted, ev.NodeStarted, ev.NodeExited, ev.NodeLost, ev.RendezvousWaiting,
        ev.NodeFrozen, ev.NodeThawed, ev.NodeResumed, ev.NoNodesLeft, ev.RoundStarted, ev.RoundEnded,
        ev.NodeExcluded, ev.NodeKept, ev.NodeReadmitted, ev.JobEnded,
        ev.NodeQueued, ev.NodeAllocated, ev.NodeEnded, ev.SchedulerUnreachable, ev.SchedulerRestored,
        ev.SupervisorInterrupted,
    ),
    "workers": (
        ev.WorkerStarted, ev.TrainingBegan, ev.StepNumbered, ev.WorkerRaised, ev.WorkerExited,
        ev.ModelSeen, ev.LossAfterLoad, ev.EarlierSave,
    ),
    "stalls": (ev.StallBegan, ev.StallEnded, ev.Snapshot, ev.FindingRaised, ev.FindingCleared),
    "checkpoints": (
        ev.CheckpointBegan, ev.CheckpointEnded, ev.CheckpointMoved, ev.CheckpointRemoved,
        ev.CheckpointInspected,
    ),
    "commands": (ev.CommandResult, ev.ProfileProgress),
}  # fmt: skip


def is_fault(event: ev.Event) -> bool:
    """Whether the event belongs under the topic "faults"."""
    match event:
        case ev.WorkerRaised() | ev.NodeLost() | ev.HardwareFault() | ev.NodeExcluded() | ev.NodeKept():
            return True
        case ev.WorkerExited() | ev.NodeEnded():
            return event.failed
        case ev.FindingRaised():
            return event.finding.severity == "error"
        case ev.CheckpointEnded():
            return event.outcome != "ok"
        case ev.NodeExited():
            return event.reason in ("failed", "error")
        case ev.JobEnded():
            return event.outcome == "failed"
    return False


def matching(job: Job, focus: Focus) -> list[ev.Event]:
    """Returns the events of the topic that fit the search, oldest first."""
    found = job.events
    if focus.topic == "faults":
        found = [event for event in found if is_fault(event)]
    elif kinds := _TOPICS.get(focus.topic):
        found = [event for event in found if isinstance(event, kinds)]
    return search(found, focus.search)


def _csv_safe(text: str) -> str:
    """Returns the text as a cell that a spreadsheet will not run as a formula."""
    if text.lstrip().startswith(("=", "+", "-", "@")):
        return "'" + printable(text)
    return printable(text)


def as_csv(events: list[ev.Event]) -> str:
    text = io.StringIO()
    writer = csv.writer(text)
    writer.writerow(("time", "round", "node", "kind", "text"))
    for event in events:
        time = datetime.datetime.fromtimestamp(event.time, datetime.timezone.utc).isoformat(
            timespec="milliseconds"
        )
        writer.writerow((time, event.round, _csv_safe(event.node), event.kind, _csv_safe(event.describe())))
    return text.getvalue()


def _row(scene: Scene, event: ev.Event) -> Html:
    stamp = when(event.time, scene.now)
    jump = tag("button.link", stamp, aria_label="Replay this moment", **goes_to(scene, time=event.time))
    return tag(
        "tr",
        tag("td", jump if scene.interactive else stamp),
        tag("td", f"v{event.round}" if event.round else ""),
        tag("td", event.node or "launcher"),
        tag("td.muted", event.kind.replace("_", " ")),
        tag("td.wide", is_fault(event) and sign("fault"), event.describe()[:1000]),
        data_key=f"{event.writer} {event.seq}",
    )


def events(scene: Scene) -> Html:
    """Returns the events view: one page of the events that match, newest first."""
    found, size = matching(scene.job, scene.focus), ROWS if scene.interactive else REPORTED
    end = min(len(found), scene.focus.before or len(found))
    start = max(0, end - size)
    newer = goes_to(scene, before=end + size if end + size < len(found) else None)
    count = plural(len(found), "event") if len(found) <= size else f"{start + 1:,}–{end:,} of {len(found):,}"
    box = tag(
        "input",
        type="search",
        placeholder="Search: words, rank 1, v2, 14:05",
        aria_label="Search",
        value=scene.focus.search,
        data_field="search",
    )
    topics: list[Topic] = ["all", "faults", *_TOPICS]
    tools = tag(
        "div.row",
        box,
        choice(scene, "topic", ((topic, topic.capitalize()) for topic in topics)),
        tag("span.gap"),
        tag("button.small", "Newer", disabled=end == len(found), **newer),
        tag("button.small", "Older", disabled=not start, **goes_to(scene, before=start)),
        tag("button.small", "Export CSV", data_export=True),
    )
    rows = (_row(scene, event) for event in reversed(found[start:end]))
    return card(
        "events",
        "Events",
        scene.interactive and tools,
        bool(scene.job.whole_since)
        and tag("p.muted", _ABRIDGED.format(date_and_clock(scene.job.whole_since))),
        table(("Time", "Version", "Node", "Kind", "What happened"), rows)
        if found
        else empty("No event matches."),
        tools=tag("span.muted", count),
    )
