"""Tracks whether this node is excluded from the job, and the faults that could get it excluded."""

import os
import socket
import threading
from collections.abc import Callable, Collection, Sequence
from pathlib import Path

import psutil
from msgspec.structs import replace

from agent_plugin.health.faults import ProvenFaults
from agent_plugin.membership import suspicion
from agent_plugin.membership.decision import Budget
from agent_plugin.membership.judgement import Judgement, Policy, judge
from agent_plugin.membership.ledger import Agent, Fault, Ledger
from agent_plugin.membership.records import Records
from agent_plugin.membership.reports import Cause, Report
from agent_plugin.membership.standby import Standby
from elasticboard.events import Grounds, NodeExcluded, NodeKept, NodeReadmitted
from elasticboard.log import Recorder

_LEDGER = "ledger"  # its key in the store
_DEVICE_VARIABLES = ("CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES")
_BOOT_ID = Path("/proc/sys/kernel/random/boot_id")


def this_agent(node: str) -> Agent:
    """Returns this process as the ledger knows it."""
    machine = socket.gethostname()
    if "KUBERNETES_SERVICE_HOST" in os.environ and _BOOT_ID.exists():
        machine = _BOOT_ID.read_text().strip()  # a pod's host name moves with it to another machine
    devices = next(filter(None, map(os.environ.get, _DEVICE_VARIABLES)), "")
    return Agent(node, machine, devices, os.getpid())


