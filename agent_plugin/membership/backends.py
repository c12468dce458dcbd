"""Puts torch's rendezvous backends behind one small interface."""

import os
import secrets
import socket
import time
from collections.abc import Collection
from dataclasses import dataclass
from datetime import timedelta
from typing import Protocol

from torch.distributed import Store, TCPStore
from torch.distributed.elastic.rendezvous import (
    RendezvousClosedError,
    RendezvousParameters,
    RendezvousTimeoutError,
)
from torch.distributed.elastic.rendezvous.dynamic_rendezvous import DynamicRendezvousHandler
from torch.distributed.elastic.rendezvous.registry import get_rendezvous_handler

from agent_plugin.compat.torch_compat import DynamicSteps, RendezvousView, ViewTest
from agent_plugin.membership.records import Records
from elasticboard.events import RendezvousWaiting

STORE_TIMEOUT = timedelta(seconds=60)


@dataclass(frozen=True)
class Assignment:
    """The result of a completed rendezvous: which node has which group rank."""

    epoch: int
    ids: list[str]  # by group rank

    def swapped(self, first: int, second: int) -> "Assignment":
        """Returns the assignment with the nodes of two group ranks exchanged."""
        ids = list(self.ids)
        ids[first], ids[second] = ids[second], ids[first]
        return Assignment(self.epoch, ids)


@dataclass(frozen=True)
class Waiting:
    """The result of a rendezvous step that has not completed a round."""

    event: RendezvousWaiting
    others: frozenset[str] = frozenset()  # nodes that the round waits for, so their death must be noticed
    outside: bool = False  # a round is complete without this node, or it is a spare


class Backend(Protocol):
    """A rendezvous that is driven one step at a time, so that the caller can stop waiting."""

    store: Store
    id: str

    def leave(self) -> None:
        """Withdraws this node from the round or the wait list."""

    def retire(self, assignment: Assignment, gone: Collection[str]) -> None:
        """Leaves a round that has ended, also on behalf of the nodes that are gone."""

    def evict(self, ids: Collection[str]) -> None:
        """Removes nodes that are known to be dead."""

    def advance(
        self, deadline: float, expected: Collection[str] | int, holds_back: ViewTest
    ) -> Assignment | Waiting:
        """Takes one step towards the next round.

        `expected` are the nodes known to be alive, or their number. `holds_back` says whether a spare
        is to leave a free place to another node.
        """

    def newcomers(self, assignment: Assignment) -> list[str]:
        """Returns the nodes for which a new round should be formed."""

    def members(self) -> list[str]:
        """Returns the nodes that have a place in the current round, where the backend knows."""

    def everyone(self) -> frozenset[str]:
        """Returns the nodes that are in a round or wait for one, where the backend knows."""

    def close(self) -> None:
        """Closes the rendezvous for all nodes."""

    def abandon(self) -> None:
        """Stops this node's background work, without waiting for the store."""


class Dynamic:
    """c10d, etcd3, and any other backend of torch's DynamicRendezvousHandler."""

    def __init__(self, params: RendezvousParameters) -> None:
        if params.backend in ("etcd", "etcd-v2"):
            raise ValueError(
                f"--rdzv-backend={params.backend} speaks the v2 API that etcd has removed. Use etcd3."
            )
        handler = get_rendezvous_handler(params)
        if not isinstance(handler, DynamicRendezvousHandler):
            raise ValueError(
                f"--rdzv-backend={params.backend} is not built on torch's DynamicRendezvousHandler."
            )
        self._params = params
        self._steps = DynamicSteps(handler)
        self.store, self.id = self._steps.store, self._steps.id

    def leave(self) -> None:
        self._steps.leave()

    def evict(self, ids: Collection[str]) -> None:
        self._steps.evict(ids)

    def close(self) -> None:
        self._steps.close()

    def abandon(self) -> None:
        if self._params.backend == "etcd3":
            self.store.leave()  # type: ignore[attr-defined]

    def retire(self, assignment: Assignment, gone: Collection[str]) -> None:
        self._steps.evict(set(gone) - {self.id}, assignment.epoch)
        self._steps.leave()

    def _announced_nodes(self) -> int | None:
        """Returns how many nodes are running, if a launcher that knows has put that in the store."""
        key = self._params.get("live_nodes_key")
        return int(self.store.get(key)) if key and self.store.check([key]) else None

    def advance(
        self, deadline: float, expected: Collection[str] | int, holds_back: ViewTest
    ) -> Assignment | Waiting:
        expected = self._announced_nodes() or expected

        def all_here(view: RendezvousView) -> bool:
            if not expected or view.waiting or view.standing_by:
                return False
            if isinstance(expected, int):
                return len(view.participants) >= expected
            return set(view.participants).issuperset(expected)

        view = self._steps.advance(deadline, all_here, holds_back)
        if view.complete and self.id in view.participants:
            return Assignment(view.round, view.participants)
        present = len(view.waiting if view.complete else view.participants)
        event = RendezvousWaiting(
            "vacancy" if self.id in view.standing_by else "nodes",
            self._params.endpoint,
            present + (len(view.participants) if view.complete else 0),
            self._params.min_nodes,
        )
        return Waiting(event, view.everyone, view.complete or self.id in view.standing_by)

    def newcomers(self, assignment: Assignment) -> list[str]:
        view = self._steps.view()
        waiting = view.waiting if view.round == assignment.epoch else view.everyone
        return sorted(waiting - set(assignment.ids))

    def members(self) -> list[str]:
        return self._steps.view().participants

    def everyone(self) -> frozenset[str]:
        return self._steps.view().everyone


