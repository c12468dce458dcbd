"""Shows the slider that takes every view back in time."""

import math

from elasticboard.state.timeline import last_time
from elasticboard.views.markup import Html, tag
from elasticboard.views.parts import clock, goes_to
from elasticboard.views.scene import Scene


def replay(scene: Scene) -> Html:
    """Returns the slider, and the button that leads back to the present."""
    job = scene.present.job
    if not job.events:
        return Html()
    last = last_time(job, scene.present.now)
    first, end = math.floor(job.started * 10) / 10, math.ceil(last * 10) / 10
    slider = tag(
        "input",
        type="range",
        min=first,
        max=end,
        step=0.1,
        value=f"{scene.now:.1f}" if scene.replaying else end,
        data_field="time",
        aria_label="Replay",
        aria_valuetext=clock(scene.now if scene.replaying else last),
    )
    over = scene.present.finished or scene.present.state == "lost"
    present = tag(
        "button.small",
        "End" if over else "Live",
        aria_pressed=str(not scene.replaying).lower(),
        **goes_to(scene, time=None),
    )
    shown = tag("time", clock(scene.now if scene.replaying else last))
    return tag("div.replay", tag("span.muted", "Replay"), slider, shown, present, data_key="replay")