class Standing:
    """Keeps this node's copy of the ledger, changes the store's, and logs what that means for this node.

    Any thread may use it. The methods of the second part call the store, and so may block.
    """

    def __init__(self, agent: Agent, policy: Policy, faults: ProvenFaults, recorder: Recorder) -> None:
        self.agent = agent
        self.policy = policy
        self.ledger = Ledger()
        self.exclusion: Fault | None = None
        self._faults = faults
        self._recorder = recorder
        self._accused: tuple[Grounds, str] | None = None
        self._kept: Grounds | None = None  # the reason for exclusion that the log last gave for keeping it
        self._lock = threading.Lock()  # never held during a call to the store
        self._records: Records | None = None
        self._standby: Standby | None = None
        self._hosts_store = False
        self._is_new = True  # no ledger has yet told whether an earlier agent of this node was excluded

    @property
    def fault(self) -> Fault | None:
        """The reason to exclude this node as soon as the job can do without it, if there is one."""
        if proven := self._faults.first():
            return Fault(self.agent, "hardware", f"its {proven.text}")
        return Fault(self.agent, *accused) if (accused := self._accused) else None

    def accuse(self, grounds: Grounds, detail: str) -> None:
        self._accused = self._accused or (grounds, detail)

    def withdraw(self, grounds: Grounds) -> None:
        """Drops a reason to exclude this node that no longer holds, unless it is already excluded."""
        if self._accused and self._accused[0] == grounds and not self.exclusion:
            self._accused = None
            if self._kept == grounds:
                self._kept = None
                self._recorder.emit(NodeReadmitted(self.agent.node))

    def complete(self, report: Report) -> Report:
        """Returns this node's report with its exclusion or fault added."""
        if exclusion := self.exclusion:
            return replace(report, state="excluded", detail=exclusion.detail)
        if report.failure:
            self._faults.first(fresh=True)  # the GPU's fault may be what the worker has just died of
        return replace(report, agent=self.agent, fault=self.fault)

    def _note_kept(self, fault: Fault) -> None:
        if self._kept != fault.grounds:
            self._kept = fault.grounds
            node = self.agent.node
            self._recorder.emit(
                NodeKept(node, fault.grounds, fault.detail, "minimum" if self.policy.excludes else "report")
            )

    def _clear(self) -> None:
        self._accused = self._kept = None
        self._faults.forget()
        self._recorder.emit(NodeReadmitted(self.agent.node))

    def _adopt(self, ledger: Ledger) -> None:
        """Takes a copy of the ledger that has just been read, unless another thread has read a newer one."""
        with self._lock:
            if ledger.version < self.ledger.version:
                return
            before, exclusion = self.exclusion, ledger.exclusion_of(self.agent)
            self.ledger, self.exclusion = ledger, exclusion
        if exclusion and not before:
            event = NodeExcluded(self.agent.node, exclusion.grounds, exclusion.detail, self._hosts_store)
            self._recorder.emit(event)
        elif before and not exclusion:
            self._clear()

    # These call the store.

    def connect(self, records: Records, standby: Standby, id: str, hosts_store: bool = False) -> None:
        """Begins to use a store. A new one gets this node's ledger."""
        self._records, self._standby, self.agent = records, standby, replace(self.agent, id=id)
        self._hosts_store = hosts_store
        own = self.ledger
        self._take_over(
            records.update(_LEDGER, Ledger(), lambda found: own if own.version > found.version else found)
        )

    def _take_over(self, known: Ledger) -> None:
        """Enters this agent in place of its node's earlier one, if that is excluded."""
        is_new = self._is_new
        self._is_new = is_new and not known.version
        earlier = known.exclusion_of(self.agent)
        if is_new and not earlier:
            earlier = next((fault for fault in known.excluded if self._replaces(fault.agent)), None)
            names = {fault.agent.node for fault in known.excluded if fault == earlier}
            names |= {self.agent.node} & {fault.agent.node for fault in known.excluded}
            for name in names:  # the name stands for other hardware now
                self._recorder.emit(NodeReadmitted(name))
        self._change(lambda ledger: ledger.handing_over(earlier, self.agent) if earlier else ledger)

    def _replaces(self, other: Agent) -> bool:
        """Whether this agent has taken over the GPUs of one that has ended, under whatever name."""
        same = (other.machine, other.devices) == (self.agent.machine, self.agent.devices)
        return same and bool(other.devices) and not psutil.pid_exists(other.pid)

    def _change(self, change: Callable[[Ledger], Ledger]) -> None:
        def counted(ledger: Ledger) -> Ledger:
            changed = change(ledger)
            return ledger if changed == ledger else replace(changed, version=ledger.version + 1)

        assert self._records
        self._adopt(self._records.update(_LEDGER, Ledger(), counted))

    def refresh(self) -> None:
        assert self._records
        known = self._records.get(_LEDGER, Ledger) or Ledger()
        # An agent that hosts the store begins with an empty one, and gets the ledger when its peers return.
        if self._is_new and known.version:
            self._take_over(known)
        else:
            self._adopt(known)

    def review(self, members: Collection[str]) -> None:
        """Reads the ledger, and excludes this node if it has a fault and the job can do without it.

        `members` are the nodes that are known to be alive. Without any, there is no job to stay for yet.
        """
        self.refresh()
        if self.exclusion or not (fault := self.fault):
            return
        if not (self.policy.excludes and self.exclude_self(fault, members)) and members:
            self._note_kept(fault)

    def _can_do_without(self, out: set[str], members: Collection[str], launcher: bool = True) -> bool:
        """Whether the members that are not `out` and the spares make the minimum.

        With `launcher`, the agents that a launcher could start count as spares.
        """
        assert self._standby
        short = self.policy.min_nodes - len(set(members) - out)
        return short <= 0 or self._standby.count({*members, *out}, short, launcher) >= short

    def swap_for(self, ids: Sequence[str]) -> tuple[int, int] | None:
        """Returns the two group ranks to exchange in a round of these nodes, to test a suspect.

        A node that could not leave anyway keeps its rank, and with it any files on its own disk.
        """
        self.refresh()
        swap = suspicion.swap_for(self.ledger.strikes, ids) if self.policy.excludes else None
        return swap if swap and self._can_do_without(self.ledger.excluded_ids | {ids[swap[0]]}, ids) else None

    def exclude_self(self, fault: Fault, members: Collection[str]) -> bool:
        """Excludes this node unless that would leave too few, and returns whether it is excluded."""

        is_replaced = fault.grounds != "command" or self.policy.is_scheduled

        def change(ledger: Ledger) -> Ledger:
            out = ledger.excluded_ids | {self.agent.id}
            if self._can_do_without(out, members, launcher=is_replaced):
                return ledger.excluding(fault)
            return ledger

        self._change(change)
        return self.exclusion is not None

    def exclude_other(self, node: str, detail: str) -> None:
        """Excludes a node whose agent cannot do so itself."""
        self._change(lambda ledger: ledger.excluding(Fault(Agent(node), "command", detail)))
        self._recorder.emit(NodeExcluded(node, "command", detail))

    def readmit(self, node: str) -> None:
        was_excluded = self.exclusion is not None
        self._change(lambda ledger: ledger.readmitting(node))
        if node != self.agent.node:
            self._recorder.emit(NodeReadmitted(node))
        elif not was_excluded:
            self._clear()

    def judge(self, cause: Cause, reports: list[Report], ids: list[str], budget: Budget) -> Judgement:
        """Returns the judgement on a round of these nodes. Spares are counted only if they matter."""
        assert self._standby
        self.refresh()
        ledger = self.ledger
        # A node may have excluded itself since it reported.
        out = ledger.excluded_ids
        reports = [
            replace(report, state="excluded") if id in out else report
            for id, report in zip(ids, reports, strict=True)
        ]
        last_chance = budget.spent >= budget.max_restarts
        judgement = judge(cause, reports, self.policy, ledger, 0, last_chance)
        leaving = len(judgement.excluded) + len(judgement.kept) if self.policy.excludes else 0
        absent = any(report.state in ("left", "lost") for report in reports)
        if (leaving and judgement.kept) or (absent and not budget.elastic):
            wanted = self.policy.min_nodes - sum(report.state == "here" for report in reports) + leaving
            spares = self._standby.count({*ids, *out}, wanted, launcher=not absent)
            judgement = judge(cause, reports, self.policy, ledger, spares, last_chance)
        return judgement

    def enter(self, round: int, judgement: Judgement) -> None:
        """Writes a round's judgement into the ledger, and notes any fault that this node is kept with."""
        if judgement.excluded or judgement.strikes or judgement.errors:
            self._change(
                lambda ledger: ledger.after_round(
                    round, judgement.excluded, judgement.strikes, judgement.errors
                )
            )
        for fault in judgement.kept:
            if fault.agent.id == self.agent.id and not self.exclusion:
                self._note_kept(fault)
                if fault.grounds == "hardware":  # a suspicion is weighed anew at the next failure
                    self.accuse(fault.grounds, fault.detail)
