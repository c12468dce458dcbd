"""Shows the buttons, and the results of the commands that they sent."""

from collections.abc import Sequence

from elasticboard.events import CommandResult, Verb
from elasticboard.events.text import plural
from elasticboard.reading.feed import RESULT_GRACE
from elasticboard.reading.profiles import give_up_time
from elasticboard.scenarios import SCENARIOS
from elasticboard.state import (
    exclusion_refusal,
    frozen_nodes,
    node_range,
    profile_progress,
    queued_nodes,
    result_of,
    save_for,
    scheduled_nodes,
    unavailable,
)
from elasticboard.views.markup import Html, tag
from elasticboard.views.parts import Tone, capital, card, pill, when
from elasticboard.views.questions import question
from elasticboard.views.scene import Attempt, Scene

LISTED_NODES = 64  # with more, a name is typed and not picked
RESULTS = 3


def why_not(scene: Scene, verb: Verb, node: str = "") -> str | None:
    """Returns why a command's button is disabled, or None."""
    if scene.locked:
        return scene.locked
    if scene.replaying:
        return "This is a replay. Go back to the present to use the controls."
    job = scene.job
    if reason := unavailable(job, verb, node, scene.now):
        return reason
    low, high = node_range(job)
    if verb == "scale" and low == high:
        return f"This job runs on exactly {plural(low, 'node')}."
    if verb in ("stacks", "restart", "profile") and not node and not job.round:
        return "No worker has started yet."
    if verb == "restart" and node in scheduled_nodes(job):  # its agent need never have run
        return f"{node} is queued already." if node in queued_nodes(job) else None
    if node and node not in job.nodes:
        return f"There is no node {node}."
    if verb in ("exclude", "readmit"):  # its agent need not be running
        return exclusion_refusal(job, verb, node, scene.now)
    if node and (verb != "restart" or not job.launcher):
        state = job.node_states(scene.now)[node]
        # A frozen node counts as dead to its peers, but its processes are still there.
        if state in ("exited", "dead") and not is_frozen(scene, node):
            return f"{node} is not running."
    return None


def is_frozen(scene: Scene, node: str) -> bool:
    return node in frozen_nodes(scene.job)


def button(
    scene: Scene, label: str, verb: Verb, node: str = "", *, style: str = "", picked: bool = False
) -> Html:
    """Returns a command's button. With `picked`, the node is the one that the field shows at the click."""
    reason = why_not(scene, verb, node)
    return tag(
        f"button.{style}",
        label,
        data_verb=verb,
        data_node=None if picked else node,
        data_confirm=question(scene, verb, node),
        # Not `disabled`: such a button gets neither focus nor hover, and could not tell its reason.
        aria_disabled="true" if reason else None,
        data_tip=reason,
    )


def _save_outcome(scene: Scene, accepted: CommandResult) -> tuple[Tone, str, str]:
    job, command = scene.present.job, accepted.command
    if save := save_for(job, command):
        detail = f"{save.describe()}."
        return ("good", "done", detail) if save.outcome == "saved" else ("fault", "not done", detail)
    if scene.present.finished or job.round_number > command.round:
        return "idle", "not done", "The workers ended first."
    return "start", "pending", accepted.detail


def _profile_outcome(scene: Scene, accepted: CommandResult) -> tuple[Tone, str, str]:
    job, command, now = scene.present.job, accepted.command, scene.present.now
    progress = list(profile_progress(job, command, now).values())
    if awaited := [item for item in progress if not (item and item.is_final)]:
        if now > give_up_time(job, command, awaited[0]):
            return "idle", "not done", "A rank has not answered."
        return "start", "pending", f"{awaited[0].describe()}." if awaited[0] else accepted.detail
    if failed := [item for item in progress if item and item.stage == "failed"]:
        return "fault", "not done", f"{failed[0].describe()}."
    return "good", "done", "The trace is under Profiles."


def _outcome(scene: Scene, attempt: Attempt) -> tuple[Tone, str, str]:
    """Returns the tone, word and detail for what became of a click."""
    if not (command := attempt.command):
        return "fault", "refused", attempt.refused
    if result := result_of(scene.present.job, command):
        if result.done and command.verb == "save":
            return _save_outcome(scene, result)
        if result.done and command.verb == "profile":
            return _profile_outcome(scene, result)
        return ("good", "done", result.detail) if result.done else ("fault", "refused", result.detail)
    if scene.present.finished:
        return "idle", "not done", "The job has ended."
    if scene.present.now > max(command.expires, attempt.time) + RESULT_GRACE:
        return "idle", "not done", "No node answered."
    return "start", "pending", ""


