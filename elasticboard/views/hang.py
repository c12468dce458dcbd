"""Who waits for whom, the collectives that led there, and everybody's stack."""

from collections.abc import Iterator, Sequence

from elasticboard.diagnosis import group_stacks
from elasticboard.diagnosis.scene import Scene as Evidence
from elasticboard.diagnosis.waits import Waits
from elasticboard.events.text import format_duration, plural
from elasticboard.state import Round
from elasticboard.views.collectives import collectives
from elasticboard.views.controls import button
from elasticboard.views.markup import Html, join, tag
from elasticboard.views.output import version_picker
from elasticboard.views.parts import Tone, card, empty, page_start, pager, ranks_link, sign, when
from elasticboard.views.scene import Scene
from elasticboard.views.stack import snapshot_stacks, with_last_words

WAITS = 8
STACKS = 6  # groups on one page


def _round(scene: Scene) -> Round | None:
    """The one in focus, else the latest that has evidence."""
    if scene.focus.round is None:
        return next(
            (item for item in reversed(scene.job.rounds) if item.snapshots or item.open_stall), scene.round
        )
    return scene.round


def _party(scene: Scene, round: Round, tone: Tone, ranks: Sequence[int]) -> Html:
    nodes = round.nodes_of(list(ranks))
    places = {at.place for rank in ranks if (seen := round.snapshots.get(rank)) and (at := seen.where)}
    notes = [", ".join(nodes) if len(nodes) <= 3 else plural(len(nodes), "node")]
    notes += [f"at {places.pop()}"] if len(places) == 1 else []
    names = tag("b", ranks_link(scene, ranks, round.number))
    return tag(f"div.party.{tone}", tag("div", sign(tone), names), tag("small", " ".join(notes)))


def _arrows(scene: Scene, round: Round) -> list[Html]:
    """From the wait graph where it has edges, else from what was concluded or logged."""
    findings = [item for item in scene.moment.findings if item.round == round.number and item.blocking]
    findings = [item for item in findings if item.active or round.ending]
    culprits = {rank for item in findings for rank in item.culprits}
    points = Waits(Evidence(scene.job, round)).points
    waiting = {rank for point in points for rank in point.arrived}

    def party(ranks: Sequence[int], waits: bool) -> Html:
        guilty = culprits.issuperset(ranks)
        return _party(scene, round, "fault" if guilty else "wait" if waits else "meet", ranks)

    def arrow(ranks: Sequence[int], label: str, awaited: Sequence[int]) -> Html:
        ends = party(ranks, waits=True), party(awaited, waits=waiting.issuperset(awaited))
        return tag("div.wait-for", ends[0], tag("div.arrow", label), ends[1])

    def verb(ranks: Sequence[int]) -> str:
        return "waited" if round.ending else "waits" if len(ranks) == 1 else "wait"

    if edges := [point for point in points if point.awaits and point.arrived]:
        edges.sort(key=lambda point: culprits.isdisjoint(point.awaits))
        shown = [arrow(at.arrived, f"{verb(at.arrived)} in {at.op}", at.awaits) for at in edges[:WAITS]]
        return shown + [tag("p.muted", f"And {len(edges) - WAITS:,} more.")] * (len(edges) > WAITS)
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


def _stacks(scene: Scene, round: Round) -> Html:
    findings = [item for item in scene.moment.findings if item.round == round.number]
    culprits = {rank for item in findings for rank in item.culprits if item.active or round.ending}
    waiting = {rank for item in findings for rank in item.waiting if item.active or round.ending}
    groups = sorted(group_stacks(with_last_words(round)), key=lambda group: culprits.isdisjoint(group.ranks))
    size = STACKS if scene.interactive else 4 * STACKS
    first = page_start(scene.focus.offset, size, len(groups))
    blocks = []
    for group in groups[first : first + size]:
        tone: Tone = "fault" if culprits & {*group.ranks} else "wait" if waiting & {*group.ranks} else "idle"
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
    if not (round := _round(scene)):
        return card("waits", "Who waits for whom", empty("No worker has started yet."))
    past = round.number != scene.job.round_number
    tools = (
        version_picker(scene, round),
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
    return join(waits, collectives(scene, round), _stacks(scene, round))
