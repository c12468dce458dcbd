"""After a rendezvous, its members agree on the job, the round's number, the budget and the workers' store."""

from collections.abc import Callable

import msgspec

from agent_plugin.membership.decision import Budget
from agent_plugin.membership.records import Records
from agent_plugin.membership.session import Roster, RoundStore, Session
from agent_plugin.membership.vitals import Address


class Memory(msgspec.Struct, frozen=True):
    """What the job has been through. Both the store and each node remember, as either may be replaced."""

    job: str
    round: int = 0
    restarts: int = 0


class Member(msgspec.Struct, frozen=True):
    node: str
    pid: int
    hosts_store: bool
    memory: Memory
    responder: Address | None = None


def exchange(
    session: Session,
    store: RoundStore,
    job_records: Records,
    me: Member,
    budget: Budget,
    open_master: Callable[[int], tuple[str, int]],
) -> Roster:
    """`open_master` runs on group rank 0, with the round's number."""
    session.records.put(f"member/{session.rank}", me)
    if session.rank == 0:
        keys = [f"member/{rank}" for rank in range(len(session.seats.ids))]
        members = [msgspec.json.decode(value, type=Member) for value in store.multi_get(keys)]
        memories = [job_records.get("memory", Memory) or me.memory, *(member.memory for member in members)]
        eldest = max(memories, key=lambda memory: memory.round)
        memory = Memory(eldest.job, eldest.round + 1, max(memory.restarts for memory in memories))
        job_records.put("memory", memory)
        roster = Roster(
            memory.job,
            memory.round,
            Budget(budget.max_restarts, memory.restarts, budget.elastic),
            [member.node for member in members],
            [member.pid for member in members],
            next((rank for rank, member in enumerate(members) if member.hosts_store), None),
            *open_master(memory.round),
            next((member.responder for member in members if member.hosts_store), None),
        )
        session.records.put("roster", roster)
    return msgspec.json.decode(store.get("roster"), type=Roster)
