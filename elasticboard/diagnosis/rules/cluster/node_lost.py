"""A node has died or fallen silent.

One that left on purpose counts only if the job could not do without it.
"""

from collections.abc import Iterator

from msgspec.structs import replace

from elasticboard import events as ev
from elasticboard.diagnosis.evidence.model import RoundEvidence
from elasticboard.diagnosis.rules.text.node_ends import advice_on_end, blame_for_end, facts_of_end
from elasticboard.diagnosis.wording import locations, node_names
from elasticboard.events import Finding, Kind
from elasticboard.events.text import format_ranks
from elasticboard.state import Job, Round, is_scheduled


def ranks_on(round: Round, nodes: list[str] | tuple[str, ...]) -> list[int]:
    placements = (round.placements[node] for node in nodes if node in round.placements)
    return sorted(rank for placement in placements for rank in placement.ranks)


def _counts_as_loss(ending: ev.RoundEnded) -> bool:
    return ending.reason == "node_lost" or (ending.reason == "node_left" and ending.action == "fail")


def check(evidence: RoundEvidence) -> Iterator[Finding]:
    job, round = evidence.job, evidence.round
    if not round.ending:
        if losses := losses_of_all_nodes(job, round):
            yield _with_schedulers_reason(_none_left(evidence, losses), job, round)
    elif _counts_as_loss(round.ending):
        finding = _found_by_peers(evidence, round.ending)
        if _went_with_supervisor(job, round, round.ending):
            yield _as_interruption(finding, round.ending)
        else:
            yield _with_schedulers_reason(finding, job, round)


def _went_with_supervisor(job: Job, round: Round, ending: ev.RoundEnded) -> bool:
    """Whether all that the round has lost is the rendezvous of a supervisor that was told to end."""
    interruptions = job.all(ev.SupervisorInterrupted)
    return not ending.gone and any(round.started <= event.time <= ending.time for event in interruptions)


def _as_interruption(finding: Finding, ending: ev.RoundEnded) -> Finding:
    """Returns the finding for a supervisor's eviction, which is routine unless it has ended the job."""
    finding = replace(
        finding,
        summary="The job's supervisor was told to end, as in an eviction, and the rendezvous went with it.",
        blames="scheduler",
    )
    if ending.action == "fail":
        return finding
    advice = "The nodes keep their machines, and go on training once the next supervisor runs."
    return replace(finding, severity="warning", advice=advice)


def _ends_in(job: Job, round: Round) -> list[ev.NodeEnded]:
    """Returns the scheduler's account of the nodes whose loss has ended this round."""
    if not round.ending:
        lost = {loss.target for loss in losses_of_all_nodes(job, round)}
    else:
        lost = set(round.ending.gone) if _counts_as_loss(round.ending) else set()
    later = (event for event in reversed(job.all(ev.NodeEnded)) if event.time >= round.started)
    first = {event.target: event for event in later if event.target in lost}
    return [event for event in first.values() if event.failed]


def ends_in_lost_rounds(job: Job) -> set[ev.NodeEnded]:
    """Returns the ends of nodes that this rule's findings tell of."""
    return (
        {event for round in job.rounds for event in _ends_in(job, round)} if job.all(ev.NodeEnded) else set()
    )


def _with_schedulers_reason(finding: Finding, job: Job, round: Round) -> Finding:
    """Returns the finding with why the scheduler has ended the node, which its peers cannot know."""
    if not (ends := _ends_in(job, round)):
        return finding
    end = ends[-1]
    others = [f"{other.target} {other.how}." for other in ends[:-1][:4]]
    return replace(
        finding,
        summary=f"{end.target} was lost: it {end.how}.",
        evidence=[*facts_of_end(end), *others, *finding.evidence],
        advice=advice_on_end(job, end),
        blames=blame_for_end(end),
    )


def _advice(job: Job, ending: ev.RoundEnded) -> str:
    if job.launcher and ending.action == "fail":
        return "Launch the job again. With a lower --min-nodes or more --max-restarts, it outlives a node."
    if is_scheduled(job) and ending.gone:
        return f"`elasticboard restart {ending.gone[0]}` submits it again, unless it is queued already."
    if job.launcher and ending.gone:
        return (
            f"`elasticboard restart {ending.gone[0]}` starts it again. "
            "A frozen node rejoins when it is thawed."
        )
    if job.launcher:
        return "The launcher hosts the rendezvous. Check that its process is running."
    if ending.gone:
        return "Check that host. When its agent is started again, it rejoins."
    return "Check the rendezvous store, such as etcd, and the network on the way to it."


def _found_by_peers(evidence: RoundEvidence, ending: ev.RoundEnded) -> Finding:
    ranks = ranks_on(evidence.round, ending.gone)
    survivors = sorted(evidence.round.workers.keys() - set(ranks))
    places = {rank: evidence.stalled[rank].where for rank in survivors if rank in evidence.stalled}
    facts = [f"It held {format_ranks(ranks)}."] if ranks else []
    if ending.action == "restart" and evidence.own_agents:
        facts.append(
            "It costs a restart, because the job has a fixed size."
            if ending.spent
            else "No restart is spent on it."
        )
    return Finding(
        kind=Kind.NODE_LOST,
        severity="error",
        culprits=ranks,
        waiting=survivors,
        locations=locations(places, "waited"),
        summary=f"{ending.detail}.",
        evidence=facts,
        advice=_advice(evidence.job, ending),
        nodes=list(ending.gone),
        # A node that left was told to, and a lost store does not show whose fault that is.
        blames="node" if ending.gone and ending.reason == "node_lost" else "unknown",
        time=ending.time - ending.noticed_ago,
    )


def losses_of_all_nodes(job: Job, round: Round) -> list[ev.NodeLost]:
    """Returns the losses, in order, if all of a round's nodes have gone, so that none could end it."""
    if round.ending or len(round.placements) < len(round.members):
        return []
    losses = []
    for placement in round.placements.values():
        agent = job.writers[placement.writer]
        if agent.exited:
            continue
        loss = job.loss_of(agent)
        # A node that a peer has once found lost may be back. The launcher has seen the process end.
        if not loss or agent.round != round.number or (loss.node and loss.round != round.number):
            return []
        losses.append(loss)
    return sorted(losses, key=ev.order)


def _none_left(evidence: RoundEvidence, losses: list[ev.NodeLost]) -> Finding:
    nodes = [loss.target for loss in losses]
    ranks, advice = ranks_on(evidence.round, nodes), "Start its agent again."
    if evidence.job.launcher:
        advice = f"`elasticboard restart {nodes[0]}` starts it again, from the script's last checkpoint."
    return Finding(
        kind=Kind.NODE_LOST,
        severity="error",
        culprits=ranks,
        summary=f"{node_names(nodes)} {'was' if len(nodes) == 1 else 'were'} lost: {losses[-1].detail}.",
        evidence=[f"That ended {format_ranks(ranks)}, and no other node was left to go on."],
        advice=advice,
        nodes=nodes,
        time=losses[0].time,
    )
