"""Shows where the job's wall time has gone, as one bar and its legend."""

from elasticboard.events.text import format_duration
from elasticboard.state import time_split as split_of
from elasticboard.views.markup import Html, tag
from elasticboard.views.parts import Tone, card, sign
from elasticboard.views.scene import Scene

_TONES: tuple[Tone, ...] = ("good", "idle", "save", "start", "wait", "fault", "meet")  # in the split's order


def time_split(scene: Scene) -> Html:
    """Returns the card, or nothing for a job whose steps are not known."""
    split = split_of(scene.job)
    if scene.job.imported or scene.job.mode == "attach" or not scene.job.round or split.total <= 0:
        return Html()
    parts = [
        (name, seconds, tone)
        for (name, seconds), tone in zip(split.by_name().items(), _TONES, strict=True)
        if seconds / split.total >= 0.0005
    ]
    bar = (
        tag(f"span.{tone}", style=f"flex-grow: {seconds / split.total:.4f}", data_tip=name)
        for name, seconds, tone in parts
    )
    rows = (
        tag(
            "tr",
            tag("td.wide", sign(tone), name),
            tag("td.number", format_duration(seconds)),
            tag("td.number", f"{seconds / split.total:.0%}"),
            data_key=name,
        )
        for name, seconds, tone in parts
    )
    return card("split", "Where the time went", tag("div.shares", bar), tag("table", tag("tbody", rows)))
