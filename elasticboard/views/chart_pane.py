"""The Panel pane that holds a view's Bokeh figures."""

from typing import Any, ClassVar

from bokeh import models
from bokeh.document import Document
from bokeh.model import Model
from panel.pane.base import Pane

from elasticboard.views.charts import Charts
from elasticboard.views.figures import Figures
from elasticboard.views.training.charts import CurveCharts
from elasticboard.views.training.figures import CurveFigures

_GRID: dict[str, str | None] = {
    "display": "grid",
    "grid-template-columns": "repeat(auto-fill, minmax(min(var(--chart-width, 400px), 100%), 1fr))",
    "gap": "8px 16px",
}


class ChartPane(Pane):
    """A Panel pane whose object is `Charts` or `CurveCharts`.

    Panel calls `_update` under the document's lock on a server, and sends its changes on in a notebook.
    """

    priority: ClassVar[float | bool | None] = False  # `pn.panel` never chooses it
    _updates: ClassVar[bool] = True

    def __init__(self) -> None:
        super().__init__(Charts(), sizing_mode="stretch_width", margin=0)
        self._figures: dict[str, Figures | CurveFigures] = {}

    @classmethod
    def applies(cls, object: Any) -> bool:
        return isinstance(object, Charts | CurveCharts)

    def set_charts(self, charts: Charts | CurveCharts) -> None:
        if charts != self.object:
            self.object = charts

    def _get_model(
        self, doc: Document, root: Model | None = None, parent: Model | None = None, comm: object = None
    ) -> Model:
        layout = models.Column(sizing_mode="stretch_width", styles=_GRID, syncable=False)
        ref = (root or layout).ref["id"]
        self._figures[ref] = Figures(layout)
        self._models[ref] = (layout, parent)
        self._update(ref, layout)
        return layout

    def _update(self, ref: str, model: Model) -> None:
        figures = self._figures[ref]
        kind = CurveFigures if isinstance(self.object, CurveCharts) else Figures
        if not isinstance(figures, kind):
            figures = self._figures[ref] = kind(figures.layout)
        figures.update(self.object)

    def _cleanup(self, root: Model | None = None) -> None:
        if root:
            self._figures.pop(root.ref["id"], None)
        super()._cleanup(root)
