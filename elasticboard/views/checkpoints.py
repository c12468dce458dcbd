"""The last good checkpoint, the work at risk since, and every save and load."""

from elasticboard.events.text import format_bytes, format_duration, plural
from elasticboard.state import Checkpoint, current_step, last_good_checkpoint, step_offsets
from elasticboard.views.markup import Html, join, tag
from elasticboard.views.parts import Tone, ago, card, empty, facts, link, page_start, pager, pill, table, when
from elasticboard.views.scene import Scene

ROWS = 50


def _at_risk(scene: Scene, step: int, saved: float) -> str:
    round = scene.job.round
    steps = max(0, current_step(scene.job) - step)
    if not round or not steps:
        return "nothing"
    worked = round.last_progress - max(saved, round.first_step or saved)
    return plural(steps, "step") + (f", {format_duration(worked)}" if worked >= 1 else "")


def last_good(scene: Scene) -> Html:
    risk = "Not saved" if scene.moment.finished else "Work at risk"
    if not (good := last_good_checkpoint(scene.job)):
        steps = _at_risk(scene, 0, scene.job.started)
        return card("checkpoint", "Last good checkpoint", facts((("Saved", "none yet"), (risk, steps))))
    save, step = good
    saved = save.ended.time if save.ended else save.began.time
    size = "" if save.size is None else f" · {format_bytes(save.size)}"
    age = when(saved, scene.now) if scene.moment.finished else ago(saved, scene.now)
    return card(
        "checkpoint",
        "Last good checkpoint",
        facts((("Step", step), ("Saved", age), (risk, _at_risk(scene, step, saved)))),
        tag("p.path", save.path.rpartition("/")[2] + size, data_tip=save.path),
    )


def _outcome(item: Checkpoint, going: bool) -> Html:
    if item.outcome == "unfinished":
        return pill("save", "in progress") if going else pill("fault", "unfinished")
    tone: Tone = "good" if item.outcome == "ok" else "fault"
    return pill(tone, item.outcome)


def checkpoints(scene: Scene) -> Html:
    if scene.job.imported:
        return card("saves", "Saves and loads", empty("Dumps and text logs do not record checkpoints."))
    job, offsets = scene.job, step_offsets(scene.job)
    items = [(round, item) for round in job.rounds for item in round.checkpoints.values()]
    items.sort(key=lambda pair: pair[1].began.order, reverse=True)
    first = page_start(scene.focus.offset, ROWS, len(items))
    rows = (
        tag(
            "tr",
            tag("td", when(item.began.time, scene.now)),
            tag("td", item.began.op),
            tag("td", _outcome(item, round is job.round and not round.ending and not scene.moment.finished)),
            tag("td", f"v{round.number}"),
            tag("td", link(scene, f"rank {item.rank}", view="ranks", rank=item.rank, round=round.number)),
            tag("td.number", offsets[round.number] + item.began.step),
            tag("td.number", "–" if item.size is None else format_bytes(item.size)),
            tag("td.number", format_duration(item.ended.duration) if item.ended else "–"),
            tag("td", item.began.api),
            tag(
                "td.wide",
                tag("code", item.path or "an unnamed file"),
                f" {item.ended.error}" if item.ended else None,
            ),
            data_key=f"{round.number} {item.rank} {item.began.id}",
        )
        for round, item in items[first : first + ROWS]
    )
    headings = ("Began", "What", "Outcome", "Version", "By", ">Step", ">Size", ">Took", "Through", "Path")
    history = table(headings, rows) if items else empty("No rank has saved or loaded a checkpoint.")
    tools = pager(scene, "offset", first, ROWS, len(items), "checkpoints")
    return join(last_good(scene), card("saves", "Saves and loads", history, tools=tools))
