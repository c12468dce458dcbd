"""Decides which nodes get a successor: those that the scheduler has ended, and those that are excluded."""

from collections import Counter

from elasticboard import events as ev
from elasticboard.launcher.nodes import Node, Nodes
from elasticboard.launcher.plan import Plan
from elasticboard.state import Job

_INTERRUPTIONS = ("time_limit", "preempted", "evicted", "node_failure", "vanished")  # not the job's doing
_CRASHES = ("killed", "out_of_memory")  # these may come back at once, so fewer are allowed


class Replacements:
    """Starts successors, within limits that keep a hopeless job from going round the queue for ever."""

    def __init__(self, nodes: Nodes, plan: Plan, most: int) -> None:
        self._nodes = nodes
        self._plan = plan
        self._most = most
        self._requeues: Counter[tuple[str, bool]] = Counter()  # by node, and by whether it had crashed
        # A script that reports a hardware fault wherever it runs must not use up node after node.
        self._for_faults = plan.nodes

    def resume(self, job: Job) -> None:
        """Counts what an earlier supervisor has replaced."""
        requeued = (event for event in job.all(ev.NodeEnded) if event.requeued and not event.asked)
        self._requeues.update((event.target, event.cause in _CRASHES) for event in requeued)
        faulty = {event.target for event in job.all(ev.NodeExcluded) if event.grounds != "command"}
        self._for_faults = max(0, self._for_faults - len(faulty))

    @property
    def reserve(self) -> int:
        """How many more nodes could be started in place of faulty ones."""
        return min(self._for_faults, self._nodes.scheduler.room(self._nodes.avoid))

    def grants_requeue(self, node: Node) -> bool:
        """Whether a node that has ended unasked is submitted again. If so, that is counted."""
        cause = node.status.cause
        if not self._nodes.queues or cause not in (*_INTERRUPTIONS, *_CRASHES):
            return False
        crashed = cause in _CRASHES
        if self._requeues[node.name, crashed] >= (
            self._plan.max_restarts if crashed else self._plan.max_requeues
        ):
            return False
        self._requeues[node.name, crashed] += 1
        return True

    def replace_excluded(self, excluded: dict[str, ev.Grounds]) -> None:
        """Starts a node for each one that is newly excluded, unless a spare is running.

        On this machine that holds for faults only, since there is no other machine to move to.
        """
        nodes = self._nodes
        new = excluded.keys() - nodes.excluded
        wanted = {node.name for node in nodes.staying}
        nodes.excluded = set(excluded)
        for name in sorted(new):
            faulty = excluded[name] != "command"
            allowed = self.reserve if faulty else nodes.queues and name in wanted
            room = self._most + (self._plan.spares if nodes.queues else 0)  # a used spare is made up for
            if not allowed or len(nodes.staying) + len(nodes.to_start) >= room:
                continue
            self._for_faults -= faulty
            if nodes.queues:
                nodes.to_start.append(nodes.free_name())
            else:
                nodes.running[nodes.start()].replaces = True

    def keep_away(self, job: Job) -> None:
        """Gives excluded nodes back to the scheduler, and has queued ones avoid the right machines."""
        nodes, states = self._nodes, job.node_states(job.heard)
        members = job.round.members if job.round and not job.round.ending else ()
        # Its agent first sees the round out, in which it may have to save.
        out = [
            node
            for node in nodes.running.values()
            if node.name in nodes.excluded and not node.asked_to_go
            if node.name not in members and states.get(node.name) != "active"
        ]
        nodes.drain(out)
        hosts = frozenset(nodes.avoid.values())
        outdated = [
            node
            for node in nodes.staying
            if node.status.phase == "queued" and node.avoids != hosts and not node.asked_to_go
        ]
        nodes.kill(outdated)
        for node in outdated:
            node.start_again = True