class Static:
    """Adds numbered rounds, and a barrier before each, to torch's static rendezvous.

    In the store, `EPOCH/seat/RANK` holds the id of the node that has that node rank, and `EPOCH/seated`
    counts the nodes that have registered.
    """

    def __init__(self, params: RendezvousParameters, host: str, port: int, is_host: bool) -> None:
        self._rank, self._nodes = int(params.get("rank")), params.max_nodes
        self._endpoint = params.endpoint
        self.store: Store = TCPStore(
            host, port, is_master=is_host, timeout=STORE_TIMEOUT, wait_for_workers=False, multi_tenant=True
        )
        self.id = f"{socket.gethostname()}_{os.getpid()}_{secrets.token_hex(2)}"
        self._records = Records(self.store, f"elasticboard.static.{params.run_id}")
        self._registered_in = -1
        self._missing: tuple[int, tuple[int, ...]] = (-1, ())

    def leave(self) -> None:
        """Does nothing: a node rank cannot be given up.

        The others find its holder dead, and go on to the next round.
        """

    def retire(self, assignment: Assignment, gone: Collection[str]) -> None:
        self._next_epoch(assignment.epoch)

    def _next_epoch(self, epoch: int) -> None:
        self._records.store.compare_set("epoch", str(epoch), str(epoch + 1))

    def evict(self, ids: Collection[str]) -> None:
        epoch = self._records.propose("epoch", 0)
        if self._records.get(f"{epoch}/seat/{self._rank}", str) in ids and not self._is_full(epoch):
            self._records.put(f"{epoch}/seat/{self._rank}", self.id)  # held by this node's earlier agent
            self._registered_in = epoch

    def _is_full(self, epoch: int) -> bool:
        return self._records.add(f"{epoch}/seated", 0) >= self._nodes

    def advance(
        self, deadline: float, expected: Collection[str] | int, holds_back: ViewTest
    ) -> Assignment | Waiting:
        if self._records.get("closed", bool):
            raise RendezvousClosedError
        epoch = self._records.propose("epoch", 0)
        holder = self._records.propose(f"{epoch}/seat/{self._rank}", self.id)
        if holder == self.id and self._registered_in != epoch:
            self._registered_in = epoch
            self._records.add(f"{epoch}/seated", 1)
        keys = [f"{epoch}/seat/{rank}" for rank in range(self._nodes)]
        registered = self._records.add(f"{epoch}/seated", 0)
        if holder == self.id and registered >= self._nodes and (ids := self._records.get_all(keys, str)):
            return Assignment(epoch, ids)
        if time.monotonic() > deadline:
            raise RendezvousTimeoutError
        if holder != self.id:
            detail = f"node rank {self._rank} is held by {holder.rpartition('_')[0]}"
            return Waiting(
                RendezvousWaiting("seat", self._endpoint, registered, self._nodes, detail=detail),
                frozenset([holder]),
            )
        if self._missing[0] != registered and (self._rank == 0 or self._nodes <= 64):  # it reads every key
            self._missing = (
                registered,
                tuple(rank for rank, key in enumerate(keys) if not self._records.store.check([key])),
            )
        return Waiting(RendezvousWaiting("nodes", self._endpoint, registered, self._nodes, self._missing[1]))

    def newcomers(self, assignment: Assignment) -> list[str]:
        return []

    def members(self) -> list[str]:
        return []

    def everyone(self) -> frozenset[str]:
        return frozenset()

    def close(self) -> None:
        self._records.put("closed", True)

    def abandon(self) -> None:
        """Does nothing: nothing runs in the background."""
