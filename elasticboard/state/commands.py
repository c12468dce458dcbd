"""Decides whether a command can be carried out. Senders, buttons and the processes that act all ask here."""

from collections.abc import Collection

from elasticboard.events import Command, CommandResult, Verb
from elasticboard.events.text import plural
from elasticboard.state.exclusions import excluded_nodes, kept_nodes
from elasticboard.state.freezes import frozen_nodes
from elasticboard.state.job import Job
from elasticboard.state.nodes import RUNNING, NodeState
from elasticboard.state.profiles import profile_refusal
from elasticboard.state.saving import save_registration
from elasticboard.state.scheduling import is_scheduled

NEEDS_NODE = ("kill", "drain", "freeze", "thaw", "exclude", "readmit")
NEEDS_LAUNCHER = ("freeze", "thaw")  # only it can signal a node from outside
AVAILABLE: tuple[NodeState, ...] = ("active", "waiting", "spare")  # for the next round
RESTARTING_ANYWAY = "The workers are between two rounds, and start anew with the next."


def node_range(job: Job) -> tuple[int, int]:
    """Returns the least and the most nodes that the job may run on."""
    settings = job.launcher or job.config
    return (settings.min_nodes, settings.max_nodes) if settings else (1, 1)


def scale_moves(job: Job, count: int, now: float) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """Returns the agents to park, and the parked ones to bring back, so that `count` are left in the job."""
    states = job.node_states(now)
    taking_part = [name for wanted in AVAILABLE for name in states if states[name] == wanted]
    parked = [name for name, state in states.items() if state == "parked"]
    return tuple(taking_part[count:]), tuple(parked[: max(0, count - len(taking_part))])


def _scale_refusal(job: Job, command: Command, now: float) -> str | None:
    low, high = node_range(job)
    if not low <= command.count <= high:
        return f"{command.count} is out of range: the job runs on {low} to {high} nodes."
    if job.launcher:
        return None
    states = job.node_states(now)
    for name in job.round.members if job.round and not job.round.ending else ():
        if states.get(name) == "lost":  # it still holds its ranks, and would not hear that it is parked
            return f"{name} is in the job, and its agent does not answer. Try again later."
    running = sum(state in (*AVAILABLE, "parked") for state in states.values())
    if command.count > running and "excluded" in states.values():
        return f"The job has {plural(running, 'agent')} besides the excluded. Readmit one, or start more."
    if command.count > running:
        return f"The job has {plural(running, 'agent')}, parked ones included. Start more with its scheduler."
    if (command.parks, command.wakes) != scale_moves(job, command.count, now):
        return "The job's nodes have changed since it was issued. Look again, then repeat it."
    return None


def exclusion_refusal(job: Job, verb: Verb, node: str, now: float) -> str | None:
    """Returns why this node cannot be excluded or readmitted, or None."""
    excluded = excluded_nodes(job)
    if verb == "readmit":
        return None if node in excluded or node in kept_nodes(job) else f"{node} is not excluded."
    if node in excluded:
        return f"{node} is already excluded."
    states, (least, most) = job.node_states(now), node_range(job)
    others = sum(state in AVAILABLE for name, state in states.items() if name != node)
    is_member = bool(job.round and not job.round.ending and node in job.round.members)
    if is_scheduled(job) or others >= least or not (is_member or states.get(node) in AVAILABLE):
        return None
    if job.config and job.config.backend == "static":
        return f"A static rendezvous needs all of its {plural(least, 'node')}, and has no spares."
    if not job.launcher:
        advice = "Start another agent first: it waits as a spare."
    elif most > least:
        advice = f"Scale to {least + 1} first."
    elif excluded:
        advice = f"No spare waits. Readmit {min(excluded)} first."
    else:
        advice = "No spare waits. A job gets them when it is launched with --spares."
    return f"That would leave {plural(others, 'node')}, and the job needs {least}. {advice}"


