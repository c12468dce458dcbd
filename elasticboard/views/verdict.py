"""Shows what is wrong, how we know and which button helps, with past incidents below."""

from elasticboard.events import Finding, Kind, Location
from elasticboard.events.findings import RETRY_WORDS
from elasticboard.events.text import format_duration, plural
from elasticboard.state import Incident, current_step, excluded_nodes, incidents
from elasticboard.views.controls import button, is_frozen, why_not
from elasticboard.views.markup import Content, Html, join, tag
from elasticboard.views.output import finding_link
from elasticboard.views.parts import (
    SEVERITY_TONES,
    STATE_TONES,
    Tone,
    capital,
    card,
    link,
    page_start,
    pager,
    pill,
    ranks_link,
    sign,
    table,
    when,
)
from elasticboard.views.scene import Scene

PLACES = 2  # of each side; the hang view has every stack
PAST = 12  # incidents on one page
PAST_REPORTED = 200  # in a report, which cannot page
BLAMED_NODES = 4  # that are named
_REASONS = {
    "worker_failed": "A worker failed",
    "hang": "Hang",
    "node_lost": "A node was lost",
    "node_left": "A node left",
    "node_excluded": "A node was excluded",
    "node_joined": "A node joined",
    "command": "On request",
    "finished": "Finished",
}


def reason_text(reason: str, detail: str) -> str:
    if not detail:
        return _REASONS[reason]
    begins_with_name = reason == "node_excluded" or detail.startswith("node-")
    return detail if begins_with_name else capital(detail)


def _prose(text: str) -> Html:
    """Returns a finding's text as HTML, with what it quotes in backticks as code."""
    pieces = text.split("`")
    if len(pieces) % 2 == 0:
        return join(text)
    return join(tag("code", piece) if index % 2 else piece for index, piece in enumerate(pieces))


def _is_guilty(finding: Finding, at: Location) -> bool:
    return bool(at.ranks) and set(at.ranks) <= set(finding.culprits)


def _place(scene: Scene, finding: Finding, at: Location, first: Location) -> Html:
    """Returns one source location of a finding, without its ranks if they are those of `first`."""
    guilty, named = _is_guilty(finding, at), bool(at.ranks) and (at is first or at.ranks != first.ranks)
    tone: Tone = "fault" if guilty else "wait" if finding.blocking else "idle"
    role = "culprit" if guilty else "waiting" if at.ranks and set(at.ranks) <= set(finding.waiting) else ""
    return tag(
        f"div.place.{tone}",
        tag(
            "div.who",
            named and (sign(tone), tag("b", ranks_link(scene, at.ranks, finding.round))),
            tag("span.note" if named else "span.note.muted", at.note or role),
            tag("span.file", at.place, data_tip=f"{at.file}:{at.line} in {at.function}"),
        ),
        at.source and tag("pre.source", tag("span.line", str(at.line)), tag("code", at.source)),
    )


def _buttons(scene: Scene, finding: Finding) -> list[Html]:
    """Returns the buttons of the commands that may help, the most fitting first."""
    if scene.over or not finding.active:
        return []
    states, launcher = scene.job.node_states(scene.now), scene.job.launcher
    if finding.severity == "info":
        return []
    nodes = finding.nodes
    if finding.blocking and all(states.get(node) == "waiting" for node in nodes):
        # There are too few nodes for a round, so the remedy is to bring back one that is gone.
        nodes = [name for name, state in states.items() if state in ("dead", "exited")] if nodes else []
    for node in nodes[:1]:
        if is_frozen(scene, node):
            return [button(scene, f"Thaw {node}", "thaw", node, style="primary")]
        if launcher and states.get(node) in ("dead", "exited", "lost"):
            return [button(scene, f"Restart {node}", "restart", node, style="primary")]
    if not scene.job.round or scene.job.round.ending:
        return [button(scene, "Stop job", "stop", style="danger")] if finding.severity == "error" else []
    if finding.blocking and finding.severity == "error":
        restart = button(scene, "Restart workers", "restart", style="primary")
        return [restart, button(scene, "Stop job", "stop", style="danger")]
    stacks = button(scene, "Take stacks", "stacks", style="primary")
    if finding.kind == Kind.STRAGGLER and len(finding.nodes) == 1:
        return [stacks, button(scene, f"Drain {finding.nodes[0]}", "drain", finding.nodes[0])]
    if finding.blocking and finding.severity == "warning":
        return [stacks, button(scene, "Restart workers", "restart")]
    return []


