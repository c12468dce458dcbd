"""Lets a new round's members agree on the job's id, the round's number, the restarts and the master."""

from collections.abc import Callable

import msgspec

from agent_plugin.fallback.relay import Contact
from agent_plugin.membership.decision import Budget
from agent_plugin.membership.records import Records
from agent_plugin.membership.session import Roster, RoundStore, Session
from agent_plugin.membership.vitals import Address


class History(msgspec.Struct, frozen=True):
    """The job's id and its counts of rounds and restarts.

    Each node keeps it, and so does the store under `memory`, as either may be replaced.
    """

    job: str
    round: int = 0
    restarts: int = 0


class Member(msgspec.Struct, frozen=True):
    """What each member of a new round sends to group rank 0."""

    node: str
    pid: int
    hosts_store: bool
    history: History = msgspec.field(name="memory")  # its name in the store
    responder: Address | None = None
    relay: Contact | None = None


def history_in(job_records: Records) -> History | None:
    return job_records.get("memory", History)


def restore(job_records: Records, own: History) -> History:
    """Puts a node's history into the store unless that has one as recent, and returns the store's."""
    job_records.propose("memory", own)
    return job_records.update("memory", own, lambda found: own if own.round > found.round else found)


def exchange(
    session: Session,
    store: RoundStore,
    job_records: Records,
    me: Member,
    budget: Budget,
    open_master: Callable[[int], tuple[str, int]],
) -> Roster:
    """Sends this node's details to group rank 0, and returns the roster that it makes of them all.

    `open_master` runs on group rank 0, with the round's number.
    """
    session.records.put(f"member/{session.rank}", me)
    if session.rank == 0:
        keys = [f"member/{rank}" for rank in range(len(session.assignment.ids))]
        members = [msgspec.json.decode(value, type=Member) for value in store.multi_get(keys)]
        histories = [
            history_in(job_records) or me.history,
            *(member.history for member in members),
        ]
        latest = max(histories, key=lambda history: history.round)
        history = History(latest.job, latest.round + 1, max(history.restarts for history in histories))
        job_records.put("memory", history)
        roster = Roster(
            history.job,
            history.round,
            Budget(budget.max_restarts, history.restarts, budget.elastic),
            [member.node for member in members],
            [member.pid for member in members],
            next((rank for rank, member in enumerate(members) if member.hosts_store), None),
            *open_master(history.round),
            next((member.responder for member in members if member.hosts_store), None),
            tuple(member.relay for member in members),
        )
        session.records.put("roster", roster)
    return msgspec.json.decode(store.get("roster"), type=Roster)
