"""A Bokeh data source that sends the browser only the rows that have changed."""

from collections.abc import Sequence

from bokeh import models

Row = tuple[float | str | None, ...]  # None stands for NaN, which is not equal to itself


def _value(cell: float | str | None) -> float | str:
    return float("nan") if cell is None else cell


class Table:
    """Rows with the given columns, in `source`."""

    def __init__(self, *columns: str) -> None:
        self.source = models.ColumnDataSource({name: [] for name in columns})
        self._columns = columns
        self._rows: Sequence[Row] = ()

    def _data(self, rows: Sequence[Row]) -> dict[str, list[float | str]]:
        return {name: [_value(row[index]) for row in rows] for index, name in enumerate(self._columns)}

    def show(self, rows: Sequence[Row]) -> None:
        """Makes these the rows. A curve grows at its end, so most calls patch a row and append a few."""
        old, self._rows = self._rows, rows
        pairs = enumerate(zip(old, rows, strict=False))
        same = next((index for index, (before, now) in pairs if before != now), len(old))
        if len(rows) < len(old) or (rows and 2 * same <= len(old)):
            self.source.data = self._data(rows)  # type: ignore[assignment]
            return
        if same < len(old):
            changed = self._data(rows[same : len(old)])
            self.source.patch({name: [(slice(same, len(old)), values)] for name, values in changed.items()})
        if len(rows) > len(old):
            self.source.stream(self._data(rows[len(old) :]))  # type: ignore[arg-type]
