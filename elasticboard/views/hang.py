"""Shows which ranks wait for which, the collectives that led there, and every rank's stack."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from elasticboard.diagnosis import StackGroup, group_stacks
from elasticboard.diagnosis.evidence.build import job_evidence, round_evidence
from elasticboard.diagnosis.evidence.wait_graph import wait_graph
from elasticboard.diagnosis.wording import operation_name
from elasticboard.events import Finding
from elasticboard.events.text import format_duration, plural
from elasticboard.state import Round
from elasticboard.views.collectives import collectives
from elasticboard.views.controls import button
from elasticboard.views.markup import Html, join, tag
from elasticboard.views.output import version_picker
from elasticboard.views.parts import Tone, card, empty, page_start, pager, ranks_link, sign, when
from elasticboard.views.scene import Scene
from elasticboard.views.stack import snapshot_stacks, with_final_stacks

WAITS = 8
STACKS = 6  # groups on one page


def incident_rounds(scene: Scene) -> list[int]:
    """Returns the rounds that hold the evidence of a hang or a failure, the most important first."""
    kept = {round.number for round in scene.job.rounds if round.snapshots} | scene.job.outlined
    grave = (item for item in scene.moment.findings if _is_incident(item) and item.round in kept)
    return list(dict.fromkeys(item.round for item in grave))


def _is_incident(finding: Finding) -> bool:
    return finding.severity == "error" or (finding.severity == "warning" and finding.blocking)


def default_round(scene: Scene) -> int:
    """Returns the round of the present trouble or of requested stacks, else that of the worst past incident.

    The latest round with stacks would not do: workers that are slow to start leave stacks too.
    """
    rounds, incidents = scene.job.rounds, incident_rounds(scene)
    active = {item.round for item in scene.active if _is_incident(item)}
    if incidents and incidents[0] in active:
        return incidents[0]
    latest = rounds[-1]
    requested = any(seen.reason == "request" for seen in latest.snapshots.values())
    if requested or (latest.open_stall and (latest.warmed_up or not incidents)):
        return latest.number
    with_stacks = (round.number for round in reversed(rounds) if round.snapshots)
    return incidents[0] if incidents else next(with_stacks, latest.number)


def _findings(scene: Scene, round: Round) -> list[Finding]:
    """Returns the findings that the round's evidence supports."""
    return [
        item for item in scene.moment.findings if item.round == round.number and (item.active or round.ending)
    ]


def _party(scene: Scene, round: Round, tone: Tone, ranks: Sequence[int]) -> Html:
    nodes = round.nodes_of(list(ranks))
    places = {at.place for rank in ranks if (seen := round.snapshots.get(rank)) and (at := seen.where)}
    notes = [", ".join(nodes) if len(nodes) <= 3 else plural(len(nodes), "node")]
    notes += [f"at {places.pop()}"] if len(places) == 1 else []
    names = tag("b", ranks_link(scene, ranks, round.number))
    return tag(f"div.party.{tone}", tag("div", sign(tone), names), tag("small", " ".join(notes)))


def _arrows(scene: Scene, round: Round) -> list[Html]:
    """Returns the arrows from waiting to awaited ranks, by the wait graph or else by findings and events."""
    findings = [item for item in _findings(scene, round) if item.blocking]
    culprits = {rank for item in findings for rank in item.culprits}
    graph = wait_graph(round_evidence(job_evidence(scene.job, scene.now), round))
    waiting = set(graph.waits)

    def party(ranks: Sequence[int], waits: bool) -> Html:
        guilty = culprits.issuperset(ranks)
        return _party(scene, round, "fault" if guilty else "wait" if waits else "meet", ranks)

    def arrow(ranks: Sequence[int], label: str, awaited: Sequence[int]) -> Html:
        ends = party(ranks, waits=True), party(awaited, waits=waiting.issuperset(awaited))
        return tag("div.wait-for", ends[0], tag("div.arrow", label), ends[1])

    def verb(ranks: Sequence[int]) -> str:
        return "waited" if round.ending else "waits" if len(ranks) == 1 else "wait"

    edges = [operation for operation in graph.main_operations if operation.awaited]
    # Ranks have operations queued in many groups, and their oldest need not lead to a culprit.
    leads_to_culprit = any(not culprits.isdisjoint(operation.awaited) for operation in edges)
    by_findings = any(item.culprits and item.waiting for item in findings)
    if edges and not (by_findings and (scene.job.imported or not leads_to_culprit)):
        edges.sort(key=lambda operation: culprits.isdisjoint(operation.awaited))
        shown = [
            arrow(edge.arrived, f"{verb(edge.arrived)} in {operation_name(edge)}", edge.awaited)
            for edge in edges[:WAITS]
        ]
        if len(edges) > WAITS:
            shown.append(tag("p.muted", f"And {len(edges) - WAITS:,} more."))
        return shown
    for finding in findings:
        if finding.culprits and finding.waiting:
            return [arrow(finding.waiting, f"{verb(finding.waiting)} for", finding.culprits)]
        if len(sides := [at.ranks for at in finding.locations if at.ranks]) == 2:  # neither is singled out
            return [arrow(one, f"{verb(one)} for", other) for one, other in (sides, sides[::-1])]
    stall = round.open_stall
    if stall and stall.arrived and stall.missing:
        return [arrow(stall.arrived, f"{verb(stall.arrived)} in {stall.op}", stall.missing)]
    return []


