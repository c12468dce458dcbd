"""Who waits for whom, the collectives that led there, and everybody's stack."""

from collections.abc import Iterator, Sequence

from elasticboard.diagnosis import group_stacks
from elasticboard.events.text import format_duration, plural
from elasticboard.state import Round
from elasticboard.views.collectives import collectives
from elasticboard.views.controls import button
from elasticboard.views.markup import Html, join, tag
from elasticboard.views.output import version_picker
from elasticboard.views.parts import Tone, card, empty, page_start, pager, ranks_link, sign, when
from elasticboard.views.scene import Scene
from elasticboard.views.stack import snapshot_stacks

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


def _waits(scene: Scene, round: Round) -> Iterator[Html]:
    def arrow(waiting: Sequence[int], awaited: Sequence[int], tone: Tone, label: str) -> Html:
        target = (
            _party(scene, round, tone, awaited) if awaited else tag("div.party.idle", "no rank in particular")
        )
        return tag("div.wait-for", _party(scene, round, "wait", waiting), tag("div.arrow", label), target)

    findings = [item for item in scene.moment.findings if item.round == round.number and item.waiting]
    stalls = [stall for stall in round.stalls.values() if not (stall.ended and stall.ended.resumed)]
    findings = [item for item in findings if item.active] or (findings[:1] if stalls else [])
    for finding in findings[:3]:
        verb = "waited" if not finding.active else "waits" if len(finding.waiting) == 1 else "wait"
        yield arrow(finding.waiting, finding.culprits, "fault", f"{verb} for")
    for stall in stalls[-1:]:
        began = stall.began
        lasted = (
            stall.ended.lasted if stall.ended else began.waited + min(scene.now, scene.job.heard) - began.time
        )
        if not findings and began.arrived:
            yield arrow(began.arrived, began.missing, "meet", f"in {began.op}, for")
        yield tag("p.muted", f"{began.describe()}; stalled for {format_duration(lasted)}.")


def _stacks(scene: Scene, round: Round) -> Html:
    findings = [item for item in scene.moment.findings if item.round == round.number]
    culprits = {rank for item in findings for rank in item.culprits if item.active or round.ending}
    waiting = {rank for item in findings for rank in item.waiting if item.active or round.ending}
    groups = sorted(group_stacks(round), key=lambda group: culprits.isdisjoint(group.ranks))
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
