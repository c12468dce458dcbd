"""Shows every rank at a glance: as labelled tiles for a few, or as a bitmap for thousands."""

import heapq
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from elasticboard.events.text import format_bytes, format_duration, plural
from elasticboard.views.bitmap import png_url
from elasticboard.views.markup import Html, tag
from elasticboard.views.parts import SIGNS, Tone, card, choice, empty, goes_to, link, ranks_link, sign
from elasticboard.views.rank_status import RANK_TONES, RankState, RankStatus, rank_statuses, suspects
from elasticboard.views.scene import Colour, Scene

TILES = 12  # up to here each rank has a tile with words
SQUARES = 256  # and up to here a square with its number
RINGS = 24  # ranks at fault that are circled on the bitmap

# As in board.css, which a bitmap cannot use.
TONE_COLOURS: dict[Tone, str] = {
    "good": "#12a182", "wait": "#f0b429", "fault": "#d3273e", "start": "#a6d4f2",
    "meet": "#9a6fd6", "save": "#1f5fbf", "idle": "#8b95a3",
}  # fmt: skip
SCALE = ("#dfe9f5", "#b5cbe6", "#86a8d3", "#4f7ab5", "#2a4f8f", "#122a5c")  # the worst is darkest
_SIGNED = ("fault", "meet", "save")  # on squares; the others have patterns, as on the timeline
_COLOURS = (("state", "State"), ("lag", "Lag"), ("step_time", "Step time"), ("memory", "Memory"))


@dataclass(frozen=True)
class _Measure:
    """A number by which ranks can be coloured."""

    read: Callable[[RankStatus], float | None]
    format: Callable[[float], str]
    worst: str


_MEASURES: dict[Colour, _Measure] = {
    "lag": _Measure(
        lambda item: item.lag, lambda lag: f"{plural(int(lag), 'step')} behind", "Furthest behind"
    ),
    "step_time": _Measure(
        lambda item: (item.pulse and item.pulse.step_time) or None, format_duration, "Slowest"
    ),
    "memory": _Measure(lambda item: (item.pulse and item.pulse.memory) or None, format_bytes, "Largest"),
}


@dataclass(frozen=True)
class _Colouring:
    """A colour and a label for every rank, with their legend."""

    palette: Sequence[str]
    cells: list[int]  # indices into the palette, by rank
    label: Callable[[RankStatus], str]
    legend: Html


def _by_state(scene: Scene, statuses: list[RankStatus], round: int) -> _Colouring:
    tones = list(TONE_COLOURS)
    index = {state: tones.index(tone) for state, tone in RANK_TONES.items()}
    members: dict[RankState, list[int]] = {state: [] for state in RANK_TONES}
    for item in statuses:
        members[item.state].append(item.rank)
    entries = (
        tag("span", sign(RANK_TONES[state]), f"{len(ranks):,} {state}: ", ranks_link(scene, ranks, round))
        for state, ranks in members.items()
        if ranks
    )
    legend = tag("div.legend", entries) if len(statuses) > TILES else Html()
    cells = [index[item.state] for item in statuses]
    return _Colouring(list(TONE_COLOURS.values()), cells, lambda item: item.state, legend)


def _by_measure(scene: Scene, statuses: list[RankStatus], measure: _Measure) -> _Colouring:
    values = [measure.read(item) for item in statuses]
    known = [(value, rank) for rank, value in enumerate(values) if value is not None]
    low, high = (min(known)[0], max(known)[0]) if known else (0, 0)
    spread = max(high - low, 0.2 * high) or 1  # a difference of a few percent must not look like an outlier
    steps = len(SCALE)
    cells = [
        steps if value is None else min(steps - 1, int(steps * (value - low) / spread)) for value in values
    ]
    worst = (
        (link(scene, f"rank {rank}", view="ranks", rank=rank), f" ({measure.format(value)}) ")
        for value, rank in heapq.nlargest(3, known)
        if value > low
    )
    ramp = (tag("i.swatch", style=f"background:{colour}") for colour in SCALE)
    legend = tag(
        "div.legend",
        tag("span.ramp", measure.format(low), tag("span", ramp), measure.format(low + spread)),
        high > low and tag("span", f"{measure.worst}: ", worst),
    )

    def label(item: RankStatus) -> str:
        value = values[item.rank]
        return "not measured" if value is None else measure.format(value)

    return _Colouring((*SCALE, "#d9d4c7"), cells, label, legend if known else empty("Not measured yet."))


