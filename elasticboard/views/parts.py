"""Provides the small pieces that views share, so that a state or a link looks the same everywhere."""

import json
import time
from collections.abc import Iterable, Sequence
from typing import Literal

from elasticboard.diagnosis import JobState
from elasticboard.events import Severity
from elasticboard.events.text import format_duration, format_ranks
from elasticboard.views.markup import Attribute, Content, Html, join, tag
from elasticboard.views.scene import Scene

# Each tone has one colour (see board.css) and one sign, so that colour never stands alone.
Tone = Literal["good", "wait", "fault", "start", "meet", "save", "idle"]
SIGNS: dict[Tone, str] = {
    "good": "✓", "wait": "‖", "fault": "✕", "start": "…", "meet": "↻", "save": "↓", "idle": "–",
}  # fmt: skip
STATE_TONES: dict[JobState, Tone] = {
    "starting": "start", "running": "good", "stalled": "wait", "hung": "fault", "restarting": "meet",
    "succeeded": "good", "failed": "fault", "stopped": "idle", "lost": "idle",
}  # fmt: skip
SEVERITY_TONES: dict[Severity, Tone] = {"error": "fault", "warning": "wait", "info": "start"}


def sign(tone: Tone) -> Html:
    """Returns a tone's symbol."""
    return tag(f"i.sign.{tone}", SIGNS[tone], aria_hidden="true")


def pill(tone: Tone, label: str) -> Html:
    """Returns a label in a tone's colour, with its symbol."""
    return tag(f"span.pill.{tone}", sign(tone), tag("span", label))


def clock(seconds: float) -> str:
    return time.strftime("%H:%M:%S", time.localtime(seconds))


def date_and_clock(seconds: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M:%S %Z", time.localtime(seconds))


def when(seconds: float, now: float) -> Html:
    """Returns the time of day, with the date where that is not the day of `now`."""
    same_day = time.localtime(seconds)[:3] == time.localtime(now)[:3]
    day = "" if same_day else time.strftime("%b %d ", time.localtime(seconds))
    return tag("time", day + clock(seconds), data_tip=date_and_clock(seconds))


def ago(seconds: float, now: float) -> str:
    if now - seconds < 1:
        return "just now"
    return f"{format_duration(int(now - seconds)).replace('.0 s', ' s')} ago"


def capital(text: str) -> str:
    return text[:1].upper() + text[1:]


def goes_to(scene: Scene, **changes: object) -> dict[str, Attribute]:
    """Returns the attribute that makes a click on an element change the focus."""
    return {"data_set": json.dumps(changes)} if scene.interactive else {}


def link(scene: Scene, label: Content, spec: str = "link", /, **changes: object) -> Html:
    """Returns a link that changes the focus, or plain text where nothing can answer a click."""
    if not scene.interactive:
        return tag("span", label)
    return tag(f"button.{spec}", label, **goes_to(scene, **changes))


def ranks_link(scene: Scene, ranks: Sequence[int], round: int) -> Html:
    """Returns a link that names the ranks and opens the first."""
    if not ranks:
        return join("no rank")
    past = round if round and round != scene.job.round_number else None
    return link(scene, format_ranks(ranks, most=4), view="ranks", rank=min(ranks), round=past)


def choice(scene: Scene, field: str, options: Iterable[tuple[str, str]]) -> Html:
    """Returns a row of buttons of which one is pressed."""
    current = getattr(scene.focus, field)
    buttons = (
        tag("button", label, aria_pressed=str(value == current).lower(), **goes_to(scene, **{field: value}))
        for value, label in options
    )
    return tag("div.choice", buttons, role="group") if scene.interactive else Html()


def pager(
    scene: Scene, field: str, first: int, size: int, total: int, noun: str, at_least: bool = False
) -> Html:
    """Returns the buttons that page a list through the focus's `field`, or nothing if it fits one page."""
    if total <= size:
        return Html()
    back = goes_to(scene, **{field: max(0, first - size)})
    onward = goes_to(scene, **{field: first + size})
    return tag(
        "div.pager",
        f"{noun} {first + 1:,}–{min(first + size, total):,} of {'at least ' if at_least else ''}{total:,}",
        scene.interactive
        and (
            tag("button.small", "‹", aria_label=f"Previous {noun}", disabled=not first, **back),
            tag("button.small", "›", aria_label=f"Next {noun}", disabled=first + size >= total, **onward),
        ),
    )


def page_start(first: int, size: int, total: int) -> int:
    """Returns `first`, moved back to the last page where the list is shorter than that."""
    return min(first, max(0, (total - 1) // size * size))


def card(name: str, title: Content, *body: Content, tools: Content = None) -> Html:
    """Returns a titled section. `tools` go into its header."""
    head = tag("header", tag("h2", title), tag("div.tools", tools))
    return tag(f"section.card.{name}", head, *body, data_key=name)


def empty(text: Content) -> Html:
    return tag("p.empty", text)


def table(headings: Sequence[str], rows: Iterable[Html]) -> Html:
    """Returns a table. A heading that starts with `>` belongs to a column of numbers."""
    cells = (tag("th.number" if text[:1] == ">" else "th", text.removeprefix(">")) for text in headings)
    return tag("div.scroll", tag("table", tag("thead", tag("tr", cells)), tag("tbody", rows)))


def facts(pairs: Iterable[tuple[str, Content]], spec: str = "facts") -> Html:
    """Returns a list of names and values."""
    return tag(f"dl.{spec}", (tag("div", tag("dt", name), tag("dd", value)) for name, value in pairs))
