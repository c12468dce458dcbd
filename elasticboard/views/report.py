"""Writes a job as one HTML file that needs no server, no network and no script."""

from dataclasses import replace
from importlib.resources import files

from elasticboard.reading.feed import Moment
from elasticboard.views.board import logo
from elasticboard.views.checkpoints import checkpoints
from elasticboard.views.events import events
from elasticboard.views.hang import default_round, hang, incident_rounds
from elasticboard.views.header import header, notices
from elasticboard.views.markup import Html, join, tag
from elasticboard.views.nodes import nodes
from elasticboard.views.output import output
from elasticboard.views.parts import date_and_clock
from elasticboard.views.rank_detail import rank_detail
from elasticboard.views.rank_grid import rank_grid
from elasticboard.views.rendezvous import rank_map, rendezvous
from elasticboard.views.scene import Focus, Scene
from elasticboard.views.time_split import time_split
from elasticboard.views.timeline import timeline
from elasticboard.views.training.view import training
from elasticboard.views.verdict import past_incidents, verdict

CULPRITS = 4  # shown in detail
INCIDENTS = 3  # whose stacks and collectives are shown
MAPS = 10  # of earlier versions
_POLICY = "default-src 'none'; style-src 'unsafe-inline'; img-src data:"


def stylesheet() -> str:
    """Returns the board's CSS."""
    folder = files("elasticboard.views")
    return "".join(folder.joinpath(name).read_text(encoding="utf-8") for name in ("board.css", "views.css"))


def _evidence(scene: Scene) -> list[Html]:
    """Returns the hang view of the gravest incidents, and of stacks that were asked for since."""
    if not scene.job.rounds:
        return [hang(scene)]
    rounds = dict.fromkeys([*incident_rounds(scene)[:INCIDENTS], default_round(scene)])
    return [hang(replace(scene, focus=Focus(round=round))) for round in rounds]


def _outputs(scene: Scene) -> list[Html]:
    """Returns the latest output, and that of earlier errors which have no culprit to be shown with."""
    errors = (item for item in scene.moment.findings if item.severity == "error" and not item.culprits)
    earlier = dict.fromkeys(item.round for item in errors if 0 < item.round < scene.job.round_number)
    return [output(replace(scene, focus=Focus(round=round))) for round in (None, *list(earlier)[:INCIDENTS])]


def report(moment: Moment) -> str:
    """Returns the job as a complete HTML document."""
    scene = Scene(moment, moment, Focus(), interactive=False)
    accused = dict.fromkeys((item.round, rank) for item in moment.findings for rank in item.culprits)
    details = (
        rank_detail(replace(scene, focus=Focus(round=round, rank=rank)))
        for round, rank in list(accused)[:CULPRITS]
    )
    sections = tag(
        "main",
        verdict(scene),
        not moment.job.imported and timeline(scene),
        past_incidents(scene),
        bool(moment.curves().by_name) and training(scene),
        time_split(scene),
        not moment.job.imported and nodes(scene),
        rank_grid(scene),
        _evidence(scene),
        details,
        rendezvous(scene),
        (rank_map(scene, round) for round in moment.job.rounds[-2::-1][:MAPS]),
        checkpoints(scene),
        _outputs(scene),
        events(scene),
        tag("p.muted", f"Written by elasticboard at {date_and_clock(moment.now)}."),
    )
    head = tag(
        "head",
        tag("meta", charset="utf-8"),
        tag("meta", http_equiv="Content-Security-Policy", content=_POLICY),
        tag("meta", name="viewport", content="width=device-width, initial-scale=1"),
        tag("title", f"{moment.job.name}: {moment.state}"),
        tag("style", Html("body { margin: 0 }\n" + stylesheet())),
    )
    body = tag(
        "div.board.page.report",
        tag("div.top", logo(), header(scene)),
        tag("div.notices", notices(scene)),
        sections,
    )
    return str(join(Html("<!DOCTYPE html>\n"), tag("html", head, tag("body", body), lang="en")))
