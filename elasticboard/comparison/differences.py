"""Lists what differs between two jobs' versions, settings, flags, environment and nodes."""

from collections import defaultdict
from collections.abc import Iterator

from elasticboard import events as ev
from elasticboard.comparison.result import Difference, Topic
from elasticboard.events.text import format_bytes, plural
from elasticboard.state import Job

UNSET = "not set"
MOST_NAMED = 4  # nodes, or values of one name
_NEVER_ALIKE = ("SLURM_JOB_ID", "SLURM_NODEID")
_TOPICS: tuple[Topic, ...] = ("version", "setting", "flag", "environment", "hardware")

Key = tuple[Topic, str]
Facts = dict[Key, str]


def _of_start(started: ev.NodeStarted) -> Facts:
    flags = {"command": started.mode, "--hang-timeout": f"{started.hang_timeout:g}"}
    if started.mode == "run":  # of another launcher these are not known for sure
        flags |= {
            "--nnodes": ":".join(map(str, dict.fromkeys((started.min_nodes, started.max_nodes)))),
            "--nproc-per-node": str(started.nproc),
            "--max-restarts": str(started.max_restarts),
            "--rdzv-backend": started.backend,
            "--on-hang": started.on_hang,
        }
    facts: Facts = {("flag", name): value for name, value in (flags | started.flags).items()}
    facts |= {("environment", name): value for name, value in started.env.items()}
    known: Facts = {("version", "torch"): started.torch, ("setting", "script"): started.script}
    return facts | {key: value for key, value in known.items() if value}


def _of_gpus(found: ev.GpusFound) -> Facts:
    def listed(values: set[str]) -> str:
        return ", ".join(sorted(values))

    facts: Facts = {
        ("version", "GPU driver"): found.driver,
        ("hardware", "GPUs"): str(len(found.gpus)),
        ("hardware", "GPU"): listed({gpu.name for gpu in found.gpus}),
        ("hardware", "GPU memory"): listed({format_bytes(gpu.memory) for gpu in found.gpus if gpu.memory}),
        ("hardware", "GPU power limit"): listed(
            {f"{gpu.power_limit} W" for gpu in found.gpus if gpu.power_limit}
        ),
    }
    return {key: value for key, value in facts.items() if value}


def _of_setup(setup: ev.NodeSetup) -> Facts:
    tables = zip(_TOPICS, (setup.versions, setup.settings, {}, setup.env, setup.hardware), strict=True)
    return {(topic, name): value for topic, table in tables for name, value in table.items()}


def _facts_by_node(job: Job, with_setup: bool) -> dict[str, Facts]:
    """Returns the latest facts of the nodes that have run workers, or of all if none has."""
    members = {node for round in job.rounds for node in round.placements}
    facts = {event.node: _of_start(event) for event in job.all(ev.NodeStarted)}
    for gpus in job.all(ev.GpusFound):
        facts.setdefault(gpus.node, {}).update(_of_gpus(gpus))
    for setup in job.all(ev.NodeSetup) if with_setup else ():
        facts.setdefault(setup.node, {}).update(_of_setup(setup))
    for node, state in job.nodes.items():
        ports = state.health_pulse.health.ports if state.health_pulse and state.health_pulse.health else ()
        if rates := sorted(port.rate for port in ports if port.rate and port.state == "ACTIVE"):
            facts.setdefault(node, {})["hardware", "InfiniBand ports"] = (
                f"{len(rates)} with {sum(rates)} Gb/s"
            )
    return {node: own for node, own in facts.items() if node in members or not members}


def _named(names: list[str]) -> str:
    more = f" and {len(names) - MOST_NAMED:,} more" if len(names) > MOST_NAMED else ""
    return ", ".join(names[:MOST_NAMED]) + more


def _nodes_by_value(by_node: dict[str, Facts], key: Key) -> dict[str, list[str]]:
    """Returns each value with its nodes, the commonest first. Only a variable is known by its absence."""
    found: defaultdict[str, list[str]] = defaultdict(list)
    for node, facts in by_node.items():
        if key in facts or key[0] == "environment":
            found[facts.get(key, UNSET)].append(node)
    return dict(sorted(found.items(), key=lambda pair: -len(pair[1])))


def _told(values: dict[str, list[str]]) -> str:
    """Returns `2.9.1`, or `2.9.1 (7 nodes), 2.8.0 (node-3)` where the nodes disagree."""
    if len(values) == 1:
        return next(iter(values)) or '""'
    return _named(
        [
            f"{value} ({nodes[0] if len(nodes) == 1 else plural(len(nodes), 'node')})"
            for value, nodes in values.items()
        ]
    )


def _hosts(job: Job) -> set[str]:
    members = {node for round in job.rounds for node in round.placements}
    return {event.host for event in job.all(ev.NodeStarted) if event.node in members and event.host}


def differences(first: Job, second: Job) -> Iterator[Difference]:
    """Yields what is known of both jobs and differs. What a log has not recorded is no difference."""
    both_set_up = bool(first.all(ev.NodeSetup) and second.all(ev.NodeSetup))
    sides = _facts_by_node(first, both_set_up), _facts_by_node(second, both_set_up)
    both_started = bool(first.config and second.config) and not (first.imported or second.imported)
    keys = dict.fromkeys(key for by_node in sides for facts in by_node.values() for key in facts)
    for key in sorted(keys, key=lambda key: _TOPICS.index(key[0])):
        topic, name = key
        one, other = (_nodes_by_value(by_node, key) for by_node in sides)
        if topic == "environment":
            is_known = both_started and name not in _NEVER_ALIKE
        else:  # where both have told of their set-up, a package that only one has loaded differs too
            is_known = bool(one and other) or (both_set_up and topic in ("version", "hardware"))
        if is_known and one.keys() != other.keys():
            yield Difference(topic, name, _told(one) or "none", _told(other) or "none")
    hosts, other_hosts = _hosts(first), _hosts(second)
    if hosts and other_hosts and hosts != other_hosts:
        only = (_named(sorted(own)) or "none" for own in (hosts - other_hosts, other_hosts - hosts))
        yield Difference("nodes", "hosts that only one has used", *only)