def _tiles(scene: Scene, statuses: list[RankStatus], colouring: _Colouring) -> Iterator[Html]:
    for item, cell in zip(statuses, colouring.cells, strict=True):
        tone, label, by_state = RANK_TONES[item.state], colouring.label(item), scene.focus.colour == "state"
        if len(statuses) <= TILES:
            mark = sign(tone) if by_state else tag("i.swatch")
            body = [tag("b", f"rank {item.rank}"), tag("small", item.node), tag("span", mark, label)]
        else:
            body = [tag("span", SIGNS[tone] if by_state and tone in _SIGNED else "", str(item.rank))]
        ink = "#fff" if 3 <= cell < len(SCALE) else "#14181f"
        yield tag(
            f"button.rank.{tone if by_state else 'measured'}",
            body,
            style=None if by_state else f"--tone:{colouring.palette[cell]};--on:{ink}",
            aria_pressed=str(scene.focus.view == "ranks" and item.rank == scene.focus.rank).lower(),
            data_tip=f"Rank {item.rank} on {item.node or 'an unknown node'}: {label}",
            data_rank=item.rank,
            **goes_to(scene, view="ranks", rank=item.rank),
        )


def _bitmap(scene: Scene, statuses: list[RankStatus], colouring: _Colouring) -> Html:
    columns = 16 * math.ceil(math.sqrt(1.7 * len(statuses)) / 16)  # so that nodes line up
    rows = math.ceil(len(statuses) / columns)
    singled_out = suspects(statuses)
    circled = singled_out[:RINGS] if len(singled_out) < len(statuses) else []
    chosen = scene.focus.rank if scene.focus.view == "ranks" else None
    if chosen is not None and chosen < len(statuses) and chosen not in circled:
        circled.append(chosen)
    rings = (
        tag(
            f"button.ring.{RANK_TONES[statuses[rank].state]}",
            style=f"left:{(rank % columns + 0.5) / columns:.2%};top:{(rank // columns + 0.5) / rows:.2%}",
            data_tip=f"Rank {rank} on {statuses[rank].node}: {colouring.label(statuses[rank])}",
            aria_label=f"Rank {rank}",
            **goes_to(scene, view="ranks", rank=rank),
        )
        for rank in circled
    )
    picture = tag(
        "img",
        src=png_url(colouring.cells, columns, colouring.palette),
        alt=f"{plural(len(statuses), 'rank')}, {columns} to a row",
        data_columns=columns,
        data_count=len(statuses),
        draggable="false",
    )
    return tag("div.bitmap", picture, rings, style=f"--columns:{columns};--rows:{rows}")


def rank_grid(scene: Scene) -> Html:
    """Returns the card with every rank, coloured by its state or by the measure in focus."""
    if not (round := scene.round):
        return card("ranks", "Ranks", empty("Ranks are given out at the first rendezvous."))
    statuses = rank_statuses(scene, round)
    if measure := _MEASURES.get(scene.focus.colour):
        colouring = _by_measure(scene, statuses, measure)
    else:
        colouring = _by_state(scene, statuses, round.number)
    if len(statuses) > SQUARES:
        grid = _bitmap(scene, statuses, colouring)
    else:
        grid = tag(
            "div.tiles" if len(statuses) <= TILES else "div.squares", _tiles(scene, statuses, colouring)
        )
    past = round.number != scene.job.round_number
    return card(
        "ranks",
        "Ranks",
        past
        and tag("p.reason", f"As version {round.number} ended. ", link(scene, "Show the latest", round=None)),
        grid,
        colouring.legend,
        tools=choice(scene, "colour", _COLOURS),
    )
