"""The nodes that a scheduler holds in its queue or has ended, each with the scheduler's reason."""

from elasticboard import events as ev
from elasticboard.state import absent_nodes
from elasticboard.views.controls import button
from elasticboard.views.markup import Html, tag
from elasticboard.views.parts import capital, card, pill, table, when
from elasticboard.views.scene import Scene

ROWS = 10  # a large job's nodes are mostly queued for one reason, which a finding gives too


def _row(scene: Scene, event: ev.NodeQueued | ev.NodeEnded) -> Html:
    if isinstance(event, ev.NodeQueued):
        state, why, action = pill("meet", "queued"), event.reason or "Just submitted", Html()
    else:
        state, why = pill("fault", "ended"), capital(event.how)
        can_act = scene.interactive and not scene.over
        action = button(scene, "Submit again", "restart", event.target, style="small") if can_act else Html()
    return tag(
        "tr",
        tag("td.node", event.target),
        tag("td", state),
        tag("td", event.id or "–"),
        tag("td", when(event.time, scene.now)),
        tag("td.wide", why),
        tag("td", action),
        data_key=event.target,
    )


def queue(scene: Scene) -> Html:
    """Returns the card on queued and ended nodes, or nothing if there is none."""
    if not (launcher := scene.job.launcher) or not (events := list(absent_nodes(scene.job).values())):
        return Html()
    rows = table(
        ("Node", "State", "Known as", "Since", "Why", ""), (_row(scene, item) for item in events[:ROWS])
    )
    more = len(events) > ROWS and tag("span.muted", f"the first {ROWS} of {len(events):,}")
    return card("queue", f"Not running on {launcher.scheduler.capitalize()}", rows, tools=more)