def _node_button(scene: Scene, finding: Finding) -> list[Html]:
    """Returns Readmit for a node that is excluded, or Exclude for the one that a finding blames."""
    job = scene.job
    if not scene.interactive or scene.over or not finding.active or job.mode != "run":
        return []
    if len(finding.nodes) != 1:
        return []
    node = finding.nodes[0]
    if finding.kind == Kind.NODE_EXCLUDED:
        return [button(scene, f"Readmit {node}", "readmit", node)]
    if finding.blames == "node" and finding.severity != "info" and node not in excluded_nodes(job):
        return [button(scene, f"Exclude {node}", "exclude", node)]
    return []


def _blame(scene: Scene, finding: Finding) -> Html:
    """Returns the row that says whose fault it is, if that is known."""
    if not finding.fault or (finding.severity == "info" and finding.blames != "node"):
        return Html()
    names = finding.nodes[:BLAMED_NODES] if finding.blames == "node" else []
    links = [
        (", " if index else ": ", link(scene, name, view="nodes", node=name))
        for index, name in enumerate(names)
    ]
    more = bool(names) and len(finding.nodes) > len(names) and ", …"
    return join(tag("dt", "Fault"), tag("dd", finding.fault, links, more))


def _explanation(scene: Scene, finding: Finding) -> Html:
    guilty = [at for at in finding.locations if _is_guilty(finding, at)]
    others = [at for at in finding.locations if not _is_guilty(finding, at)]
    # A column for the culprits and one for the rest; where nobody is singled out, one for each place.
    sides = [guilty[:PLACES], others[:PLACES]] if guilty else [[at] for at in others[: 2 * PLACES]]
    more = len(finding.locations) - sum(map(len, sides))
    columns = [
        tag("div.side", (_place(scene, finding, at, side[0]) for at in side)) for side in sides if side
    ]
    return join(
        bool(columns) and tag("div.places", columns),
        more > 0 and tag("p.muted", f"And {plural(more, 'more place')}: see the hang view."),
        tag(
            "dl.why",
            _blame(scene, finding),
            bool(finding.evidence)
            and (tag("dt", "Why"), tag("dd", (tag("p", _prose(fact)) for fact in finding.evidence))),
            finding.retry and (tag("dt", "Retry"), tag("dd", RETRY_WORDS[finding.retry])),
            finding.advice and (tag("dt", "Next"), tag("dd", _prose(finding.advice))),
        ),
    )


def _headline(tone: Tone, text: Content, aside: Content = None) -> Html:
    return tag("div.headline", sign(tone), tag("h2", text), tag("span.aside", aside))


def _evidence_link(scene: Scene, finding: Finding) -> Html:
    job = scene.job
    kept = any(round.number == finding.round and round.snapshots for round in job.rounds)
    if not scene.interactive or not (kept or finding.round in job.outlined):
        return Html()
    # For the present trouble the view chooses, so that it follows the job.
    round = None if finding.active and finding.round == job.round_number else finding.round
    return link(scene, "Stacks and collectives →", view="hang", round=round)


def _finding(scene: Scene, finding: Finding) -> Html:
    tone = SEVERITY_TONES[finding.severity]
    aside: list[str] = [finding.severity]
    if finding.time and not scene.over:
        aside.append(f"for {format_duration(max(1.0, scene.now - finding.time))}")
    if finding.held_to_end:
        aside.append("held to the end")
    if finding.count > 1:
        aside.append(f"{finding.count} times")
    buttons = _buttons(scene, finding) if scene.interactive else []
    buttons += _node_button(scene, finding)
    stacks = join(finding_link(scene, finding), _evidence_link(scene, finding))
    return tag(
        f"section.card.verdict.{tone}",
        _headline(tone, _prose(finding.summary), " · ".join(aside)),
        _explanation(scene, finding),
        bool(buttons or stacks)
        and tag(
            "div.row",
            buttons,
            stacks,
            bool(buttons) and tag("span.muted", why_not(scene, "stop")),
        ),
        data_key="verdict" if finding.active else "held",
    )