def _waits(scene: Scene, round: Round) -> Iterator[Html]:
    if arrows := _arrows(scene, round):
        yield tag("div.arrows", arrows)
    stalls = [stall for stall in round.stalls.values() if not (stall.ended and stall.ended.resumed)]
    for stall in stalls[-1:]:
        began = stall.began
        lasted = stall.ended.lasted if stall.ended else began.waited + scene.job.heard - began.time
        yield tag("p.muted", f"{began.describe()}; stalled for {format_duration(lasted)}.")


def _stack_groups(scene: Scene, round: Round) -> list[tuple[Tone, StackGroup]]:
    """Groups the ranks that have the same stack and the same part in the verdict, the culprits first."""
    findings = _findings(scene, round)
    tones: dict[int, Tone] = {rank: "wait" for item in findings for rank in item.waiting}
    tones |= {rank: "fault" for item in findings if item.severity != "info" for rank in item.culprits}
    round, groups = with_final_stacks(round), []
    for group in group_stacks(round):
        parts: dict[Tone, list[int]] = {}
        for rank in group.ranks:
            parts.setdefault(tones.get(rank, "idle"), []).append(rank)
        groups += [(tone, StackGroup(ranks, round.snapshots[ranks[0]])) for tone, ranks in parts.items()]
    return sorted(groups, key=lambda pair: pair[0] != "fault")


def _stacks(scene: Scene, round: Round) -> Html:
    groups = _stack_groups(scene, round)
    size = STACKS if scene.interactive else 4 * STACKS
    first = page_start(scene.focus.offset, size, len(groups))
    blocks = []
    for tone, group in groups[first : first + size]:
        names = tag("b", ranks_link(scene, group.ranks, round.number))
        who = tag("div.who", sign(tone), names, tag("span.file", when(group.snapshot.time, scene.now)))
        blocks.append(tag(f"div.place.{tone}", who, snapshot_stacks(group.snapshot), data_key=group.ranks[0]))
    unseen = [rank for rank in sorted(round.workers) if rank not in round.snapshots]
    return card(
        "stacks",
        "Stacks",
        tag("div.places", blocks),
        bool(unseen) and tag("p.muted", "No stack from ", ranks_link(scene, unseen, round.number), "."),
        tools=pager(scene, "offset", first, size, len(groups), "stacks"),
    )


def hang(scene: Scene) -> Html:
    if not scene.job.rounds:
        return card("waits", "Who waits for whom", empty("No worker has started yet."))
    known = any(item.number == scene.focus.round for item in scene.job.rounds)
    number = scene.focus.round if known and scene.focus.round is not None else default_round(scene)
    moment = scene.moment.with_round(number)
    scene = replace(scene, moment=moment, present=scene.present if scene.replaying else moment)
    round = next(item for item in scene.job.rounds if item.number == number)
    past = round.number != scene.job.round_number
    tools = (
        version_picker(scene, round, default="Automatic"),
        scene.interactive and button(scene, "Take stacks", "stacks", style="small"),
    )
    waits = card(
        "waits",
        "Who waits for whom",
        past and tag("p.reason", f"This is evidence from version {round.number}, which has ended."),
        join(_waits(scene, round)) or empty("No rank is known to wait for another."),
        tools=tools,
    )
    if not round.snapshots:
        text = "None yet. Stacks and collectives are taken on a stall or a crash, or on request."
        return join(waits, card("stacks", "Stacks", empty(text)))
    return join(waits, collectives(scene, round, _findings(scene, round)), _stacks(scene, round))
