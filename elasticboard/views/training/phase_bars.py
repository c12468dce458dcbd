"""Where a step's time goes on each rank, as stacked bars."""

import math
from collections.abc import Iterator, Mapping

from elasticboard.events.text import format_ranks
from elasticboard.views.markup import Content, Html, join, tag
from elasticboard.views.parts import goes_to, link
from elasticboard.views.scene import Scene

Split = Mapping[str, float]  # seconds of a step, by phase

# Label and colour. Waiting comes last, so that the rank that the others wait for sticks out.
PHASES = {
    "data": ("data", "#e8871e"),
    "forward": ("forward", "#3b82d9"),
    "backward": ("backward", "#12a182"),
    "optimizer": ("optimizer", "#9a6fd6"),
    "gc": ("garbage collection", "#d65db1"),
    "save": ("saves", "#22b3d1"),
    "other": ("other", "#a9714b"),
    "waiting": ("waiting for others", "#8b95a366"),
}
ALL_ROWS = 16  # ranks; a larger job has rows for a few, and columns for all
BUSIEST_ROWS = 4
COLUMNS = 64  # at most; more would be too thin to point at
LABELLED = 0.09  # of the widest bar: a part of this size has room for its time


def format_seconds(seconds: float) -> str:
    """Returns a part of a step with about three digits."""
    if seconds >= 1:
        return f"{seconds:,.2f} s"
    return f"{1000 * seconds:.0f} ms" if seconds >= 0.1 else f"{1000 * seconds:.1f} ms"


def _percent(share: float) -> str:
    return f"{share:.0%}" if share >= 0.01 else "<1%"


def _total(split: Split) -> float:
    return sum(split.get(phase, 0.0) for phase in PHASES)


def _own_work(split: Split) -> float:
    return _total(split) - split.get("waiting", 0.0)


def _row(scene: Scene, rank: int, split: Split, widest: float, note: str = "") -> Html:
    total = _total(split)
    parts = (
        tag(
            f"span.{phase}",
            seconds / widest >= LABELLED and format_seconds(seconds),
            style=f"width:{100 * seconds / widest:.1f}%;background:{colour}",
            data_tip=f"Rank {rank}, {label}: {format_seconds(seconds)}, "
            f"{_percent(seconds / total)} of a step",
        )
        for phase, (label, colour) in PHASES.items()
        if (seconds := split.get(phase, 0.0)) > 0
    )
    return tag(
        "div.phase-row.chosen" if rank == scene.focus.rank else "div.phase-row",
        tag("div", link(scene, f"Rank {rank}", rank=rank), note and tag("small", note)),
        tag("div.parts", parts),
        tag("div.number", format_seconds(total)),
    )


def _columns(scene: Scene, splits: Mapping[int, Split]) -> Html:
    """Returns a column for each group of neighbouring ranks.

    It shows the one that works longest, since a mean would hide the straggler that the chart is there for.
    """
    ranks = sorted(splits)
    size = math.ceil(len(ranks) / COLUMNS)
    groups = [ranks[first : first + size] for first in range(0, len(ranks), size)]
    shown = [max(group, key=lambda rank: _own_work(splits[rank])) for group in groups]
    tallest = max(_total(splits[rank]) for rank in shown)
    floors = [0.0] * len(shown)
    shapes = []
    for phase, (_, colour) in PHASES.items():
        outline = ""
        for index, rank in enumerate(shown):
            height = 1000 * splits[rank].get(phase, 0.0) / tallest
            if height >= 1:
                outline += f"M{10 * index},{1000 - floors[index]:.0f}h9v-{height:.0f}h-9z"
            floors[index] += height
        shapes.append(tag("path", d=outline, fill=colour))
    for index, (group, rank) in enumerate(zip(groups, shown, strict=True)):
        tip = f"Rank {rank} works for {format_seconds(_own_work(splits[rank]))}"
        tip += f", the longest of {format_ranks(group, most=2)}" if size > 1 else ""
        place = {"x": 10 * index, "width": 10, "height": 1000}
        shapes.append(tag("rect", data_tip=tip, **place, **goes_to(scene, rank=rank)))
    picture = tag(
        "svg",
        shapes,
        viewBox=f"0 0 {10 * len(shown)} 1000",
        preserveAspectRatio="none",
        role="img",
        aria_label="A step on all ranks",
    )
    caption = size > 1 and f"Each column shows the busiest of {size:,} ranks"
    ends = tag("span", f"rank {ranks[0]}"), tag("span", caption), tag("span", f"rank {ranks[-1]}")
    return tag("div.phase-row.all", tag("div", "All ranks"), tag("div", picture, tag("div.ends", ends)))


def _rows(scene: Scene, splits: Mapping[int, Split]) -> Iterator[Content]:
    notes = dict.fromkeys(sorted(splits), "")
    if len(splits) > ALL_ROWS:
        by_work = sorted(splits, key=lambda rank: -_own_work(splits[rank]))
        notes = {by_work[len(by_work) // 2]: "median", by_work[0]: "busiest"}
        notes |= dict.fromkeys(by_work[1:BUSIEST_ROWS], "")
        if scene.focus.rank is not None and scene.focus.rank in splits:
            notes.setdefault(scene.focus.rank, "")
        yield _columns(scene, splits)
    widest = max(_total(splits[rank]) for rank in notes)
    yield (_row(scene, rank, splits[rank], widest, note) for rank, note in notes.items())


def phase_bars(scene: Scene, splits: Mapping[int, Split]) -> Html:
    """Returns the bars of these ranks, and a legend with each phase's share of all their time."""
    splits = {rank: split for rank, split in splits.items() if _total(split) > 0}
    if not splits:
        return Html()
    sums = {phase: sum(split.get(phase, 0.0) for split in splits.values()) for phase in PHASES}
    legend = (
        tag("span", tag("i.swatch", style=f"background:{colour}"), label, tag("b", _percent(share)))
        for phase, (label, colour) in PHASES.items()
        if (share := sums[phase] / _total(sums)) > 0
    )
    return join(tag("div.legend", legend), tag("div.phase-rows", _rows(scene, splits)))