def _results(scene: Scene, attempts: Sequence[Attempt]) -> Html:
    items = []
    for attempt in attempts:
        tone, word, detail = _outcome(scene, attempt)
        line = tag("div", pill(tone, word), tag("b", capital(attempt.label)), when(attempt.time, scene.now))
        items.append(tag("li", line, detail and tag("p", detail)))
    return tag("ul.results", items, aria_live="polite", data_key="results")


def own_result(scene: Scene) -> Html:
    """Returns what became of this person's latest click."""
    return _results(scene, scene.attempts[-1:])


def _recent_results(scene: Scene) -> Html:
    """Returns this person's commands and everybody else's, newest first."""
    attempts = [item for item in scene.attempts if not scene.replaying or item.time <= scene.now]
    own = {item.command.id for item in attempts if item.command}
    logged = (item for item in scene.job.all(CommandResult)[-RESULTS:] if item.command.id not in own)
    attempts += [Attempt(item.command.describe(), item.time, item.command) for item in logged]
    return _results(scene, sorted(attempts, key=lambda item: item.time, reverse=True)[:RESULTS])


def scenario_picker(locked: str, current: str = "") -> Html:
    """Returns the menu and button that start a bundled scenario."""
    options = (
        tag("option", f"{name}: {scenario.title}", value=name, selected=name == current)
        for name, scenario in SCENARIOS.items()
    )
    start = tag(
        "button" if current else "button.primary",
        "Start" if current else "Start the demo",
        data_scenario=True,
        data_confirm="Start {scenario}? The demo that runs now is stopped." if current else None,
        aria_disabled="true" if locked else None,
        data_tip=locked or None,
    )
    return tag("div.row", tag("select", options, name="scenario", aria_label="Scenario"), start)


def _node_rows(scene: Scene, demo: bool) -> list[Html]:
    names = list(scene.job.nodes)
    if not names:
        return []
    node = scene.focus.node or names[0]
    if len(names) > LISTED_NODES:
        field = tag("input", name="node", value=node, data_field="node", aria_label="Node")
    else:
        options = (tag("option", name, value=name, selected=name == node) for name in names)
        field = tag("select", options, name="node", data_field="node", aria_label="Node")
    verbs: list[Verb] = ["kill", "restart", "drain"]
    if is_frozen(scene, node):
        verbs.append("thaw")
    elif demo:
        verbs.append("freeze")
    buttons = (button(scene, capital(verb), verb, node, picked=True) for verb in verbs)
    return [tag("div.row", field, buttons, data_key="node")]


def controls(scene: Scene) -> Html:
    """Returns the card with the job's buttons and their latest results."""
    job, launcher = scene.job, scene.job.launcher
    demo = bool(launcher and launcher.scenario)
    low, high = node_range(job)
    nodes = launcher.nodes if launcher else low
    if job.round:
        nodes = len(job.round.members)
    size = tag(
        "input",
        type="number",
        name="count",
        aria_label="Number of nodes",
        value=nodes,
        min=low,
        max=high,
    )
    limits = f"{'exactly' if low == high else f'{low} to'} {plural(high, 'node')}"
    if parked := sum(state == "parked" for state in job.node_states(scene.now).values()):
        limits += f"; {parked:,} parked"
    reason = why_not(scene, "stop")
    if job.imported:
        return card("controls", "Controls", tag("p.reason", reason))
    return card(
        "controls",
        "Controls",
        reason and tag("p.reason", reason),
        tag(
            "div.row",
            button(scene, "Take stacks", "stacks"),
            button(scene, "Save now", "save"),
            button(scene, "Restart workers", "restart"),
            button(scene, "Stop job", "stop", style="danger"),
            data_key="job",
        ),
        tag("div.row", size, button(scene, "Scale", "scale"), tag("span.muted", limits), data_key="scale"),
        _node_rows(scene, demo),
        scenario_picker(scene.locked, launcher.scenario) if launcher and demo and scene.scenarios else None,
        _recent_results(scene),
    )
