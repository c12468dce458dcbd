"""Renders a view as static output, which shows until Panel has drawn the live view.

Panel's scripts are in another cell's output. If that was cleared, a reloaded notebook has only this.
"""

import json
import time

from elasticboard.views.charts import Charts, slot
from elasticboard.views.markup import Html, join, tag
from elasticboard.views.report import stylesheet
from elasticboard.views.still_charts import still_charts
from elasticboard.views.training.still import still_curves
from elasticboard.views.viewer import Picture

NOTE = "This is a still picture. If it does not go live, run the cell again."

# A shadow root keeps the board's styles from the notebook, and hides the text that it stands in for.
_SCRIPT = """
for (const host of document.querySelectorAll(`#${%s}`)) {
  if (host.shadowRoot) continue
  host.attachShadow({ mode: "open" }).innerHTML = %s
  const lab = { true: "light", false: "dark" }[document.body.dataset.jpThemeLight]
  if (lab) host.shadowRoot.querySelector(".still").dataset.theme = lab
}
"""


def _literal(text: str) -> str:
    """Returns text as a JavaScript string that cannot end the script around it."""
    return json.dumps(text).replace("<", "\\u003c")


def with_still_charts(picture: Picture) -> str:
    """Returns a picture's HTML with its charts as SVG, where the live view has Bokeh's figures."""
    charts, now = picture.charts, time.time()
    still = still_charts(charts, now) if isinstance(charts, Charts) else still_curves(charts, now)
    return picture.html.replace(slot(), still)


def still_picture(id: str, picture: str, summary: str) -> Html:
    """Returns `picture`, which a view has built, as output that needs no Panel.

    `summary` shows where no script runs.
    """
    board = tag("div.still", tag("p.reason", NOTE), Html(picture))
    content = join(tag("style", Html(stylesheet())), board)
    script = _SCRIPT % (_literal(id), _literal(content))
    return join(tag("div", tag("p", summary), id=id), tag("script", Html(script)))
