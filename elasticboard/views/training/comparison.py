"""Why this job is slower or faster than the one that is laid over it, as `elasticboard compare` says it."""

from collections.abc import Iterable

from elasticboard.comparison import compare_moments
from elasticboard.comparison.result import Row, Verdict
from elasticboard.views.markup import Html, tag
from elasticboard.views.parts import Tone, card, empty, link, sign, table
from elasticboard.views.scene import Scene
from elasticboard.views.training.charts import MEAN_COLOUR, OTHER_COLOUR
from elasticboard.views.training.reuse import reused

_TONES: dict[Verdict, Tone] = {
    "slower": "wait", "faster": "good", "same": "good", "unclear": "idle", "unknown": "idle",
}  # fmt: skip


def _side_by_side(heading: str, rows: Iterable[Row]) -> Html:
    """Returns a table with a column for each job. A label that is indented is a part of the one above."""
    cells = (
        tag(
            "tr",
            tag("td.part" if label.startswith(" ") else "td", label),
            (tag("td", text) for text in values),
        )
        for label, *values in rows
    )
    return table((heading, "A", "B"), cells)


@reused
def comparison(scene: Scene) -> Html:
    """Returns the card, or nothing if no other job is chosen."""
    if not scene.versus:
        return Html()
    found, other = compare_moments(scene.versus, scene.moment), scene.versus.job.id
    differences = [(f"{item.topic}: {item.name}", item.first, item.second) for item in found.differences]
    sides = (
        tag("span", tag("i.stroke", style=f"--tone:{OTHER_COLOUR}"), "A: ", link(scene, other, job=other)),
        tag("span", tag("i.stroke", style=f"--tone:{MEAN_COLOUR}"), "B: this job"),
    )
    same = "Nothing that was recorded differs in versions, settings, flags, environment or nodes."
    details = tag(
        "div.beside",
        _side_by_side("Figure", found.figure_rows()),
        _side_by_side("What differs", differences) if differences else empty(same),
    )
    return card(
        "comparison",
        "Comparison",
        tag("p.trouble", sign(_TONES[found.verdict]), tag("b", found.summary)),
        bool(found.reasons) and tag("ul", (tag("li", reason.text) for reason in found.reasons)),
        (tag("p.muted", note) for note in found.notes),
        tag("details", tag("summary", f"Figures, and what differs ({len(differences):,})"), details),
        tools=tag("div.legend", sides),
    )
