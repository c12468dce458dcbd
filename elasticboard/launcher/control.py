"""Carries out, in the supervisor, the commands that start and end nodes."""

from elasticboard import events as ev
from elasticboard.launcher.nodes import Nodes
from elasticboard.launcher.scheduler import Refused
from elasticboard.state import Job, frozen_nodes

_LATER = "The scheduler does not answer now. The request is repeated until it does."


class Control:
    """Turns a command into requests to the scheduler."""

    def __init__(self, nodes: Nodes, most: int, spares: int) -> None:
        """`most` is the job's maximum of nodes, and `spares` is how many more may wait."""
        self._nodes = nodes
        self._most = most
        self._spares = spares

    def carry_out(self, command: ev.Command, job: Job) -> str:
        """Returns a sentence on what was done, or raises Refused or Unreachable."""
        done = self._carry_out(command, job)
        return _LATER if self._nodes.owes_signals else done

    def _carry_out(self, command: ev.Command, job: Job) -> str:
        nodes = self._nodes
        match command.verb:
            case "scale":
                return self._scale(command.count)
            case "restart" if command.node:
                return self._restart(command.node)
            case "kill":
                nodes.kill([nodes.get(command.node)])
                return f"Killed {command.node} and its workers."
            case "drain":
                nodes.drain([nodes.get(command.node)])
                return f"{command.node} is leaving."
            case "freeze" | "thaw":
                node, freeze = nodes.get(command.node), command.verb == "freeze"
                if nodes.is_frozen(node) == freeze:
                    raise Refused(f"{node.name} is {'already' if freeze else 'not'} frozen.")
                if freeze:
                    nodes.scheduler.freeze(node.id)
                else:
                    nodes.scheduler.thaw(node.id)
                return f"{node.name} is {'frozen' if freeze else 'running again'}."
        if frozen := list(frozen_nodes(job)):
            raise Refused(f"No node can do that while {frozen[0]} is frozen. Thaw or restart that node.")
        raise Refused("No workers are running.")

    def _scale(self, count: int) -> str:
        """Starts or drains nodes until there are `count`.

        Queued nodes are the first to go, and then frozen ones. Those that are needed are thawed, so that
        `count` take part.
        """
        nodes = self._nodes
        staying = sorted(
            nodes.staying,
            key=lambda node: (
                node.status.phase == "queued",
                nodes.is_frozen(node),
                len(node.name),
                node.name,
            ),
        )
        if count == self._most:  # spares can only wait while the job is full
            count += min(self._spares, max(0, len(staying) - count))
        thawed = [node for node in staying[:count] if nodes.is_frozen(node)]
        for node in thawed:
            nodes.scheduler.thaw(node.id)
        nodes.drain(staying[count:])
        nodes.to_start.clear()
        started: list[str] = []
        try:
            for _ in range(count - len(staying)):
                started.append(nodes.start())
        except Refused as reason:
            raise Refused(
                f"Only {', '.join(started)} could be added. {reason}" if started else reason
            ) from None
        changes = {
            "Thawed": [node.name for node in thawed],
            "Submitted" if nodes.queues else "Started": started,
            "Draining": [node.name for node in staying[count:]],
        }
        sentences = [f"{verb} {', '.join(names)}." for verb, names in changes.items() if names]
        return " ".join(sentences) or "Nothing to change."

    def _restart(self, name: str) -> str:
        nodes = self._nodes
        if nodes.queues and name in nodes.excluded:
            raise Refused(f"{name} is excluded. Readmit it first.")
        node = nodes.running.get(name)
        if node is None:
            if len(nodes.staying) >= self._most + self._spares:
                raise Refused(f"The job already has its maximum of {self._most} nodes.")
            return f"{'Submitted' if nodes.queues else 'Started'} {nodes.start(name)} again."
        if nodes.is_frozen(node):
            nodes.kill([node])
        else:
            nodes.drain([node])
        node.start_again = True
        return f"{name} is leaving and will start again."
