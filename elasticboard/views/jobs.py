"""Shows the list of jobs, or how to start one if there is none."""

import shlex

from elasticboard.events.text import format_duration
from elasticboard.listing import Only, Summary, matching
from elasticboard.views.controls import scenario_picker
from elasticboard.views.markup import Html, tag
from elasticboard.views.parts import (
    SEVERITY_TONES,
    STATE_TONES,
    card,
    choice,
    empty,
    goes_to,
    page_start,
    pager,
    pill,
    sign,
    table,
    when,
)
from elasticboard.views.scene import Scene

JOBS = 20  # on one page
_ONLY: dict[Only, str] = {"all": "All", "live": "Live", "trouble": "In trouble"}
_HEADINGS = (
    "Job",
    "State",
    ">Step",
    ">Goodput",
    "Trouble",
    "Started",
    ">Ran",
    ">Version",
    ">World size",
    ">Restarts",
)


def _row(scene: Scene, item: Summary, with_source: bool) -> Html:
    opens = goes_to(scene, job=item.job)
    started = tag("td", when(item.started, scene.present.now))
    source = with_source and tag("div.id", item.source, data_tip=item.source)
    if item.state == "unreadable":
        state, why = tag("td", pill("idle", "unreadable")), tag("td.wide", item.trouble, colspan=3)
        return tag("tr", tag("td", item.job, source), state, why, started, tag("td", colspan=4))
    return tag(
        "tr.chosen" if item.job == scene.job.id else "tr",
        tag("td", tag("button.link", tag("b", item.name), **opens), tag("div.id", item.job), source),
        tag("td", pill(STATE_TONES[item.state], item.state)),
        tag("td.number", f"{item.step:,}"),
        tag("td.number", "–" if item.goodput is None else f"{item.goodput:.0%}"),
        tag("td.wide", item.severity and sign(SEVERITY_TONES[item.severity]), item.trouble),
        started,
        tag("td.number", format_duration(item.seconds)),
        tag("td.number", f"v{item.round}" if item.round else "–"),
        tag("td.number", item.world_size),
        tag("td.number", item.restarts),
        data_key=item.job,
        **opens,
    )


def _filters(scene: Scene, summaries: list[Summary]) -> Html:
    box = tag(
        "input",
        type="search",
        placeholder="Filter: name, state, trouble",
        aria_label="Filter the jobs",
        value=scene.focus.filter,
        data_field="filter",
    )
    options = (
        (only, f"{label} {len(matching(summaries, scene.focus.filter, only)):,}")
        for only, label in _ONLY.items()
    )
    return tag("div.row", box, choice(scene, "only", options))


def jobs(scene: Scene, summaries: list[Summary]) -> Html:
    """Returns one page of the jobs that match the focus's filter."""
    found = matching(summaries, scene.focus.filter, scene.focus.only)
    first = page_start(scene.focus.offset, JOBS, len(found))
    with_source = len({item.source for item in summaries}) > 1
    rows = (_row(scene, item, with_source) for item in found[first : first + JOBS])
    picker = scene.scenarios and tag("div.demo", scenario_picker(scene.locked))
    return card(
        "jobs",
        "Jobs",
        scene.interactive and _filters(scene, summaries),
        table(_HEADINGS, rows) if found else empty("No job matches."),
        tools=(pager(scene, "offset", first, JOBS, len(found), "jobs"), picker),
    )


def welcome(scene: Scene, source: str) -> Html:
    """Returns the page for a log with no job, which says how to start one."""
    log = f"--board-log {shlex.quote(source)}"
    return tag(
        "section.card.welcome",
        tag("h1", "No job yet"),
        tag("p", "This page watches ", tag("code", source), " and shows a job as soon as one starts."),
        tag("h3", "On each node of a cluster, in place of torchrun"),
        tag("pre.text", f"elasticboard run {log} [torchrun's flags] train.py"),
        tag("h3", "Or on this machine, as three nodes"),
        tag("pre.text", f"elasticboard launch {log} --nodes 3 train.py"),
        scene.scenarios
        and (
            tag("h3", "Or watch a bundled job, with real processes that you may kill"),
            scenario_picker(scene.locked),
            scene.locked and tag("p.reason", scene.locked),
        ),
        data_key="welcome",
    )
