"""Takes a node out of the rendezvous without cutting off the nodes that still need its store."""

import time

from agent_plugin.membership.interruptible import try_within
from agent_plugin.membership.link import Link
from agent_plugin.membership.session import Session
from agent_plugin.membership.timing import Timing
from elasticboard.events import JobEnded

LINGER = 4.0  # seconds that the store's host stays, at most, for the others to learn how the job ended
_CLOSING = "closing"
_PARKING = "parking"


def announce_closing(link: Link) -> None:
    """Tells the other nodes that the store's host is about to leave."""
    try_within(lambda: link.records.put(_CLOSING, True), 1.0)


def is_closing(link: Link) -> bool:
    """Whether the store's host has announced that it is about to leave."""
    return bool(link.records.get(_CLOSING, bool))


def announce_parking(link: Link) -> None:
    """Notes in the store that a node waits outside the rounds, and needs time to read how the job ends."""
    link.records.put(_PARKING, True)


def agree_on_end(link: Link, end: JobEnded, speaker: bool, timing: Timing) -> JobEnded:
    """Returns the first account of the job's end in the store. Other nodes let the `speaker` go first."""

    def agree() -> JobEnded:
        deadline = time.monotonic() + (0 if speaker else LINGER - 1)
        while time.monotonic() < deadline and not link.records.get("end", JobEnded):
            time.sleep(timing.poll)
        return link.records.propose("end", end)

    return try_within(agree, LINGER) or end


def leave(link: Link, session: Session | None, close: bool, timing: Timing) -> None:
    """Leaves the rendezvous, or with `close` closes it for all nodes, and then closes the link.

    The store's host first waits up to LINGER seconds for the other nodes to read the round's decision.
    """

    def leave_store() -> None:
        while session and not session.decision:  # the others may still be reporting
            time.sleep(timing.poll)
        members = set(session.assignment.ids) if session and close and link.is_host else None
        waiting = members and (link.backend.everyone() - members or link.records.get(_PARKING, bool))
        if close:
            link.backend.close()
        else:
            link.backend.leave()
        if session and (decision := session.decision):
            session.records.add("departed", 1)
            staying = len(session.assignment.ids) - len(decision.gone)
            counter, needed = ("departed", staying) if close else ("informed", staying + 1)
            while link.is_host and session.records.add(counter, 0) < needed:  # the store ends with us
                time.sleep(timing.poll)
        if waiting:
            time.sleep(0.5 + 3 * timing.idle_poll)

    try_within(leave_store, LINGER)
    link.close()
