"""The card on where a step's time goes: which steps it is about, and the ranks' phases in them."""

import math
from collections import defaultdict
from collections.abc import Mapping

from elasticboard.events.measurements import AVERAGED
from elasticboard.state.measurements import recent_values
from elasticboard.views.markup import Html, tag
from elasticboard.views.parts import card, link
from elasticboard.views.scene import Scene
from elasticboard.views.training.charts import Span
from elasticboard.views.training.lines import Lines
from elasticboard.views.training.phase_bars import PHASES, Split, phase_bars
from elasticboard.views.training.reuse import reused

LATEST_POINTS = 16  # of a phase's curve, which count as the latest steps where no pulse has those


def _by_rank(by_name: Mapping[str, Mapping[int, float]]) -> dict[int, Split]:
    splits: defaultdict[int, dict[str, float]] = defaultdict(dict)
    for phase in PHASES:
        for rank, seconds in by_name.get(AVERAGED + phase, {}).items():
            if 0 <= seconds < math.inf:  # a script may give `eb.log` such a name
                splits[rank][phase] = seconds
    return dict(splits)


def _from_pulses(scene: Scene) -> dict[int, Split]:
    """Returns the phases of the latest steps. A running job's pulses have them for every rank."""
    round = next((round for round in reversed(scene.job.rounds) if round.steps), None)
    if not round:
        return {}
    recent = {AVERAGED + phase: recent_values(round, AVERAGED + phase) for phase in PHASES}
    return _by_rank(
        {name: {rank: own[-1][1] for rank, own in ranks.items()} for name, ranks in recent.items()}
    )


def _from_log(scene: Scene, times: Span) -> dict[int, Split]:
    """Returns the phases between two times. Of a large job, only some ranks are read."""
    times = times[0], min(times[1], scene.now) if scene.replaying else times[1]
    splits = _by_rank(scene.moment.curves(None, times).rank_means)
    if scene.focus.rank is not None and scene.focus.rank not in splits:
        splits |= _by_rank(scene.moment.curves([scene.focus.rank], times).rank_means)
    return splits


@reused
def phases(scene: Scene) -> Html:
    """Returns the card, or nothing for a job whose phases were not measured."""
    lines = Lines(scene.moment, scene.focus.axis == "time")
    curves = [curve for phase in PHASES for curve in lines.whole.by_name.get(AVERAGED + phase, ())]
    if not curves:
        return Html()
    latest = max(curves, key=lambda curve: curve.round)
    world_size = next(round.world_size for round in scene.job.rounds if round.number == latest.round)
    times = lines.times_of(scene.focus.span) if scene.focus.span else None
    splits = _from_log(scene, times) if times else {}
    when = "in the steps that are zoomed in on" if splits else "in the latest steps"
    if not splits:
        splits = _from_pulses(scene)
        if len(splits) < min(world_size, len(lines.whole.ranks)):
            splits = _from_log(scene, (latest.points[-LATEST_POINTS:][0].time, math.inf)) | splits
    if len(splits) < world_size:
        when += f", on {len(splits):,} of {world_size:,} ranks"
    over_time = link(scene, "Show as curves", "small", curves=AVERAGED)
    if scene.focus.curves == AVERAGED:
        over_time = link(scene, "Back to all curves", "small", curves="")
    title = "Where a step’s time goes", tag("small", when)
    return card("phases", title, phase_bars(scene, splits), tools=scene.interactive and over_time)
