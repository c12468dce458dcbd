"""Shows a stack with the user's own lines in view and the libraries' folded away."""

import dataclasses
import itertools
from collections.abc import Sequence

import msgspec

from elasticboard.events import Error, Frame, Snapshot, Stack, user_frame
from elasticboard.events.text import plural
from elasticboard.state import Round
from elasticboard.views.markup import Html, join, tag
from elasticboard.views.parts import empty


def _frame(frame: Frame, innermost: bool = False) -> Html:
    return tag(
        "div.frame.here" if innermost else "div.frame",
        tag("div", tag("b", frame.function), tag("span.file", frame.place, data_tip=frame.file)),
        frame.source and tag("pre.source", tag("span.line", str(frame.line)), tag("code", frame.source)),
    )


def stack(frames: Sequence[Frame]) -> Html:
    """Returns the frames as HTML, outermost first, as in a traceback."""
    if not frames:
        return empty("No Python frame was seen.")
    innermost, parts = user_frame(frames), []
    for own, run in itertools.groupby(reversed(frames), key=lambda frame: frame.user):
        group = list(run)
        if own:
            parts += [_frame(frame, frame is innermost) for frame in group]
        else:
            ends = " → ".join(dict.fromkeys((group[0].function, group[-1].function)))
            summary = tag("summary", f"{plural(len(group), 'library frame')}: ", tag("code", ends))
            parts.append(tag("details.library", summary, map(_frame, group), open=innermost is None))
    return tag("div.stack", parts)


def exception(error: Error) -> Html:
    """Returns an exception with its stack and its folded traceback."""
    return tag(
        "div.exception",
        tag("p", tag("b", error.headline)),
        bool(error.frames) and stack(error.frames),
        error.traceback and tag("details", tag("summary", "Traceback"), tag("pre.text", error.traceback)),
    )


def with_final_stacks(round: Round) -> Round:
    """Returns the round with, for each rank that has no stack left, the place where it raised or ended."""
    snapshots = dict(round.snapshots)
    for rank, seen in round.snapshots.items():
        raised, end = round.raised.get(rank), round.exits.get(rank)
        frames = end.frames if end else ()
        if raised:
            frames = raised.error.frames
        if frames and not seen.where:
            snapshots[rank] = msgspec.structs.replace(seen, stacks=(Stack(frames),))
    return dataclasses.replace(round, snapshots=snapshots)


def snapshot_stacks(snapshot: Snapshot) -> Html:
    """Returns the training thread's stack, then those of other threads and child processes."""
    others = [(f"Thread {item.thread}", item) for item in snapshot.stacks[1:]]
    others += [(f"Child process {item.pid}", item) for item in snapshot.children]
    return join(
        stack(snapshot.frames),
        (tag("h3", "While handling"), exception(snapshot.error)) if snapshot.error else None,
        (
            tag("details.thread", tag("summary", name), stack(item.frames), data_key=name)
            for name, item in others
        ),
    )