def needs_workers(command: Command) -> bool:
    """Whether the command acts on running workers, and so needs a round in progress."""
    return command.verb in ("stacks", "save", "profile") or (command.verb == "restart" and not command.node)


def restarts_anyway(job: Job, command: Command, read_at: float, now: float) -> bool:
    """Whether a restart of all workers has come between two rounds, where it has nothing left to do.

    `read_at` is when the one who answers first saw it, since the next round may have begun by now.
    """
    if command.verb != "restart" or command.node or job.outcome(now) or read_at > command.expires:
        return False
    latest = next((round for round in reversed(job.rounds) if round.started <= read_at), None)
    if not latest or latest.number != command.round or not latest.ending:
        return False
    return latest.ending.action == "restart" and bool(_unfrozen_nodes(job, now, *AVAILABLE))


def _unfrozen_nodes(job: Job, now: float, *wanted: NodeState) -> list[str]:
    frozen = frozen_nodes(job)
    return [name for name, state in job.node_states(now).items() if state in wanted and name not in frozen]


def unavailable(job: Job, verb: Verb, node: str, now: float) -> str | None:
    """Returns why no process would carry out such a command at all, or None if one would."""
    if job.imported:
        return "This job was read from files, so there is nothing to send a command to."
    if outcome := job.outcome(now):
        return f"The job has ended ({outcome})."
    if job.is_silent(now) or job.detached:
        return "No node of this job is writing to the log."
    if job.mode == "attach" and verb == "profile":
        return "`elasticboard attach` has no probe in the workers. Start the job under `run` or `watch`."
    if job.mode != "run" and verb not in ("stacks", "profile"):
        return (
            f"`elasticboard {job.mode}` only observes this job. Use its own launcher, or `elasticboard run`."
        )
    if verb in NEEDS_LAUNCHER and not job.launcher:
        return "That needs the embedded launcher, and this job's nodes were started by something else."
    if verb == "save" and not save_registration(job):
        return "The running workers have no save function. A script gives one with `eb.on_save(save)`."
    return None


def refusal(job: Job, command: Command, now: float, nodes: Collection[str] | None = None) -> str | None:
    """Returns why the command must be refused, or None.

    `nodes` are the known names, by default those in the log.
    """
    if reason := unavailable(job, command.verb, command.node, now):
        return reason
    if now > command.expires:
        return f"It expired {now - command.expires:.0f} s ago."
    if command.round != job.round_number and command.verb not in ("stacks", "stop"):
        return (
            f"It was issued against rendezvous version {command.round}, and the job is at "
            f"{job.round_number}. Look again, then repeat it."
        )
    if command.verb == "scale" and (reason := _scale_refusal(job, command, now)):
        return reason
    if command.verb == "profile" and (reason := profile_refusal(job, command)):
        return reason
    if command.verb in NEEDS_NODE and not command.node:
        return f"{command.verb} needs a node's name."
    known = job.nodes if nodes is None else nodes
    if command.node and command.node not in known:
        listed = ", ".join(list(known)[:8]) + (", …" if len(known) > 8 else "")
        return f"There is no node {command.node!r}. The job has {listed or 'none yet'}."
    if command.verb in ("exclude", "readmit"):
        return exclusion_refusal(job, command.verb, command.node, now)
    return None


def result_of(job: Job, command: Command) -> CommandResult | None:
    """Returns the logged answer to a command, if there is one yet."""
    return next((item for item in reversed(job.all(CommandResult)) if item.command.id == command.id), None)


def answered_by_launcher(job: Job, command: Command, now: float) -> bool:
    """Whether the embedded launcher answers this command, rather than an agent.

    Under a launcher, the agents answer only what must happen inside a running round, or in the
    rendezvous.
    """
    if not job.launcher:
        return False
    if command.verb in ("exclude", "readmit"):
        return not _unfrozen_nodes(job, now, *RUNNING)
    running = job.round and not job.round.ending and _unfrozen_nodes(job, now, "active")
    stale = command.verb == "restart" and command.round != job.round_number
    return not (needs_workers(command) and running and not stale)
