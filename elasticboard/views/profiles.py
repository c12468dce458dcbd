"""The buttons that record a profile, and the traces that can be downloaded."""

from pathlib import PurePosixPath

from elasticboard.events import ProfileProgress
from elasticboard.events.profiling import DEFAULT_PROFILED_STEPS, MOST_PROFILED_STEPS
from elasticboard.events.text import format_bytes, plural
from elasticboard.log.traces import WITHOUT_FOLDER
from elasticboard.state import saved_profiles
from elasticboard.views.controls import button
from elasticboard.views.markup import Html, tag
from elasticboard.views.parts import card, empty, table, when
from elasticboard.views.scene import Scene

LISTED = 16  # traces, the newest first


def _row(scene: Scene, trace: ProfileProgress) -> Html:
    path, place = PurePosixPath(trace.path), f"{trace.host}:{trace.path}"
    is_beside_etcd = path.parent.parent.name == WITHOUT_FOLDER  # so it cannot be read through the log
    where = tag("td.wide", tag("span.file", place))
    if scene.interactive and not is_beside_etcd:
        where = tag("td", tag("button.small", "Download", data_trace=path.name, data_tip=place))
    return tag(
        "tr",
        tag("td", when(trace.time, scene.now)),
        tag("td.number", trace.rank),
        tag(
            "td.number",
            trace.steps,
            data_tip=f"It ended early because {trace.detail}." if trace.detail else None,
        ),
        tag("td.number", format_bytes(trace.size)),
        where,
        data_key=path.name,
    )


def _form(scene: Scene) -> Html:
    last = max(0, scene.job.world_size - 1)
    rank = tag(
        "input", type="number", name="rank", min=0, max=last, value=scene.focus.rank or 0, required=True
    )
    steps = tag(
        "input",
        type="number",
        name="steps",
        min=1,
        max=MOST_PROFILED_STEPS,
        value=DEFAULT_PROFILED_STEPS,
        required=True,
    )
    fields = tag("label.muted", "Rank ", rank), tag("label.muted", "Steps ", steps)
    return tag("div.row", fields, button(scene, "Profile", "profile"), data_key="profile")


def profiles(scene: Scene) -> Html:
    """Returns the card that records a profile and lists the traces so far."""
    traces = saved_profiles(scene.job)
    can_record = scene.interactive and not scene.over and scene.job.mode != "attach"
    if not (traces or can_record):
        return Html()
    if not traces:
        listing = empty("Records a few steps with torch.profiler. The job pauses while the trace is written.")
        return card("profiles", "Profiles", _form(scene), listing)
    more = f" The log has {plural(len(traces) - LISTED, 'older one')}." if len(traces) > LISTED else ""
    return card(
        "profiles",
        "Profiles",
        can_record and _form(scene),
        table(
            ("Time", ">Rank", ">Steps", ">Size", "Trace"),
            (_row(scene, item) for item in traces[::-1][:LISTED]),
        ),
        tag("p.muted", f"Open a trace at ui.perfetto.dev.{more}"),
    )
