"""Shows the last good checkpoint, the work at risk since, and a row for each checkpoint."""

from collections import defaultdict

from elasticboard.events.text import format_bytes, format_duration, plural
from elasticboard.state import (
    CheckpointSet,
    checkpoint_sets,
    last_good_checkpoint,
    save_interval,
    unsaved_work,
)
from elasticboard.state.checkpoint_files import name_of
from elasticboard.state.checkpoint_sets import Status
from elasticboard.state.resuming import opening_loads
from elasticboard.views.markup import Content, Html, join, tag
from elasticboard.views.parts import (
    Tone,
    ago,
    card,
    empty,
    facts,
    link,
    page_start,
    pager,
    pill,
    ranks_link,
    table,
    when,
)
from elasticboard.views.scene import Scene

ROWS = 50
FILES = 24  # that are listed of one checkpoint
_TONES: dict[Status, Tone] = {
    "good": "good", "unfinished": "fault", "incomplete": "fault",
    "weights only": "idle", "overwritten": "idle", "deleted": "idle",
}  # fmt: skip


def last_good(scene: Scene) -> Html:
    """Returns the card with the last good checkpoint and the work at risk."""
    risk = "Not saved" if scene.over else "Work at risk", unsaved_work(scene.job) or "nothing"
    if not (good := last_good_checkpoint(scene.job)):
        tried = next(checkpoint_sets(scene.job), None)
        saved = "none is complete" if tried else "none yet"
        return card("checkpoint", "Last good checkpoint", facts((("Saved", saved), risk)))
    item, step = good
    time = item.finished or item.began
    age: Content = when(time, scene.now) if scene.over else ago(time, scene.now)
    size = "" if item.files.size is None else f" · {format_bytes(item.files.size)}"
    return card(
        "checkpoint",
        "Last good checkpoint",
        facts((("Step", step), ("Saved", "by an earlier job" if item.inherited else age), risk)),
        tag("p.path", name_of(item.path) + size, data_tip=item.path),
    )


def _interval(scene: Scene) -> Html | None:
    """Returns the card that suggests how often to save, once there is a save to measure."""
    if not (best := save_interval(scene.job)):
        return None
    every = f"{format_duration(best.seconds)}, or {plural(best.steps, 'step')}"
    trained = f"{format_duration(best.training_time)} of training"
    if best.interruptions:
        advice = f"Save about every {every}. That balances time spent saving against steps redone."
        interruptions = f"{best.interruptions:,} in {trained}"
    else:
        advice = f"So far there is no reason to save more often than every {every}."
        interruptions = f"none in {trained}"
    measured = ("A save takes", format_duration(best.save_time)), ("Stops without a save", interruptions)
    return card("interval", "How often to save", tag("p", advice), facts(measured))


def _status(scene: Scene, item: CheckpointSet) -> Html:
    if item.status == "unfinished" and not scene.over:
        return pill("save", "in progress")
    return pill(_TONES[item.status], item.status)


def _files(item: CheckpointSet) -> Html:
    """Returns the path, and folded below it the files, those that went wrong first."""
    saves = [save for save in item.files.saves if save.began.content != "folder"]
    saves.sort(key=lambda save: save.outcome == "ok")
    error = next((save.ended.error for save in saves if save.ended and save.ended.error), None)
    if len(saves) < 2:
        return join(tag("code", item.path), error and f" {error}")
    lines = (
        tag(
            "div.muted",
            tag("code", name_of(save.path)),
            f" rank {save.rank}, {save.outcome}",
            save.size is not None and f", {format_bytes(save.size)}",
        )
        for save in saves[:FILES]
    )
    summary = tag(
        "summary", tag("code", item.path), f" ({plural(len(saves), 'part')})", error and f" {error}"
    )
    return tag("details", summary, lines, len(saves) > FILES and tag("div.muted", "…"))


def _row(scene: Scene, item: CheckpointSet, loaded_in: dict[str, set[int]]) -> Html:
    files, own = item.files, not item.inherited
    loads = {number for path in files.paths for number in loaded_in.get(path, ())}
    first = min((number for number in loads if number > item.round or not own), default=None)
    return tag(
        "tr",
        tag("td", when(item.began, scene.now) if own else "earlier job"),
        tag("td.number", item.step),
        tag("td", _status(scene, item)),
        tag("td", f"v{item.round}" if own else "–"),
        tag("td", ranks_link(scene, sorted({save.rank for save in files.saves}), item.round) if own else "–"),
        tag("td.number", "–" if files.size is None else format_bytes(files.size)),
        tag("td.number", format_duration(files.duration) if own and item.finished else "–"),
        tag("td", f"v{first}" if first and item.status != "overwritten" else None),
        tag("td.wide", _files(item)),
        data_key=f"{item.round} {files.saves[0].rank} {files.saves[0].began.id}",
    )


def checkpoints(scene: Scene) -> Html:
    """Returns the checkpoints view."""
    if scene.job.imported:
        return card("saves", "Checkpoints", empty("Dumps and text logs do not record checkpoints."))
    items = list(checkpoint_sets(scene.job))
    loaded_in: dict[str, set[int]] = defaultdict(set)
    for round in scene.job.rounds:
        for load in opening_loads(round):
            loaded_in[load.path].add(round.number)
    first = page_start(scene.focus.offset, ROWS, len(items))
    rows = (_row(scene, item, loaded_in) for item in items[first : first + ROWS])
    headings = ("Began", ">Step", "Status", "Version", "By", ">Size", ">Took", "Loaded in", "Path")
    every_call = link(scene, "Every save and load →", view="events", topic="checkpoints")
    tools = scene.interactive and every_call, pager(scene, "offset", first, ROWS, len(items), "checkpoints")
    history = table(headings, rows) if items else empty("No checkpoint has been saved.")
    return join(last_good(scene), _interval(scene), card("saves", "Checkpoints", history, tools=tools))