def _healthy_summary(scene: Scene) -> tuple[str, str]:
    """Returns a headline and a sentence for a job with no active finding."""
    job, state = scene.job, scene.moment.state
    round, step = job.round, current_step(job)
    waiting = next((life.waiting for life in job.nodes.values() if life.waiting), None)
    if state in ("succeeded", "failed", "stopped"):
        reached = f" and reached step {step:,}" if step else ""
        lasted = f"It ran for {format_duration(job.heard - job.started)}{reached}."
        cause = f" {capital(job.end.cause).rstrip('.')}." if job.end and job.end.cause else ""
        return "The job was stopped." if state == "stopped" else f"The job {state}.", lasted + cause
    if state == "lost":
        advice = "Its nodes may have been killed, or may no longer reach the log."
        return (
            "No node is writing to the log.",
            f"It was last heard of at step {step:,}. {advice}",
        )
    if round and round.ending and state == "restarting":
        why = reason_text(round.ending.reason, round.ending.detail).rstrip(".")
        return (
            "The nodes are meeting for a new rendezvous.",
            f"{why}. {waiting.describe() if waiting else ''}",
        )
    if not round:
        nodes = f"{plural(len(job.nodes), 'node')} up so far."
        return "Waiting for the first rendezvous.", f"{waiting.describe()}." if waiting else nodes
    if state == "restarting" and round.is_under_way:
        return "The job's nodes have left.", f"They got to step {step:,}. No new rendezvous has completed."
    ranks = f"{plural(round.world_size, 'rank')} on {plural(len(round.members), 'node')}"
    if state != "running":
        return "Workers are starting.", f"Rendezvous version {round.number} has {ranks}. No step yet."
    past = [item for item in incidents(job) if item.downtime is not None]
    recovered = f" It came through {plural(len(past), 'interruption')}." if past else ""
    since = format_duration(scene.now - (round.first_step or round.started))
    return "No trouble found.", f"{ranks}, running for {since}.{recovered}"


def _folded(scene: Scene, finding: Finding) -> Html:
    tone = SEVERITY_TONES[finding.severity] if finding.stands else "idle"
    label = finding.severity if finding.stands else "resolved"
    times = f" ({finding.count} times)" if finding.count > 1 else ""
    summary = tag(
        "summary",
        pill(tone, label),
        tag("span", _prose(finding.summary), times, " ", finding_link(scene, finding)),
        when(finding.time, scene.now) if finding.time else None,
    )
    key = f"{finding.key} {finding.round}"
    actions = join(_node_button(scene, finding), _evidence_link(scene, finding))
    body = _explanation(scene, finding), actions and tag("div.row", actions)
    return tag("details.finding", summary, body, data_key=key, open=not scene.interactive)


def _first_and_others(scene: Scene, findings: list[Finding], title: str) -> Html:
    first, *others = findings
    folded = [_folded(scene, finding) for finding in others[:PAST]]
    more = len(others) > PAST and tag("span.muted", f"{PAST} of {len(others):,}")
    return join(_finding(scene, first), bool(others) and card("others", title, folded, tools=more))


def verdict(scene: Scene) -> Html:
    if not scene.active:
        tone, (headline, sentence) = STATE_TONES[scene.moment.state], _healthy_summary(scene)
        body = _headline(tone, headline), tag("p.calm", sentence)
        calm = tag(f"section.card.verdict.{tone}", body, data_key="verdict")
        held = [finding for finding in scene.moment.findings if finding.held_to_end]
        return join(calm, bool(held) and _first_and_others(scene, held, "Also held to the end"))
    return _first_and_others(scene, scene.active, "Also active")


def alarm(scene: Scene) -> Html:
    """Returns the verdict in one line, for the other tabs."""
    if not scene.active or scene.active[0].severity == "info":
        return Html()
    tone = SEVERITY_TONES[scene.active[0].severity]
    text = tag(
        "span", tag("b", _prose(scene.active[0].summary)), " ", link(scene, "Verdict →", view="overview")
    )
    return tag(f"div.notice.{tone}", sign(tone), text, data_key="alarm")


def _incident(scene: Scene, item: Incident) -> Html:
    stages = (item.to_detect, item.to_rendezvous, item.to_first_step, item.downtime)
    return tag(
        "tr",
        tag("td", when(item.time, scene.now)),
        tag("td", link(scene, f"v{item.round}", view="rendezvous", round=item.round)),
        tag("td.wide", reason_text(item.reason, item.detail)),
        (tag("td.number", "–" if seconds is None else format_duration(seconds)) for seconds in stages),
        tag("td.number", "–" if item.steps_lost is None else item.steps_lost),
        data_key=f"{item.round} {item.time}",
    )


def past_incidents(scene: Scene) -> Html:
    resolved = [finding for finding in scene.moment.findings if not finding.stands]
    ended = [] if scene.job.imported else incidents(scene.job)[::-1]
    if not resolved and not ended:
        return Html()
    size, total = PAST if scene.interactive else PAST_REPORTED, max(len(resolved), len(ended))
    first = page_start(scene.focus.offset, size, total)
    page = slice(first, first + size)
    headings = ("When", "Ended", "Why", ">Detect", ">Rendezvous", ">Start-up", ">Down", ">Steps lost")
    return card(
        "incidents",
        "Past incidents",
        (_folded(scene, finding) for finding in resolved[page]),
        bool(ended[page]) and table(headings, (_incident(scene, item) for item in ended[page])),
        tools=pager(scene, "offset", first, size, total, "incidents"),
    )
