"""Counts the spare nodes that wait beyond the job's maximum, and decides when one may join."""

import time
from collections.abc import Collection

from agent_plugin.compat.torch_compat import RendezvousView
from agent_plugin.membership.backends import Backend
from agent_plugin.membership.decision import Decision
from agent_plugin.membership.records import Records
from agent_plugin.membership.timing import Timing
from elasticboard.system.stopwatch import Stopwatch

MEMBERS_FIRST = 2.0  # seconds in which the last round's members may take their places again


class Standby:
    """Counts the live spares, and keeps this node, as a spare, from taking a healthy member's place."""

    def __init__(self, records: Records, backend: Backend, timing: Timing, reserve_key: str | None) -> None:
        """Sets the count up. A launcher may store under `reserve_key` how many more agents it could start."""
        self._records = records
        self._backend = backend
        self._timing = timing
        self._reserve_key = reserve_key
        self._forming: tuple[int, Stopwatch] | None = None

    def answer(self) -> None:
        """Shows that this waiting node is alive. Heartbeats come too seldom for a decision to wait on."""
        self._records.add(f"beats/{self._backend.id}", 1)

    def count(self, known: Collection[str], wanted: int, launcher: bool = True) -> int:
        """Returns how many nodes besides those `known` can join a round. It stops counting at `wanted`.

        A dead spare stays in the rendezvous for a while, so one counts only when it is seen to move.
        """
        store, key = self._backend.store, self._reserve_key
        found = int(store.get(key)) if launcher and key and store.check([key]) else 0
        if found >= wanted:
            return found
        silent = {id: self._beats(id) for id in self._backend.everyone() - set(known)}
        deadline = time.monotonic() + 0.5 + 4 * self._timing.idle_poll
        while silent and found < wanted and time.monotonic() < deadline:
            time.sleep(self._timing.poll)
            for id in [id for id, beats in silent.items() if self._beats(id) != beats]:
                del silent[id]
                found += 1
        return found

    def _beats(self, id: str) -> int:
        return self._records.add(f"beats/{id}", 0)

    def holds_back(self, view: RendezvousView) -> bool:
        """Whether a spare must wait, because the free places belong to members that are about to return."""
        epoch = view.round if view.complete else view.round - 1
        decision = self._records.get(f"epoch/{epoch}/decision", Decision)
        if not decision or decision.gone:
            return False
        if view.complete:  # some are still stopping their workers
            return True
        if not self._forming or self._forming[0] != epoch:
            self._forming = epoch, Stopwatch()
        return self._forming[1].elapsed < MEMBERS_FIRST + 2 * self._timing.poll
