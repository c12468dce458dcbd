"""Shows one rank's stack, recent collectives, resources and output."""

from collections.abc import Iterator

from elasticboard.events import Snapshot
from elasticboard.events.text import format_bytes, format_duration
from elasticboard.state import Round, rank_steps
from elasticboard.views.collectives import signature
from elasticboard.views.controls import button
from elasticboard.views.markup import Content, Html, join, tag
from elasticboard.views.output import rank_output
from elasticboard.views.parts import ago, card, empty, facts, link, pill, table, when
from elasticboard.views.rank_status import RANK_TONES, RankStatus, rank_statuses, suspects
from elasticboard.views.scene import Scene
from elasticboard.views.stack import exception, snapshot_stacks, stack

COLLECTIVES = 8


def rank_field(scene: Scene, rank: int | None) -> Html:
    """Returns the input that chooses a rank."""
    last = max(0, (scene.round.world_size if scene.round else 0) - 1)
    field = tag("input", type="number", min=0, max=last, value=rank, data_field="rank")
    return tag("label.muted", "Rank ", field) if scene.interactive else Html()


def _gpus(scene: Scene, round: Round, status: RankStatus) -> str:
    """Returns the GPUs that a rank uses, by the latest reading of its round that names any."""
    for reading in reversed(scene.moment.health_history(status.node)):
        used = [gpu for gpu in reading.health.gpus if status.rank in gpu.ranks]
        if used and reading.round == round.number:
            return ", ".join(f"{gpu.index}{' (assumed)' if gpu.assumed else ''}" for gpu in used)
    return ""


def _resources(scene: Scene, round: Round, status: RankStatus) -> Iterator[tuple[str, Content]]:
    yield "Node", link(scene, status.node, view="nodes", node=status.node) if status.node else "unknown"
    if gpus := _gpus(scene, round, status):
        yield "GPU", gpus
    if worker := round.workers.get(status.rank):
        yield "Host", worker.host or "unknown"
        yield "Local rank", worker.local_rank
        yield "Process", str(worker.pid)
    if pulse := status.pulse:
        yield "Step", rank_steps(scene.job, round).get(status.rank, 0)
        if pulse.skipped:
            yield "Skipped steps", pulse.skipped
        yield "Step time", format_duration(pulse.step_time) if pulse.step_time else "–"
        yield "CPU", f"{pulse.cpu:.2f} cores"
        yield "Memory", format_bytes(pulse.memory)
        if pulse.idle >= 2:
            yield "No progress for", format_duration(pulse.idle)
        if pulse.waiting is not None and pulse.waiting_by == "queue":
            # A GPU computes while its collectives are in flight, so this is not time lost.
            yield "Has a collective in flight", f"{pulse.waiting:.0%} of the time"
        elif pulse.waiting is not None:
            yield "Waits for others", f"{pulse.waiting:.0%} of the time"


def _collectives(snapshot: Snapshot) -> Html:
    rows = (
        tag(
            "tr",
            tag("td", call.group),
            tag("td.number", call.position or "–"),
            tag("td.wide", tag("b", call.op), " ", tag("span.muted", signature(call))),
            tag("td", call.where.place if call.where else None),
            tag("td", pill("wait", "pending") if call.pending else "done"),
        )
        for call in snapshot.collectives[-COLLECTIVES:]
    )
    return table(("Group", ">No.", "Operation", "Called at", "State"), rows)


def _stack_or_end(scene: Scene, round: Round, rank: int) -> Html:
    """Returns the rank's exception, its end or its latest stack, and its recent collectives."""
    snapshot, raised, end = round.snapshots.get(rank), round.raised.get(rank), round.exits.get(rank)
    parts: list[Content] = []
    if end:
        parts.append(tag("p", tag("b", f"{end.describe()} at "), when(end.time, scene.now)))
    if raised:
        parts += [tag("h3", "Exception"), exception(raised.error)]
    elif end and end.frames and (end.failed or not snapshot):
        parts += [tag("h3", "Where it ended" if end.exact else "Where it was last seen"), stack(end.frames)]
    elif snapshot:
        age = f" taken {ago(snapshot.time, scene.now)}, "
        parts += [
            tag("h3", "Stack", tag("small", age, when(snapshot.time, scene.now))),
            snapshot_stacks(snapshot),
        ]
    elif not end:
        parts += [
            tag("h3", "Stack"),
            empty("None yet. Stacks are taken on a stall or a crash, or on request."),
        ]
    if snapshot and snapshot.collectives:
        parts += [tag("h3", "Recent collectives"), _collectives(snapshot)]
    return join(parts)


def rank_detail(scene: Scene) -> Html:
    """Returns the card of the rank in focus, else of the first one at fault, else of rank 0."""
    if not (round := scene.round):
        return Html()
    statuses, rank = rank_statuses(scene, round), scene.focus.rank
    if rank is None:
        rank = next(iter(suspects(statuses)), 0)
    tools = (
        rank_field(scene, rank),
        scene.interactive and button(scene, "Take stacks", "stacks", style="small"),
    )
    if rank >= len(statuses):
        missing = empty(f"Version {round.number} has no rank {rank}: its world size is {round.world_size:,}.")
        return card("detail", f"Rank {rank}", missing, tools=tools)
    status = statuses[rank]
    return card(
        "detail",
        (f"Rank {rank} ", pill(RANK_TONES[status.state], status.state)),
        facts(_resources(scene, round, status)),
        tag("div", _stack_or_end(scene, round, rank), data_key=f"rank {rank}"),
        tag("h3", "Output"),
        rank_output(scene, round, rank),
        tools=tools,
    )
